"""Reports go to standard output; warnings and errors go to standard error."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TextIO

from tflite_tac.errors import OutputError


def out(text: str) -> None:
    """A reader that has gone, as `head` does, is no error. A full disk is."""
    try:
        _write(sys.stdout, text)
    except OSError as error:
        # Python would try again as it exits, and complain.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise OutputError(f"cannot write to standard output: {error.strerror}") from error


def note(text: str) -> None:
    """One line on standard error, whatever a file or tensor name in it may hold."""
    with suppress(OSError):
        _write(sys.stderr, "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text))


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        note(f"warning: {warning}")


def error(message: str) -> None:
    note(f"error: {message}")


def usage_error(message: str, asks_for_help: bool) -> None:
    if asks_for_help:
        _write(sys.stderr, message)
    else:
        error(f"{message} See --help.")


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:
        return
    # A Windows console or an ASCII locale can't show every name.
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
    stream.flush()
