"""Turn a name from a table, or a user's `module:Class`, into the thing itself."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from flowguard.errors import FlowGuardError

OWN = re.compile(r"\w+(\.\w+)*:\w+", re.ASCII)


def imported(name: str) -> Any:
    """The object called `module:name`. The module may lie in the current folder."""
    # Last, so that a file there never shadows a library.
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise FlowGuardError(f"Cannot import {name}: {error}") from error


def named_class(name: str, table: Mapping[str, str], base: type) -> Any:
    """Only the class asked for is imported, so that a server needs only that one's libraries."""
    what = base.__name__.lower()
    if name in table:
        return resolve_name(table[name])
    if not OWN.fullmatch(name):
        raise FlowGuardError(
            f"There is no {what} {name!r}. Choose from {', '.join(table)}, or give module:Class."
        )
    kind = imported(name)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise FlowGuardError(f"{name} is not a subclass of {base.__module__}.{base.__name__}.")
    if missing := sorted(getattr(kind, "__abstractmethods__", ())):
        raise FlowGuardError(f"{name} must define {', '.join(missing)}.")
    return type(kind.__name__, (kind,), {"name": name})
