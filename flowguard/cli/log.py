"""The command that reads the decision log."""

import json
from collections import Counter, defaultdict
from typing import Annotated

import typer

from flowguard.cli import options
from flowguard.cli.table import write_csv

app = typer.Typer()


@app.command()
def log(
    request_id: Annotated[str | None, typer.Argument(help="A response's x-request-id.")] = None,
    workdir: options.WorkdirPath = options.WORKDIR,
) -> None:
    """Summarise the decision log as CSV, or print one request's decisions."""
    from flowguard.archiver.workdir import Workdir
    from flowguard.errors import FlowGuardError
    from flowguard.serving.decision_log import read_log

    path = Workdir(workdir).settings().log
    if request_id is not None:
        lines = [json.dumps(record) for record in read_log(path) if record["request"] == request_id]
        if not lines:
            raise FlowGuardError(f"{path} holds no request {request_id!r}.")
        print(*lines, sep="\n")
        return
    counts: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for record in read_log(path):
        outcome = "errors" if "error" in record else "flagged" if record["flagged"] else "passed"
        counts[record["model"], record["version"], record["defense"], record["policy"]][
            outcome
        ] += 1
    outcomes = ("passed", "flagged", "errors")
    rows = ((*source, *(count[name] for name in outcomes)) for source, count in counts.items())
    write_csv(("model", "version", "defense", "policy", *outcomes), rows)
