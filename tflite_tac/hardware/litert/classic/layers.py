"""Rules of the classic delegate for convolutions, matrix products and other layers."""

from tflite_tac.hardware.device import LOAD_FAILURE, WRONG_OUTPUT
from tflite_tac.hardware.litert.common.layers import _BASIC_LSTM
from tflite_tac.hardware.litert.common.tensors import has_rank
from tflite_tac.hardware.litert.common.terms import READ, bhwc
from tflite_tac.hardware.node import Node
from tflite_tac.hardware.rulebook import Rules

rules = Rules()


@rules.requires("DEPTHWISE_CONV_2D")
def multiplies_one_channel(node: Node) -> str | None:
    """With a `depth_multiplier` above 1, the input has one channel."""
    multiplier, channels = node.options.get("depth_multiplier", 1), bhwc(node["input"].shape)[3]
    if multiplier > 1 < channels:
        return f"depth_multiplier is {multiplier}, with {channels} channels in"
    return None


@rules.requires("LSTM")
def lstm_gates_of_four(node: Node) -> str | None:
    """The last output of the basic kernel has a last axis that 4 divides."""
    shape = node.op.outputs[-1].shape
    if node.options.get("kernel_type") == _BASIC_LSTM and shape and shape[-1] % 4:
        return f"its last output has {shape[-1]} channels; 4 must divide that"
    return None


@rules.hazard("CONV_2D", "grouped-runtime-weights", LOAD_FAILURE, "make the weights constant")
def grouped_runtime_weights(node: Node) -> str | None:
    """A grouped convolution has runtime weights."""
    weights = node["weights"]
    if not weights.is_constant and weights.shape[-1:] != node["input"].shape[-1:]:
        return "the convolution is grouped, and its weights are computed at run time"
    return None


@rules.hazard(
    "FULLY_CONNECTED", "fully-connected-flatten", LOAD_FAILURE, "RESHAPE the input to rank 2 first"
)
def implicit_flatten(node: Node) -> str | None:
    """Constant weights are wider or narrower than the input's last axis."""
    weights, shape = node["weights"], node["input"].shape
    if weights.is_constant and weights.shape[-1:] != bhwc(shape)[3:]:
        return f"input has shape {list(shape)}, which weights {list(weights.shape)} must flatten"
    return None


@rules.hazard("BATCH_MATMUL", "batch-matmul-constant", LOAD_FAILURE, "use FULLY_CONNECTED")
def constant_operand(node: Node) -> str | None:
    """An input is constant, other than a right one of rank 2."""
    left, right = node["left"], node["right"]
    if left.is_constant or (right.is_constant and right.rank != 2):
        constant = left if left.is_constant else right
        return f"{node.name(constant)} is a constant of rank {constant.rank}"
    return None


@rules.hazard(
    "BATCH_MATMUL", "batch-matmul-adjoint", WRONG_OUTPUT, "TRANSPOSE first", evidence=READ
)
def ignored_adjoint(node: Node) -> str | None:
    """`adj_x` or `adj_y` is set; the delegate reads neither."""
    flags = [flag for flag in ("adj_x", "adj_y") if node.options.get(flag)]
    return f"the delegate ignores {' and '.join(flags)}" if flags else None


@rules.requires("custom:Resampler")
def matching_warp(node: Node) -> str | None:
    """`warp` has the input's batch, and 2 channels or more."""
    warp = bhwc(node["warp"].shape)
    if warp[0] == bhwc(node["input"].shape)[0] and warp[3] >= 2:
        return None
    return f"warp has shape {list(node['warp'].shape)}"


@rules.hazard(
    "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED",
    "runtime-bias",
    LOAD_FAILURE,
    "ADD the bias after",
)
def runtime_bias(node: Node) -> str | None:
    """The weights are constant and the bias is not."""
    bias = node.get("bias")
    if bias and not bias.is_constant and node["weights"].is_constant:
        return "the delegate takes a runtime bias for runtime weights"
    return None


rules.require(has_rank, "custom:Resampler", name="warp", ranks=(4,))
rules.require(has_rank, "custom:Resampler", name="input", ranks=(4,))
