"""Compare the forecast for a model with what LiteRT's accelerator does with it."""

from dataclasses import dataclass

import numpy as np

import tflite_tac
from tests.fixtures.models import cpu_versions
from tflite_tac.runtime import RuntimeFailure
from tflite_tac.runtime.target import installed_target
from tflite_tac.serde.new_model import model_bytes


@dataclass(frozen=True)
class Outcome:
    loads: bool
    cpu_ops: int | None = None
    wrong: bool | None = None
    """Whether the GPU's outputs differ from the CPU's; None if they can't be compared."""
    remarks: str = ""

    def same_placement(self, other):
        return (self.loads, self.cpu_ops) == (other.loads, other.cpu_ops)


def forecast(model, **options):
    """By default for the release that is installed, and in float32, as `observe` runs it."""
    options.setdefault("runtime_version", installed_target().runtime_version)
    options = {"precision": "float32", **options}
    report = tflite_tac.inspect(model_bytes(model), **options).to_dict()
    ops = {(s["index"], op["index"]): op for s in report["subgraphs"] for op in s["ops"]}
    on_gpu = {place for place, op in ops.items() if op["forecast"] == "GPU"}
    hazards = [
        h
        for h in report["hazards"]
        if any((h["subgraph"], at) in on_gpu for at in h["ops"])
        or (not h["ops"] and h["kind"] in ("returned-input", "repeated-output"))
    ]
    remarks = [h["kind"] for h in report["hazards"]]
    remarks += [reason for op in ops.values() for reason in op["refusals"].get("GPU", ())]
    if not report["forecast"]["loads"]:
        return Outcome(False, remarks="; ".join(remarks))
    wrong = any(hazard["effect"] == "wrong-output" for hazard in hazards)
    return Outcome(True, len(ops) - len(on_gpu), wrong, "; ".join(remarks))


def observe(case, cpu, gpu):
    """None if the CPU kernels reject the case, which the generator does not rule out."""
    data, expected = model_bytes(case.model), None
    ops = [op for subgraph in case.model.subgraphs for op in subgraph.ops]
    if all(op.type in cpu_versions() for op in ops):
        try:
            with cpu.load_cpu(data, xnnpack=False) as loaded:
                expected = loaded.run(case.inputs)
        except RuntimeFailure:
            return None
    try:
        loaded = gpu.load_gpu(data)
    except RuntimeFailure as failure:
        return Outcome(False, remarks=f"{failure.status}: {failure}")
    with loaded:
        cpu_ops, reasons = loaded.accelerator.cpu_ops, "; ".join(loaded.accelerator.reasons)
        if expected is not None and cpu_ops == len(ops):
            return Outcome(True, cpu_ops, None, reasons)
        try:
            found = loaded.run(case.inputs)
        except RuntimeFailure as failure:
            return Outcome(False, remarks=f"running it {failure.status}: {failure}")
    if expected is None:
        return Outcome(True, cpu_ops, None, reasons)
    # The CPU also quantizes the activations of an op with float inputs and integer weights.
    steps = sum(any(tensor.is_quantized for tensor in op.tensors) for op in ops)
    wrong = any(
        differ(found[tensor.name], expected[tensor.name], tensor, steps)
        for tensor in case.model.subgraphs[0].outputs
    )
    return Outcome(True, cpu_ops, wrong, reasons)


def differ(found, expected, tensor, quantized_steps):
    if found.size != expected.size:
        return True
    found, expected = found.astype("f8").ravel(), expected.astype("f8").ravel()
    defined = np.isfinite(expected)
    largest = np.abs(expected[defined]).max(initial=1.0)
    if tensor.is_quantized:
        tolerance = 2 * quantized_steps
    elif "FLOAT" in tensor.dtype:
        tolerance = largest * (4e-3 + 0.04 * quantized_steps)
    else:
        tolerance = 0
    return not np.all(np.abs(found[defined] - expected[defined]) <= tolerance)
