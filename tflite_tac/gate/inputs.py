"""From the files, folders and patterns that a user names to the models to check."""

import glob
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tflite_tac.errors import UsageError
from tflite_tac.gate.baseline import MODEL_SUFFIX
from tflite_tac.report.build import as_text
from tflite_tac.serde.source import ModelInput


@dataclass(frozen=True)
class Input:
    name: str
    model: Path | bytes | None
    error: str = ""
    """Why there is no model."""

    @property
    def path(self) -> Path | None:
        return self.model if isinstance(self.model, Path) else None


def find_inputs(models: ModelInput | Iterable[ModelInput]) -> list[Input]:
    """Each file once, in the order given. A folder with no model in it counts as bad input."""
    one = isinstance(models, str | bytes | bytearray | memoryview) or not isinstance(
        models, Iterable
    )
    given: list[object] = [models] if one else list(models)  # type: ignore[arg-type]
    if not given:
        raise UsageError("no model is given")
    found: dict[object, Input] = {}
    for index, each in enumerate(given):
        if isinstance(each, bytes | bytearray | memoryview):
            found[index] = Input("model" if len(given) == 1 else f"model {index}", bytes(each))
        elif isinstance(each, str | os.PathLike):
            for item in _expand(os.fspath(each)):
                found.setdefault(os.path.abspath(item.name), item)
        else:
            raise UsageError(f"a model is a path or bytes, not {type(each).__name__}")
    return list(found.values())


def _expand(name: str) -> Iterator[Input]:
    # Windows shells leave patterns to the program.
    is_pattern = not os.path.lexists(name) and "\0" not in name
    for path in (is_pattern and sorted(glob.glob(name, recursive=True))) or [name]:
        if os.path.isdir(path):
            yield from _in_folder(path) or [_bad(path, f"it holds no {MODEL_SUFFIX} file")]
        else:
            yield Input(as_text(path), Path(path))


def _in_folder(top: str) -> list[Input]:
    """Hidden folders hold tools' own models, and macOS leaves a hidden twin of each file."""
    found: list[Input] = []

    def unreadable(error: OSError) -> None:
        found.append(_bad(error.filename, f"cannot read it: {(error.strerror or '').lower()}"))

    for folder, folders, names in os.walk(top, onerror=unreadable):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        wanted = (n for n in names if n.lower().endswith(MODEL_SUFFIX) and not n.startswith("."))
        found += [
            Input(as_text(str(path)), path) for path in sorted(Path(folder, n) for n in wanted)
        ]
    return found


def _bad(path: str, problem: str) -> Input:
    return Input(as_text(path), None, f"{as_text(path)}: {problem}")
