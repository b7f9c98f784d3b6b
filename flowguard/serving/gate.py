"""Stands before a model in someone else's code, and judges the very tensor that it is given."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flowguard.defenses.contract import Batch
from flowguard.errors import FlowGuardError, RequestError
from flowguard.guard import Decision, Guard
from flowguard.serving.probe import Scale
from flowguard.serving.service import REJECTED, UNAVAILABLE


class Stopped(Exception):
    """Unwinds the handler, so that its model does not run."""


class Gate:
    """`decisions` and `refusal` are those of the current request."""

    scale: Scale

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self._caught: list[Tensor] | None = None
        self.reset()

    def reset(self) -> None:
        self.decisions: list[Decision] = []
        self.refusal: RequestError | None = None

    def around(self, model: Callable[..., Any]) -> "Gated":
        return Gated(self, model)

    def intercept(self, request: Callable[[], object]) -> Tensor:
        """The tensor that the model would get for a request."""
        self._caught = caught = list[Tensor]()
        try:
            request()
        except Exception as error:  # The handler is the user's code.
            if not caught:
                raise FlowGuardError(
                    f"The handler does not take a PNG file as its body ({error!r:.200}). "
                    "Give `wrap` the --mean and --std of its preprocessing."
                ) from error
        finally:
            self._caught = None
        if not caught:
            raise FlowGuardError("The handler answers without calling `self.model`.")
        return caught[0]

    @torch.no_grad()
    def judge(self, x: object) -> None:
        """Return only if the model may run."""
        if self._caught is not None and isinstance(x, Tensor):
            self._caught.append(x.float().cpu())
            raise Stopped
        earlier, self.refusal, shape = self.refusal, UNAVAILABLE, self.guard.schema.shape
        if not isinstance(x, Tensor) or x.shape[1:] != shape or not len(x):
            self.refusal = RequestError(f"The model takes images of shape {shape}.")
            raise Stopped
        # Unrounded and unclipped, so that nothing reaches the model unseen.
        pixels = self.scale.pixels(x.float().cpu())
        decisions, withheld = self.guard.judge(Batch(pixels, self.guard.victim))
        self.decisions += decisions
        self.refusal = REJECTED if withheld.any() else earlier
        if self.refusal:
            raise Stopped


class Gated:
    """The model in all but its call."""

    def __init__(self, gate: Gate, model: Callable[..., Any]) -> None:
        self._gate, self._model = gate, model

    def __call__(self, *arguments: object, **options: object) -> Any:
        self._gate.judge(next(iter([*arguments, *options.values()]), None))
        began, output = time.perf_counter(), self._model(*arguments, **options)
        self._gate.guard.seconds["victim"] += time.perf_counter() - began
        return output

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)
