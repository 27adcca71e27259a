"""Rules of ML Drift for convolutions, matrix products, fused kernels and other layers."""

from typing import Any

from tflite_tac.graph import Padding
from tflite_tac.graph.ops import CUSTOM_NORMS, ROTARY_EMBEDDINGS, group
from tflite_tac.hardware.device import FLOAT16, FLOAT32, LOAD_FAILURE, WRONG_OUTPUT
from tflite_tac.hardware.litert.common.layers import _BASIC_LSTM
from tflite_tac.hardware.litert.common.terms import bhwc, is_vector, right_aligned
from tflite_tac.hardware.node import Node
from tflite_tac.hardware.rulebook import Rules
from tflite_tac.serde.options import read_attributes

rules = Rules()


MOST_MATRIX_ROWS = {FLOAT32: 8, FLOAT16: 16}
"""With more rows, a matrix product runs as a convolution."""

_AS_MATRIX = "RESHAPE the input to rank 2 first"


@rules.requires("FULLY_CONNECTED")
def signed_weights(node: Node) -> str | None:
    """Weights quantized per tensor or per channel are INT8, INT4 or INT2."""
    weights = node["weights"]
    if not weights.quantization or weights.quantization.details:
        return None
    if weights.dtype in ("INT8", "INT4", "INT2"):
        return None
    return f"weights are quantized {weights.dtype}; they must be INT8, INT4 or INT2"


@rules.requires("EMBEDDING_LOOKUP")
def quantized_table(node: Node) -> str | None:
    """An integer table is quantized, and has shape [o,i] or [o,1,1,i]."""
    table = node["table"]
    if table.dtype not in ("INT8", "INT4", "INT2"):
        return None
    if not table.is_quantized:
        return f"table is {table.dtype} with no quantization"
    is_matrix = table.shape[1:-1] in ((), (1, 1))
    return None if is_matrix else f"the quantized table has shape {list(table.shape)}"


@rules.requires("BATCH_MATMUL")
def readable_right_constant(node: Node) -> str | None:
    """A constant right input is float, INT32 or of 8 bits or fewer."""
    right = node["right"]
    readable = ("FLOAT32", "FLOAT16", "INT32", "INT8", "UINT8", "INT4", "INT2")
    if right.is_constant and right.dtype not in readable:
        return f"right input is a constant {right.dtype}"
    return None


@rules.requires("BATCH_MATMUL")
def equal_batches(node: Node) -> str | None:
    """The batch axes are equal, unless the right input is a constant of rank 2."""
    left, right = node["left"], node["right"]
    if (right.is_constant and right.rank == 2) or max(left.rank, right.rank) > 4:
        return None
    stored, declared = (
        [right_aligned(shape)[:2] for shape in shapes]
        for shapes in ((left.shape, right.shape), (left.shape_signature, right.shape_signature))
    )
    # The stored size of a resizable axis is a placeholder.
    if all(a == b or -1 in (c, d) for a, b, c, d in zip(*stored, *declared, strict=False)):
        return None
    return f"it broadcasts the batch axes of {list(left.shape)} and {list(right.shape)}"


@rules.requires("LSTM")
def lstm_layer_norm(node: Node) -> str | None:
    """The full kernel has layer normalization."""
    is_full = node.options.get("kernel_type") != _BASIC_LSTM
    return "it has no layer normalization" if is_full and node.op.input(21) is None else None


@rules.hazard("FULLY_CONNECTED", "fully-connected-flatten", WRONG_OUTPUT, _AS_MATRIX)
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


def _rows_without_batch(node: Node) -> int:
    batch, height, width, _ = bhwc(node["input"].shape)
    return height * width if batch == 1 else 0


_ROWS = "FULLY_CONNECTED", "fully-connected-rows"
_KEEP_ROWS = f"set keep_num_dims, or {_AS_MATRIX}"


@rules.hazard(*_ROWS, WRONG_OUTPUT, _KEEP_ROWS)
def merged_rows(node: Node) -> str | None:
    """With quantized weights, the output merges the input's leading axes."""
    return _merges_rows(node) if _rows_without_batch(node) <= MOST_MATRIX_ROWS[FLOAT32] else None


@rules.hazard(*_ROWS, LOAD_FAILURE, _KEEP_ROWS)
def many_merged_rows(node: Node) -> str | None:
    """The same, with a first axis of 1 and over 16 rows, as in a transformer with dynamic-range
    quantization. The GPU then uses a convolution, whose code lacks an index for the batch."""
    return _merges_rows(node) if _rows_without_batch(node) > MOST_MATRIX_ROWS[FLOAT16] else None


@rules.hazard(*_ROWS, WRONG_OUTPUT, _KEEP_ROWS, precision=FLOAT16)
@rules.hazard(*_ROWS, LOAD_FAILURE, _KEEP_ROWS, precision=FLOAT32)
def several_merged_rows(node: Node) -> str | None:
    """The same with 9 to 16 rows, which is a wrong output in float16 and a failure in float32."""
    return None if merged_rows(node) or many_merged_rows(node) else _merges_rows(node)


@rules.hazard(
    "CONV_2D",
    "quantized-pointwise-conv",
    WRONG_OUTPUT,
    "take the stride with a STRIDED_SLICE first",
)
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


@rules.hazard("CONV_2D", "grouped-runtime-weights", WRONG_OUTPUT, "make the weights constant")
def grouped_runtime_weights(node: Node) -> str | None:
    """A grouped convolution has runtime weights."""
    weights = node["weights"]
    if not weights.is_constant and weights.shape[-1:] != node["input"].shape[-1:]:
        return "the GPU ignores the groups when the weights are computed at run time"
    return None


