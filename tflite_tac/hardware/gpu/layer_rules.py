"""Rules for convolutions, pools, matrix products and other layers."""

from tflite_tac.graph import Activation
from tflite_tac.hardware.gpu.forms import POOLS
from tflite_tac.hardware.gpu.node import Node, right_aligned
from tflite_tac.hardware.gpu.rulebook import BOTH, CLASSIC, LITERT, requires

_BASIC_LSTM = 1


@requires(BOTH, "TRANSPOSE_CONV", names=("stride_h", "stride_w"))
@requires(BOTH, POOLS, names=("stride_h", "stride_w", "filter_height", "filter_width"))
@requires(
    BOTH,
    "CONV_2D DEPTHWISE_CONV_2D",
    names=("stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor"),
)
def positive_options(node: Node, names: tuple[str, ...]) -> str | None:
    """None of {names} is below 1."""
    for name in names:
        if (value := node.options.get(name, 0)) < 1:
            return f"{name} is {value}; it must be 1 or more"
    return None


@requires(BOTH, "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV", counts=(1, 2))
@requires(BOTH, "FULLY_CONNECTED", counts=(0, 1, 2))
@requires(BOTH, "custom:MaxUnpooling2D custom:Resampler", counts=(2,))
@requires(CLASSIC, "DENSIFY", counts=(0,))
def runtime_input_count(node: Node, counts: tuple[int, ...]) -> str | None:
    """It has {counts} runtime inputs."""
    count = len(node.runtime_inputs)
    if count in counts:
        return None
    bound = f"the limit is {counts[-1]}" if count > counts[-1] else f"it needs {counts[0]}"
    return f"it has {count} runtime inputs; {bound}"


@requires(BOTH, "DEPTHWISE_CONV_2D")
def consistent_multiplier(node: Node) -> str | None:
    """The output has `depth_multiplier` times the input's channels, as have weights and bias."""
    multiplier = node.options.get("depth_multiplier", 0)
    inputs, weights, outputs = (
        tensor.shape[-1] if tensor.shape else 1
        for tensor in (node["input"], node["weights"], node.output)
    )
    if outputs != inputs * multiplier or weights != outputs:
        return f"depth_multiplier is {multiplier}, with {inputs} channels in and {outputs} out"
    bias = node.get("bias")
    count = bias.elements if bias else 1
    if len(node.inputs) > 2 and count != outputs:
        return f"bias has {count} values for {outputs} channels" if bias else "bias is left out"
    return None


@requires(BOTH, "FULLY_CONNECTED")
def default_weights_format(node: Node) -> str | None:
    """The weights are not shuffled."""
    return "weights_format is not DEFAULT" if node.options.get("weights_format") else None


@requires(BOTH, "FULLY_CONNECTED")
def kept_rank(node: Node) -> str | None:
    """With `keep_num_dims`, input and output have one rank."""
    ranks = node["input"].rank, node.output.rank
    if node.options.get("keep_num_dims") and ranks[0] != ranks[1]:
        return f"keep_num_dims is set, but input has rank {ranks[0]} and output rank {ranks[1]}"
    return None


@requires(LITERT, "FULLY_CONNECTED")
def signed_weights(node: Node) -> str | None:
    """Weights quantized per tensor or per channel are INT8, INT4 or INT2."""
    weights = node["weights"]
    if not weights.quantization or weights.quantization.details:
        return None
    if weights.dtype in ("INT8", "INT4", "INT2"):
        return None
    return f"weights are quantized {weights.dtype}; they must be INT8, INT4 or INT2"


@requires(LITERT, "EMBEDDING_LOOKUP")
def quantized_table(node: Node) -> str | None:
    """An integer table is quantized, and has shape [o,i] or [o,1,1,i]."""
    table = node["table"]
    if table.dtype not in ("INT8", "INT4", "INT2"):
        return None
    if not table.is_quantized:
        return f"table is {table.dtype} with no quantization"
    is_matrix = table.shape[1:-1] in ((), (1, 1))
    return None if is_matrix else f"the quantized table has shape {list(table.shape)}"


@requires(LITERT, "BATCH_MATMUL")
def readable_right_constant(node: Node) -> str | None:
    """A constant right input is float, INT32 or of 8 bits or fewer."""
    right = node["right"]
    readable = ("FLOAT32", "FLOAT16", "INT32", "INT8", "UINT8", "INT4", "INT2")
    if right.is_constant and right.dtype not in readable:
        return f"right input is a constant {right.dtype}"
    return None


@requires(LITERT, "BATCH_MATMUL")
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


@requires(BOTH, "SOFTMAX")
def unit_beta(node: Node) -> str | None:
    """`beta` is 1."""
    beta = node.options.get("beta", 0.0)
    return None if beta == 1 else f"beta is {beta:g}; it must be 1"


@requires(BOTH, "RESIZE_BILINEAR")
def one_sampling_mode(node: Node) -> str | None:
    """`align_corners` and `half_pixel_centers` are not both set."""
    if node.options.get("align_corners") and node.options.get("half_pixel_centers"):
        return "align_corners and half_pixel_centers are both set"
    return None


@requires(BOTH, "LSTM")
def lstm_form(node: Node) -> str | None:
    """The full kernel has 20 or 24 inputs; the basic one 3 runtime and 2 constant inputs, 4
    outputs and no clipping."""
    inputs, options = len(node.inputs), node.options
    if options.get("kernel_type") != _BASIC_LSTM:
        return None if inputs in (20, 24) else f"it has {inputs} inputs; it needs 20 or 24"
    runtime, outputs = len(node.runtime_inputs), len(node.op.outputs)
    if (inputs, runtime, outputs) != (5, 3, 4):
        return f"it has {inputs} inputs, {runtime} of them runtime, and {outputs} outputs"
    return "it clips" if options.get("cell_clip") or options.get("proj_clip") else None


@requires(BOTH, "LSTM")
def lstm_activation(node: Node) -> str | None:
    """The activation is TANH."""
    activation = node.options.get("fused_activation_function", 0)
    if activation == Activation.TANH:
        return None
    name = next((known.name for known in Activation if known == activation), activation)
    return f"the activation is {name}; it must be TANH"


@requires(CLASSIC, "LSTM")
def lstm_gates_of_four(node: Node) -> str | None:
    """The last output of the basic kernel has a last axis that 4 divides."""
    shape = node.op.outputs[-1].shape
    if node.options.get("kernel_type") == _BASIC_LSTM and shape and shape[-1] % 4:
        return f"its last output has {shape[-1]} channels; 4 must divide that"
    return None


@requires(LITERT, "LSTM")
def lstm_layer_norm(node: Node) -> str | None:
    """The full kernel has layer normalization."""
    is_full = node.options.get("kernel_type") != _BASIC_LSTM
    return "it has no layer normalization" if is_full and node.op.input(21) is None else None
