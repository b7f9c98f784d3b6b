"""Make a stock victim, for users who have none."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from flowguard.bundle import Bundle
from flowguard.errors import FlowGuardError
from flowguard.holdout import held_out, marked_seen
from flowguard.policy import listed
from flowguard.progress import Tell, silent
from flowguard.queries.datasets import Data, Dataset, open_data
from flowguard.queries.images import ImageSchema
from flowguard.queries.inference import Columns, told_schema
from flowguard.queries.records import RecordSchema
from flowguard.queries.sources import Schema
from flowguard.training import Run
from flowguard.victims.stock import VictimSettings, stored
from flowguard.victims.training import train_mlp, train_vgg

BINARY = ("benign", "attack")
MOST_CLASSES = 10_000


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
    columns: Columns = Columns(),  # noqa: B008 - frozen
    benign: Sequence[str] = (),
    run: Run | None = None,
    tell: Tell = silent,
) -> Trained:
    """Train a VGG16-BN on images or an MLP on records, less the tenth that `fit` calibrates on.

    With `benign`, those classes become one, "benign", and all others "attack".
    """
    source, run = open_data(data), run or Run()
    schema: Schema | None = told_schema(source, columns, tell)
    if isinstance(source, Dataset):
        rows, sides, planes = (
            (32, 32, 3) if isinstance(source.images, list) else source.images.shape[1:]
        )
        schema = ImageSchema(
            channels=1 if planes == 1 else 3, height=size or rows, width=size or sides
        )
    assert schema is not None
    classes, labels = _classes(source.truth(schema), getattr(source, "classes", ()), benign)
    queries = source.queries(schema)
    held = held_out(queries, at_least=1)
    if (~held).sum() < 2:
        raise FlowGuardError("Training needs at least three distinct queries.")
    x, y = queries[~held], labels[~held]
    if isinstance(schema, RecordSchema):
        settings = VictimSettings(architecture="mlp", width=width, classes=classes, records=schema)
        section = stored(
            train_mlp(x, y, schema, len(classes), run, epochs=epochs, width=width), settings
        )
    else:
        network = train_vgg(x, y, len(classes), run, epochs=epochs, width=width, flip=flip)
        section = stored(network, VictimSettings(width=width, classes=classes))
    bundle = Bundle(schema, section, seen=marked_seen(None, x))
    answers = torch.cat(
        [bundle.victim.logits(p).argmax(1) for p in queries[held].split(schema.batch)]
    )
    return Trained(bundle, (answers == labels[held]).float().mean().item())


def _classes(
    truth: np.ndarray | None, order: Sequence[str], benign: Sequence[str]
) -> tuple[tuple[str, ...], Tensor]:
    names = tuple(order or sorted(set(() if truth is None else truth)))
    if truth is None or not 2 <= len(names) <= MOST_CLASSES:
        raise FlowGuardError(
            f"Training needs labels of two to {MOST_CLASSES:,} classes: a table with --label "
            "COLUMN, a folder with every image in a subfolder named for its class, or an .npz "
            "with arrays x and y."
        )
    if "" in names:
        raise FlowGuardError(
            f"Row {list(truth).index('')} has no label. Give it one, or remove it."
        )
    if not set(benign) < set(names):
        raise FlowGuardError(f"--benign names some, and not all, of {listed(names)}.")
    places = {name: int(name not in benign) if benign else n for n, name in enumerate(names)}
    return BINARY if benign else names, torch.tensor([places[name] for name in truth])
