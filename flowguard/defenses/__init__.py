"""The defenses. A new one is a file here and a line in this table."""

from typing import TYPE_CHECKING

from flowguard.errors import FlowGuardError
from flowguard.lookup import named_class

if TYPE_CHECKING:
    from flowguard.defenses.contract import Defense

DEFENSES = {
    "flowguard": "flowguard.defenses.profile:Profile",
    "flowguard-ode": "flowguard.defenses.ode:Likelihood",
    "prada": "flowguard.defenses.prada:Prada",
    "fdinet": "flowguard.defenses.fdinet:FDINet",
    "nearest-neighbour": "flowguard.defenses.neighbour:NearestNeighbour",
    "isolation-forest": "flowguard.defenses.isolation:Isolation",
    "none": "flowguard.defenses.none:NoDefense",
}
FOR_RECORDS = DEFENSES | {"flowguard": "flowguard.defenses.denoising:Denoising"}


def defense_class(name: str, queries: str = "image") -> "type[Defense]":
    """The defense for this kind of query, "image" or "records"."""
    from flowguard.defenses.contract import Defense

    table = FOR_RECORDS if queries == "records" else DEFENSES
    kind: type[Defense] = named_class(name, table, Defense)
    if queries not in kind.judges:
        raise FlowGuardError(f"{name} cannot judge a query of the kind {queries!r}.")
    return kind
