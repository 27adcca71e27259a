"""Rules of ML Drift for ranks, types, quantization and constant inputs."""

from tflite_tac.graph import Tensor
from tflite_tac.graph.ops import CUSTOM_NORMS, RELUS, SELECTS, group
from tflite_tac.hardware.device import LOAD_FAILURE, WRONG_OUTPUT
from tflite_tac.hardware.litert.common.elementwise import reads_as_float
from tflite_tac.hardware.litert.common.tensors import has_rank, has_type, is_constant, not_constant
from tflite_tac.hardware.litert.common.terms import GPU_BINARY, bhwc, layout_axes
from tflite_tac.hardware.node import Node
from tflite_tac.hardware.rulebook import EVERY_OP, Rules

rules = Rules()

_RUNTIME_ONLY = {
    "DYNAMIC_UPDATE_SLICE": ("input", "update"),
    "EMBEDDING_LOOKUP": ("indices",),
    "ONE_HOT": ("indices",),
} | dict.fromkeys(
    ("CUMSUM", "DEPTHWISE_CONV_2D", "PRELU", "SPLIT", "UNPACK", "custom:custom_call.PixelShuffle"),
    ("input",),
)


@rules.requires(EVERY_OP)
def quantized_per_tensor(node: Node) -> str | None:
    """Quantized data, as opposed to weights, has one scale."""
    for tensor in (*node.inputs, *node.op.outputs):
        if tensor and tensor.quantization and _has_many_scales(tensor) and _is_data(node, tensor):
            return (
                f"{node.name(tensor)} has {len(tensor.quantization.scale)} scales; the limit is 1"
            )
    return None


def _has_many_scales(tensor: Tensor) -> bool:
    assert tensor.quantization
    return tensor.quantization.per_channel and tensor.dtype in ("INT8", "UINT8")


def _is_data(node: Node, tensor: Tensor) -> bool:
    if node.op.type == "FULLY_CONNECTED" and tensor is node["weights"]:
        return False
    return not tensor.is_constant or node.op.type in ("CONCATENATION", "GATHER", "PACK")


@rules.requires("TRANSPOSE", name="input", least=2)
@rules.requires("SLICE DYNAMIC_UPDATE_SLICE STABLEHLO_BROADCAST_IN_DIM", name="input", least=1)
@rules.requires("EMBEDDING_LOOKUP", name="table", least=2)
def has_least_rank(node: Node, name: str, least: int) -> str | None:
    """`{name}` has rank {least} or more."""
    rank = node[name].rank
    return f"{name} has rank {rank}; it needs {least} or more" if rank < least else None


@rules.hazard(_RUNTIME_ONLY, "constant-data", LOAD_FAILURE, "fold the op away, or feed the tensor")
def constant_data(node: Node) -> str | None:
    """The data, or the indices of a lookup, is constant."""
    for name in _RUNTIME_ONLY[node.key]:
        if node[name].is_constant:
            return f"constant {name} crashes the accelerator"
    return None


@rules.hazard(
    "STRIDED_SLICE", "constant-data", WRONG_OUTPUT, "fold the op away, or feed the tensor"
)
def sliced_constant(node: Node) -> str | None:
    """The input is constant."""
    return "the GPU reads a constant input as zeros" if node["input"].is_constant else None


@rules.hazard(
    "DEQUANTIZE", "dequantize-constant", LOAD_FAILURE, "store the constant at rank 4, or as a float"
)
def dequantized_constant(node: Node) -> str | None:
    """A quantized constant has rank 2 or 3, and a first axis longer than 1."""
    source = node["input"]
    if source.is_constant and source.rank < 4 and bhwc(source.shape)[0] > 1:
        return f"the GPU can't lay out a dequantized constant of shape {list(source.shape)}"
    return None


@rules.hazard(
    group(SELECTS, "PACK"), "float16-constant", WRONG_OUTPUT, "store the constant as FLOAT32"
)
def float16_constant(node: Node) -> str | None:
    """An input is the DEQUANTIZE of a float16 constant."""
    for tensor in node.present_inputs:
        if tensor.is_constant and tensor.dtype == "FLOAT16" != node.output.dtype:
            return f"the GPU misreads {node.name(tensor)}, a float16 constant"
    return None


@rules.hazard(GPU_BINARY, "float16-constant", WRONG_OUTPUT, "fold the op away")
def float16_constants(node: Node) -> str | None:
    """Both inputs are."""
    if node.output.dtype != "FLOAT16" and all(
        tensor.is_constant and tensor.dtype == "FLOAT16" for tensor in node.present_inputs
    ):
        return "the GPU misreads two float16 constants"
    return None


