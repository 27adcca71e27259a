"""Load single modules of the `tflite` package.

Importing the package itself imports all 190 of them, which takes longer than planning a small
model. They are flatc's output, and the ones used here don't import each other.
"""

import importlib.machinery
import importlib.util
from functools import cache
from types import ModuleType


@cache
def tflite_module(name: str) -> ModuleType | None:
    """None for a table that is newer than the package."""
    package = importlib.util.find_spec("tflite")
    if package is None:
        raise ModuleNotFoundError("No module named 'tflite'")
    spec = importlib.machinery.PathFinder.find_spec(name, package.submodule_search_locations)
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def enum_names(enum: str) -> dict[int, str]:
    members = vars(getattr(tflite_module(enum), enum))
    return {value: name for name, value in members.items() if not name.startswith("_")}
