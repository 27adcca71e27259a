"""What `diagnose` found, as data, text, JSON and files."""

import io
import json
import math
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tflite_tac.diagnosis.runner import Kind
from tflite_tac.diagnosis.search import FAULTS, Cause
from tflite_tac.errors import OutputError
from tflite_tac.files import make_folder, write_file
from tflite_tac.graph import Model
from tflite_tac.report.wording import counted, op_numbers, printable
from tflite_tac.serde.new_model import model_chunks
from tflite_tac.serde.source import PathLike
from tflite_tac.verification.inputs import Arrays

FORMAT = 1
REPORT = "diagnosis.json"
_MOST_OPS_SHOWN = 12
_SYMPTOMS = {
    "wrong-output": "a wrong output",
    "load-failure": "a failure to load",
    "run-failure": "a failure to run",
    "crash": "a crash",
    "hang": "a hang",
}
_CAUSES = {
    "kernel": "a fault of the accelerator",
    "float16": "a float16 problem",
    "model": "ops that the CPU can't load either",
    "unstable-ranking": "an unstable ranking",
    "quantization-noise": "quantization noise",
    "rounding-noise": "rounding noise",
}
_NOISE = {
    "unstable-ranking": "Values that are nearly equal come out in another order on the GPU.",
    "quantization-noise": "The GPU computes quantized ops in float, and so rounds differently.",
    "rounding-noise": "The CPU's own result moves as far when its inputs move by a last digit.",
}


@dataclass(frozen=True)
class NamedOp:
    index: int
    op: str
    name: str


@dataclass(frozen=True)
class KnownHazard:
    kind: str
    message: str
    way_out: str


@dataclass(frozen=True)
class Example:
    """The smallest model that was found to show a fault, and the inputs on which it does."""

    model: Model
    inputs: Arrays
    positions: tuple[int, ...]
    """Where its ops stand in the model that it was cut from."""


@dataclass(frozen=True)
class Finding:
    cause: Cause
    symptom: Kind
    precisions: tuple[str, ...]
    """Those in which it was seen."""
    subgraph: int
    ops: tuple[NamedOp, ...]
    """Empty if it can't be laid on any."""
    error: float | None
    detail: str
    is_narrowed: bool = True
    """False if the search ended before it had the fewest ops."""
    followers: tuple[int, ...] = ()
    """The ops that read values from these which float16 can't hold."""
    hazards: tuple[KnownHazard, ...] = ()
    log: tuple[str, ...] = ()
    """LiteRT's error lines."""
    remarks: tuple[str, ...] = ()
    example: Example | None = field(default=None, repr=False, compare=False)
    settings: tuple[Example, ...] = field(default=(), repr=False, compare=False)
    """To try repairs on: the ops with their followers, and then with their neighbours too."""

    @property
    def is_fault(self) -> bool:
        """Otherwise the GPU differs, but only as any other rounding would."""
        return self.cause in FAULTS

    @property
    def place(self) -> str:
        where = op_numbers(op.index for op in self.ops) if self.ops else "no particular op"
        return where + f" of subgraph {self.subgraph}" * bool(self.subgraph and self.ops)

    @property
    def observed(self) -> str:
        return f"{_SYMPTOMS[self.symptom]} in {' and '.join(self.precisions)}"

    @property
    def summary(self) -> str:
        return f"{self.observed} at {self.place}"

    def lines(self) -> list[str]:
        lines = [f"op {op.index}  {op.op}  {op.name}" for op in self.ops[:_MOST_OPS_SHOWN]]
        if len(self.ops) > _MOST_OPS_SHOWN:
            lines.append(f"and {len(self.ops) - _MOST_OPS_SHOWN:,} more")
        if self.error is not None:
            size = f"The error is {self.error:.2g}: " if math.isfinite(self.error) else ""
            lines.append(f"{size}{self.detail}.")
        elif not self.log or self.symptom in ("crash", "hang"):
            lines.append(f"{self.detail}.")
        lines += [f"LiteRT: {line}" for line in self.log]
        lines += self.remarks
        if self.followers:
            lines.append(f"Such values also reach {op_numbers(self.followers)}.")
        if not self.is_fault:
            return [*lines, f"{_NOISE[self.cause]} Real inputs, with --inputs, may be steadier."]
        if not self.is_narrowed:
            lines.append("It was not narrowed down further.")
        for hazard in self.hazards:
            way_out = hazard.way_out and f" Way out: {hazard.way_out}."
            lines.append(f"Known as {hazard.kind}: {hazard.message}.{way_out}")
        return lines if self.hazards else [*lines, "No known hazard describes it."]


