"""Thieves that know only an oracle. A new one is a file here and a line in this table."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from flowguard.errors import FlowGuardError

if TYPE_CHECKING:
    from flowguard.attacks.contract import Attack

ATTACKS = {
    "maze": "flowguard.attacks.maze:Maze",
    "disguide": "flowguard.attacks.disguide:DisGuide",
}


def attack_class(name: str) -> "type[Attack]":
    if name not in ATTACKS:
        raise FlowGuardError(f"There is no attack {name!r}. Choose from {', '.join(ATTACKS)}.")
    kind: type[Attack] = resolve_name(ATTACKS[name])
    return kind
