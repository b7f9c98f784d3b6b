"""Make bundles: train a victim, fit defenses to its traffic, calibrate them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowguard.bundle import Bundle
from flowguard.defenses import defense_class
from flowguard.defenses.calibration import queries_needed
from flowguard.defenses.contract import BATCH, Defense
from flowguard.defenses.material import Material, batches
from flowguard.errors import FlowGuardError
from flowguard.holdout import digests, held_out, marked_seen, unseen
from flowguard.queries.datasets import Data, open_data
from flowguard.queries.images import ImageSchema
from flowguard.section import Section
from flowguard.training import Run
from flowguard.victims.training import train_vgg
from flowguard.victims.victim import VictimSettings, stored

LEAST_FITTING = 200
MOST_STEPS = 20_000
STEPS_A_QUERY = 0.5

BundleOrPath = Bundle | str | os.PathLike[str]


@dataclass(frozen=True)
class Trained:
    """A bundle with a victim and no defense yet, and its accuracy on the held-out tenth."""

    bundle: Bundle
    accuracy: float


def train(
    data: Data,
    *,
    epochs: int = 14,
    width: float = 1.0,
    size: int | None = None,
    flip: bool = True,
    run: Run | None = None,
) -> Trained:
    """Train a VGG16-BN on labelled images, less the tenth that `fit` will calibrate on."""
    dataset = open_data(data)
    if dataset.labels is None or len(dataset.classes) < 2:
        raise FlowGuardError(
            "Training needs labels of two or more classes: a folder with every image in a "
            "subfolder named for its class, or an .npz with arrays x and y."
        )
    rows, columns, planes = (
        dataset.images.shape[1:] if isinstance(dataset.images, np.ndarray) else (32, 32, 3)
    )
    schema = ImageSchema(
        channels=1 if planes == 1 else 3, height=size or rows, width=size or columns
    )
    queries, labels = dataset.queries(schema), torch.from_numpy(dataset.labels).long()
    held = held_out(queries, at_least=1)
    if (~held).sum() < 2:
        raise FlowGuardError("Training needs at least three distinct images.")
    settings = VictimSettings(width=width, classes=tuple(dataset.classes))
    network = train_vgg(
        queries[~held], labels[~held], len(settings.classes), run or Run(),
        epochs=epochs, width=width, flip=flip,
    )  # fmt: skip
    bundle = Bundle(schema, stored(network, settings), seen=marked_seen(None, queries[~held]))
    answers = torch.cat(
        [bundle.victim.logits(part).argmax(1) for part in queries[held].split(BATCH)]
    )
    return Trained(bundle, (answers == labels[held]).float().mean().item())


def fit(
    data: Data,
    victim: BundleOrPath,
    *,
    defenses: Sequence[str] = ("flowguard",),
    fpr: float = 0.01,
    negatives: Data | None = None,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    steps: int | None = None,
    run: Run | None = None,
) -> Bundle:
    """Fit `defenses` to legitimate `data`, and calibrate them on a part that is held out.

    `victim` is a bundle, whose other defenses are kept. `settings` are by defense name.
    """
    bundle, run, settings = Bundle.of(victim), run or Run(), settings or {}
    kinds = [defense_class(name) for name in dict.fromkeys(defenses) if name != "none"]
    if stray := settings.keys() - {kind.name for kind in kinds}:
        raise FlowGuardError(
            f"There are settings for {', '.join(stray)}, which is not being fitted."
        )
    chosen = {kind: kind.configured({"fpr": fpr, **settings.get(kind.name, {})}) for kind in kinds}
    for kind in kinds:
        if kind.needs_negatives and negatives is None:
            raise FlowGuardError(f"{kind.name} needs --negatives: natural images of other things.")
    needed = max((_needed(kind, chosen[kind].fpr) for kind in kinds), default=1)
    queries = open_data(data).queries(bundle.schema)
    distinct = len(np.unique(digests(queries)))
    if distinct < needed + LEAST_FITTING:
        raise FlowGuardError(
            f"A false-positive rate of {fpr} needs {needed + LEAST_FITTING:,} distinct queries "
            f"({needed:,} to calibrate and {LEAST_FITTING} to fit), and the data has {distinct:,}."
        )
    # The bare minimum gives a rate that is right on average but far off in any one case.
    held = held_out(queries, at_least=max(needed, min(5 * needed, (distinct - LEAST_FITTING) // 3)))
    material = Material(
        queries[~held],
        None if negatives is None else open_data(negatives).queries(bundle.schema),
        bundle.victim,
        run,
        steps or min(MOST_STEPS, round(STEPS_A_QUERY * int((~held).sum()))),
    )
    fitted = [kind(chosen[kind], kind.fit(material, chosen[kind]), bundle.schema) for kind in kinds]
    bundle = replace(bundle, seen=marked_seen(bundle.seen, material.queries))
    return _calibrated(bundle, fitted, queries[held], run.progress)


def calibrate(
    bundle: BundleOrPath,
    data: Data,
    *,
    fpr: float = 0.01,
    defenses: Sequence[str] | None = None,
    progress: bool = False,
) -> Bundle:
    """Calibrate `defenses`, or all of the bundle's, on those of `data` that it never trained on."""
    bundle = Bundle.of(bundle)
    fitted = [bundle.defense(name) for name in defenses or bundle.sections if name != "none"]
    if not fitted:
        raise FlowGuardError("There is no defense to calibrate. Run `flowguard fit` first.")
    needed = max(_needed(type(defense), fpr) for defense in fitted)
    given = open_data(data).queries(bundle.schema)
    queries = given[unseen(bundle.seen, given)]
    if (distinct := len(np.unique(digests(queries)))) < needed:
        raise FlowGuardError(
            f"A false-positive rate of {fpr} needs {needed:,} distinct queries that the bundle was "
            f"not trained on, and the data has {distinct:,} among its {len(given):,}."
        )
    for defense in fitted:
        defense.settings = defense.settings.model_copy(update={"fpr": fpr})
    return _calibrated(bundle, fitted, queries, progress)


def _needed(kind: type[Defense], fpr: float) -> int:
    return max(kind.least_calibration, queries_needed(fpr))


@torch.no_grad()
def _calibrated(bundle: Bundle, defenses: list[Defense], queries: Tensor, progress: bool) -> Bundle:
    sections = dict(bundle.sections)
    for defense in defenses:
        held = batches(queries, bundle.victim, f"Calibrating {defense.name}", progress)
        learned = {n: t for n, t in defense.tensors.items() if not n.startswith("calibration.")}
        defense.tensors = learned | defense.calibration_from(map(defense.observe, held))
        defense.check_calibration()
        sections[defense.name] = Section.of(defense.settings.model_dump(), defense.tensors)
    return replace(bundle, sections=sections)