@rules.hazard("FULLY_CONNECTED", "runtime-weights-bias", WRONG_OUTPUT, "ADD the bias after")
def bias_of_runtime_weights(node: Node) -> str | None:
    """The weights are computed at run time, and there is a bias."""
    if node.get("bias") and not node["weights"].is_constant:
        return "the GPU drops the bias when the weights are computed at run time"
    return None


@rules.hazard("FULLY_CONNECTED", "sparse-weights", WRONG_OUTPUT, "store the weights dense")
def sparse_weights(node: Node) -> str | None:
    """It reads sparse weights with no DENSIFY."""
    return "the GPU reads sparse weights as dense" if node["weights"].sparsity else None


@rules.hazard(EVERY_OP, "sparse-float16-weights", WRONG_OUTPUT, "store the weights dense")
def sparse_float16_weights(node: Node) -> str | None:
    """An input is the DEQUANTIZE of a DENSIFY of float16 weights."""
    for tensor in node.inputs:
        op = node.dequantizer(tensor) if tensor else None
        source = op.input(0) if op else None
        densify = (
            node.look_around().producer(source) if source and source.dtype == "FLOAT16" else None
        )
        if tensor and densify and densify.type == "DENSIFY":
            return f"the sparse float16 values of {node.name(tensor)} never reach the GPU"
    return None


@rules.hazard(EVERY_OP, "empty-tensor", LOAD_FAILURE, "remove the op, or that input")
def empty_tensor(node: Node) -> str | None:
    """The output has no elements."""
    return "the GPU can't hold an output with no elements" if 0 in node.output.shape else None


@rules.hazard(
    "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED", "runtime-bias", LOAD_FAILURE, "ADD the bias after"
)
def runtime_bias(node: Node) -> str | None:
    """The weights are constant and the bias is not."""
    bias = node.get("bias")
    if bias and not bias.is_constant and node["weights"].is_constant:
        return "a runtime bias with constant weights crashes the accelerator"
    return None


@rules.hazard("ONE_HOT", "runtime-values", LOAD_FAILURE, "make the values constant")
def runtime_values(node: Node) -> str | None:
    """The on or off value is not constant."""
    computed = [name for name in ("on_value", "off_value") if not node[name].is_constant]
    return f"a runtime {computed[0]} crashes the accelerator" if computed else None


@rules.hazard(
    group(GPU_BINARY, SELECTS, "CONCATENATION GATHER PACK"),
    "constant-type",
    LOAD_FAILURE,
    "use INT32, INT8 or a float",
)
def constant_type(node: Node) -> str | None:
    """A constant is not float, INT32, BOOL or quantized to 8 bits."""
    for tensor in node.inputs:
        if tensor is None or not tensor.is_constant or tensor.dtype in ("INT32", "BOOL"):
            continue
        if not reads_as_float(tensor):
            return f"a constant of type {tensor.dtype} crashes the accelerator"
    return None


@rules.hazard(
    group(SELECTS, "PACK BATCH_MATMUL FULLY_CONNECTED CONV_2D DYNAMIC_UPDATE_SLICE"),
    "repeated-input",
    LOAD_FAILURE,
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


rules.require(not_constant, "BATCH_MATMUL", name="left")
rules.require(not_constant, "DYNAMIC_UPDATE_SLICE", name="start")
rules.require(not_constant, "custom:Convolution2DTransposeBias", name="input")
rules.require(
    not_constant, group(RELUS, "SOFTMAX CONV_2D TRANSPOSE_CONV SLICE SPLIT_V"), name="input"
)
rules.require(is_constant, "custom:Convolution2DTransposeBias", name="weights")
rules.require(is_constant, CUSTOM_NORMS, name="bias")
rules.require(is_constant, group(CUSTOM_NORMS, "composite:odml.rms_norm"), name="scale")
rules.require(is_constant, "EMBEDDING_LOOKUP", name="table")
rules.require(is_constant, "TRANSPOSE_CONV", name="bias")
rules.require(is_constant, "PRELU", name="alpha")
rules.require(is_constant, "SPLIT_V", name="axis")
rules.require(is_constant, "SPLIT_V", name="sizes")
rules.require(is_constant, "TOPK_V2", name="k")
rules.require(has_type, "STABLEHLO_CBRT", name="input", types=("FLOAT32", "FLOAT16", "BFLOAT16"))
rules.require(has_type, "EMBEDDING_LOOKUP", name="table", types=("FLOAT32", "INT8", "INT4", "INT2"))
rules.require(has_type, "DYNAMIC_UPDATE_SLICE", name="start", types=("INT32",))
rules.require(has_rank, "DYNAMIC_UPDATE_SLICE", name="start", ranks=(1,))
