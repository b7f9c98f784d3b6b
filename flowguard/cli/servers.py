"""Commands that pack archives and put them in service."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from flowguard.cli import options

app = typer.Typer()


@app.command()
def pack(
    bundle: options.BundleName,
    defense: options.Defense = "flowguard",
    name: Annotated[
        str | None, typer.Option(help="The model's name. Default: the bundle's.")
    ] = None,
    on_flag: Annotated[str, typer.Option(help="reject, or monitor to answer and log.")] = "reject",
    out: options.Out = Path("model_store"),
    block: options.Block = None,
    workers: Annotated[int, typer.Option(min=1, help="They share the cores evenly.")] = 2,
) -> None:
    """Write a TorchServe archive with one defense, and print its path."""
    from flowguard.archiver.pack import pack

    print(
        pack(
            bundle,
            defense,
            name=Path(bundle).resolve().name if name is None else name,
            on_flag=on_flag,
            out=out,
            workers=workers,
            settings=options.given(block=block),
        )
    )


@app.command()
def serve(
    archives: Annotated[list[Path], typer.Argument(metavar="ARCHIVE...")],
    port: Annotated[int, typer.Option(min=1, max=65531, help="The first of five ports.")] = 8080,
    workdir: options.WorkdirPath = options.WORKDIR,
) -> None:
    """Run TorchServe on loopback with these archives, until Ctrl-C."""
    from flowguard.archiver import server
    from flowguard.archiver.archive import Archive
    from flowguard.errors import FlowGuardError

    with server.serve(archives, workdir, port) as running, suppress(KeyboardInterrupt):
        for archive in map(Archive.open, archives):
            print(f"Serving {running.url(archive.model)} behind {archive.defense or 'no guard'}")
        print(f"Tokens are in {running.workdir.key_file}. Ctrl-C stops the server.", flush=True)
        running.process.wait()
        raise FlowGuardError(f"TorchServe stopped by itself. See {running.workdir.server_log}.")


@app.command()
def swap(
    archive: Path,
    workdir: options.WorkdirPath = options.WORKDIR,
    yes: Annotated[
        bool, typer.Option("--yes", help="Allow no guard, or locking out clients without keys.")
    ] = False,
    deadline: Annotated[
        float,
        typer.Option(min=0, help="Seconds for the new version to start, and the old to finish."),
    ] = 120,
) -> None:
    """Register an archive, or replace the model of that name without losing a request."""
    from flowguard.archiver.swap import swap

    served = swap(archive, workdir, yes=yes, deadline=deadline)
    print(f"{served.model} is now version {served.version}, behind {served.defense or 'no guard'}.")
