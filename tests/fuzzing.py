"""Seeded, damaged request bodies."""

import json
import random

from PIL import Image
from support import b64, encoded, npy

TYPES = ("application/octet-stream", "application/json", "text/csv", "image/png", "text/plain")
ODD = (
    None,
    True,
    -1,
    1e308,
    float("nan"),
    10**400,
    "",
    "=",
    "\ud800",
    "\x00",
    [],
    {},
    [[[[1]]]],
    "a" * 5000,
)


def image_bodies(image):
    picture = Image.fromarray(image)
    files = [encoded(image, kind) for kind in ("PNG", "JPEG", "WEBP", "GIF")]
    files += [
        encoded(picture.convert("P")),
        encoded(picture.convert("CMYK"), "JPEG"),
        npy(image[None]),
    ]
    return [*files, {"image": b64(image)}, {"instances": [b64(image), image[:2, :2].tolist()]}]


def record_bodies(frame):
    records = json.loads(frame.to_json(orient="records"))
    tables = [frame.to_csv(index=False, sep=sep).encode() for sep in ",;"]
    return [*tables, records[0], records, {"instances": records}]


def fuzzed(bodies, count, seed):
    """Pairs of a body and its content type."""
    rng = random.Random(seed)
    for _ in range(count):
        body = rng.choice(bodies)
        if isinstance(body, bytes):
            yield _damaged(body, rng), rng.choice(TYPES)
        elif rng.random() < 0.02:
            yield (
                b"[" * rng.choice([100, 900, 5000]) + b"]" * rng.choice([100, 900, 5000]),
                TYPES[1],
            )
        else:
            text = json.dumps(_changed(body, rng)).encode()
            yield _damaged(text, rng) if rng.random() < 0.3 else text, rng.choice(TYPES[:2])


def _damaged(body, rng):
    data = bytearray(body)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(min(len(data) + 1, rng.choice([100, 10**6])))
        pieces = (b"", rng.randbytes(rng.choice([1, 4])), b"\xff" * 4, b'"', b"\n", data[:at][-40:])
        data[at : at + rng.choice([0, 1, 4, 10**6])] = rng.choice(pieces)
    return bytes(data) or b" "


def _changed(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(ODD)
    key, copy = (
        rng.choice(list(value) if isinstance(value, dict) else range(len(value))),
        value.copy(),
    )
    copy[key] = _changed(value[key], rng)
    return copy
