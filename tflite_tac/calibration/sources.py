"""Where timings come from: this machine, or a table that the user filled in elsewhere."""

import os
import statistics
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PureWindowsPath

from tflite_tac.calibration.judge import CONTRADICTION, milliseconds
from tflite_tac.calibration.measure import Progress, fastest_runs_us, load_each, processor_name
from tflite_tac.calibration.suite import Case, suite
from tflite_tac.calibration.timings import Timing, read_timings
from tflite_tac.errors import UsageError, suggestion
from tflite_tac.graph import Model
from tflite_tac.hardware.device import CPU, GPU
from tflite_tac.runtime import LoadedModel, Runtime
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.serde.reader import read_model

_MIN_LOAD_LIMIT_S = 25.0
_CALL_LIMIT_S = 20.0


@dataclass(frozen=True)
class TimedModel:
    name: str
    model: Callable[[], Model]
    """Built or read when needed, so that only one is in memory at a time."""
    microseconds: float


@dataclass
class Evidence:
    advice: str
    """What to try if these timings can't be fitted."""
    timed: dict[str, list[TimedModel]] = field(default_factory=dict)
    hardware: dict[str, str] = field(default_factory=dict)
    """Both are by device."""
    notes: list[str] = field(default_factory=list)
    optional: Collection[str] = ()
    """Devices that nobody asked for by name. A failed fit of one must not cost the others'."""


def time_suite(
    devices: Sequence[str] | None, threads: int, seconds: float, progress: Progress
) -> Evidence:
    """Without `devices`, the CPU and any real GPU. A software GPU is timed only when named."""
    if others := set(devices or ()) - {CPU, GPU}:
        raise UsageError(
            f"{min(others)} can't be timed on this machine; time it elsewhere and pass --timings"
        )
    advice = "try again on an idle machine, or with more --seconds"
    evidence = Evidence(advice, optional=() if devices else (GPU,))
    if devices is None or CPU in devices:
        evidence.hardware[CPU] = f"{processor_name()} ({threads} thread{'s' * (threads > 1)})"
    if devices is None or GPU in devices:
        _find_gpu(evidence, is_named=devices is not None)
    # In a mixed order, so that running out of time costs no family all its cases.
    cases = sorted(suite().values(), key=lambda case: zlib.crc32(case.name.encode()))
    for device in evidence.hardware:
        with Runtime(time_limit_s=_CALL_LIMIT_S) as runtime:
            loaders = {
                case.name: partial(_load, runtime, case, device, threads)
                for case in cases
                if device == CPU or case.suits_gpu
            }
            report = partial(progress, f"Loading models on the {device}")
            loaded, failures = load_each(loaders, max(seconds, _MIN_LOAD_LIMIT_S), report)
            times = fastest_runs_us(loaded, seconds, partial(progress, f"Timing the {device}"))
        evidence.timed[device] = [
            TimedModel(case.name, case.model, times[case.name])
            for case in cases
            if case.name in times
        ]
        if failures:
            name, reason = next(iter(failures.items()))
            evidence.notes.append(
                f"{len(failures)} of {len(loaders)} models were not timed on the {device}, "
                f"such as {name}: {reason}"
            )
    return evidence


def _find_gpu(evidence: Evidence, is_named: bool) -> None:
    with Runtime(time_limit_s=_CALL_LIMIT_S) as runtime:
        adapter = runtime.adapter()
    if adapter is None:
        if is_named:
            raise UsageError("LiteRT finds no GPU here; pass --devices CPU")
        evidence.notes.append("The GPU was not timed: LiteRT finds none here.")
    elif not adapter.is_software:
        evidence.hardware[GPU] = adapter.name
    elif is_named:
        evidence.hardware[GPU] = f"the software driver {adapter.name}"
        evidence.notes.append(
            f"The GPU is a software driver, {adapter.name}. Its rates say nothing of a real GPU."
        )
    else:
        evidence.notes.append(f"The GPU was not timed: it is a software driver, {adapter.name}.")


def _load(runtime: Runtime, case: Case, device: str, threads: int) -> LoadedModel:
    data = model_bytes(case.model())
    if device == CPU:
        return runtime.load_cpu(data, threads=threads)
    # Half precision is allowed, as it is by default in apps and in benchmark_model.
    return runtime.load_gpu(data, cpu_fallback=False, enforce_f32=False)


def read_table(
    path: Path, devices: Sequence[str] | None, known_devices: Collection[str], hardware: str
) -> Evidence:
    """The timings of `devices`, or of all. Repeats of one timing count as their median."""
    timings, cases = read_timings(path), suite()
    repeats: dict[tuple[str, Path | Case], list[Timing]] = {}
    for timing in timings:
        if timing.microseconds is None or (devices and timing.device not in devices):
            continue
        if timing.device not in known_devices:
            hint = suggestion(timing.device, known_devices) or f"; use {', '.join(known_devices)}"
            raise UsageError(f"{path}: line {timing.line}: unknown device {timing.device!r}{hint}")
        repeats.setdefault((timing.device, _find(timing, path, cases)), []).append(timing)
    advice = "check the units and the order of the rows, or time the models of --write-suite"
    evidence = Evidence(advice, {device: [] for device in devices or ()})
    for (device, source), same in repeats.items():
        model = source.model if isinstance(source, Case) else partial(_read, source)
        evidence.timed.setdefault(device, []).append(
            TimedModel(source.name, model, _agreed(same, path))
        )
    if not evidence.timed:
        raise UsageError(f"{path}: it holds no timings")
    evidence.hardware = dict.fromkeys(evidence.timed, hardware)
    if empty := sum(timing.microseconds is None for timing in timings):
        evidence.notes.append(f"Rows without a time were left out: {empty}.")
    return evidence


def _find(timing: Timing, table: Path, cases: dict[str, Case]) -> Path | Case:
    """A path from the table's folder, or else a suite model. The suffix may be left out."""
    # This flavour takes both kinds of slash, so a table may come from any system.
    named = PureWindowsPath(timing.model)
    for suffix in ("", ".tflite"):
        if os.path.isfile(path := table.parent / os.path.expanduser(named.as_posix() + suffix)):
            return path.resolve()
    stem = named.name.lower().removesuffix(".tflite")
    if stem in cases:
        return cases[stem]
    beside = [path.name for path in table.parent.glob("*.tflite")]
    raise UsageError(
        f"{table}: line {timing.line}: {timing.model!r} is neither a file, counting from the "
        f"table's folder, nor a model of the suite{suggestion(named.name, [*beside, *cases])}"
    )


def _read(path: Path) -> Model:
    return read_model(path).model


def _agreed(same: list[Timing], path: Path) -> float:
    """The median, provided that more than half of the repeats are near each other."""
    times = sorted((timing.microseconds or 0.0, timing.line) for timing in same)
    majorities = zip(times, times[len(times) // 2 :], strict=False)
    if all(high[0] > CONTRADICTION * low[0] for low, high in majorities):
        (low, low_line), (high, high_line) = times[0], times[-1]
        raise UsageError(
            f"{path}: lines {low_line} and {high_line} contradict each other: {same[0].model} on "
            f"{same[0].device} took {milliseconds(low)} and {milliseconds(high)}"
        )
    return statistics.median(time for time, _ in times)
