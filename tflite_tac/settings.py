"""Read the TOML files that users write: profiles and configuration."""

from __future__ import annotations

import codecs
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tflite_tac.errors import UsageError, suggestion


def read_text(path: Path) -> str:
    """The text of a file as Notepad, PowerShell or a spreadsheet may have saved it."""
    try:
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise UsageError(f"{path}: cannot read it: {reason.lower()}") from error
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: not valid TOML: {error}") from error


def normal_key(key: str) -> str:
    """Keys match in any letter case, with dashes or underscores."""
    return key.strip().lower().replace("-", "_")


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Tables merge key by key; any other value replaces the base's."""
    result = dict(base)
    spelling = {normal_key(key): key for key in base}
    for key, value in changes.items():
        key = spelling.pop(normal_key(key), key)
        old = result.get(key)
        both_tables = isinstance(old, dict) and isinstance(value, dict)
        result[key] = merged(result[key], value) if both_tables else value
    return result


class Section:
    """A TOML table whose values are checked as they are read. Errors name the file and key."""

    def __init__(self, values: Mapping[str, Any], file: str, path: str = "") -> None:
        self.values = values
        self.file = file
        self.path = path
        self._spelling: dict[str, str] = {}
        for key in values:
            if self._spelling.setdefault(normal_key(key), key) != key:
                raise self.error(key, f"repeats {self._spelling[normal_key(key)]}")

    def __contains__(self, key: str) -> bool:
        return normal_key(key) in self._spelling

    def error(self, key: str, problem: str) -> UsageError:
        return UsageError(f"{self.file}: {self.path}{key} {problem}")

    def allow_only(self, known: Iterable[str]) -> None:
        known = list(known)
        allowed = set(map(normal_key, known))
        for normal, key in self._spelling.items():
            if normal not in allowed:
                hint = suggestion(normal, known) or f"; the keys are {', '.join(known)}"
                raise self.error(key, f"is not a known key{hint}")

    def get(self, key: str, default: Any = None) -> Any:
        spelling = self._spelling.get(normal_key(key))
        return default if spelling is None else self.values[spelling]

    def section(self, key: str) -> Section:
        return Section(self._typed(key, {}, dict, "a table"), self.file, f"{self.path}{key}.")

    def text(self, key: str, default: str = "") -> str:
        return str(self._typed(key, default, str, "text in quotes"))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._typed(key, default, bool, "true or false"))

    def choice(self, key: str, known: Iterable[str], default: str) -> str:
        value = self.text(key, default)
        by_normal = {normal_key(name): name for name in known}
        if normal_key(value) not in by_normal:
            raise self.error(key, f"is {value!r}; choose from {', '.join(by_normal.values())}")
        return by_normal[normal_key(value)]

    def texts(self, key: str) -> tuple[str, ...]:
        """A list of strings; one string alone counts as a list of one."""
        value = self.get(key, [])
        items = [value] if isinstance(value, str) else value
        if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
            raise self.error(key, f"must be a list of strings, not {value!r}")
        return tuple(items)

    def number(self, key: str, default: float = 0.0, *, positive: bool = False) -> float:
        """A finite number that is not negative, and with `positive` not zero either."""
        value = self.get(key, default)
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        # The bounds also turn away inf and nan, and keep products of settings finite.
        if not (is_number and (1e-30 if positive else 0) <= value < 1e30):
            wanted = "above 0" if positive else "of 0 or more"
            raise self.error(key, f"must be a number {wanted}, not {value!r}")
        return float(value)

    def count(self, key: str, default: int = 0) -> int:
        value = self.number(key, default)
        if not value.is_integer():
            raise self.error(key, f"must be a whole number, not {value!r}")
        return int(value)

    def _typed(self, key: str, default: Any, kind: type, wanted: str) -> Any:
        value = self.get(key, default)
        if not isinstance(value, kind):
            raise self.error(key, f"must be {wanted}, not {value!r}")
        return value


def to_toml(values: Mapping[str, Any], path: str = "") -> str:
    """TOML text for tables of strings, numbers, booleans and lists. Python only reads TOML."""
    tables = {key: value for key, value in values.items() if isinstance(value, Mapping)}
    lines = [f"{_toml_key(k)} = {_toml_value(v)}" for k, v in values.items() if k not in tables]
    blocks = ["\n".join([f"[{path}]", *lines] if path else lines)] if lines or not tables else []
    for key, table in tables.items():
        blocks.append(to_toml(table, f"{path}.{_toml_key(key)}" if path else _toml_key(key)))
    return "\n\n".join(blocks)


def _toml_key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _toml_value(key)


def _toml_value(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        escaped = (c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in value)
        return f'"{"".join(escaped)}"'
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml_value, value))}]"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{_toml_key(k)} = {_toml_value(v)}' for k, v in value.items())}}}"
    return str(value)
