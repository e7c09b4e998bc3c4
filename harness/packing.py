"""A compact form for a record's per-example columns: a character for each example."""

import json
import string
from collections.abc import Hashable, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator

T = TypeVar("T")
CODES = string.digits + string.ascii_letters


def packed(column: Sequence[Hashable]) -> Any:
    """The column itself, if it has more distinct values than there are codes."""
    values = sorted(set(column), key=json.dumps)
    if len(values) > len(CODES):
        return column
    code_of = dict(zip(values, CODES, strict=False))
    return {"values": values, "codes": "".join(code_of[value] for value in column)}


def _unpacked(column: Any) -> Any:
    if not isinstance(column, dict):
        return column
    try:
        value_of = dict(zip(CODES, column["values"], strict=False))
        return [value_of[code] for code in column["codes"]]
    except (KeyError, TypeError):
        raise ValueError("a packed column needs `codes`, and one of its `values` for each") from None


Column = Annotated[list[T], BeforeValidator(_unpacked)]
