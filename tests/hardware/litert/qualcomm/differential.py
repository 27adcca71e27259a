"""Compare the forecast for a model with what Qualcomm's compiler and simulator do with it."""

import lzma
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from msgspec import msgpack

from tests.hardware.litert.qualcomm import compiler
from tflite_tac.emulation import reference
from tflite_tac.graph import Model
from tflite_tac.graph.facts import shielded_subgraphs
from tflite_tac.hardware.device import LOAD_FAILURE, WRONG_OUTPUT
from tflite_tac.hardware.litert.cpu_kernels import CPU_KERNELS
from tflite_tac.hardware.registry import DEFAULT_PROFILE
from tflite_tac.hardware.target import resolve_target
from tflite_tac.placement.forecast import forecast_model
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.serde.reader import read_model

TARGET = resolve_target(DEFAULT_PROFILE, "NPU,CPU")
RECORD = Path(__file__).with_name("verdicts.msgpack.xz")
_BATCH = 32


@dataclass(frozen=True)
class Outcome:
    cpu_ops: int | None = None
    """None if the compiler can't even partition the model."""
    partitions: int | None = None
    compiles: bool = False
    wrong: bool | None = None
    """Whether the simulator's outputs differ from the CPU's; None if they can't be compared."""
    remarks: str = ""

    def same_placement(self, other):
        return (self.cpu_ops, self.partitions) == (other.cpu_ops, other.partitions)


def forecast(model):
    found = forecast_model(model, TARGET)
    hazards = [each.hazard for each in found.hazards if each.strikes and each.device == 0]
    refusals = [r.message for t in found.tables for v in t.verdicts[0] for r in v.refusals]
    remarks = "; ".join([*(hazard.kind for hazard in hazards), *refusals])
    effects = {hazard.effect for hazard in hazards}
    compiles, wrong = LOAD_FAILURE not in effects, WRONG_OUTPUT in effects
    # The plugin counts a call as one op, whatever it hides.
    hidden = sum(len(model.subgraphs[index].ops) for index in shielded_subgraphs(model))
    calls = sum(len(table.calls) for table in found.tables)
    return Outcome(
        found.cpu_ops - hidden + calls, found.compiled_partitions, compiles, wrong, remarks
    )


def observe(cases):
    """An Outcome for each. Most share a file with others, which saves most of the time."""
    is_alone = {c.name: c.model.subgraphs[1:] or not forecast(c.model).compiles for c in cases}
    plain = [case for case in cases if not is_alone[case.name]]
    batches = [plain[first : first + _BATCH] for first in range(0, len(plain), _BATCH)]
    batches += [[case] for case in cases if is_alone[case.name]]
    found = {}
    for batch in batches:
        divided = _halving(_divided, batch, [Outcome()] * len(batch))
        outcomes = _halving(_compiled, batch, divided)
        found |= {case.name: outcome for case, outcome in zip(batch, outcomes, strict=True)}
    return [found[case.name] for case in cases]


def _halving(step, cases, known):
    """One model that fails takes its whole file with it."""
    subgraphs = tuple(each for case in cases for each in case.model.subgraphs)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cases.tflite")
        path.write_bytes(model_bytes(Model(subgraphs)))
        try:
            return step(cases, known, path)
        except compiler.Fails as failure:
            if len(cases) == 1:
                return [replace(known[0], remarks=str(failure))]
    half = len(cases) // 2
    return _halving(step, cases[:half], known[:half]) + _halving(step, cases[half:], known[half:])


def compared(expected, observed):
    """How the forecast fares, in the words of the sweep's table."""
    if observed.cpu_ops is None:
        return "not partitioned, " + ("missed" if expected.compiles else "reported")
    if not observed.same_placement(expected):
        return "placement differs"
    if not observed.compiles:
        return "does not compile, " + ("missed" if expected.compiles else "reported")
    if not expected.compiles:
        return "compiles, falsely reported"
    if observed.wrong is None:
        return "compiles, not compared"
    if observed.wrong:
        return "wrong, " + ("reported" if expected.wrong else "missed")
    return "right, falsely reported" if expected.wrong else "right"


