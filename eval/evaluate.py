"""Run a scenario, and add it to a folder's results.json and report.html."""

import json
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from flowguard.archiver.server import find_java
from flowguard.bundle import Bundle
from flowguard.errors import FlowGuardError
from flowguard.eval.detection import detection_results
from flowguard.eval.lab import Lab
from flowguard.eval.report import render_report
from flowguard.eval.scenario import load_scenario
from flowguard.eval.theft import theft_curves
from flowguard.eval.traffic import open_traffic
from flowguard.files import replacing
from flowguard.training import Run

FORMAT = 1


def evaluate(
    scenario: str,
    bundle: Bundle | str | os.PathLike[str],
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    run: Run | None = None,
) -> dict[str, Any]:
    """Return this scenario's results. Finished work is kept in `out`/work, so a rerun resumes."""
    find_java()
    (name, plan), bundle, out = load_scenario(scenario), Bundle.of(bundle), Path(out)
    _earlier(out)
    traffic = open_traffic(Path(data), bundle, any(each.fit for each in plan.variants.values()))
    if not len(traffic.queries):
        raise FlowGuardError(f"{data} leaves no image to test on.")
    plan = plan.model_copy(update={"benign": min(plan.benign, len(traffic.queries))})
    with Lab(plan, bundle, traffic, out / "work", run or Run()) as lab:
        # A missing defense or a rate out of reach should stop the run before its long part.
        for variant in plan.variants.values():
            for rate in filter(None, [*plan.rates, variant.paper_rate]):
                lab.bundle_for(variant).defense(variant.defense, **variant.serve | {"fpr": rate})
        found = {
            "scenario": plan.model_dump(mode="json"),
            "victim": bundle.victim_section.sha256[:12],
            "software": f"FlowGuard {version('torchserve-flowguard')}, torch {torch.__version__}",
            "machine": f"{platform.machine()}, {os.cpu_count()} cores, attacks on {lab.run.device}",
            "detection": plan.detection and detection_results(lab, plan.detection),
            "theft": theft_curves(lab) if plan.theft else None,
        }
    results = {"format": FORMAT, "scenarios": _earlier(out) | {name: found}}
    for file, text in (
        ("results.json", json.dumps(results)),
        ("report.html", render_report(results)),
    ):
        with replacing(out / file) as draft:
            draft.write_text(text + "\n", "utf-8")
    return found


def _earlier(out: Path) -> dict[str, Any]:
    path = out / "results.json"
    if not path.exists():
        return {}
    try:
        results = json.loads(path.read_bytes())
        if results["format"] == FORMAT:
            return dict(results["scenarios"])
    except (ValueError, KeyError, TypeError):
        pass
    raise FlowGuardError(f"{path} is not a results file of this FlowGuard. Name another --out.")
