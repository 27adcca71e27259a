"""Inputs that ML Drift accepts without looking, and then misreads or aborts on."""

from tflite_tac.hardware.gpu.elementwise_rules import reads_as_float
from tflite_tac.hardware.gpu.forms import BINARY, SELECTS
from tflite_tac.hardware.gpu.node import Node, bhwc, layout_axes
from tflite_tac.hardware.gpu.rulebook import EVERY_OP, fails_to_load, wrong_output

_RUNTIME_ONLY = {
    "DYNAMIC_UPDATE_SLICE": ("input", "update"),
    "EMBEDDING_LOOKUP": ("indices",),
    "ONE_HOT": ("indices",),
} | dict.fromkeys(
    ("CUMSUM", "DEPTHWISE_CONV_2D", "PRELU", "SPLIT", "UNPACK", "custom:custom_call.PixelShuffle"),
    ("input",),
)


@fails_to_load(" ".join(_RUNTIME_ONLY), "constant-data", "fold the op away, or feed the tensor")
def constant_data(node: Node) -> str | None:
    """The data, or the indices of a lookup, is constant."""
    for name in _RUNTIME_ONLY[node.form.key]:
        if node[name].is_constant:
            return f"constant {name} crashes the accelerator"
    return None


@wrong_output("STRIDED_SLICE", "constant-data", "fold the op away, or feed the tensor")
def sliced_constant(node: Node) -> str | None:
    """The input is constant."""
    return "the GPU reads a constant input as zeros" if node["input"].is_constant else None


@fails_to_load("DEQUANTIZE", "dequantize-constant", "store the constant at rank 4, or as a float")
def dequantized_constant(node: Node) -> str | None:
    """A quantized constant has rank 2 or 3, and a first axis longer than 1."""
    source = node["input"]
    if source.is_constant and source.rank < 4 and bhwc(source.shape)[0] > 1:
        return f"the GPU can't lay out a dequantized constant of shape {list(source.shape)}"
    return None


@wrong_output(f"{SELECTS} PACK", "float16-constant", "store the constant as FLOAT32")
def float16_constant(node: Node) -> str | None:
    """An input is the DEQUANTIZE of a float16 constant."""
    for tensor in node.present_inputs:
        if tensor.is_constant and tensor.dtype == "FLOAT16" != node.output.dtype:
            return f"the GPU misreads {node.name(tensor)}, a float16 constant"
    return None


@wrong_output("FULLY_CONNECTED", "runtime-weights-bias", "ADD the bias after")
def bias_of_runtime_weights(node: Node) -> str | None:
    """The weights are computed at run time, and there is a bias."""
    if node.get("bias") and not node["weights"].is_constant:
        return "the GPU drops the bias when the weights are computed at run time"
    return None


@wrong_output("FULLY_CONNECTED", "sparse-weights", "store the weights dense")
def sparse_weights(node: Node) -> str | None:
    """It reads sparse weights with no DENSIFY."""
    return "the GPU reads sparse weights as dense" if node["weights"].sparsity else None


@wrong_output(EVERY_OP, "sparse-float16-weights", "store the weights dense")
def sparse_float16_weights(node: Node) -> str | None:
    """An input is the DEQUANTIZE of a DENSIFY of float16 weights."""
    for tensor in node.inputs:
        op = node.dequantizer(tensor) if tensor else None
        source = op.input(0) if op else None
        densify = node.subgraph.producer(source) if source and source.dtype == "FLOAT16" else None
        if tensor and densify and densify.type == "DENSIFY":
            return f"the sparse float16 values of {node.name(tensor)} never reach the GPU"
    return None


@fails_to_load(EVERY_OP, "empty-tensor", "remove the op, or that input")
def empty_tensor(node: Node) -> str | None:
    """The output has no elements."""
    return "the GPU can't hold an output with no elements" if 0 in node.output.shape else None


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
