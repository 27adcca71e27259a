"""Accepted elementwise ops, selects and casts that go wrong."""

import numpy as np

from tflite_tac.graph import Tensor
from tflite_tac.graph.tensor import BITS
from tflite_tac.hardware.gpu.elementwise_rules import FLOATS, reads_as_float
from tflite_tac.hardware.gpu.forms import ARITHMETIC, BINARY
from tflite_tac.hardware.gpu.node import Node, bhwc, right_aligned, spread
from tflite_tac.hardware.gpu.rulebook import fails_to_load, wrong_output
from tflite_tac.hardware.gpu.signs import is_never_negative

_ORDERED = (
    "SUB DIV FLOOR_DIV FLOOR_MOD RIGHT_SHIFT STABLEHLO_SHIFT_LEFT "
    "LESS LESS_EQUAL GREATER GREATER_EQUAL"
)


def _runtime_and_constant(node: Node) -> tuple[Tensor, Tensor] | None:
    """The inputs in that order, if just one is a constant and it has several elements."""
    left, right = node["left"], node["right"]
    if left.is_constant == right.is_constant:
        return None
    runtime, constant = (right, left) if left.is_constant else (left, right)
    return (runtime, constant) if constant.elements > 1 else None


def _misplaced(node: Node, tensor: Tensor) -> bool:
    """Whether the tensor's own layout puts its axes elsewhere than the output has them."""
    return bhwc(tensor.shape) != spread(tensor.shape, node.output.rank)


@wrong_output(BINARY, "constant-layout", "RESHAPE the runtime input to rank 4, and the result back")
def constant_layout(node: Node) -> str | None:
    """A float or quantized constant varies along the first axis of an output of rank 1 to 3, or
    raises the runtime input's batch from 1. Its values are not all equal.

    The constant is aligned to the right, while a runtime tensor's first axis is always its batch.
    """
    runtime, constant = _runtime_and_constant(node) or (None, None)
    if not runtime or not constant or not reads_as_float(constant):
        return None
    shape, output = constant.shape, node.output.shape
    if right_aligned(shape) != spread(shape, len(output)):
        fault = f"lays constant {list(shape)} along the wrong axes of {list(output)}"
    elif bhwc(runtime.shape)[0] == 1 < bhwc(output)[0]:
        fault = f"does not repeat {list(runtime.shape)} for constant {list(shape)}"
    else:
        return None
    return None if _is_uniform(node, constant) else f"the GPU {fault}"


def _is_uniform(node: Node, constant: Tensor) -> bool:
    node.is_general = False  # Like ops may have other weights.
    values = constant.values()
    if values is None or (constant.quantization and constant.quantization.per_channel):
        return False
    first = values.flat[0]
    return bool(first == values.flat[-1] and (values == first).all())


@wrong_output(BINARY, "low-rank-input", "RESHAPE the runtime input to the output's rank")
def low_rank_input(node: Node) -> str | None:
    """A runtime input has lower rank than the constant, and its first axis is longer than 1."""
    runtime, constant = _runtime_and_constant(node) or (None, None)
    if runtime and constant and _misplaced(node, runtime):
        return f"the GPU broadcasts {list(runtime.shape)} wrongly against {list(constant.shape)}"
    return None


@wrong_output(BINARY, "low-rank-integer-constant", "give the constant the output's rank")
def low_rank_integer_constant(node: Node) -> str | None:
    """An integer or BOOL constant has lower rank than the output, and a first axis above 1."""
    _, constant = _runtime_and_constant(node) or (None, None)
    if constant and not reads_as_float(constant) and _misplaced(node, constant):
        return f"the GPU lays {constant.dtype} constant {list(constant.shape)} along the wrong axes"
    return None


@wrong_output(_ORDERED, "integer-constant-first", "make the constant the right input")
def integer_constant_first(node: Node) -> str | None:
    """The left input is an integer constant with several elements."""
    _, constant = _runtime_and_constant(node) or (None, None)
    if constant is node["left"] and not reads_as_float(node["left"]):
        return f"the GPU swaps the inputs, because the left is an {node['left'].dtype} constant"
    return None


