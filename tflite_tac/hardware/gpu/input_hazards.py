"""Inputs that ML Drift accepts without looking, and that abort the process when it reads them."""

from tflite_tac.hardware.gpu.elementwise_rules import reads_as_float
from tflite_tac.hardware.gpu.forms import BINARY, SELECTS
from tflite_tac.hardware.gpu.node import Node, bhwc, layout_axes
from tflite_tac.hardware.gpu.rulebook import fails_to_load

_RUNTIME_ONLY = {
    "DYNAMIC_UPDATE_SLICE": ("input", "update"),
    "EMBEDDING_LOOKUP": ("indices",),
    "ONE_HOT": ("indices",),
} | dict.fromkeys(
    ("CUMSUM", "DEPTHWISE_CONV_2D", "PRELU", "SPLIT", "STRIDED_SLICE", "TRANSPOSE_CONV", "UNPACK"),
    ("input",),
)


@fails_to_load(" ".join(_RUNTIME_ONLY), "constant-data", "fold the op away, or feed the tensor")
def constant_data(node: Node) -> str | None:
    """The data, or the indices of a lookup, is constant."""
    for name in _RUNTIME_ONLY[node.op.type]:
        if node[name].is_constant:
            return f"constant {name} crashes the accelerator"
    return None


@fails_to_load("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED", "runtime-bias", "ADD the bias after")
def runtime_bias(node: Node) -> str | None:
    """The weights are constant and the bias is not."""
    bias = node.get("bias")
    if bias and not bias.is_constant and node["weights"].is_constant:
        return "a runtime bias with constant weights crashes the accelerator"
    return None


@fails_to_load("ONE_HOT", "runtime-values", "make the values constant")
def runtime_values(node: Node) -> str | None:
    """The on or off value is not constant."""
    computed = [name for name in ("on_value", "off_value") if not node[name].is_constant]
    return f"a runtime {computed[0]} crashes the accelerator" if computed else None


@fails_to_load(
    f"{BINARY} {SELECTS} CONCATENATION GATHER PACK", "constant-type", "use INT32, INT8 or a float"
)
def constant_type(node: Node) -> str | None:
    """A constant is not float, INT32, BOOL or quantized to 8 bits."""
    for tensor in node.inputs:
        if tensor is None or not tensor.is_constant or tensor.dtype in ("INT32", "BOOL"):
            continue
        if not reads_as_float(tensor):
            return f"a constant of type {tensor.dtype} crashes the accelerator"
    return None


@fails_to_load(
    f"{SELECTS} PACK BATCH_MATMUL FULLY_CONNECTED CONV_2D DYNAMIC_UPDATE_SLICE",
    "repeated-input",
    "pass one of the two through a RESHAPE",
)
def repeated_input(node: Node) -> str | None:
    """One runtime tensor is two of the inputs, and the GPU reshapes neither on its own."""
    inputs = node.runtime_inputs
    if len(set(inputs)) == len(inputs) or _is_reshaped(node):
        return None
    return "reading one tensor twice crashes the accelerator"


def _is_reshaped(node: Node) -> bool:
    shape = bhwc(node.present_inputs[0].shape)
    if node.op.type == "BATCH_MATMUL":
        return shape[0] != 1
    rank, axis = node.output.rank, node.options.get("axis", 0)
    if node.op.type != "PACK" or not -rank <= axis < rank:
        return False
    piece = list(bhwc(node.output.shape))
    piece[layout_axes(rank)[axis]] = 1
    return tuple(piece) != shape
