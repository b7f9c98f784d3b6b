"""The defenses. A new one is a file here, a line in this table, and an entry file in handlers/."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from flowguard.errors import FlowGuardError

if TYPE_CHECKING:
    from flowguard.defenses.contract import Defense

DEFENSES = {
    "flowguard": "flowguard.defenses.profile:Profile",
    "flowguard-ode": "flowguard.defenses.ode:Likelihood",
    "prada": "flowguard.defenses.prada:Prada",
    "fdinet": "flowguard.defenses.fdinet:FDINet",
    "none": "flowguard.defenses.none:NoDefense",
}


def defense_class(name: str) -> "type[Defense]":
    """Import only the defense asked for, so that a server needs only that one's libraries."""
    if name not in DEFENSES:
        raise FlowGuardError(f"There is no defense {name!r}. Choose from {', '.join(DEFENSES)}.")
    kind: type[Defense] = resolve_name(DEFENSES[name])
    return kind
