"""Records in a request, as JSON objects or CSV -> canonical rows, or the reason why not."""

import io
from collections.abc import Sequence
from itertools import islice

import numpy as np

from flowguard.errors import RequestError, TooLargeError, UnsupportedTypeError
from flowguard.queries.delimited import Delimited
from flowguard.queries.records import RecordSchema, places

MAX_RECORDS = 10_000

Cells = Sequence[object] | RequestError


def from_objects(
    objects: Sequence[object], schema: RecordSchema
) -> list[np.ndarray | RequestError]:
    _limit(len(objects))
    return _canonical([_cells(each, schema) for each in objects], schema)


def from_csv(data: bytes, schema: RecordSchema) -> list[np.ndarray | RequestError]:
    try:
        table = Delimited(io.StringIO(data.decode("utf-8-sig"), newline=""))
    except UnicodeDecodeError as error:
        raise UnsupportedTypeError("This model takes records, as JSON or CSV in UTF-8.") from error
    chosen = places(schema.names, table.header)
    rows = [row for _, row in islice(table, MAX_RECORDS + 1)]
    _limit(len(rows))
    if not rows:
        raise RequestError("The CSV has a header, and no record.")
    return _canonical(
        [row if isinstance(row, RequestError) else [row[n] for n in chosen] for row in rows], schema
    )


def _limit(count: int) -> None:
    if count > MAX_RECORDS:
        raise TooLargeError(f"A request may hold {MAX_RECORDS:,} records.")


def _cells(record: object, schema: RecordSchema) -> Cells:
    if not isinstance(record, dict):
        return RequestError("A record is a JSON object with a key for each column.")
    try:
        return [record[name] for name in schema.names]
    except KeyError:
        values = list(record.values())
    try:
        return [values[place] for place in places(schema.names, list(record))]
    except RequestError as error:
        return RequestError(str(error))


def _canonical(table: list[Cells], schema: RecordSchema) -> list[np.ndarray | RequestError]:
    sound = [cells for cells in table if not isinstance(cells, RequestError)]
    rows, faults = schema.from_columns(list(zip(*sound, strict=True)) or [()] * len(schema.names))
    made = (faults.get(number, row) for number, row in enumerate(rows))
    return [cells if isinstance(cells, RequestError) else next(made) for cells in table]
