"""Quantization scales that make no sense, or on which a CPU kernel goes wrong."""

import math
from collections.abc import Iterator

from tflite_tac.graph import Op, Tensor
from tflite_tac.graph.ops import COMPARISONS
from tflite_tac.hardware.device import LOAD_FAILURE, WRONG_OUTPUT
from tflite_tac.hardware.node import DelegatedGraph, Node
from tflite_tac.hardware.rulebook import EVERY_OP, SUBGRAPH, Found, Rules

rules = Rules()

_RESCALING = ("ADD", "SUB", "SQUARED_DIFFERENCE")
_RECALIBRATE = "quantize again with other calibration data, or leave the op in float"
_IN_FLOAT = "compare the dequantized values"


def _scales(tensor: Tensor) -> tuple[float, ...]:
    return tensor.quantization.scale if tensor.quantization else ()


@rules.hazard(EVERY_OP, "undefined-scale", WRONG_OUTPUT, _RECALIBRATE, scope=SUBGRAPH)
def undefined_scales(graph: DelegatedGraph) -> Iterator[Found]:
    """A scale is NaN or infinite, because the calibration data gave such values."""
    producers = graph.subgraph.producers
    if bad := [t for t in producers if t.quantization and not math.isfinite(sum(_scales(t)))]:
        message = f"the scale of {bad[0].name[-60:]!r} is {sum(_scales(bad[0]))}"
        yield Found(message, {producers[tensor] for tensor in bad})


@rules.hazard(_RESCALING, "scale-ratio", LOAD_FAILURE, _RECALIBRATE, scope=SUBGRAPH)
def scale_ratios(graph: DelegatedGraph) -> Iterator[Found]:
    """The output's scale is too fine for the inputs'. The CPU's kernel aborts the process as it
    is prepared, even if the GPU would take the op."""
    ops = graph.subgraph.ops
    if bad := [at for at, op in enumerate(ops) if op.type in _RESCALING and _aborts(op)]:
        yield Found(f"LiteRT aborts, because {ops[bad[0]].type} can't rescale to its output", bad)


def _aborts(op: Op) -> bool:
    """The kernel shifts its inputs left, and takes the factor that is left to be below 1."""
    if not op.outputs or not op.outputs[0].quantization:
        return False
    scales = [scale for tensor in op.tensors for scale in _scales(tensor)]
    dtype = op.outputs[0].dtype
    if len(scales) != 3 or not scales[2] or dtype not in ("INT8", "UINT8", "INT16"):
        return False
    left, right, output = scales
    if op.type == "SQUARED_DIFFERENCE":
        return dtype == "INT8" and not (2 * max(left, right)) ** 2 / 2**14 / output < 1
    factor = 2 * max(left, right) / 2 ** (15 if dtype == "INT16" else 20) / output
    return not (factor < 1 or (op.type == "SUB" and factor > 1))


def _largest_scale(node: Node) -> float:
    inputs = [t for t in node.present_inputs if t.dtype in ("INT8", "UINT8", "INT16")]
    return max((scale for tensor in inputs for scale in _scales(tensor)), default=0)


@rules.hazard(COMPARISONS, "comparison-scale", LOAD_FAILURE, _IN_FLOAT)
def unit_scale(node: Node) -> str | None:
    """An input is quantized with a scale of exactly 1. The CPU's kernel aborts on the first run."""
    message = f"LiteRT aborts when the CPU runs {node.op.type} on an input with a scale of 1"
    return message if _largest_scale(node) == 1 else None


@rules.hazard(COMPARISONS, "comparison-scale", WRONG_OUTPUT, _IN_FLOAT)
def large_scale(node: Node) -> str | None:
    """An input is quantized with a scale above 1, which the CPU's kernel applies wrongly."""
    scale = _largest_scale(node)
    return f"the CPU can't compare values with a scale of {scale:.3g}" if scale > 1 else None
