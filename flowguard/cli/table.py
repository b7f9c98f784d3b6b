"""CSV on standard output that is safe to open in a spreadsheet."""

import csv
import re
import sys
from collections.abc import Iterable, Sequence

FORMULA = re.compile(r"(?!-?\d+(\.\d+)?\Z)[=+\-@\t\r]")


def write_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        return f"{value:.6g}"
    if not isinstance(value, str):
        return value
    # A name may hold a terminal's control codes, or bytes that are not UTF-8.
    text = value if value.isprintable() else ascii(value)[1:-1]
    return f"'{text}" if FORMULA.match(text) else text