@rules.hazard("DEPTHWISE_CONV_2D", "depthwise-1x1-multiplier", WRONG_OUTPUT, "use CONV_2D")
def depthwise_multiplier(node: Node) -> str | None:
    """A 1x1 kernel has a `depth_multiplier` above 1, on several channels."""
    multiplier = node.options.get("depth_multiplier", 1)
    if node["weights"].shape[1:3] == (1, 1) and multiplier > 1 < bhwc(node["input"].shape)[3]:
        return f"the GPU misorders 1x1 weights with depth_multiplier {multiplier}"
    return None


@rules.hazard(
    "DEPTHWISE_CONV_2D", "depthwise-runtime-weights", LOAD_FAILURE, "make the weights constant"
)
def depthwise_runtime_weights(node: Node) -> str | None:
    """Runtime weights have a `depth_multiplier` above 1."""
    multiplier = node.options.get("depth_multiplier", 1)
    if multiplier > 1 and not node["weights"].is_constant:
        return f"runtime weights with depth_multiplier {multiplier} crash the accelerator"
    return None


@rules.hazard(
    "TRANSPOSE_CONV", "transpose-conv-padding", WRONG_OUTPUT, "use VALID padding, then SLICE"
)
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


@rules.hazard(
    "SOFTMAX", "softmax-rank-1", WRONG_OUTPUT, "RESHAPE to [1,n] first, and the result back"
)
def softmax_rank_1(node: Node) -> str | None:
    """The input has rank 1."""
    source = node["input"]
    return "at rank 1 the GPU returns all ones" if source.rank == 1 < source.elements else None


@rules.hazard("PRELU", "prelu-batch", LOAD_FAILURE, "store one alpha for each channel")
def prelu_batch(node: Node) -> str | None:
    """`alpha` has the input's HxWxC, and the batch is above 1."""
    batch = bhwc(node["input"].shape)[0]
    if batch > 1 and not is_vector(node["alpha"].shape):
        return f"the GPU can't apply alpha {list(node['alpha'].shape)} to a batch of {batch}"
    return None


@rules.hazard("LSTM", "lstm-cells", WRONG_OUTPUT, "use a multiple of 4 cells")
def lstm_cells(node: Node) -> str | None:
    """The number of cells is no multiple of 4."""
    cells = bhwc(node.output.shape)[3]
    return f"the GPU mixes up the gates of {cells} cells" if cells % 4 else None


@rules.requires(group(CUSTOM_NORMS, "composite:odml.rms_norm composite:odml.group_norm"))
def one_value_per_channel(node: Node) -> str | None:
    """Any scale or bias is a vector with one value for each channel."""
    shape = node["input"].shape
    is_group_norm = node.key == "composite:odml.group_norm"
    channels = shape[-1:] if is_group_norm else bhwc(shape)[3:]
    for name in ("scale", "bias"):
        tensor = node.get(name)
        if not tensor:
            continue
        found = tensor.shape[-1:] if is_vector(tensor.shape) and not is_group_norm else tensor.shape
        if found != channels:
            return f"{name} has shape {list(tensor.shape)}, and input {list(shape)}"
    return None


@rules.requires("composite:odml.group_norm")
def channels_last_norm(node: Node) -> str | None:
    """`epsilon` is given. A layer norm reduces the last axis. A group norm has `num_groups` and
    its channels last, and with a `sub_type` reduces all axes but the first."""
    attributes = read_attributes(node.options.get("composite_attributes", b""))
    last = node["input"].rank - 1
    axes, sub_type = _reduction_axes(attributes), attributes.get("sub_type")
    is_group_norm = axes is not None if sub_type is None else sub_type == 0
    for name in ("epsilon", "num_groups")[: 1 + is_group_norm]:
        if attributes.get(name) is None:
            return f"attribute {name} is missing"
    if is_group_norm and attributes.get("channel_axis", last) != last:
        return f"channel_axis is {attributes['channel_axis']}; it must be {last}"
    wanted = list(range(1, last + 1)) if sub_type == 0 else [last]
    return None if axes in (None, wanted) else f"it reduces axes {axes}; they must be {wanted}"


def _reduction_axes(attributes: dict[str, Any]) -> Any:
    axes = attributes.get("_TENSOR_V1_reduction_axes")
    return axes.get("TENSOR_DATA", []) if isinstance(axes, dict) else axes


@rules.requires("composite:odml.scaled_dot_product_attention")
def matching_attention_shapes(node: Node) -> str | None:
    """Key and value have one shape and the query's channels; a mask has a channel for each key."""
    query, key, value = (bhwc(node[name].shape) for name in ("query", "key", "value"))
    if key != value or query[3] != key[3]:
        return f"query, key and value have shapes {list(query)}, {list(key)} and {list(value)}"
    mask = node.get("mask")
    if mask and bhwc(mask.shape)[3] != key[1]:
        return f"mask has shape {list(mask.shape)} for {key[1]} keys"
    return f"it has {len(node.inputs)} inputs; the limit is 4" if len(node.inputs) > 4 else None


@rules.requires(group(ROTARY_EMBEDDINGS, "custom:custom_call.absolute_positional_embedding"))
def one_position_per_column(node: Node) -> str | None:
    """The last input, the positions, has the first one's width; each other has an output."""
    inputs, outputs = node.present_inputs, len(node.op.outputs)
    if len(inputs) > 3 or outputs != len(inputs) - 1:
        return f"it has {len(inputs)} inputs and {outputs} outputs"
    data, positions = inputs[0].shape, inputs[-1].shape
    if bhwc(data)[2] == bhwc(positions)[2]:
        return None
    return f"input has shape {list(data)}, and the positions {list(positions)}"
