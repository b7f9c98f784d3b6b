"""DATA, as commands and functions take it -> canonical tensors, a chunk at a time."""

import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flowguard.errors import FlowGuardError, RequestError
from flowguard.queries import cifar10
from flowguard.queries.images import ImageSchema, as_images

CHUNK = 256
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")

Data = str | os.PathLike[str] | np.ndarray
Skip = Callable[[FlowGuardError], None]


@dataclass(frozen=True)
class Chunk:
    """Canonical queries, with the row number or relative path of each."""

    ids: list[str]
    queries: Tensor


@dataclass(frozen=True)
class Dataset:
    """Images as an array (n, height, width, channels) or as files. `labels` index `classes`."""

    images: np.ndarray | list[Path]
    ids: Sequence[object]
    labels: np.ndarray | None = None
    classes: Sequence[str] = ()

    def chunks(self, schema: ImageSchema, skip: Skip | None = None) -> Iterator[Chunk]:
        """An unreadable file raises, or goes to `skip` if there is one."""
        for start in range(0, len(self.ids), CHUNK):
            ids = [str(name) for name in self.ids[start : start + CHUNK]]
            part = self.images[start : start + CHUNK]
            if isinstance(part, np.ndarray):
                yield Chunk(ids, torch.from_numpy(schema.from_array(part).copy()))
                continue
            decoded = {}
            for name, path in zip(ids, part, strict=True):
                try:
                    decoded[name] = schema.decode(path.read_bytes())
                except (RequestError, OSError) as error:
                    fault = FlowGuardError(f"{path}: {error}")
                    if skip is None:
                        raise fault from error
                    skip(fault)
            if decoded:
                yield Chunk(list(decoded), torch.from_numpy(np.stack(list(decoded.values()))))

    def queries(self, schema: ImageSchema) -> Tensor:
        """Every image, shape (n, *schema.shape)."""
        return torch.cat([chunk.queries for chunk in self.chunks(schema)]).contiguous()


def open_data(data: Data) -> Dataset:
    """An array, an image file or folder, an .npz or .npy, or CIFAR-10's binary folder or file."""
    if not isinstance(data, str | os.PathLike):
        images = as_images(np.asarray(data))
        return Dataset(images, range(len(images)))
    path = Path(data)
    suffix = path.suffix.lower()
    if not path.exists():
        raise FlowGuardError(f"There is no file or folder {path}.")
    if batches := cifar10.batch_files(path):
        images, labels, classes = cifar10.read_batches(batches)
        return Dataset(images, range(len(images)), labels, classes)
    if path.is_dir():
        return _open_folder(path)
    if suffix in (".npz", ".npy"):
        return _open_arrays(path)
    return Dataset([path], [path.name])


def _open_folder(folder: Path) -> Dataset:
    found = (
        Path(parent, name).relative_to(folder)
        for parent, _, names in os.walk(folder, followlinks=True)
        for name in names
        if name.lower().endswith(SUFFIXES)
    )
    files = sorted(file for file in found if not any(part.startswith(".") for part in file.parts))
    if not files:
        raise FlowGuardError(f"{folder} holds no PNG, JPEG or WebP file.")
    paths = [folder / file for file in files]
    if any(len(file.parts) == 1 for file in files):
        return Dataset(paths, files)
    classes, labels = np.unique([file.parts[0] for file in files], return_inverse=True)
    return Dataset(paths, files, labels, classes.tolist())


def _open_arrays(path: Path) -> Dataset:
    try:
        stored = np.load(path)
        arrays = {"x": stored} if isinstance(stored, np.ndarray) else dict(stored)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise FlowGuardError(f"{path} is damaged, or holds pickled objects.") from error
    key = next(iter(arrays)) if len(arrays) == 1 else "x"
    if key not in arrays:
        raise FlowGuardError(f"{path} needs its images in an array x; it holds {sorted(arrays)}.")
    try:
        images = as_images(arrays[key])
    except RequestError as error:
        raise FlowGuardError(f"{path}: {error}") from error
    if key == "y" or "y" not in arrays:
        return Dataset(images, range(len(images)))
    if arrays["y"].size != len(images):
        raise FlowGuardError(
            f"{path} has {len(images)} images, but y has shape {arrays['y'].shape}."
        )
    classes, labels = np.unique(arrays["y"].ravel(), return_inverse=True)
    return Dataset(images, range(len(images)), labels, [str(name) for name in classes])
