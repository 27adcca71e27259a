"""From the files, folders and patterns that a user names to the models to check."""

import glob
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tflite_tac.errors import UsageError, cannot
from tflite_tac.report.build import as_text
from tflite_tac.serde.source import ModelInput

MODEL_SUFFIX = ".tflite"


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
            yield from _in_folder(path) or [_bad(path, f"{path}: it holds no {MODEL_SUFFIX} file")]
        else:
            yield Input(as_text(path), Path(path))


def _in_folder(top: str) -> list[Input]:
    errors: list[OSError] = []
    found = [Input(as_text(str(path)), path) for path in files_in(top, (MODEL_SUFFIX,), errors)]
    return found + [_bad(each.filename, cannot("read", each.filename, each)) for each in errors]


def files_in(top: str, suffixes: tuple[str, ...], errors: list[OSError]) -> list[Path]:
    """In depth and through links. Each folder that can't be listed adds to `errors`.

    Hidden folders hold tools' own models, and macOS leaves a hidden twin of each file.
    """
    found = []
    for folder, folders, names in os.walk(top, onerror=errors.append, followlinks=True):
        folders[:] = sorted(n for n in folders if n[0] != "." and not _loops(Path(folder, n)))
        found += sorted(
            Path(folder, n) for n in names if n[0] != "." and n.lower().endswith(suffixes)
        )
    return found


def _loops(folder: Path) -> bool:
    """Whether it is a link back to a folder on the way here."""
    above = Path(os.path.abspath(folder)).parents
    return folder.is_symlink() and folder.resolve() in map(Path.resolve, above)


def _bad(path: str, message: str) -> Input:
    return Input(as_text(path), None, as_text(message))
