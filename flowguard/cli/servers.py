"""Commands that pack archives and put them in service."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from flowguard.cli import options, shapes

app = typer.Typer()
Name = Annotated[str | None, typer.Option(help="The model's name in URLs.")]
Batch = Annotated[int | None, typer.Option(min=1, help="Requests that a worker takes at once.")]
DELAY = "Milliseconds that TorchServe waits to fill a batch."
OWN = "A TorchServe of your own"


@app.command()
def pack(
    bundle: options.BundleName,
    defense: options.Defense = "flowguard",
    name: Name = None,
    on_flag: Annotated[
        str | None,
        typer.Option(help="reject (the default for images), monitor, label:NAME or decoy."),
    ] = None,
    benign: Annotated[
        list[str] | None,
        typer.Option(help="With label:NAME, replace only this class's answers. Repeat for more."),
    ] = None,
    out: options.Out = Path("model_store"),
    block: options.Block = None,
    workers: Annotated[int, typer.Option(min=1, help="They share the cores evenly.")] = 2,
    batch: Batch = None,
    batch_delay: Annotated[int, typer.Option(min=1, help=DELAY)] = 1,
    int8: Annotated[
        bool, typer.Option("--int8/--float", help="int8 is used only if it changed no label.")
    ] = True,
) -> None:
    """Write a TorchServe archive with one defense, and print its path."""
    from flowguard.archiver.pack import pack

    print(
        pack(
            bundle,
            defense,
            name=Path(bundle).resolve().name if name is None else name,
            on_flag=on_flag,
            benign=benign or (),
            out=out,
            workers=workers,
            batch=batch,
            delay=batch_delay,
            int8=int8,
            settings=options.given(block=block),
        )
    )


@app.command()
def wrap(
    archive: Path,
    bundle: options.BundleName,
    defense: options.Defense = "flowguard",
    name: Name = None,
    on_flag: Annotated[str, typer.Option(help="reject, or monitor to answer and log.")] = "reject",
    out: options.Out = Path("model_store"),
    workers: Annotated[int | None, typer.Option(min=1, help="They share the cores evenly.")] = None,
    batch: Batch = None,
    batch_delay: Annotated[int | None, typer.Option(min=1, help=DELAY)] = None,
    mean: shapes.Mean = None,
    std: shapes.Std = None,
) -> None:
    """Guard your own image .mar, and print the new archive's path. Its settings are kept.

    The handler's preprocessing is measured as it loads, and must match the bundle's.
    If it takes no PNG body, or prepares images in its own way, give --mean and --std,
    and fit on an .npy of the pixels that it makes.
    """
    from flowguard.archiver.wrap import PROBABILITIES, wrap

    print(
        wrap(
            archive,
            bundle,
            defense,
            name=name,
            on_flag=on_flag,
            out=out,
            workers=workers,
            batch=batch,
            delay=batch_delay,
            mean=shapes.numbers(mean),
            std=shapes.numbers(std),
        )
    )
    print(PROBABILITIES, file=sys.stderr)


@app.command()
def serve(
    archives: Annotated[list[Path] | None, typer.Argument(metavar="ARCHIVE...")] = None,
    port: Annotated[int, typer.Option(min=1, max=65531, help="The first of five ports.")] = 8080,
    workdir: options.WorkdirPath = options.WORKDIR,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Forget what was swapped in before a restart.")
    ] = False,
    behind_gateway: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Answer on this private address, with no tokens."),
    ] = None,
) -> None:
    """Run TorchServe with these archives, or what was swapped in for them, until Ctrl-C."""
    from flowguard.archiver import server
    from flowguard.errors import FlowGuardError

    serving = server.serve(archives or (), workdir, port, fresh=fresh, gateway=behind_gateway)
    with serving as running, suppress(KeyboardInterrupt):
        for archive in running.archives:
            print(f"Serving {running.url(archive.model)} behind {archive.defense or 'no guard'}")
        tokens = "off" if behind_gateway else f"in {running.workdir.key_file}"
        print(f"Tokens are {tokens}. Ctrl-C stops the server.", flush=True)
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
    management_url: Annotated[
        str | None, typer.Option(help="Such as http://127.0.0.1:8081.", rich_help_panel=OWN)
    ] = None,
    token_file: Annotated[
        Path | None, typer.Option(help="Its key_file.json.", rich_help_panel=OWN)
    ] = None,
    model_store: Annotated[
        Path | None, typer.Option(help="Its model store, as mounted here.", rich_help_panel=OWN)
    ] = None,
) -> None:
    """Register an archive, or replace the model of that name without losing a request."""
    from flowguard.archiver.swap import Site, swap
    from flowguard.archiver.workdir import copy_in

    if (management_url or token_file or model_store) and not (management_url and model_store):
        raise typer.BadParameter("A server of your own needs --management-url and --model-store.")
    site = (
        Site.at(management_url, model_store, token_file) if management_url and model_store else None
    )
    served = swap(archive, site or workdir, yes=yes, deadline=deadline)
    print(f"{served.model} is now version {served.version}, behind {served.defense or 'no guard'}.")
    if site:
        file = copy_in(site.models, served.model, served.version).name
        print(f"Name {file} in TorchServe's start-up settings, or a restart undoes this.")
