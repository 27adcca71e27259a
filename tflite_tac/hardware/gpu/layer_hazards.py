"""Accepted convolutions, matrix products and other layers that go wrong."""

from tflite_tac.graph import Padding
from tflite_tac.hardware.gpu.node import Node, bhwc, is_vector
from tflite_tac.hardware.gpu.rulebook import BOTH, fails_to_load, hazard, wrong_output

_AS_MATRIX = "RESHAPE the input to rank 2 first"


@wrong_output("FULLY_CONNECTED", "fully-connected-flatten", _AS_MATRIX)
def implicit_flatten(node: Node) -> str | None:
    """The weights' width is not the input's last axis, or the input has rank 1."""
    weights, shape = node["weights"].shape, node["input"].shape
    if weights[-1:] == bhwc(shape)[3:] or node["input"].shape_signature[1:][-1:] == (-1,):
        return None
    return f"the GPU does not flatten input {list(shape)} for weights {list(weights)}"


def _merges_rows(node: Node) -> str | None:
    shape, output, weights = node["input"].shape, node.output.shape, node["weights"]
    if not weights.is_quantized or not weights.is_constant or implicit_flatten(node):
        return None
    if bhwc(shape)[:3] == bhwc(output)[:3]:
        return None
    return f"with quantized weights the GPU does not merge {list(shape)} into rows"


def _is_one_image(node: Node) -> bool:
    batch, height, _, _ = bhwc(node["input"].shape)
    return batch == 1 < height


@wrong_output("FULLY_CONNECTED", "fully-connected-rows", f"set keep_num_dims, or {_AS_MATRIX}")
def merged_rows(node: Node) -> str | None:
    """With quantized weights, the output merges the input's leading axes."""
    return None if _is_one_image(node) else _merges_rows(node)


@fails_to_load("FULLY_CONNECTED", "fully-connected-rows", f"set keep_num_dims, or {_AS_MATRIX}")
def merged_rows_of_image(node: Node) -> str | None:
    """The same, where the input is [1,h,w,c]."""
    return _merges_rows(node) if _is_one_image(node) else None


@wrong_output("CONV_2D", "quantized-pointwise-conv", "take the stride with a STRIDED_SLICE first")
def quantized_pointwise_conv(node: Node) -> str | None:
    """A 1x1 convolution with INT8 or INT4 weights has a stride or groups."""
    weights, shape = node["weights"], node["input"].shape
    if weights.shape[1:3] != (1, 1) or weights.dtype not in ("INT8", "INT4"):
        return None
    if not weights.is_constant:
        return None
    if shape[1:3] != node.output.shape[1:3] and node.output.shape[1:3] != (1, 1):
        return "the GPU ignores the stride of a 1x1 convolution with quantized weights"
    if shape[3:] != weights.shape[3:]:
        return "the GPU ignores the groups of a 1x1 convolution with quantized weights"
    return None


@wrong_output("CONV_2D", "grouped-runtime-weights", "make the weights constant")
def grouped_runtime_weights(node: Node) -> str | None:
    """A grouped convolution has runtime weights."""
    weights = node["weights"]
    if not weights.is_constant and weights.shape[-1:] != node["input"].shape[-1:]:
        return "the GPU ignores the groups when the weights are computed at run time"
    return None


@wrong_output("DEPTHWISE_CONV_2D", "depthwise-1x1-multiplier", "use CONV_2D")
def depthwise_multiplier(node: Node) -> str | None:
    """A 1x1 kernel has a `depth_multiplier` above 1, on several channels."""
    multiplier = node.options.get("depth_multiplier", 1)
    if node["weights"].shape[1:3] == (1, 1) and multiplier > 1 < bhwc(node["input"].shape)[3]:
        return f"the GPU misorders 1x1 weights with depth_multiplier {multiplier}"
    return None


@fails_to_load("DEPTHWISE_CONV_2D", "depthwise-runtime-weights", "make the weights constant")
def depthwise_runtime_weights(node: Node) -> str | None:
    """Runtime weights have a `depth_multiplier` above 1."""
    multiplier = node.options.get("depth_multiplier", 1)
    if multiplier > 1 and not node["weights"].is_constant:
        return f"runtime weights with depth_multiplier {multiplier} crash the accelerator"
    return None


@hazard(
    BOTH,
    "TRANSPOSE_CONV",
    "transpose-conv-activation",
    "wrong-output",
    way_out="make the activation an op of its own",
)
def transpose_conv_activation(node: Node) -> str | None:
    """It has a fused activation."""
    has_one = node.options.get("fused_activation_function")
    return "the GPU ignores the fused activation" if has_one else None


@wrong_output("TRANSPOSE_CONV", "transpose-conv-padding", "use VALID padding, then SLICE")
def transpose_conv_padding(node: Node) -> str | None:
    """SAME padding comes out differently from the input's size, which the GPU uses, than from the
    output's: a 3x3 kernel that doubles an odd size, for one."""
    if node.options.get("padding") != Padding.SAME:
        return None
    shapes = [bhwc(tensor.shape) for tensor in (node["weights"], node["input"], node.output)]
    for axis, option in ((1, "stride_h"), (2, "stride_w")):
        kernel, *sizes = (shape[axis] for shape in shapes)
        stride = max(node.options.get(option, 1), 1)
        taken, wanted = (max(kernel - 1 - (size - 1) % stride, 0) // 2 for size in sizes)
        if taken != wanted:
            return f"the GPU shifts the result when it enlarges {sizes[0]} to {sizes[1]}"
    return None


@wrong_output("SOFTMAX", "softmax-rank-1", "RESHAPE to [1,n] first, and the result back")
def softmax_rank_1(node: Node) -> str | None:
    """The input has rank 1."""
    source = node["input"]
    return "at rank 1 the GPU returns all ones" if source.rank == 1 < source.elements else None


@fails_to_load("PRELU", "prelu-batch", "store one alpha for each channel")
def prelu_batch(node: Node) -> str | None:
    """`alpha` has the input's HxWxC, and the batch is above 1."""
    batch = bhwc(node["input"].shape)[0]
    if batch > 1 and not is_vector(node["alpha"].shape):
        return f"the GPU can't apply alpha {list(node['alpha'].shape)} to a batch of {batch}"
    return None


@wrong_output("LSTM", "lstm-cells", "use a multiple of 4 cells")
def lstm_cells(node: Node) -> str | None:
    """The number of cells is no multiple of 4."""
    cells = bhwc(node.output.shape)[3]
    return f"the GPU mixes up the gates of {cells} cells" if cells % 4 else None
