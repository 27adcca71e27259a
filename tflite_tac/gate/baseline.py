"""An earlier state of a model, from its JSON report, and the ops that have fallen back since."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tflite_tac.errors import UsageError
from tflite_tac.gate.inputs import MODEL_SUFFIX, files_in
from tflite_tac.gate.matching import KnownOp, match_ops, pair
from tflite_tac.gate.result import Ops
from tflite_tac.report.model import FORMAT
from tflite_tac.report.report import Report
from tflite_tac.settings import read_text


@dataclass(frozen=True)
class Baseline:
    profile: str
    devices: list[str]
    cost: float
    signature_costs: dict[str, float]
    subgraphs: list[tuple[str, list[KnownOp]]]


def baseline_of(report: Mapping[str, Any]) -> Baseline:
    """From a report's JSON form."""
    return Baseline(
        str(report["profile"]),
        list(map(str, report["devices"])),
        _cost(report["forecast"]["cost"]),
        {str(s["key"]): _cost(s["costs"]["forecast"]) for s in report.get("signatures", ())},
        [(str(s["name"]), list(map(_known, s["ops"]))) for s in report["subgraphs"]],
    )


def _cost(value: Any) -> float:
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"a cost is {value}")
    return float(value)


def _known(op: Mapping[str, Any]) -> KnownOp:
    return KnownOp(
        str(op["op"]),
        str(op.get("custom_code") or op["op"]),
        str(op["name"]),
        str(op.get("output", "")),
        list(map(int, op.get("inputs", ()))),
        op["forecast"] == "CPU",
    )


def newly_on_cpu(baseline: Baseline, report: Report) -> list[Ops]:
    """The ops on the CPU that were elsewhere before, or were not there at all."""
    old, new = baseline.subgraphs, report.subgraphs
    # By name, and those left over in order.
    earlier = pair(
        [[name for name, _ in old], [None] * len(old)], [[s.name for s in new], [None] * len(new)]
    )
    found = []
    for subgraph in new:
        before = old[earlier[subgraph.index]][1] if subgraph.index in earlier else []
        now = [_known(vars(op)) for op in subgraph.ops]
        stayed = {index for index, was in match_ops(before, now).items() if before[was].on_cpu}
        if ops := [index for index, op in enumerate(now) if op.on_cpu and index not in stayed]:
            found.append(Ops(subgraph.index, ops))
    return found


def find_baselines(path: Path, models: Sequence[str]) -> dict[str, Baseline | Path]:
    """For each model that has one, its baseline or the path of an earlier model.

    One model or one report of `inspect` serves them all. A folder or a report of `check` is
    searched by name, unless it holds one model and one is checked.
    """
    entries: Mapping[str, Baseline | Path]
    if os.path.isdir(path):
        entries = _in_folder(path)
    elif isinstance(found := path if _is_model(path) else _read_reports(path), dict):
        entries = found
    else:
        return dict.fromkeys(models, found)
    if not entries:
        raise UsageError(f"baseline {path}: it holds no model and no report of one")
    chosen: dict[str, Baseline | Path] = {}
    for model, name in _namesakes(models, list(entries)).items():
        entry = entries[name]
        chosen |= find_baselines(entry, [model]) if isinstance(entry, Path) else {model: entry}
    return chosen


def _in_folder(folder: Path) -> dict[str, Path]:
    """Models come first, since a JSON file beside a model may be anything."""
    files = files_in(str(folder), (MODEL_SUFFIX, ".json"), _refuse_unreadable)
    files.sort(key=lambda file: file.suffix.lower() != MODEL_SUFFIX)
    return {str(file.relative_to(folder)): file for file in files}


def _refuse_unreadable(path: str, problem: str) -> None:
    raise UsageError(f"baseline {path}: {problem}")


def _namesakes(models: Sequence[str], entries: Sequence[str]) -> dict[str, str]:
    """Pair the paths that end most alike, so that a/model and b/model are told apart."""
    if len(models) == len(entries) == 1:
        return {models[0]: entries[0]}
    ours, theirs = (
        [os.path.splitext(path.replace("\\", "/").casefold())[0].split("/") for path in paths]
        for paths in (models, entries)
    )
    lengths = range(max(map(len, ours)), 0, -1)
    old, new = ([[tuple(p[-n:]) for p in paths] for n in lengths] for paths in (theirs, ours))
    return {models[model]: entries[entry] for model, entry in pair(old, new).items()}


def _is_model(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return path.suffix.lower() == MODEL_SUFFIX or file.read(8)[4:] == b"TFL3"
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise UsageError(f"baseline {path}: cannot read it: {reason.lower()}") from error


def _read_reports(path: Path) -> Baseline | dict[str, Baseline]:
    text = read_text(path)
    try:
        found = json.loads(text)
        if found["format"] > FORMAT:
            raise ValueError("a newer tflite-tac wrote it")
        if "models" in found:
            return {
                str(m["path"]): baseline_of(m["report"]) for m in found["models"] if m["report"]
            }
        return baseline_of(found)
    except (
        ArithmeticError,
        AttributeError,
        KeyError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        reason = f"it has no key {error}" if isinstance(error, KeyError) else str(error)
        raise UsageError(f"baseline {path}: neither a model nor a JSON report: {reason}") from error
