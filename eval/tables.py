"""results.json -> tables of text, for the report and for the docs.

`python -m flowguard.eval.tables RESULTS PAGE` rewrites each block of a Markdown page that lies
between `<!-- table SCENARIO KEY -->` and `<!-- end -->`.
"""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flowguard.eval.paper import TABLE_1

METRICS = {
    "tpr": "TPR",
    "fpr": "FPR",
    "precision": "Precision",
    "f1": "F1",
    "macro_f1": "Macro-F1",
    "roc_auc": "ROC-AUC",
}
BLOCK = re.compile(r"(<!-- table (\S+) (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)

Result = dict[str, Any]


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def tables(result: Result) -> dict[str, Table]:
    """One scenario's tables, by key."""
    found = {}
    if result["detection"]:
        if any(variant["paper_rate"] for variant in result["scenario"]["variants"].values()):
            found["paper"] = _beside_the_paper(result)
        found |= {f"{rate:g}": _at_rate(result, rate) for rate in result["scenario"]["rates"]}
        if len(result["scenario"]["detection"]["clients"]) > 1:
            found["identities"] = _identities(result)
        else:
            found = {"tpr": _grid(result, "tpr"), "auc": _grid(result, "roc_auc")} | found
        if result["scenario"]["detection"]["latency"]:
            found["latency"] = _latency(result)
    if result.get("honest"):
        found["honest"] = _shares("Honest queries flagged", result["honest"])
    if result.get("later"):
        found["later"] = _shares("The later file", result["later"])
    if result["theft"]:
        wide = len(result["scenario"]["budgets"]) > 2
        found["theft"] = _theft_grid(result) if wide else _theft(result)
    return found


def filled(page: str, results: Result) -> str:
    def block(match: re.Match[str]) -> str:
        return match[1] + tables(results["scenarios"][match[2]])[match[3]].markdown() + match[4]

    return BLOCK.sub(block, page)


def _figure(value: dict[str, float] | None, digits: int = 3) -> str:
    if value is None:
        return "none"
    mean, low, high = (
        f"{value.get(key, value['mean']):.{digits}f}" for key in ("mean", "low", "high")
    )
    return mean if low == high else f"{mean} [{low}, {high}]"


def _where(cell: Result) -> list[str]:
    return [f"{cell['clients']:,}" if cell["clients"] else "any", cell["attack"], cell["variant"]]


def _whole_streams(result: Result) -> list[Result]:
    cells = [cell for cell in result["detection"]["cells"] if cell["phase"] == "all"]
    attacks = list(result["scenario"]["budgets"])
    return sorted(cells, key=lambda cell: (attacks.index(cell["attack"]), cell["clients"] or 0))


def _beside_the_paper(result: Result) -> Table:
    rows = []
    for cell in _whole_streams(result):
        if cell["rate"] == result["scenario"]["variants"][cell["variant"]]["paper_rate"]:
            if published := TABLE_1.get((cell["clients"], cell["attack"], cell["variant"])):
                rows.append([*_where(cell), "paper", *(f"{value:.3f}" for value in published)])
            rows.append([*_where(cell), "measured", *(_figure(cell[key]) for key in METRICS)])
    header = ["Clients", "Attack", "Defense", "Source", *METRICS.values()]
    return Table("At the paper's false-positive rates", header, rows)


def _at_rate(result: Result, rate: float) -> Table:
    phases = [phase for phase in result["scenario"]["detection"]["phases"] if phase != "all"]
    tpr = {
        (*_where(c), c["phase"]): c["tpr"]
        for c in result["detection"]["cells"]
        if c["rate"] == rate
    }
    rows = [
        [
            *_where(cell),
            *(_figure(tpr[*_where(cell), phase]) for phase in phases),
            *(_figure(cell[key], 4 if key in ("fpr", "roc_auc") else 3) for key in METRICS),
            _figure(cell["first_alarm"], 0),
        ]
        for cell in _whole_streams(result)
        if cell["rate"] == rate
    ]
    by_phase = [f"TPR {phase}" for phase in phases]
    header = ["Clients", "Attack", "Defense", *by_phase, *METRICS.values(), "First alarm"]
    return Table(f"At a requested false-positive rate of {100 * rate:g}%", header, rows)


def _grid(result: Result, metric: str) -> Table:
    """One metric at the first rate: a row for each attack, a column for each defense."""
    rate, names = result["scenario"]["rates"][0], list(result["detection"]["variants"])
    cells = {(c["attack"], c["variant"]): c for c in _whole_streams(result) if c["rate"] == rate}
    attacks = list(result["scenario"]["budgets"])
    rows = [[attack, *(_figure(cells[attack, n][metric]) for n in names)] for attack in attacks]
    if metric == "tpr":
        rows.append(["honest (FPR)", *(_figure(cells[attacks[0], n]["fpr"], 4) for n in names)])
    return Table(f"{METRICS[metric]} at a rate of {100 * rate:g}%", ["Attack", *names], rows)


def _shares(title: str, columns: dict[str, dict[str, float]]) -> Table:
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [
        [name, *(f"{each[name]:.2%}" if name in each else "" for each in columns.values())]
        for name in names
    ]
    return Table(title, ["", *columns], rows)


def _theft_grid(result: Result) -> Table:
    ends: dict[tuple[str, str], dict[str, Result]] = {}
    for run in result["theft"]:
        ends.setdefault((run["attack"], str(run["seed"])), {})[run["variant"]] = run["curve"][-1]
    names = list(dict.fromkeys(run["variant"] for run in result["theft"]))
    key = "balanced" if result.get("later") else "fidelity"

    def cell(end: Result) -> str:
        answered = f" ({end['answered']:,} answered)" * (end["answered"] < end["queries"])
        return f"{end[key]:.3f}{answered}" if key in end else ""

    order = list(result["scenario"]["budgets"])
    rows = [
        [attack, seed, f"{max(end['queries'] for end in each.values()):,}"]
        + [cell(each[name]) if name in each else "" for name in names]
        for (attack, seed), each in sorted(ends.items(), key=lambda item: order.index(item[0][0]))
    ]
    title = "The clone's balanced fidelity" if key == "balanced" else "The clone's fidelity"
    return Table(title, ["Attack", "Seed", "Queries", *names], rows)


def _latency(result: Result) -> Table:
    plan, variants = result["scenario"]["detection"], result["detection"]["variants"]
    streams = ["benign", *result["scenario"]["budgets"]]
    rows = [
        [name, *("{:.1f} / {:.1f}".format(*each["latency_ms"][stream]) for stream in streams)]
        for name, each in variants.items()
    ]
    title = (
        f"Latency of a request (queries: up to {plan['batch']}; connections: {plan['connections']})"
    )
    return Table(title, ["Defense", *(f"{stream}, p50 / p99 ms" for stream in streams)], rows)


def _identities(result: Result) -> Table:
    variants = result["detection"]["variants"].items()
    changed = ((name, each["verdicts_changed_by_clients"]) for name, each in variants)
    rows = [[name, f"{count:,}"] for name, count in changed if count is not None]
    return Table("What more identities change", ["Defense", "Most verdicts changed"], rows)


def _theft(result: Result) -> Table:
    rows = []
    for run in sorted(result["theft"], key=lambda run: run["attack"]):
        end = run["curve"][-1]
        same = (
            min(other["curve"], key=lambda point: abs(point["queries"] - end["queries"]))
            for other in result["theft"]
            if (other["attack"], other["seed"], other["variant"])
            == (run["attack"], run["seed"], "unguarded")
        )
        counts = (f"{end[key]:,}" for key in ("queries", "answered"))
        shares = (end.get("accuracy"), end.get("fidelity"), next(same, Result()).get("fidelity"))
        cells = ("unknown" if share is None else f"{share:.3f}" for share in shares)
        rows.append([run["attack"], run["variant"], str(run["seed"]), *counts, *cells])
    header = ["Attack", "Defense", "Seed", "Queries", "Answered", "Accuracy", "Fidelity"]
    return Table("The clone at the end of each run", [*header, "Unguarded fidelity by then"], rows)


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    target.write_text(filled(target.read_text("utf-8"), json.loads(source.read_bytes())), "utf-8")
