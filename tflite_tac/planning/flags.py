"""Options as the words of a command line, for the commands that reports suggest."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from tflite_tac.planning.options import PLANNING, flag_of


def as_flags(options: Mapping[str, Any], *, rewrites: bool) -> list[str]:
    """Either those that steer changes to the graph, or the others.

    Hardware and samples that were given as objects have no spelling, and are left out.
    """
    return [
        word
        for name, option in PLANNING.items()
        if option.rewrites == rewrites and options.get(name) not in (None, False)
        for word in _words(flag_of(name), options[name], option.form == list[str])
    ]


def _words(flag: str, value: Any, repeats: bool) -> Iterator[str]:
    if value is True:
        yield flag
    elif isinstance(value, str | os.PathLike | float):
        yield from (flag, str(value))
    elif isinstance(value, Mapping) and repeats:
        for key, each in value.items():
            text = ",".join(map(str, each)) if isinstance(each, list | tuple) else each
            yield from (flag, f"{key}={text}")
    elif isinstance(value, list | tuple) and all(isinstance(each, str) for each in value):
        for each in value if repeats else [",".join(value)]:
            yield from (flag, each)
