"""Settings from `[tool.tflite-tac]` in pyproject.toml, or from a TOML file of their own."""

import fnmatch
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tflite_tac.errors import UsageError
from tflite_tac.hardware.profile import built_in_names
from tflite_tac.planning.budgets import CHECKING, budgets_from
from tflite_tac.planning.options import PLANNING
from tflite_tac.settings import Section, normal_key, read_toml

PYPROJECT = "pyproject.toml"
TABLE = "tflite-tac"
_LIKE_OURS = re.compile(r"(?i)tf.?lite.?tac\w?")


_MODEL_KEYS = PLANNING | CHECKING
_TOP_KEYS = (*_MODEL_KEYS, "jobs", "format", "models")


@dataclass(frozen=True)
class Config:
    path: Path | None = None
    values: Mapping[str, Any] = field(default_factory=dict)
    """Under the library's names for them."""
    models: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The values for each pattern, in the file's order."""

    def patterns_for(self, model: Path | None) -> list[str]:
        """Those that match its name, its stem, or its path or a folder from this file's folder."""
        if model is None or self.path is None:
            return []
        # A model in a bundle also answers to the bundle's name.
        files = [model, *filter(os.path.isfile, model.parents)]
        names = [name for file in files for name in (file.name, file.stem)]
        with suppress(ValueError):  # On Windows, no path leads to another drive.
            path = os.path.relpath(model.parent.resolve() / model.name, self.path.parent.resolve())
            names += [path, f"/{path}", *map(str, Path(path).parents[:-1])]
        # Only a whole path may meet the folders above, or "*test*" would match all in /tests/repo.
        whole = [os.path.abspath(file) for file in files]
        return [p for p in self.models if _matches(p, whole if os.path.isabs(p) else names)]

    def values_for(self, model: Path | None) -> dict[str, Any]:
        values = dict(self.values)
        for pattern in self.patterns_for(model):
            values |= self.models[pattern]
        return values


def _matches(pattern: str, names: list[str]) -> bool:
    pattern, names = _comparable(pattern), list(map(_comparable, names))
    return pattern in names or bool(fnmatch.filter(names, pattern))


def _comparable(path: str) -> str:
    return path.replace("\\", "/").removeprefix("./").removesuffix("/").casefold()


def find_config() -> Path | None:
    """The nearest pyproject.toml with our table, from here up to the repository's root."""
    try:
        here = Path.cwd()
    except OSError:
        return None
    for folder in (here, *here.parents):
        path = folder / PYPROJECT
        if os.path.isfile(path) and _has_our_table(path):
            return Path(os.path.relpath(path))
        if os.path.exists(folder / ".git"):
            break
    return None


def _has_our_table(path: Path) -> bool:
    try:
        top = Section(read_toml(path), str(path))
    except UsageError:
        # The faults of a file that never mentions us stop nothing. NULs go, for UTF-16.
        with suppress(OSError):
            if not re.search(rb"(?i)tf.?lite.?tac", path.read_bytes().replace(b"\0", b"")):
                return False
        raise
    # Budgets under a misspelled heading would hold nothing, and nobody would notice.
    for prefix, table in (("", top.values), *((f"{k}.", top.get(k)) for k in ("tool", "tools"))):
        for key in table if isinstance(table, dict) else ():
            key += ".tac" * (isinstance(table[key], dict) and "tac" in table[key])
            if _LIKE_OURS.fullmatch(key) and normal_key(prefix + key) != "tool.tflite_tac":
                raise UsageError(
                    f"{path}: [{prefix}{key}] is not read; did you mean [tool.{TABLE}]?"
                )
    return TABLE in top.section("tool")


def read_config(path: str | os.PathLike[str] | None) -> Config:
    """Every key is checked now, whichever models and command follow."""
    if path is None:
        return Config()
    file = Path(path)
    top = Section(read_toml(file), str(file))
    if "tool" in top or file.name.lower() == PYPROJECT:
        if TABLE not in top.section("tool"):
            raise UsageError(f"{file}: it has no [tool.{TABLE}] table")
        for key in (*_TOP_KEYS, TABLE):
            if key in top:
                raise top.error(key.replace("_", "-"), f"stands outside [tool.{TABLE}]")
        top = top.section("tool")
    if TABLE in top:
        if not top.path:
            top.allow_only([TABLE])
        top = top.section(TABLE)
    tables = top.get("models", {})
    if not isinstance(tables, dict):
        raise top.error("models", 'must hold one table for each pattern, as in models."a.tflite"')
    models = {pattern: _model_values(top, pattern, table) for pattern, table in tables.items()}
    return Config(file, _values(top, _TOP_KEYS), models)


def _model_values(top: Section, pattern: str, table: Any) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise top.error(f"models.{pattern}", f"must be a table, not {table!r}")
    if "tflite" in map(normal_key, table):
        raise top.error(f"models.{pattern}.tflite", f'needs quotes: models."{pattern}.tflite"')
    return _values(Section(table, top.file, f'{top.path}models."{pattern}".'), _MODEL_KEYS)


def _values(section: Section, known: Collection[str]) -> dict[str, Any]:
    section.allow_only(name.replace("_", "-") for name in known)
    values = {key: _value(section, key) for key in known if key in section and key != "models"}
    budgets_from(values, lambda key: f"{section.file}: {section.path}{key.replace('_', '-')}")
    return values


def _value(section: Section, key: str) -> Any:
    value, spelled, option = section.get(key), key.replace("_", "-"), _MODEL_KEYS.get(key)
    if option is None:
        return section.count(key) if key == "jobs" else section.text(key)
    if option.read or ("=" in option.metavar and isinstance(value, dict)):
        return value
    if option.form is bool:
        return section.flag(spelled)
    if option.form is not str or option.metavar == "LIST":
        return section.texts(spelled)
    if not (text := section.text(key)).strip():
        raise section.error(spelled, "is empty")
    is_built_in = key == "profile" and normal_key(text) in map(normal_key, built_in_names())
    if option.is_path and not is_built_in:
        # From the file's folder, with either kind of slash, so that one file serves every system.
        return str(Path(section.file).parent / os.path.expanduser(text.replace("\\", "/")))
    return text
