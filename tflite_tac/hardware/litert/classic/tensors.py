"""Rules of the classic delegate for ranks, types, quantization and constant inputs."""

from tflite_tac.graph.ops import SELECTS, group
from tflite_tac.hardware.device import LOAD_FAILURE
from tflite_tac.hardware.litert.common.layers import runtime_input_count
from tflite_tac.hardware.litert.common.layout import AT_RANK_4
from tflite_tac.hardware.litert.common.terms import READ, bhwc, layout_axes
from tflite_tac.hardware.node import Node
from tflite_tac.hardware.rulebook import EVERY_OP, Rules

rules = Rules()


_RUNTIME_ONLY = {"ONE_HOT": "indices"} | dict.fromkeys(SELECTS, "condition")
_RUNTIME_ONLY |= dict.fromkeys(
    group(
        "GATHER SOFTMAX CUMSUM PRELU SLICE STRIDED_SLICE SPLIT SPLIT_V UNPACK",
        "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV",
    ),
    "input",
)


@rules.hazard(_RUNTIME_ONLY, "constant-data", LOAD_FAILURE, "fold the op away, or feed the tensor")
def constant_data(node: Node) -> str | None:
    """The data is constant, as the table of a GATHER often is; or a condition or indices are."""
    name = _RUNTIME_ONLY[node.key]
    return f"the delegate can't read a constant {name}" if node[name].is_constant else None


@rules.hazard(
    group(SELECTS, "CONCATENATION PACK DEQUANTIZE DENSIFY"),
    "constant-rank",
    LOAD_FAILURE,
    AT_RANK_4,
)
def constant_rank(node: Node) -> str | None:
    """A constant has a rank below 4. A select's branches may have one element, and its second
    branch rank 3."""
    is_select = node.op.type in SELECTS
    for tensor in node.present_inputs[is_select:]:
        if is_select and (tensor.elements == 1 or (tensor is node["else"] and tensor.rank == 3)):
            continue
        if tensor.is_constant and tensor.rank < 4:
            return f"the delegate reads this op's constants at rank 4, not as {list(tensor.shape)}"
    return None


@rules.hazard(
    group(SELECTS, "PACK BATCH_MATMUL FULLY_CONNECTED CONV_2D GATHER"),
    "repeated-input",
    LOAD_FAILURE,
    "pass one of the two through a RESHAPE",
)
def repeated_input(node: Node) -> str | None:
    """One runtime tensor is two of the inputs, unless PACK has to reshape them."""
    inputs, rank, axis = node.runtime_inputs, node.output.rank, node.options.get("axis", 0)
    if len(set(inputs)) == len(inputs):
        return None
    if node.op.type == "PACK" and -rank <= axis < rank:
        piece = list(bhwc(node.output.shape))
        piece[layout_axes(rank)[axis]] = 1
        if tuple(piece) != bhwc(inputs[0].shape):
            return None
    return "the delegate can't read one tensor twice"


@rules.hazard(EVERY_OP, "runtime-scalar", LOAD_FAILURE, "give the tensor shape [1]")
def runtime_scalar(node: Node) -> str | None:
    """A runtime tensor has rank 0."""
    for tensor in (*node.inputs, *node.op.outputs):
        if tensor and not tensor.shape and not tensor.is_constant:
            return f"{node.name(tensor)} is a runtime tensor of rank 0, which has no GPU layout"
    return None


@rules.hazard(EVERY_OP, "unusable-quantization", LOAD_FAILURE, "quantize the tensor with one scale")
def unusable_quantization(node: Node) -> str | None:
    """A runtime INT8 or UINT8 tensor has no scale, or several."""
    for tensor in (*node.inputs, *node.op.outputs):
        if tensor and tensor.dtype in ("INT8", "UINT8") and not tensor.is_constant:
            scales = len(tensor.quantization.scale) if tensor.quantization else 0
            if scales != 1:
                return f"{node.name(tensor)} is {tensor.dtype} with {scales} scales, not 1"
    return None


@rules.hazard("DEQUANTIZE", "dequantize-unquantized", LOAD_FAILURE, "use CAST", evidence=READ)
def unquantized_input(node: Node) -> str | None:
    """A runtime input is not quantized, and does not come from DENSIFY."""
    source = node["input"]
    producer = node.look_around().producer(source)
    if source.is_constant or source.is_quantized or (producer and producer.type == "DENSIFY"):
        return None
    return f"input is a runtime {source.dtype} with no quantization"


@rules.hazard("DENSIFY", "densify-dense", LOAD_FAILURE, "remove the op", evidence=READ)
def dense_input(node: Node) -> str | None:
    """The input is not sparse."""
    return None if node["input"].sparsity else "input is not sparse"


rules.require(runtime_input_count, "DENSIFY", counts=(0,))
