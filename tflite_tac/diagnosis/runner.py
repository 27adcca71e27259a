"""Run models on the CPU and the GPU within one time limit, and say what went wrong."""

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, TypeVar

from tflite_tac.graph import Tensor
from tflite_tac.hardware.device import FLOAT32
from tflite_tac.runtime import Runtime, RuntimeFailure
from tflite_tac.serde.source import ModelInput
from tflite_tac.verification.calls import Call, CallSequence
from tflite_tac.verification.inputs import Arrays

T = TypeVar("T")
Kind = Literal["wrong-output", "load-failure", "run-failure", "crash", "hang"]

# Once the whole model has hung, each trial that hangs too would take up the full limit again.
_HANG_LIMIT_S = 30.0
_TIMED_OUT = re.compile("Timed out waiting|WaitForCompletion timeout|DEADLINE_EXCEEDED")


class OutOfTime(Exception):
    """The time limit has passed."""


@dataclass(frozen=True)
class Symptom:
    kind: Kind
    detail: str
    error: float | None = None
    """For a wrong output: the largest error, as `verify` measures it."""
    log: tuple[str, ...] = ()
    """LiteRT's error lines."""
    tensors: tuple[Tensor, ...] = field(default=(), compare=False)
    """The outputs that are wrong."""

    def is_like(self, other: "Symptom") -> bool:
        """A smaller model may fail for a new reason, and that is another fault."""
        if self.kind != other.kind or self.kind not in ("load-failure", "run-failure"):
            return self.kind == other.kind
        return re.sub(r"\d+", "", self.detail) == re.sub(r"\d+", "", other.detail)


class Runner:
    """Every method raises OutOfTime once `time_limit` seconds have passed."""

    def __init__(self, runtime: Runtime, time_limit: float) -> None:
        self.runtime = runtime
        self.gpu_runs = 0
        self.xnnpack = False
        """Whether XNNPACK is the judge, because the builtin kernels can't run the model."""
        self._deadline = time.monotonic() + time_limit
        self._call_limit_s = runtime.time_limit_s

    def on_cpu(
        self, model: ModelInput, calls: Sequence[Call], *, xnnpack: bool = False
    ) -> list[Arrays]:
        """Raises RuntimeFailure."""
        sequence, xnnpack = CallSequence(list(calls)), xnnpack or self.xnnpack
        return self.timed(lambda: sequence.outputs(self.runtime.load_cpu(model, xnnpack=xnnpack)))

    def on_gpu(
        self, model: ModelInput, calls: Sequence[Call], precision: str
    ) -> list[Arrays] | Symptom:
        """Raises RuntimeFailure if LiteRT twice gives up waiting for a result.

        It waits a fixed time, which a right model can pass on a software driver or a busy machine.
        """
        try:
            return self._on_gpu(model, calls, precision)
        except RuntimeFailure:
            self.runtime.close()
            return self._on_gpu(model, calls, precision)

    def timed(self, work: Callable[[], T]) -> T:
        """Do some work with the runtime in the time that is left."""
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise OutOfTime
        before = self.runtime.time_limit_s
        self.runtime.time_limit_s = min(self._call_limit_s, left)
        try:
            return work()
        except RuntimeFailure as failure:
            if failure.status == "hangs" and time.monotonic() >= self._deadline:
                raise OutOfTime from failure
            raise
        finally:
            self.runtime.time_limit_s = before

    def _on_gpu(
        self, model: ModelInput, calls: Sequence[Call], precision: str
    ) -> list[Arrays] | Symptom:
        self.gpu_runs += 1
        kind: Kind = "load-failure"
        try:
            load = self.runtime.load_gpu
            with self.timed(lambda: load(model, enforce_f32=precision == FLOAT32)) as loaded:
                kind = "run-failure"
                return [self.timed(partial(call.outputs, loaded)) for call in calls]
        except RuntimeFailure as failure:
            if failure.status == "hangs":
                self._call_limit_s = min(self._call_limit_s, _HANG_LIMIT_S)
            if kind == "run-failure" and _TIMED_OUT.search(f"{failure} {failure.log}"):
                raise
            if failure.status != "fails":
                kind = "hang" if failure.status == "hangs" else "crash"
            return Symptom(kind, str(failure), log=failure.error_lines)
