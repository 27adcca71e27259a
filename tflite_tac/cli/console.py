"""Reports go to standard output; warnings and errors go to standard error."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from tflite_tac.errors import OutputError, cannot
from tflite_tac.report.wording import printable


def out(text: str) -> None:
    """A reader that has gone, as `head` does, is no error. A full disk is."""
    try:
        _write(sys.stdout, text)
    except OSError as error:
        # Python would try again as it exits, and complain.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise OutputError(cannot("write to", "standard output", error)) from error


def note(text: str) -> None:
    """One line on standard error, whatever a file or tensor name in it may hold."""
    with suppress(OSError):
        _write(sys.stderr, printable(text))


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


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """A bar to call with how many are done, of how many. None unless there is a terminal."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _write(stream: TextIO | None, text: str) -> None:
    if stream is not None:
        print(text, file=stream, flush=True)
