"""Judge a whole graph, before or after --rewrite, by what the accelerator makes of it."""

from dataclasses import dataclass, replace

import numpy as np

import tflite_tac
from tflite_tac.graph.builder import signature_of
from tflite_tac.runtime import RuntimeFailure
from tflite_tac.serde.new_model import model_bytes

RIGHT, WRONG, FAILS = "right", "wrong", "fails"
STAGES = ("before", "after")
PRECISIONS = ("float32", "float16")

# For each precision: the rounding error of one op, and the error that always counts as right.
_ROUNDING = {"float32": (1e-6, 1e-3), "float16": (1e-3, 2e-2), "quantized": (2e-2, 6e-2)}
_SHAKES = 4
_MARGIN = 8


class Reference:
    """What the CPU's builtin kernels give. Raises RuntimeFailure if they reject the graph.

    Every tensor is made an output, so that the CPU's memory planner can overwrite none.
    """

    def __init__(self, case, cpu):
        main, *others = case.model.subgraphs
        exposed = replace(main, outputs=tuple(t for op in main.ops for t in op.outputs))
        signatures = (signature_of(exposed, "all", 0),)
        model = replace(case.model, subgraphs=(exposed, *others), signatures=signatures)
        self._case, self._cpu, self._data = case, cpu, model_bytes(model)
        (self.values,) = self._run([case.inputs])

    def wrong_outputs(self, found, precision):
        """A graph may magnify rounding errors, or round them into a choice. Its outputs are
        therefore allowed several times the change that one rounding error in its inputs makes."""
        main = self._case.model.subgraphs[0]
        is_quantized = any(tensor.is_quantized for tensor in main.tensors)
        step, share = _ROUNDING["quantized" if is_quantized else precision]

        def wrong(tensors, runs):
            return [t for t in tensors if not self._is_close(t, found[t.name], runs, share)]

        if suspects := wrong(main.outputs, []):
            rng = np.random.default_rng(0)
            shaken = [_shaken(self._case, step, rng) for _ in range(_SHAKES)]
            suspects = wrong(suspects, self._run(shaken))
        return [tensor.name for tensor in suspects]

    def _is_close(self, tensor, found, runs, share):
        expected = self.values[tensor.name].astype("f8").ravel()
        moved = [np.abs(run[tensor.name].ravel() - expected).max(initial=0) for run in runs]
        tolerance = _MARGIN * max(moved, default=0)
        if tensor.is_quantized:
            tolerance += 256 * share
        elif "FLOAT" in tensor.dtype:
            tolerance += share * np.abs(expected).max(initial=0.1)
        return found.size == expected.size and np.all(np.abs(found.ravel() - expected) <= tolerance)

    def _run(self, samples):
        with self._cpu.load_cpu(self._data, xnnpack=False) as loaded:
            return [loaded.run(inputs) for inputs in samples]


def reference(case, cpu):
    """None if the CPU rejects the graph, or a value in it is not finite."""
    try:
        found = Reference(case, cpu)
    except RuntimeFailure:
        return None
    return found if all(np.isfinite(each).all() for each in found.values.values()) else None


def _shaken(case, step, rng):
    def shake(tensor, values):
        if tensor.is_quantized:
            limits = np.iinfo(values.dtype)
            return np.clip(values + rng.integers(-1, 2, values.shape), limits.min, limits.max)
        return values * rng.normal(1, step, values.shape) if values.dtype.kind == "f" else values

    given = {tensor: case.inputs[tensor.name] for tensor in case.model.subgraphs[0].inputs}
    return {t.name: np.asarray(shake(t, values), values.dtype) for t, values in given.items()}


def outcome(data, case, expected, gpu, precision):
    """RIGHT, WRONG or FAILS, and the wrong outputs or LiteRT's words."""
    try:
        with gpu.load_gpu(data, enforce_f32=precision == "float32") as loaded:
            found = loaded.run(case.inputs)
    except RuntimeFailure as failure:
        return FAILS, str(failure)
    wrong = expected.wrong_outputs(found, precision)
    return WRONG if wrong else RIGHT, " ".join(wrong)


@dataclass(frozen=True)
class Trial:
    stage: str
    precision: str
    hazards: set
    """The kinds for which `check` fails the model."""
    has_risk: bool
    result: str
    details: str


def hazards_of(report):
    return {hazard.kind for hazard in report.hazards if hazard.strikes}


def trials(case, cpu, gpu, stages=STAGES, precisions=PRECISIONS):
    """A Trial for each stage and precision; none for a graph that has no reference.

    The graph is rewritten once, with the default options, and then checked at each precision.
    """
    if (expected := reference(case, cpu)) is None:
        return []
    found, original = [], model_bytes(case.model)
    for stage in stages:
        data = original
        if stage == "after":
            data = tflite_tac.annotate(original, rewrite=True).to_bytes()
        for precision in precisions:
            report = tflite_tac.annotate(data, precision=precision).report
            result = outcome(data, case, expected, gpu, precision)
            found.append(Trial(stage, precision, hazards_of(report), bool(report.risks), *result))
    return found
