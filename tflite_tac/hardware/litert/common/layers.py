"""Rules of both GPU delegates for convolutions, pools, matrix products and other layers."""

import struct

from tflite_tac.graph import Activation
from tflite_tac.graph.ops import POOLS
from tflite_tac.hardware.device import WRONG_OUTPUT
from tflite_tac.hardware.node import Node
from tflite_tac.hardware.rulebook import Rules

rules = Rules()


_BASIC_LSTM = 1


@rules.requires("TRANSPOSE_CONV", names=("stride_h", "stride_w"))
@rules.requires(POOLS, names=("stride_h", "stride_w", "filter_height", "filter_width"))
@rules.requires(
    "CONV_2D DEPTHWISE_CONV_2D",
    names=("stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor"),
)
def positive_options(node: Node, names: tuple[str, ...]) -> str | None:
    """None of {names} is below 1."""
    for name in names:
        if (value := node.options.get(name, 0)) < 1:
            return f"{name} is {value}; it must be 1 or more"
    return None


@rules.requires("CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV", counts=(1, 2))
@rules.requires("FULLY_CONNECTED", counts=(0, 1, 2))
@rules.requires("custom:MaxUnpooling2D custom:Resampler", counts=(2,))
def runtime_input_count(node: Node, counts: tuple[int, ...]) -> str | None:
    """It has {counts} runtime inputs."""
    count = len(node.runtime_inputs)
    if count in counts:
        return None
    bound = f"the limit is {counts[-1]}" if count > counts[-1] else f"it needs {counts[0]}"
    return f"it has {count} runtime inputs; {bound}"


@rules.requires("DEPTHWISE_CONV_2D")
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


@rules.requires("FULLY_CONNECTED")
def default_weights_format(node: Node) -> str | None:
    """The weights are not shuffled."""
    return "weights_format is not DEFAULT" if node.options.get("weights_format") else None


@rules.requires("FULLY_CONNECTED")
def kept_rank(node: Node) -> str | None:
    """With `keep_num_dims`, input and output have one rank."""
    ranks = node["input"].rank, node.output.rank
    if node.options.get("keep_num_dims") and ranks[0] != ranks[1]:
        return f"keep_num_dims is set, but input has rank {ranks[0]} and output rank {ranks[1]}"
    return None


@rules.requires("SOFTMAX")
def unit_beta(node: Node) -> str | None:
    """`beta` is 1."""
    beta = node.options.get("beta", 0.0)
    return None if beta == 1 else f"beta is {beta:g}; it must be 1"


@rules.requires("RESIZE_BILINEAR")
def one_sampling_mode(node: Node) -> str | None:
    """`align_corners` and `half_pixel_centers` are not both set."""
    if node.options.get("align_corners") and node.options.get("half_pixel_centers"):
        return "align_corners and half_pixel_centers are both set"
    return None


@rules.requires("LSTM")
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


@rules.requires("LSTM")
def lstm_activation(node: Node) -> str | None:
    """The activation is TANH."""
    activation = node.op.activation
    if activation == Activation.TANH:
        return None
    name = next((known.name for known in Activation if known == activation), activation)
    return f"the activation is {name}; it must be TANH"


@rules.hazard(
    "TRANSPOSE_CONV",
    "transpose-conv-activation",
    WRONG_OUTPUT,
    "make the activation an op of its own",
)
def transpose_conv_activation(node: Node) -> str | None:
    """It has a fused activation."""
    has_one = node.op.activation
    return "the GPU ignores the fused activation" if has_one else None


@rules.requires("custom:Convolution2DTransposeBias", count=2)
@rules.requires("custom:MaxPoolingWithArgmax2D custom:MaxUnpooling2D", count=4)
def positive_window(node: Node, count: int) -> str | None:
    """The options are a C struct: the padding, then {count} positive strides and sizes."""
    options = node.op.custom_options or b""
    if len(options) < 4 * (count + 1):
        return f"its options have {len(options)} bytes, too few for its strides"
    values = struct.unpack_from(f"<4x{count}i", options)
    return f"its strides and sizes are {list(values)}" if min(values) < 1 else None


@rules.requires("custom:MaxPoolingWithArgmax2D TOPK_V2")
def two_outputs(node: Node) -> str | None:
    """There are 2 outputs."""
    count = len(node.op.outputs)
    return None if count == 2 else f"it has {count} outputs; it needs 2"
