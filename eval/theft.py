"""Attacks run live against the server: how good a clone each gets, and what it sent."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowguard.attacks import attack_class
from flowguard.attacks.heist import agreement, steal
from flowguard.defenses import defense_class
from flowguard.eval.lab import UNGUARDED, Lab
from flowguard.eval.scenario import Variant
from flowguard.files import replacing


def theft_curves(lab: Lab) -> list[dict[str, Any]]:
    """Each attack as one client, unguarded and under each variant."""
    scenario = lab.scenario
    return [
        {"attack": attack, "variant": name, "seed": seed, "curve": json.loads(curve.read_bytes())}
        for name, variant in ({"unguarded": UNGUARDED} | scenario.variants).items()
        for attack in scenario.budgets
        if variant.meets(attack) and (variant != UNGUARDED or _in_full(lab, attack))
        for seed in scenario.seeds
        for curve in [_finished_run(lab, attack, seed, name, variant).with_suffix(".json")]
    ]


def _in_full(lab: Lab, attack: str) -> bool:
    return lab.scenario.unguarded is None or attack in lab.scenario.unguarded


def recorded_stream(lab: Lab, attack: str, seed: int) -> np.ndarray:
    """Every query of the unguarded run, in order; mapped from disk."""
    schema, plan = lab.bundle.schema, lab.scenario.detection
    stop = None if _in_full(lab, attack) or not plan else plan.queries
    path = _finished_run(lab, attack, seed, "unguarded", UNGUARDED, stop).with_suffix(".stream")
    dtype = torch.empty(0, dtype=schema.dtype).numpy().dtype
    return np.memmap(path, dtype, "r").reshape(-1, *schema.shape)


def _finished_run(
    lab: Lab, name: str, seed: int, title: str, variant: Variant, stop: int | None = None
) -> Path:
    scenario, kind, stop = lab.scenario, attack_class(name), stop or variant.stop
    budget, tests = scenario.budgets[name], lab.traffic.queries[: scenario.benign]
    truth = None if lab.traffic.truth is None else lab.traffic.truth[: scenario.benign]
    inputs = (name, scenario.preset, seed, budget, stop, lab.fingerprint(variant), tests)
    known = [lab.bundle.sections["flowguard"].sha256] if kind.needs == "weights" else []
    path = lab.path("run", *inputs, *known)
    if path.with_suffix(".json").exists():
        return path
    bare = lab.cached(
        lab.path("labels", tests), lambda: {"labels": lab.endpoint(UNGUARDED).labels(tests).numpy()}
    )
    endpoint, stream = lab.endpoint(variant), path.with_suffix(".stream")
    identified = defense_class(variant.defense, lab.bundle.schema.kind).needs_identity
    client = lab.new_clients(variant, 1) if identified else []

    def oracle(queries: Tensor) -> Tensor:
        if variant != UNGUARDED:
            return endpoint.labels(queries, client * len(queries))
        with stream.open("ab") as file:
            # A resumed run goes back to its checkpoint, and so does its record.
            file.truncate(attack.spent * queries[0].nbytes)
            file.write(queries.numpy().tobytes())
        return endpoint.labels(queries)

    attack = kind(
        oracle,
        lab.bundle.schema,
        len(lab.bundle.classes),
        budget,
        scenario.preset,
        replace(lab.run, seed=seed),
        lab.knowledge(kind.needs),
    )
    curve = steal(
        attack,
        path.with_suffix(".checkpoint"),
        lambda thief: agreement(
            thief, tests, fidelity=torch.from_numpy(bare["labels"]), accuracy=truth
        ),
        stop=stop,
        title=f"{name}, seed {seed}, {title}",
    )
    with replacing(path.with_suffix(".json")) as draft:
        draft.write_text(json.dumps(curve))
    path.with_suffix(".checkpoint").unlink()
    return path
