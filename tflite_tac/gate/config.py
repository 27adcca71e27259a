"""Settings from `[tool.tflite-tac]` in pyproject.toml, or from a TOML file of their own."""

import fnmatch
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tflite_tac.errors import UsageError, suggestion
from tflite_tac.gate.budgets import BUDGET_KEYS, budgets_from
from tflite_tac.settings import Section, normal_key, read_text, read_toml

PYPROJECT = "pyproject.toml"
TABLE = "tflite-tac"

_PIN_KEYS = ("pin", "pin_except", "pin_type")
_LIST_KEYS = ("devices", "skip_subgraph", "include_subgraph", "rule", "skip_rule")
_SWITCH_KEYS = ("rewrite", "allow_lossy", "static_shapes")
REWRITE_KEYS = (*_SWITCH_KEYS, "rule", "skip_rule")
_PLANNING_KEYS = ("profile", "strategy", *_LIST_KEYS, *_PIN_KEYS, *_SWITCH_KEYS)
_MODEL_KEYS = (*_PLANNING_KEYS, *BUDGET_KEYS, "baseline")
_TOP_KEYS = (*_MODEL_KEYS, "jobs", "format", "models")


@dataclass(frozen=True)
class Config:
    path: Path | None = None
    values: Mapping[str, Any] = field(default_factory=dict)
    """Under the library's names for them."""
    models: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The values for each pattern, in the file's order."""

    def patterns_for(self, model: Path | None) -> list[str]:
        """Those that match its name, its stem, or its path from this file's folder."""
        if model is None or self.path is None:
            return []
        names = [model.name, model.stem, os.path.abspath(model)]
        if model.resolve().anchor == self.path.resolve().anchor:  # One drive, on Windows.
            names.append(os.path.relpath(model.parent.resolve() / model.name, self._folder))
        names = list(map(_comparable, names))
        return [
            pattern
            for pattern in self.models
            if _comparable(pattern) in names or fnmatch.filter(names, _comparable(pattern))
        ]

    def values_for(self, model: Path | None) -> dict[str, Any]:
        values = dict(self.values)
        for pattern in self.patterns_for(model):
            values |= self.models[pattern]
        return values

    @property
    def _folder(self) -> Path:
        assert self.path is not None
        return self.path.parent.resolve()


def _comparable(path: str) -> str:
    return path.replace("\\", "/").removeprefix("./").casefold()


def find_config() -> Path | None:
    """The nearest pyproject.toml with our table, from here up to the repository's root."""
    try:
        here = Path.cwd()
    except OSError:
        return None
    for folder in (here, *here.parents):
        path = folder / PYPROJECT
        # A file that never mentions us is not parsed, so that its faults stop nothing.
        mentioned = os.path.isfile(path) and re.search("(?i)tflite[-_]tac", read_text(path))
        if mentioned and TABLE in Section(read_toml(path), str(path)).section("tool"):
            return Path(os.path.relpath(path))
        if os.path.exists(folder / ".git"):
            break
    return None


def read_config(path: str | os.PathLike[str] | None) -> Config:
    """Every key is checked now, whichever models and command follow."""
    if path is None:
        return Config()
    file = Path(path)
    top = Section(read_toml(file), str(file))
    if "tool" in top or file.name.lower() == PYPROJECT:
        if TABLE not in top.section("tool"):
            raise UsageError(f"{file}: it has no [tool.{TABLE}] table")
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


def _values(section: Section, known: tuple[str, ...]) -> dict[str, Any]:
    for key in section.values:
        if normal_key(key) not in known:
            flags = [name.replace("_", "-") for name in known]
            hint = suggestion(key.replace("_", "-"), flags) or f"; the keys are {', '.join(flags)}"
            raise section.error(key, f"is not a known key{hint}")
    values = {key: _value(section, key) for key in known if key in section and key != "models"}
    budgets_from(values, lambda key: f"{section.file}: {section.path}{key.replace('_', '-')}")
    return values


def _value(section: Section, key: str) -> Any:
    value, spelled = section.get(key), key.replace("_", "-")
    if key in BUDGET_KEYS or (key in _PIN_KEYS and isinstance(value, dict)):
        return value
    if key in _LIST_KEYS or key in _PIN_KEYS:
        return section.texts(spelled)
    if key in _SWITCH_KEYS:
        return section.flag(spelled)
    if key == "jobs":
        return section.count(key)
    text = section.text(key)
    if key == "baseline" or (key == "profile" and not _is_built_in(text)):
        # From the file's folder, with either kind of slash, so that one file serves every system.
        return str(Path(section.file).parent / os.path.expanduser(text.replace("\\", "/")))
    return text


def _is_built_in(profile: str) -> bool:
    # The command line imports this module even for --help, which has no need of the hardware.
    from tflite_tac.hardware.profile import built_in_names

    return normal_key(profile) in map(normal_key, built_in_names())
