"""FlowGuard stops data-free thieves from cloning a served model."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flowguard.adoption.adopt import adopt as adopt
    from flowguard.bundle import Bundle as Bundle
    from flowguard.calibrating import calibrate as calibrate
    from flowguard.errors import FlowGuardError as FlowGuardError
    from flowguard.fitting import fit as fit
    from flowguard.guard import Decision as Decision
    from flowguard.guard import Guard as Guard
    from flowguard.queries.inference import Columns as Columns
    from flowguard.queries.shapes import Pictures as Pictures
    from flowguard.training import Run as Run
    from flowguard.victim_training import train as train

_HOMES = {
    "Bundle": "bundle",
    "Columns": "queries.inference",
    "Decision": "guard",
    "FlowGuardError": "errors",
    "Guard": "guard",
    "Pictures": "queries.shapes",
    "Run": "training",
    "adopt": "adoption.adopt",
    "calibrate": "calibrating",
    "fit": "fitting",
    "train": "victim_training",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    # Importing torch takes a second, which `flowguard --help` should not wait for.
    if name not in _HOMES:
        raise AttributeError(f"module 'flowguard' has no attribute {name!r}")
    return getattr(import_module(f"flowguard.{_HOMES[name]}"), name)
