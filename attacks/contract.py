"""What every attack is: rounds of queries to an oracle, within a budget, that train a clone."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowguard.attacks.networks import Generator, Shape
from flowguard.attacks.replay import Replay
from flowguard.errors import FlowGuardError
from flowguard.flow.velocity import centred
from flowguard.training import Run

REFUSED = -1

# uint8 queries, shape (n, channels, height, width) -> a class index or REFUSED for each.
Oracle = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Preset:
    """The sizes and rates of one attack."""

    batch: int
    generator_widths: tuple[int, ...]
    generator_rate: float
    clone: Callable[[Shape, int], nn.Module]
    clone_rate: float
    replay_steps: int
    replay_capacity: int


class Attack(ABC):
    """A generator, one or more clones, and a budget that counts refused queries too."""

    name: ClassVar[str]
    presets: ClassVar[dict[str, Preset]]
    clone_count: ClassVar[int] = 1

    def __init__(
        self, oracle: Oracle, shape: Shape, classes: int, budget: int, preset: str, run: Run
    ) -> None:
        self.oracle, self.shape, self.classes = oracle, shape, classes
        self.budget, self.preset, self.run = budget, self.chosen(preset), run
        self.spent = 0
        self.replay = Replay(min(budget, self.preset.replay_capacity), shape)
        self.clones = run.build(
            lambda: nn.ModuleList(
                self.preset.clone(shape, classes) for _ in range(self.clone_count)
            )
        )
        self.clone_optimiser = sgd(self.clones, self.preset.clone_rate)
        self.generator = replace(run, seed=run.seed + 1).build(self.make_generator)
        self.generator_optimiser = self.make_optimiser()

    @classmethod
    def chosen(cls, preset: str) -> Preset:
        if preset not in cls.presets:
            raise FlowGuardError(
                f"There is no preset {preset!r}. Choose {' or '.join(cls.presets)}."
            )
        return cls.presets[preset]

    @abstractmethod
    def make_generator(self) -> Generator: ...

    @abstractmethod
    def make_optimiser(self) -> torch.optim.Optimizer:
        """The generator's."""

    @abstractmethod
    def decay(self, share: float) -> float:
        """The factor on both rates once `share` of the budget is spent."""

    @abstractmethod
    def round(self, random: torch.Generator) -> None:
        """Improve the generator, query the oracle, and teach the clones."""

    def step(self) -> None:
        """One round, then the steps on old answers, which cost no query."""
        for optimiser in (self.clone_optimiser, self.generator_optimiser):
            for group in optimiser.param_groups:
                group["lr"] = optimiser.defaults["lr"] * self.decay(self.spent / self.budget)
        random = self.run.generator(self.name, self.spent)
        self.round(random)
        for _ in range(self.preset.replay_steps):
            self.teach(*self.replay.draw(self.preset.batch, random))

    def generate(self, random: torch.Generator) -> Tensor:
        """A batch of p, the generator's output before tanh."""
        noise = torch.randn(self.preset.batch, self.generator.latent, generator=random)
        with self.run.autocast():
            p: Tensor = self.generator(noise.to(self.run.device))
        if not p.isfinite().all():
            raise FlowGuardError(f"The generator diverged after {self.spent:,} queries.")
        return p

    def ask(self, queries: Tensor) -> Tensor:
        """The oracle's labels. Queries past the budget are not sent, and read as refused."""
        labels = torch.full((len(queries),), REFUSED)
        if count := min(len(queries), self.budget - self.spent):
            labels[:count] = self.oracle(queries[:count])
            self.spent += count
        if labels.max() >= self.classes:
            raise FlowGuardError(f"The victim has over {self.classes} classes. Raise --classes.")
        self.replay.add(queries[labels != REFUSED], labels[labels != REFUSED])
        return labels

    def logits(self, images: Tensor) -> Tensor:
        """For images in [-1, 1]; shape (clones, n, classes)."""
        images = images.to(self.run.device, memory_format=torch.channels_last)
        with self.run.autocast():
            return torch.stack([clone(images) for clone in self.clones]).float()

    def teach(self, queries: Tensor, labels: Tensor) -> None:
        """One cross-entropy step of every clone on the answered queries."""
        answered = labels != REFUSED
        if answered.sum() < 2:  # Batch norm needs two.
            return
        self.clones.train().requires_grad_(True)
        targets = labels[answered].to(self.run.device)
        logits = self.logits(centred(queries[answered]))
        self.clone_optimiser.zero_grad()
        torch.stack([functional.cross_entropy(each, targets) for each in logits]).sum().backward()
        self.clone_optimiser.step()
        self.clones.eval().requires_grad_(False)

    @torch.no_grad()
    def predict(self, queries: Tensor) -> Tensor:
        """The stolen model's class index for each uint8 query: a soft vote of the clones."""
        self.clones.eval()
        votes = [self.logits(centred(part)).softmax(2).mean(0) for part in queries.split(256)]
        return torch.cat(votes).argmax(1).cpu()

    def state_dict(self) -> dict[str, Any]:
        return {"spent": self.spent} | {
            name: part.state_dict() for name, part in self._parts().items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.spent = state["spent"]
        for name, part in self._parts().items():
            part.load_state_dict(state[name])

    def _parts(self) -> dict[str, Any]:
        names = ("replay", "clones", "clone_optimiser", "generator", "generator_optimiser")
        return {name: getattr(self, name) for name in names}


def sgd(network: nn.Module, rate: float) -> torch.optim.SGD:
    return torch.optim.SGD(network.parameters(), rate, momentum=0.9, weight_decay=5e-4, fused=True)