def record(observed):
    """The graphs are kept too, since any change to the generator would draw others."""
    rows = [(c.name, model_bytes(c.model), replace(found, remarks="")) for c, found in observed]
    RECORD.write_bytes(lzma.compress(msgpack.encode(rows)))


def recorded():
    """By name: the model, and what the compiler and the simulator did with it."""
    data = lzma.decompress(RECORD.read_bytes())
    rows = msgpack.decode(data, type=list[tuple[str, bytes, Outcome]])
    return {name: (read_model(data).model, outcome) for name, data, outcome in rows}


def is_valid(case):
    """Whether the CPU runs it, or has no say. The generator does not rule out what it rejects."""
    ops = [op for subgraph in case.model.subgraphs for op in subgraph.ops]
    try:
        return any(op.type not in CPU_KERNELS for op in ops) or bool(_on_cpu(case))
    except compiler.Fails:
        return False


def on_cpu(model, inputs):
    return compiler.isolated(compiler.on_cpu, model_bytes(reference(model)), inputs)


def _on_cpu(case):
    return on_cpu(case.model, _inputs(case))


def _inputs(case):
    """Floats fit float16, so that no rounding flips a comparison."""
    values = (case.inputs[tensor.name] for tensor in case.model.subgraphs[0].inputs)
    return [each.astype("f2").astype("f4") if each.dtype == "f4" else each for each in values]


def _divided(cases, known, path):
    found = compiler.divisions(path, path.parent)
    groups = [[found[index]] for index in range(len(cases))] if cases[1:] else [found.values()]
    return [Outcome(sum(d.cpu_ops for d in g), sum(d.partitions for d in g)) for g in groups]


def _compiled(cases, known, path):
    if not any(each.partitions for each in known):
        return [replace(each, compiles=each.cpu_ops is not None) for each in known]
    compiler.compile_into(path, path.parent, cpu_seconds=4 + len(cases) // 2)
    return [
        replace(
            each, **{"compiles": True} | (_judged(path.parent, at, case) if each.partitions else {})
        )
        for at, (case, each) in enumerate(zip(cases, known, strict=True))
    ]


def _judged(work, index, case):
    subgraph = case.model.subgraphs[0]
    expected = None
    try:
        expected = _on_cpu(case)
        found = compiler.isolated(compiler.simulated, work, index, _inputs(case))
    except compiler.Fails as failure:
        if expected is not None and str(failure) == compiler.CRASHES:
            return {"remarks": str(failure), "wrong": True}
        return {"remarks": str(failure), "compiles": compiler.CANNOT_RUN not in str(failure)}
    ops = (op for each in case.model.subgraphs for op in each.ops)
    steps = sum(any(tensor.is_quantized for tensor in op.tensors) for op in ops)
    errors = [*map(partial(_error, steps), found, expected, subgraph.outputs)]
    return {"wrong": not all(e <= 1 for e in errors), "remarks": f"{np.max(errors):.3g} tolerances"}


def _error(quantized_ops, found, expected, tensor):
    """In units of what rounding explains. Values beyond float16's range are not judged."""
    if found.size != expected.size:
        return np.inf
    found, expected = found.astype("f8").ravel(), expected.astype("f8").ravel()
    defined = np.abs(expected) < (6e4 if "FLOAT" in tensor.dtype else np.inf)
    if tensor.is_quantized:
        tolerance = quantized_ops * (2 if tensor.dtype != "INT16" else 64)
    elif "FLOAT" in tensor.dtype:
        tolerance = np.abs(expected[defined]).max(initial=0.05) * (0.02 + 0.04 * quantized_ops)
    else:
        tolerance = 0.5
    return np.abs(found - expected)[defined].max(initial=0.0) / tolerance
