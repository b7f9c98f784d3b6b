"""Commands that make and use bundles."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flowguard.cli import options
from flowguard.cli.table import write_csv

if TYPE_CHECKING:
    from flowguard.bundle import Bundle

app = typer.Typer()


@app.command()
def download(
    out: options.Out = Path("data"),
    url: Annotated[str | None, typer.Option(help="A mirror of the same file.")] = None,
) -> None:
    """Fetch CIFAR-10 from its publisher, check it, and print its folder."""
    from flowguard.download import URL, download_cifar10

    print(download_cifar10(out, url or URL, progress=True))


@app.command()
def train(
    data: options.Data,
    out: options.Out,
    epochs: Annotated[int, typer.Option(min=1)] = 14,
    width: Annotated[float, typer.Option(min=0.01, max=4, help="Scales every layer.")] = 1.0,
    size: Annotated[
        int | None, typer.Option(min=4, help="Side in pixels. Default: an array's own, or 32.")
    ] = None,
    flip: Annotated[bool, typer.Option(help="Learn from mirror images too.")] = True,
    seed: options.Seed = 0,
    device: options.Device = None,
    checkpoints: options.Checkpoints = None,
) -> None:
    """Train a VGG16-BN victim on labelled images. Run it again to resume."""
    from flowguard import fitting
    from flowguard.bundle import existing_bundle

    existing_bundle(out, None)
    with _checkpoints(checkpoints, out) as folder:
        run = options.run_of(seed, device, folder)
        trained = fitting.train(data, epochs=epochs, width=width, size=size, flip=flip, run=run)
        trained.bundle.save(out)
    print(f"Wrote {out}. Accuracy on the held-out tenth: {trained.accuracy:.2%}.")


@app.command()
def fit(
    data: options.Data,
    victim: Annotated[
        str, typer.Option(help="What `train` wrote, or any bundle, such as cifar10.")
    ],
    out: options.Out,
    fpr: options.Fpr = 0.01,
    defense: options.Defenses = None,
    negatives: Annotated[
        Path | None, typer.Option(help="For fdinet: natural images of other things, as DATA.")
    ] = None,
    setting: Annotated[
        list[str] | None, typer.Option("--set", help="DEFENSE.KEY=VALUE, as in prada.warm_up=30.")
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, help="The flow's. Default: one for two images, up to 20,000."),
    ] = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    checkpoints: options.Checkpoints = None,
) -> None:
    """Fit defenses to legitimate traffic (by default, flowguard), or add them to OUT."""
    from flowguard import fitting
    from flowguard.bundle import Bundle, existing_bundle

    settings: dict[str, dict[str, str]] = {}
    for text in setting or ():
        target, _, value = text.partition("=")
        name, _, key = target.partition(".")
        if not (key and value):
            raise typer.BadParameter(f"--set takes DEFENSE.KEY=VALUE, not {text!r}.")
        settings.setdefault(name, {})[key] = value
    source = Bundle.load(victim)
    base = existing_bundle(out, source.victim_section) or replace(source, sections={})
    defenses = defense or ["flowguard"]
    with _checkpoints(checkpoints, out) as folder:
        bundle = fitting.fit(
            data,
            base,
            defenses=defenses,
            fpr=fpr,
            negatives=negatives,
            settings=settings,
            steps=steps,
            run=options.run_of(seed, device, folder),
        )
        _save(bundle, out, defenses)


@app.command()
def calibrate(
    bundle: options.BundleName,
    data: options.Data,
    out: options.Out,
    fpr: options.Fpr = 0.01,
    defense: options.Defenses = None,
) -> None:
    """Set the thresholds anew from legitimate traffic. Images used in fitting are left out."""
    from flowguard import fitting
    from flowguard.bundle import Bundle, existing_bundle
    from flowguard.errors import FlowGuardError

    source = Bundle.load(bundle)
    old = existing_bundle(out, source.victim_section)
    if old and (lost := old.sections.keys() - source.sections.keys()):
        raise FlowGuardError(
            f"{out} holds {', '.join(lost)}, which would be lost. Name a new folder."
        )
    calibrated = fitting.calibrate(source, data, fpr=fpr, defenses=defense, progress=True)
    _save(calibrated, out, defense or list(calibrated.sections))


@app.command()
def score(
    bundle: options.BundleName,
    data: options.Data,
    defense: options.Defense = "flowguard",
    block: options.Block = None,
) -> None:
    """Print a CSV row for each image. For prada and fdinet, the images are one client's stream."""
    from flowguard.guard import Guard
    from flowguard.queries.datasets import open_data

    guard = Guard(bundle, defense, "monitor", settings=options.given(block=block))
    dataset, faults = open_data(data), list[Exception]()
    rows = (
        (name, decision.label, decision.score, decision.p_value, decision.flagged)
        for chunk in dataset.chunks(guard.schema, skip=faults.append)
        for name, decision in zip(chunk.ids, guard.decide(chunk.queries), strict=True)
    )
    write_csv(("id", "label", "score", "p_value", "flagged"), rows)
    if faults:
        sys.exit("\n".join(f"error: {fault}" for fault in faults))


@contextmanager
def _checkpoints(chosen: Path | None, out: Path) -> Iterator[Path]:
    folder = chosen or Path(f"{out.resolve()}.checkpoints")
    yield folder
    if chosen is None:
        for path in folder.glob("*.checkpoint"):
            path.unlink()
        with suppress(OSError):
            folder.rmdir()


def _save(bundle: "Bundle", out: Path, defenses: list[str]) -> None:
    bundle.save(out)
    rates = (
        f"{name} at a false-positive rate of {section.settings['fpr']:g}"
        for name, section in bundle.sections.items()
        if name in defenses
    )
    print(f"Wrote {out}: {'; '.join(rates) or 'no defense'}.")
