"""What the classic delegate accepts and then can't build, which cancels it for the whole model."""

from collections.abc import Callable

from tflite_tac.hardware.gpu.elementwise_rules import alpha_mismatch
from tflite_tac.hardware.gpu.forms import COMPARISONS, RELUS
from tflite_tac.hardware.gpu.layout_rules import backward_strides
from tflite_tac.hardware.gpu.node import Node
from tflite_tac.hardware.gpu.rulebook import CLASSIC, EVERY_OP, Check, hazard


def _fails_late(ops: str, kind: str, way_out: str) -> Callable[[Check], Check]:
    return hazard(CLASSIC, ops, kind, "load-failure", way_out=way_out)


@_fails_late(EVERY_OP, "runtime-scalar", "give the tensor shape [1]")
def runtime_scalar(node: Node) -> str | None:
    """A runtime tensor has rank 0."""
    for tensor in (*node.inputs, *node.op.outputs):
        if tensor and not tensor.shape and not tensor.is_constant:
            return f"{node.name(tensor)} is a runtime tensor of rank 0, which has no GPU layout"
    return None


@_fails_late(EVERY_OP, "unusable-quantization", "quantize the tensor with one scale")
def unusable_quantization(node: Node) -> str | None:
    """A runtime INT8 or UINT8 tensor has no scale, or several."""
    for tensor in (*node.inputs, *node.op.outputs):
        if tensor and tensor.dtype in ("INT8", "UINT8") and not tensor.is_constant:
            scales = len(tensor.quantization.scale) if tensor.quantization else 0
            if scales != 1:
                return f"{node.name(tensor)} is {tensor.dtype} with {scales} scales, not 1"
    return None


@_fails_late(f"ADD ADD_N MUL {COMPARISONS} {RELUS}", "constant-inputs", "fold the op away")
def constant_inputs(node: Node) -> str | None:
    """Every input is constant."""
    return None if node.runtime_inputs else "every input is constant"


@_fails_late(
    f"DIV SUB FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM POW SQUARED_DIFFERENCE LOGICAL_AND {COMPARISONS}",
    "repeated-input",
    "simplify the op away",
)
def repeated_input(node: Node) -> str | None:
    """Both inputs are the same tensor."""
    return "both inputs are the same tensor" if node["left"] is node["right"] else None


@_fails_late("PRELU", "prelu-alpha-shape", "store one alpha for each channel")
def prelu_alpha_shape(node: Node) -> str | None:
    """`alpha` is neither a vector of C values nor the input's HxWxC."""
    return alpha_mismatch(node)


@_fails_late("CONV_2D", "grouped-runtime-weights", "make the weights constant")
def grouped_runtime_weights(node: Node) -> str | None:
    """A grouped convolution has runtime weights."""
    weights = node["weights"]
    if not weights.is_constant and weights.shape[-1:] != node["input"].shape[-1:]:
        return "the convolution is grouped, and its weights are computed at run time"
    return None


@_fails_late("FULLY_CONNECTED", "fully-connected-flatten", "RESHAPE the input to rank 2 first")
def implicit_flatten(node: Node) -> str | None:
    """Constant weights are wider or narrower than the input's last axis."""
    weights, shape = node["weights"], node["input"].shape
    if weights.is_constant and weights.shape[-1:] != shape[-1:]:
        return f"input has shape {list(shape)}, which weights {list(weights.shape)} must flatten"
    return None


@_fails_late("BATCH_MATMUL", "batch-matmul-constant", "use FULLY_CONNECTED")
def constant_operand(node: Node) -> str | None:
    """An input is constant, other than a right one of rank 2."""
    left, right = node["left"], node["right"]
    if left.is_constant or (right.is_constant and right.rank != 2):
        constant = left if left.is_constant else right
        return f"{node.name(constant)} is a constant of rank {constant.rank}"
    return None


@hazard(CLASSIC, "BATCH_MATMUL", "batch-matmul-adjoint", "wrong-output", way_out="TRANSPOSE first")
def ignored_adjoint(node: Node) -> str | None:
    """`adj_x` or `adj_y` is set; the delegate reads neither."""
    flags = [flag for flag in ("adj_x", "adj_y") if node.options.get(flag)]
    return f"the delegate ignores {' and '.join(flags)}" if flags else None


@_fails_late("TRANSPOSE", "transpose-rank-1", "remove the op")
def short_permutation(node: Node) -> str | None:
    """The input has rank 1."""
    return "input has rank 1; the delegate transposes 2 to 4" if node["input"].rank == 1 else None


@_fails_late("SLICE STRIDED_SLICE", "runtime-slice-bounds", "make the bounds constant")
def runtime_bounds(node: Node) -> str | None:
    """A bound is not constant."""
    computed = [tensor for tensor in node.present_inputs[1:] if not tensor.is_constant]
    return f"{node.name(computed[0])} is computed at run time" if computed else None


@_fails_late("STRIDED_SLICE", "backward-slice", "use GATHER with constant indices")
def backward_slice(node: Node) -> str | None:
    """A stride is not positive."""
    return backward_strides(node)


@_fails_late("DEQUANTIZE", "dequantize-unquantized", "use CAST")
def unquantized_input(node: Node) -> str | None:
    """A runtime input is not quantized, and does not come from DENSIFY."""
    source = node["input"]
    producer = node.subgraph.producer(source)
    if source.is_constant or source.is_quantized or (producer and producer.type == "DENSIFY"):
        return None
    return f"input is a runtime {source.dtype} with no quantization"


@_fails_late("DENSIFY", "densify-dense", "remove the op")
def dense_input(node: Node) -> str | None:
    """The input is not sparse."""
    return None if node["input"].sparsity else "input is not sparse"
