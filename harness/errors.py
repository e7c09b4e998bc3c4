"""Errors that the user can put right."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from typing import TypeVar

from pydantic import ValidationError

T = TypeVar("T")


class InputError(ValueError):
    """Bad input. The message names the cause."""


def unknown(name: str, known: Collection[str], kind: str) -> InputError:
    close = get_close_matches(str(name), known, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
    return InputError(f"unknown {kind} {name!r}; {hint}")


def lookup(table: Mapping[str, T], name: str, kind: str) -> T:
    if name not in table:
        raise unknown(name, table, kind)
    return table[name]


def summary(error: BaseException) -> str:
    """The cause of any error, on one line."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ")
        return f"{'.'.join(map(str, first['loc']))}: {message}".removeprefix(": ")
    return " ".join(str(error).split())[:400] or type(error).__name__


@contextmanager
def blamed_on(context: str) -> Iterator[None]:
    """Report what goes wrong in the user's file or code as bad input."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except SystemExit as error:  # its status must not pass for ours, least of all where it is 0
        raise InputError(f"{context}: it calls sys.exit({error.code!r})") from error
    except Exception as error:
        raise InputError(f"{context}: {summary(error)}") from error
