"""FlowGuard stops data-free thieves from cloning a served model."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flowguard.bundle import Bundle
    from flowguard.errors import FlowGuardError
    from flowguard.fitting import calibrate, fit, train
    from flowguard.guard import Decision, Guard
    from flowguard.training import Run

__all__ = ["Bundle", "Decision", "FlowGuardError", "Guard", "Run", "calibrate", "fit", "train"]

_HOMES = {
    "Bundle": "bundle",
    "Decision": "guard",
    "FlowGuardError": "errors",
    "Guard": "guard",
    "Run": "training",
    "calibrate": "fitting",
    "fit": "fitting",
    "train": "fitting",
}


def __getattr__(name: str) -> object:
    # Importing torch takes a second, which `flowguard --help` should not wait for.
    if name not in _HOMES:
        raise AttributeError(f"module 'flowguard' has no attribute {name!r}")
    return getattr(import_module(f"flowguard.{_HOMES[name]}"), name)