@wrong_output(BINARY, "large-integer-scalar", "repeat the value along the last axis")
def large_integer_scalar(node: Node) -> str | None:
    """An INT32 constant has one element, which FLOAT32 can't hold exactly."""
    for tensor in (node["left"], node["right"]):
        if tensor.dtype == "INT32" and tensor.elements == 1 and (values := tensor.ints()):
            rounded = int(np.float32(values[0]))
            if rounded != values[0]:
                return f"the GPU rounds the constant {values[0]} to {rounded}"
    return None


@wrong_output(ARITHMETIC, "quantized-mixed-rank", "RESHAPE the inputs to one rank")
def quantized_mixed_rank(node: Node) -> str | None:
    """Two quantized runtime inputs differ in rank."""
    left, right = node["left"], node["right"]
    if left.rank == right.rank or left.is_constant or right.is_constant:
        return None
    if not node.output.is_quantized or node.output.dtype not in ("INT8", "UINT8"):
        return None
    return f"the GPU loses the scale when quantized inputs have ranks {left.rank} and {right.rank}"


@wrong_output("ADD SUB MUL DIV", "integer-activation", "use MAXIMUM and MINIMUM after the op")
def integer_activation(node: Node) -> str | None:
    """An INT16 or INT32 op has a fused activation."""
    dtype = node.output.dtype
    if dtype in ("INT16", "INT32") and node.options.get("fused_activation_function"):
        return f"the GPU can't apply a fused activation to {dtype}"
    return None


def _misplaced_condition(node: Node) -> str | None:
    condition = node["condition"]
    if node.op.type == "SELECT" or not _misplaced(node, condition):
        return None
    return f"the GPU broadcasts condition {list(condition.shape)} wrongly"


@wrong_output("SELECT_V2", "low-rank-condition", "RESHAPE the condition to the output's rank")
def low_rank_condition(node: Node) -> str | None:
    """The condition has lower rank than the output, and a first axis longer than 1."""
    return _misplaced_condition(node) if bhwc(node.output.shape)[0] > 1 else None


@fails_to_load("SELECT_V2", "low-rank-condition", "RESHAPE the condition to the output's rank")
def low_rank_condition_without_batch(node: Node) -> str | None:
    """The same, where the output's first axis is 1."""
    return _misplaced_condition(node) if bhwc(node.output.shape)[0] == 1 else None


@wrong_output(
    f"{BINARY} ABS NEG SUM REDUCE_PROD", "quantized-int16", "quantize to 8 bits, or use floats"
)
def quantized_int16(node: Node) -> str | None:
    """The tensors are quantized INT16 with different scales, or the op multiplies them. The GPU
    computes on the stored integers."""
    tensors = [t for t in (*node.inputs, node.output) if t and t.dtype == "INT16"]
    scales = {tensor.quantization.scale for tensor in tensors if tensor.quantization}
    if len(scales) > 1 or (scales and node.op.type in ("MUL", "DIV", "REDUCE_PROD")):
        return "the GPU ignores the scales of INT16 tensors"
    return None


@wrong_output("POW", "pow-negative-base", "multiply instead")
def pow_negative_base(node: Node) -> str | None:
    """The exponent is a constant whole number other than 2 and 3, and the base may be negative,
    where the GPU's power is undefined."""
    exponent = node["right"].values() if node["right"].dtype in FLOATS else None
    if exponent is None or exponent.size > 1:
        return None
    value = float(exponent.flat[0])
    if not value.is_integer() or value in (2, 3):
        return None
    if value and is_never_negative(node["left"], node.subgraph):
        return None
    return f"the GPU can't raise a negative base to the power {value:g}"


@wrong_output("CAST", "cast-8-bit", "cast through INT32, or use DEQUANTIZE")
def cast_8_bit(node: Node) -> str | None:
    """The input is quantized, so that the GPU casts its real values, or UINT8 wraps into INT8."""
    source, output = node["input"], node.output
    if source.is_quantized and source.dtype in ("INT8", "UINT8"):
        return "the GPU casts the real values of the quantized input, and the CPU the stored ones"
    if (source.dtype, output.dtype) == ("UINT8", "INT8"):
        return "the GPU does not wrap UINT8 values above 127 into INT8"
    return None


@wrong_output("BITCAST", "bitcast-resize", "keep the op on the CPU")
def bitcast_resize(node: Node) -> str | None:
    """The types differ in size."""
    source, output = node["input"].dtype, node.output.dtype
    if BITS.get(source) == BITS.get(output):
        return None
    return f"the GPU does not regroup the bits of {source} as {output}"
