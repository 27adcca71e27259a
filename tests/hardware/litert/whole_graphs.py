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


@dataclass(frozen=True)
class Reference:
    values: dict
    """Of every tensor, by name, from the CPU's builtin kernels."""
    tolerances: dict
    """By precision and output, for each element."""

    @property
    def largest(self):
        return max(np.abs(each.astype("f8")).max(initial=0) for each in self.values.values())


def reference(case, cpu):
    """None if the CPU rejects the graph, or a value in it is not finite.

    Every tensor is made an output, so that the CPU's memory planner can overwrite none. A graph
    may magnify rounding errors, or round them into a choice. Its outputs are therefore allowed
    several times the change that shaking its inputs by one rounding error brings about.
    """
    main, *others = case.model.subgraphs
    exposed = replace(main, outputs=tuple(t for op in main.ops for t in op.outputs))
    signatures = (signature_of(exposed, "all", 0),)
    data = model_bytes(replace(case.model, subgraphs=(exposed, *others), signatures=signatures))
    is_quantized = any(tensor.is_quantized for tensor in main.tensors)
    rng, tolerances = np.random.default_rng(0), {}
    try:
        with cpu.load_cpu(data, xnnpack=False) as loaded:
            values = loaded.run(case.inputs)
            if not all(np.isfinite(each).all() for each in values.values()):
                return None
            for precision in PRECISIONS:
                step, share = _ROUNDING["quantized" if is_quantized else precision]
                runs = [loaded.run(_shaken(case, step, rng)) for _ in range(_SHAKES)]
                tolerances[precision] = {
                    t.name: _tolerance(t, values[t.name], [run[t.name] for run in runs], share)
                    for t in main.outputs
                }
    except RuntimeFailure:
        return None
    return Reference(values, tolerances)


def _shaken(case, step, rng):
    def shake(tensor, values):
        if tensor.is_quantized:
            limits = np.iinfo(values.dtype)
            return np.clip(values + rng.integers(-1, 2, values.shape), limits.min, limits.max)
        return values * rng.normal(1, step, values.shape) if values.dtype.kind == "f" else values

    given = {tensor: case.inputs[tensor.name] for tensor in case.model.subgraphs[0].inputs}
    return {t.name: np.asarray(shake(t, values), values.dtype) for t, values in given.items()}


def _tolerance(tensor, expected, shaken, share):
    expected = expected.astype("f8")
    moved = np.abs(np.array(shaken, "f8") - expected).max(initial=0)
    if tensor.is_quantized:
        return 256 * share + _MARGIN * moved
    if "FLOAT" not in tensor.dtype:
        return _MARGIN * moved
    return share * np.abs(expected).max(initial=0.1) + _MARGIN * moved


def outcome(data, case, expected, gpu, precision):
    """RIGHT, WRONG or FAILS, and the wrong outputs or LiteRT's words."""
    try:
        with gpu.load_gpu(data, enforce_f32=precision == "float32") as loaded:
            found = loaded.run(case.inputs)
    except RuntimeFailure as failure:
        return FAILS, str(failure)
    wrong = [
        name
        for name, tolerance in expected.tolerances[precision].items()
        if not _is_close(found[name], expected.values[name], tolerance)
    ]
    return WRONG if wrong else RIGHT, " ".join(wrong)


@dataclass(frozen=True)
class Trial:
    stage: str
    precision: str
    hazards: set
    """The kinds for which `check` fails the model."""
    result: str
    details: str


def hazards_of(report):
    return {hazard.kind for hazard in report.hazards if hazard.strikes}


def trials(case, cpu, gpu, stages=STAGES, precisions=PRECISIONS):
    """A Trial for each stage and precision; none for a graph that has no reference."""
    if (expected := reference(case, cpu)) is None:
        return []
    found, original = [], model_bytes(case.model)
    for stage in stages:
        data = original
        if stage == "after":
            data = tflite_tac.annotate(original, rewrite=True).to_bytes()
        hazards = hazards_of(tflite_tac.inspect(data))
        for precision in precisions:
            result = outcome(data, case, expected, gpu, precision)
            found.append(Trial(stage, precision, hazards, *result))
    return found


def _is_close(found, expected, tolerance):
    if found.size != expected.size:
        return False
    return np.all(np.abs(found.astype("f8").ravel() - expected.ravel()) <= tolerance)
