"""Settings from `[tool.tflite-tac]` in pyproject.toml, or from a TOML file of their own."""

import fnmatch
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tflite_tac.errors import UsageError, suggestion
from tflite_tac.planning.budgets import BUDGET_KEYS, budgets_from
from tflite_tac.settings import Section, normal_key, read_text, read_toml

PYPROJECT = "pyproject.toml"
TABLE = "tflite-tac"

# The start of a table's heading that is ours, or was meant to be.
_HEADING = re.compile(r"""(?im)^[ \t]*\[ *((?:tools?\.)?["']?tf.?lite.?tac\w?)["']? *[.\]]""")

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
        """Those that match its name, its stem, or its path or a folder from this file's folder."""
        if model is None or self.path is None:
            return []
        names = [model.name, model.stem]
        with suppress(ValueError):  # On Windows, no path leads to another drive.
            path = os.path.relpath(model.parent.resolve() / model.name, self.path.parent.resolve())
            names += [path, f"/{path}", *map(str, Path(path).parents[:-1])]
        # Only a whole path may meet the folders above, or "*test*" would match all in /tests/repo.
        whole = [os.path.abspath(model)]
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
    text = read_text(path)
    # Budgets under a misspelled heading would hold nothing, and nobody would notice.
    for heading in _HEADING.findall(text):
        if normal_key(re.sub("[\"']", "", heading)) != normal_key(f"tool.{TABLE}"):
            raise UsageError(f"{path}: [{heading}] is not read; did you mean [tool.{TABLE}]?")
    # A file that never mentions us is not parsed, so that its faults stop nothing.
    mentioned = re.search("(?i)tflite[-_]tac", text)
    return bool(mentioned) and TABLE in Section(read_toml(path), str(path)).section("tool")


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
    if not (text := section.text(key)).strip():
        raise section.error(spelled, "is empty")
    if key == "baseline" or (key == "profile" and not _is_built_in(text)):
        # From the file's folder, with either kind of slash, so that one file serves every system.
        return str(Path(section.file).parent / os.path.expanduser(text.replace("\\", "/")))
    return text


def _is_built_in(profile: str) -> bool:
    # The command line imports this module even for --help, which has no need of the hardware.
    from tflite_tac.hardware.profile import built_in_names

    return normal_key(profile) in map(normal_key, built_in_names())
