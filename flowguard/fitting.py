"""Fit defenses to a victim's legitimate traffic."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from flowguard.bundle import Bundle
from flowguard.calibrating import Traffic, calibrated, needed_by
from flowguard.defenses import defense_class
from flowguard.defenses.contract import Defense
from flowguard.defenses.material import Material
from flowguard.errors import FlowGuardError
from flowguard.holdout import distinct, held_out, held_out_groups, marked_seen
from flowguard.lookup import OWN
from flowguard.progress import Tell, silent
from flowguard.queries.datasets import Data, Dataset, open_data
from flowguard.queries.inference import Columns, told_schema
from flowguard.queries.records import RecordSchema
from flowguard.queries.shapes import Pictures
from flowguard.queries.sources import Source
from flowguard.queries.tables import Table
from flowguard.training import Run

LEAST_FITTING = 200
MINUTES = 8.0
# A folder of more images than fit in this many bytes is sampled.
MOST_BYTES = 1_000_000_000


def fit(
    data: Data,
    victim: Bundle | str | os.PathLike[str] | None = None,
    *,
    defenses: Sequence[str] = ("flowguard",),
    fpr: float = 0.01,
    negatives: Data | None = None,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    columns: Columns = Columns(),  # noqa: B008 - frozen
    pictures: Pictures = Pictures(),  # noqa: B008
    calibrate_on: Data | None = None,
    group: str | None = None,
    run: Run | None = None,
    tell: Tell = silent,
) -> Bundle:
    """Fit `defenses` to legitimate `data`, and calibrate them on a part that is held out.

    `victim` is a bundle, whose other defenses are kept, or a model that `adopt` takes, or None for
    `wrap`. `settings` are by defense name. `minutes` bounds the training: 8, unless `steps` is set.
    """
    deadline = time.monotonic() + 60 * (minutes or (math.inf if steps else MINUTES))
    source, run, settings = open_data(data), run or Run(), settings or {}
    bundle = _base(source, victim, defenses, columns, pictures, tell)
    kinds = [defense_class(n, bundle.schema.kind) for n in dict.fromkeys(defenses) if n != "none"]
    if stray := settings.keys() - {kind.name for kind in kinds}:
        raise FlowGuardError(
            f"There are settings for {', '.join(stray)}, which is not being fitted."
        )
    chosen = {kind: kind.configured({"fpr": fpr, **settings.get(kind.name, {})}) for kind in kinds}
    needed = max((needed_by(kind, chosen[kind].fpr) for kind in kinds), default=1)
    if isinstance(source, Dataset):
        source = source.thinned(MOST_BYTES // math.prod(bundle.schema.shape))
    traffic = Traffic.read(source, bundle)
    for kind in kinds:
        _check_applies(kind, bundle, traffic, negatives)
    if calibrate_on is None:
        traffic, held = _split(traffic, source, group, needed, fpr)
        if (
            group
            and isinstance(bundle.schema, RecordSchema)
            and bundle.sections.keys() <= set(defenses)
        ):
            # A category that only the held-out groups have must be as new as a later group's.
            bundle = replace(bundle, schema=bundle.schema.narrowed(traffic.queries.numpy()))
    elif group:
        raise FlowGuardError("Calibrate on another file or by group, not both.")
    elif (count := int(distinct(traffic.queries).sum())) < LEAST_FITTING:
        raise FlowGuardError(f"Fitting needs {LEAST_FITTING} distinct queries, not {count:,}.")
    bundle = replace(bundle, seen=marked_seen(bundle.seen, traffic.queries))
    if calibrate_on is not None:
        held = Traffic.read(calibrate_on, bundle).new_to(bundle.seen, needed, fpr)
    others = None if negatives is None else open_data(negatives).queries(bundle.schema)
    material = Material(bundle.schema, traffic.queries, others, bundle.victim, run, steps, deadline)
    fitted = [kind(chosen[kind], kind.fit(material, chosen[kind]), bundle.schema) for kind in kinds]
    bundle = calibrated(
        bundle, {each: each.settings.fpr for each in fitted}, held, run.progress, tell
    )
    if isinstance(source, Table) and calibrate_on is None and not group:
        tell(
            "Rows of one file resemble each other, so expect more flags on later traffic. "
            "Give --calibrate-on LATER or --group COLUMN, or run `calibrate` when you have some."
        )
    return bundle


def is_model(victim: str | os.PathLike[str]) -> bool:
    """Whether this names a user's own model, rather than a bundle."""
    return Path(victim).is_file() or bool(OWN.fullmatch(os.fspath(victim)))


