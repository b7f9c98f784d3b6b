"""The body of a request -> its queries, each one canonical or the reason why not."""

import base64
import io
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from flowguard.errors import RequestError, TooLargeError
from flowguard.queries.arrays import read_header
from flowguard.queries.images import ImageSchema, PixelBudget, as_images
from flowguard.queries.record_bodies import from_csv, from_objects
from flowguard.queries.sources import Schema

MAX_QUERIES = 1024
IMAGE_KEYS = ("image", "b64", "data")

Query = np.ndarray | RequestError


@dataclass(frozen=True)
class Body:
    """`many` tells a list of one query from a lone query: their answers differ in form."""

    queries: list[Query]
    many: bool


def read_body(fields: Mapping[str, object], schema: Schema) -> Body:
    """Decode a raw body (one field) or a form (one field a part)."""
    if len(fields) > 1:
        return _many(list(fields.values()), schema)
    value = next(iter(fields.values()), None)
    if isinstance(value, str):
        value = value.encode(errors="replace")
    if isinstance(value, bytes | bytearray):
        if value.startswith(np.lib.format.MAGIC_PREFIX) and isinstance(schema, ImageSchema):
            return Body(list(schema.from_array(_read_npy(bytes(value)))), many=True)
        if value[:64].lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")):
            value = _read_json(value)
    if value is None or value in (b"", {}):
        raw = "an image" if isinstance(schema, ImageSchema) else "CSV"
        raise RequestError(
            f"The body is empty, or its Content-Type header is missing. Send {raw} with "
            "Content-Type: application/octet-stream, or JSON with Content-Type: application/json."
        )
    if isinstance(value, dict) and "instances" in value:
        return _many(value["instances"], schema)
    if isinstance(schema, ImageSchema):
        return Body([_one(value, schema, PixelBudget())], many=False)
    if isinstance(value, list):
        return _many(value, schema)
    if isinstance(value, bytes | bytearray):
        records = from_csv(bytes(value), schema)
        return Body(records, many=len(records) > 1)
    return Body(from_objects([value], schema), many=False)


def _many(instances: object, schema: Schema) -> Body:
    if not isinstance(instances, list) or not instances:
        raise RequestError('"instances" must be a list of one or more queries.')
    if not isinstance(schema, ImageSchema):
        return Body(from_objects(instances, schema), many=True)
    _limit(len(instances))
    budget = PixelBudget()
    return Body([_one(instance, schema, budget) for instance in instances], many=True)


def _one(value: object, schema: ImageSchema, budget: PixelBudget) -> Query:
    try:
        while isinstance(value, dict):
            keys = [key for key in IMAGE_KEYS if key in value]
            if len(keys) != 1:
                raise RequestError('Send {"image": BASE64}, or {"instances": [BASE64, ...]}.')
            value = value[keys[0]]
        if isinstance(value, str):
            value = _read_base64(value)
        if isinstance(value, bytes | bytearray):
            return schema.decode(bytes(value), budget)
        return _read_pixels(value, schema)
    except RequestError as error:
        # A traceback would keep the decoded image alive.
        return type(error)(str(error))


def _limit(count: int) -> None:
    if count > MAX_QUERIES:
        raise TooLargeError(f"A request may hold {MAX_QUERIES:,} queries, not {count:,}.")


def _read_json(data: bytes | bytearray) -> object:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {error}") from error


def _read_base64(text: str) -> bytes:
    try:
        payload = text.partition(",")[2] if text.startswith("data:") else text
        return base64.b64decode("".join(payload.split()), altchars="-_", validate=True)
    except ValueError as error:
        raise RequestError(f"The image is not valid base64: {error}") from error


def _read_pixels(value: object, schema: ImageSchema) -> np.ndarray:
    hint = "An image in JSON is base64 text, or rows of pixels of equal length."
    if not isinstance(value, list):
        raise RequestError(hint)
    try:
        # As text, one long string would make every cell that long.
        cells = np.array(value, dtype=object)
        if set(map(type, cells.ravel())) != {int}:
            raise RequestError(f"{hint} Pixels must be integers from 0 to 255.")
        images = as_images((cells[..., None] if cells.ndim == 2 else cells).astype(np.int64))
    except (ValueError, OverflowError) as error:
        raise RequestError(f"{hint} Pixels must be integers from 0 to 255.") from error
    if len(images) != 1:
        raise RequestError(
            f"One image has shape (height, width, channels), not {cells.shape}. "
            'Put several in "instances".'
        )
    pixels: np.ndarray = schema.from_array(images)[0]
    return pixels


def _read_npy(data: bytes) -> np.ndarray:
    file = io.BytesIO(data)
    try:
        shape, fortran, dtype = read_header(file)
        # Unlike np.load, this neither unpickles nor allocates what the header claims.
        flat = np.frombuffer(data, dtype, math.prod(shape), file.tell())
        array = flat.reshape(shape, order="F" if fortran else "C")
    except Exception as error:  # The header is a Python literal, with many ways to be wrong.
        raise RequestError(f"The .npy file is damaged or pickled: {str(error)[:100]}") from error
    images = as_images(array)
    _limit(len(images))
    return images
