import pytest

from flowguard import Guard
from flowguard.archiver.pack import pack


@pytest.fixture(scope="session", autouse=True)
def with_java(java):
    """Every test here runs a real TorchServe."""


@pytest.fixture(scope="session")
def archive(bundle, folder):
    def packed(defense="flowguard", name="m", workers=1, **options):
        return pack(bundle, defense, name=name, workers=workers, out=folder / "archives", **options)

    return packed


@pytest.fixture(scope="session")
def accepted(bundle, honest):
    """Images that every per-query defense passes, with their answers."""
    images = honest[:60]
    verdicts = [
        Guard(bundle, name).check(images) for name in ("flowguard", "flowguard-ode", "fdinet")
    ]
    return [
        (image, {"label": each[0].label, "index": each[0].index})
        for image, *each in zip(images, *verdicts, strict=True)
        if not any(decision.flagged for decision in each)
    ]