@dataclass(frozen=True)
class WholeRun:
    """How the whole model did in one precision."""

    precision: str
    symptom: Kind | None
    error: float | None
    """The largest of any output. None if the model did not run."""
    detail: str = ""


@dataclass(frozen=True)
class Diagnosis:
    runs: tuple[WholeRun, ...] = ()
    findings: tuple[Finding, ...] = ()
    problems: tuple[str, ...] = ()
    """Why the search could not be made, or was not finished."""
    notes: tuple[str, ...] = ()
    adapter: str | None = None
    gpu_runs: int = 0

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_fault]

    @property
    def passed(self) -> bool:
        return not self.faults and not self.problems

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        lines = [f"GPU: {self.adapter}"] if self.adapter else []
        lines += [f"In {run.precision}: {_outcome(run)}" for run in self.runs]
        noise = [finding for finding in self.findings if not finding.is_fault]
        titled = [(f"Fault {n}", each) for n, each in enumerate(self.faults, 1)]
        for title, each in [*titled, *(("No fault", each) for each in noise)]:
            effect = f"It gives {each.summary}"
            if not each.is_fault:
                effect = f"It shows in {' and '.join(each.precisions)}"
                effect += f" at {each.place}" * bool(each.ops)
            lines += ["", f"{title}: {_CAUSES[each.cause]}. {effect}."]
            lines += [f"  {line}" for line in each.lines()]
        lines += ["", *(f"Note: {note}" for note in self.notes)]
        lines += [f"FAILED: {problem}" for problem in self.problems]
        if self.faults:
            lines.append(f"FAILED: {counted(len(self.faults), 'fault')}")
        elif self.passed:
            agreement = "but outputs differ by rounding" if noise else "and the outputs agree"
            lines.append(f"PASSED: no fault was found, {agreement}")
        return "\n".join(map(printable, lines))

    def to_json(self) -> str:
        """An error that is not finite, as for NaN in an output, is null."""
        data = {"format": FORMAT, "passed": self.passed} | _plain(self)
        stems = {id(each): stem for stem, each in self._examples().items()}
        for entry, finding in zip(data["findings"], self.findings, strict=True):
            stem = stems.get(id(finding.example))
            entry |= {"is_fault": finding.is_fault, "example": stem and f"{stem}.tflite"}
        return json.dumps(data, indent=2)

    def save(self, folder: PathLike) -> list[Path]:
        """Write fault_N.tflite and fault_N.npz for each fault, and this report as JSON.

        Raises OutputError if the folder holds such files already. Returns the models' paths.
        """
        check_folder(folder)
        make_folder(Path(folder))
        models = []
        for stem, example in self._examples().items():
            models.append(Path(folder, f"{stem}.tflite"))
            write_file(models[-1], model_chunks(example.model))
            if example.inputs:
                np.savez(arrays := io.BytesIO(), **example.inputs)  # type: ignore[arg-type]
                write_file(Path(folder, f"{stem}.npz"), [arrays.getbuffer()])
        write_file(Path(folder, REPORT), [self.to_json().encode(), b"\n"])
        return models

    def _examples(self) -> dict[str, Example]:
        return {f"fault_{n}": f.example for n, f in enumerate(self.faults, 1) if f.example}


def check_folder(folder: PathLike) -> None:
    """Raises OutputError unless results can go there without replacing any file."""
    path = Path(folder)
    if path.exists() and not path.is_dir():
        raise OutputError(f"{folder}: cannot write there: it is a file")
    taken = [*path.glob(REPORT), *path.glob("fault_*.tflite"), *path.glob("fault_*.npz")]
    if taken:
        raise OutputError(f"{folder}: it holds {min(taken).name} already; choose another folder")


def _outcome(run: WholeRun) -> str:
    if run.symptom is None:
        return "it loads" if run.error is None else f"right, with an error of {run.error:.2g}"
    size = f", with an error of {run.error:.2g}" if run.error and math.isfinite(run.error) else ""
    return f"{_SYMPTOMS[run.symptom]}{size} ({run.detail})"


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in fields(value) if f.repr}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
