"""Thieves that know only an oracle. A new one is a file here and a line in this table."""

from typing import TYPE_CHECKING

from flowguard.lookup import named_class

if TYPE_CHECKING:
    from flowguard.attacks.contract import Attack

ATTACKS = {
    name: f"flowguard.attacks.{home}"
    for name, home in {
        "maze": "maze:Maze",
        "disguide": "disguide:DisGuide",
        "uniform": "rows:Uniform",
        "log-uniform": "rows:LogUniform",
        "spread": "rows:Spread",
        "marginals": "rows:Marginals",
        "mutate": "rows:Mutate",
        "maze-blurred": "filtered:MazeBlurred",
        "maze-upsampled": "filtered:MazeUpsampled",
        "maze-jpeg": "filtered:MazeJpeg",
        "disguide-blurred": "filtered:DisGuideBlurred",
        "disguide-upsampled": "filtered:DisGuideUpsampled",
        "disguide-jpeg": "filtered:DisGuideJpeg",
        "disguide-steered": "steered:Steered",
        "learner": "refusals:Learner",
        "retry": "refusals:Retry",
        "own-guard": "evasion:OwnGuard",
        "exact-weights": "evasion:ExactWeights",
        "unbounded": "evasion:Unbounded",
        "knockoff": "painters:Knockoff",
        "gallery": "painters:Gallery",
        "gallery-jpeg": "painters:GalleryJpeg",
    }.items()
}


def attack_class(name: str) -> "type[Attack]":
    """Each procedural family is an attack too."""
    from flowguard.attacks.contract import Attack
    from flowguard.attacks.painters import PAINTERS

    kind: type[Attack] = PAINTERS.get(name) or named_class(name, ATTACKS, Attack)
    return kind
