"""The one training loop: seeded, resumable, with progress."""

import hashlib
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from flowguard.errors import FlowGuardError
from flowguard.files import replacing
from flowguard.progress import tracked

CHECKPOINT_SECONDS = 60
WARM_UP_SHARE = 0.15
# Checkpoints fall between rounds of this many steps, so a loss may keep state within a round.
ROUND = 64
# A run is hurried only once it lags its time budget by this share, so a quick one is exact.
GRACE = 0.1

Module = TypeVar("Module", bound=nn.Module)


@dataclass(frozen=True)
class Run:
    """Where and how to train. With `checkpoints`, the same call resumes an interrupted run."""

    seed: int = 0
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    checkpoints: Path | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"cpu|cuda(:\d+)?", self.device):
            raise FlowGuardError(f"The device is cpu, cuda or cuda:N, not {self.device!r}.")
        if self.device != "cpu" and not torch.cuda.is_available():
            raise FlowGuardError("This torch sees no CUDA device. Use the device cpu.")

    def generator(self, *position: object) -> torch.Generator:
        """Randomness that depends only on the seed and the position, so that resuming is exact."""
        digest = hashlib.sha256(repr((self.seed, *position)).encode()).digest()
        return torch.Generator().manual_seed(int.from_bytes(digest[:7]))

    def build(self, make: Callable[[], Module]) -> Module:
        """A network with seeded weights, on the device."""
        with torch.random.fork_rng([]):
            torch.manual_seed(self.seed)
            network = make()
        network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return network

    def autocast(self) -> torch.autocast:
        """bfloat16 where the hardware has it; emulated, it is slower than float32."""
        kind = torch.device(self.device).type
        native = (
            torch.cuda.is_bf16_supported(including_emulation=False)
            if kind == "cuda"
            else bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        )
        return torch.autocast(kind, torch.bfloat16, enabled=native)

    def optimise(
        self,
        name: str,
        network: nn.Module,
        optimiser: torch.optim.Optimizer,
        loss_at: Callable[[int], Tensor],
        steps: int,
        data: Tensor,
        seconds: float = math.inf,
    ) -> None:
        """Lower `loss_at(step)` at a rate that rises and falls; end in eval mode on the CPU.

        If the steps would take over `seconds`, the rate follows the clock and the rest are left.
        """
        shapes = [tuple(parameter.shape) for parameter in network.parameters()]
        task = hashlib.sha256(repr((self.seed, steps, shapes)).encode())
        task.update(data.contiguous().numpy().data)
        # Named after the task, so that a run never resumes from another one's state.
        file = f"{name}-{task.hexdigest()[:12]}.checkpoint"
        path = self.checkpoints / file if self.checkpoints else None
        peak, start, saved = optimiser.defaults["lr"], 0, time.monotonic()
        began = saved
        if path and path.exists():
            state = torch.load(path, map_location=self.device, weights_only=True)
            network.load_state_dict(state["network"])
            optimiser.load_state_dict(state["optimiser"])
            start, began = state["steps"], began - state.get("seconds", 0)
        network.train()
        for step in tracked(
            range(start, steps), f"Training the {name}", self.progress, steps, start
        ):
            late = ((time.monotonic() - began) / seconds - GRACE) / (1 - GRACE)
            if late >= 1:
                break
            done = max((step + 0.5) / steps, late)
            for group in optimiser.param_groups:
                group["lr"] = peak * min(done / WARM_UP_SHARE, (1 - done) / (1 - WARM_UP_SHARE))
            optimiser.zero_grad()
            loss = loss_at(step)
            if not loss.isfinite():
                raise FlowGuardError(f"Training the {name} diverged at step {step}.")
            loss.backward()
            optimiser.step()
            due = (step + 1) % ROUND == 0 and time.monotonic() - saved > CHECKPOINT_SECONDS
            if path and (due or step + 1 == steps):
                saved = time.monotonic()
                state = {"network": network.state_dict(), "optimiser": optimiser.state_dict()}
                with replacing(path) as draft:
                    torch.save({**state, "steps": step + 1, "seconds": saved - began}, draft)
        network.cpu().eval().requires_grad_(False)