def _base(
    source: Source,
    victim: Bundle | str | os.PathLike[str] | None,
    refitted: Sequence[str],
    columns: Columns,
    pictures: Pictures,
    tell: Tell,
) -> Bundle:
    """The bundle to add to, with the schema that this traffic and the user's word give it."""
    if victim is None:
        if isinstance(source, Dataset):
            told_schema(source, columns, tell)
            return Bundle(pictures.schema(source), None)
        return Bundle(told_schema(source, columns, tell), None)  # type: ignore[arg-type]
    if not isinstance(victim, Bundle) and is_model(victim):
        from flowguard.adoption.adopt import adopt

        victim = adopt(victim, source, columns=columns, pictures=pictures, tell=tell)
        pictures = Pictures()
    bundle = Bundle.of(victim)
    same = (
        isinstance(source, Dataset) and bool(pictures) and pictures.schema(source) == bundle.schema
    )
    if pictures and (bundle.victim_section or not same):
        raise FlowGuardError("A bundle already knows the size and scale of its images.")
    earlier = bundle.schema if isinstance(bundle.schema, RecordSchema) else None
    if isinstance(source, Table) != bool(earlier):
        raise FlowGuardError(f"The victim takes {'a table' if earlier else 'images'}.")
    if not (kept := bundle.sections.keys() - set(refitted)):
        return replace(bundle, schema=told_schema(source, columns, tell, earlier) or bundle.schema)
    if earlier and not columns.kinds.items() <= earlier.corrections.items():
        raise FlowGuardError(
            f"A corrected schema needs {', '.join(sorted(kept))} fitted again too."
        )
    return bundle


def _check_applies(
    kind: type[Defense], bundle: Bundle, traffic: Traffic, negatives: Data | None
) -> None:
    """Refuse now what would otherwise fail after the training."""
    if kind.needs_victim:
        (bundle.victim.trace if kind.needs_layers else bundle.victim.logits)(traffic.queries[:1])
    if kind.needs_negatives and negatives is None:
        raise FlowGuardError(f"{kind.name} needs --negatives: natural data of other things.")


def _split(
    traffic: Traffic, source: Source, group: str | None, needed: int, fpr: float
) -> tuple[Traffic, Traffic]:
    """What to fit on, and what to calibrate on."""
    count = int(distinct(traffic.queries).sum())
    if count < needed + LEAST_FITTING:
        raise FlowGuardError(
            f"A false-positive rate of {fpr} needs {needed + LEAST_FITTING:,} distinct queries "
            f"({needed:,} to calibrate and {LEAST_FITTING} to fit), and the data has {count:,}."
        )
    # The bare minimum gives a rate that is right on average but far off in any one case.
    wanted = max(needed, min(5 * needed, (count - LEAST_FITTING) // 3))
    if not group:
        held = held_out(traffic.queries, wanted)
        return traffic[~held], traffic[held]
    if not isinstance(source, Table):
        raise FlowGuardError("--group names a column, and images have none.")
    held = held_out_groups(traffic.queries, source.texts(group), wanted)
    if distinct(traffic.queries[~held]).sum() < LEAST_FITTING:
        raise FlowGuardError(
            f"{group!r} has too few groups to leave {LEAST_FITTING} rows to fit on."
        )
    fitting = traffic[~held]
    return fitting, traffic[held].new_to(marked_seen(None, fitting.queries), needed, fpr)
