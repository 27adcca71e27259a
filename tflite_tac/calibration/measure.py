"""Time models in LiteRT on a machine that may be busy with other work.

Noise only ever adds time, and it comes in bursts. So the models take turns, round after round,
and each keeps its fastest run: a burst spoils one turn of every model, not every run of one.
"""

import os
import platform
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_tac.runtime import LoadedModel, Port, RuntimeFailure

Progress = Callable[[str, float], None]
"""Is told what is going on, and how much of that is done, from 0 to 1."""

_TURN_US = 4000
_MAX_RUNS = 20
_MIN_ROUNDS = 2


def load_each(
    loaders: Mapping[str, Callable[[], LoadedModel]],
    seconds: float,
    report: Callable[[float], None],
) -> tuple[dict[str, LoadedModel], dict[str, str]]:
    """The models that loaded and ran once before time was up, and why each other one did not."""
    loaded: dict[str, LoadedModel] = {}
    failures: dict[str, str] = {}
    waiting, deadline = list(loaders)[::-1], time.monotonic() + seconds
    while waiting and time.monotonic() < deadline:
        name = waiting.pop()
        try:
            model = loaders[name]()
            model.time_us(_inputs(model))
            loaded[name] = model
        except RuntimeFailure as failure:
            failures[name] = str(failure)
            if failure.status != "fails":
                # The process died, and the loaded models with it.
                waiting += reversed(loaded)
                loaded.clear()
        report(1 - len(waiting) / len(loaders))
    return loaded, failures | dict.fromkeys(waiting, "time ran out")


def fastest_runs_us(
    models: Mapping[str, LoadedModel], seconds: float, report: Callable[[float], None]
) -> dict[str, float]:
    """Each model's first signature on noise, for about that long but for two rounds at least."""
    inputs = {name: _inputs(model) for name, model in models.items()}
    fastest = dict.fromkeys(models, float("inf"))
    start, turns = time.monotonic(), 0
    while models:
        for name, model in models.items():
            # The first run of a turn finds the caches cold, so a quick model gets several.
            runs = min(_MAX_RUNS, 2 + int(_TURN_US / fastest[name])) if turns >= len(models) else 1
            fastest[name] = min(fastest[name], *model.time_us(inputs[name], runs=runs))
            turns += 1
            done = min((time.monotonic() - start) / seconds, turns / len(models) / _MIN_ROUNDS)
            report(min(done, 1.0))
            if done >= 1:
                return fastest
    return fastest


def processor_name() -> str:
    """As precise a name as the system gives without running another program."""
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(errors="replace").splitlines():
            if line.startswith("model name"):
                return " ".join(line.partition(":")[2].split())
    known = os.environ.get("PROCESSOR_IDENTIFIER")
    return known or f"{platform.machine()} processor".strip()


def _inputs(model: LoadedModel) -> dict[str, NDArray[Any]]:
    ports = next(iter(model.signatures.values())).inputs
    return {name: _noise(port) for name, port in ports.items()}


def _noise(port: Port) -> NDArray[Any]:
    random = np.random.default_rng(0)
    if port.dtype == "bytes":
        return np.full(port.shape, b"a")
    dtype = np.dtype(port.dtype)
    if dtype.kind == "f":
        return np.asarray(random.uniform(0.1, 1, port.shape), dtype)
    # Wider integers are usually indices, which must stay in range.
    return np.asarray(random.integers(0, 100 if dtype.itemsize < 4 else 2, port.shape), dtype)
