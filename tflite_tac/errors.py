"""The package's exceptions. Each message is one line that names the cause."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class TacError(Exception):
    """Base of every error that tflite-tac raises on purpose."""


class ModelError(TacError):
    """The input is no readable model, or it holds something that can't be preserved."""


class UsageError(TacError, ValueError):
    """An option, a profile or a piece of user hardware is wrong."""


class OutputError(TacError):
    """A result could not be written. Whatever was at that path is unchanged."""


class OutOfMemoryError(TacError, MemoryError):
    """The work needs more memory than this process can have. Nothing was written."""

    def __init__(self, message: str = "out of memory; free some, or raise the limit") -> None:
        super().__init__(message)


@contextmanager
def needing_memory() -> Iterator[None]:
    """Turn a failed allocation or mapping into the package's own error. Also a decorator."""
    try:
        yield
    except (MemoryError, OSError) as error:
        is_known = isinstance(error, TacError)
        if is_known or (isinstance(error, OSError) and error.errno != errno.ENOMEM):
            raise
        raise OutOfMemoryError from error


def cannot(verb: str, path: object, error: Exception) -> str:
    """A message such as "a.toml: cannot read it: permission denied"."""
    reason = error.strerror if isinstance(error, OSError) else None
    return f"{path}: cannot {verb} it: {reason.lower() if reason else error}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, if any is near."""
    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f"; did you mean {by_lower[nearest[0]]}?" if nearest else ""
