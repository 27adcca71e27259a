"""Run the command line in this process, as a user would type it."""

import io
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from tflite_tac.cli import execute


class Done(NamedTuple):
    status: int
    out: str
    err: str


def tac(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = execute([str(argument) for argument in arguments])
    return Done(status, out.getvalue(), err.getvalue())
