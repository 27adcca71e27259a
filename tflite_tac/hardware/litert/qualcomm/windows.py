"""Where the NPU's convolutions, pools and resizes go wrong.

Which graphs fail near these edges follows no pattern that a sweep could find. So each hazard covers
the whole region in which some did, and a graph inside it may happen to be right.
"""

from fractions import Fraction

from tflite_tac.analysis.patterns import made_by
from tflite_tac.graph import Op, Padding
from tflite_tac.graph.ops import LAYERS, POOLS, group
from tflite_tac.hardware.device import WRONG_OUTPUT
from tflite_tac.hardware.litert.qualcomm.kernels import FLOATS
from tflite_tac.hardware.node import Node
from tflite_tac.hardware.rulebook import Rules

rules = Rules()

_WINDOWED = group(POOLS, "CONV_2D DEPTHWISE_CONV_2D")
_PADS = group("PAD PADV2")
MERGE_PADDING = group(_WINDOWED, _PADS, "MEAN")
_IGNORE_GARBAGE = group("ADD RESHAPE FULLY_CONNECTED")
_FEW_CHANNELS = 4
_LONGEST_WINDOW = 8
_LONGEST_DEPTHWISE = 128
_FEW_TERMS = 32
_PARTS = 8


def strides_of(op: Op) -> tuple[int, int]:
    return max(op.options.get("stride_h", 1), 1), max(op.options.get("stride_w", 1), 1)


def dilations_of(op: Op) -> tuple[int, int]:
    return op.options.get("dilation_h_factor", 1), op.options.get("dilation_w_factor", 1)


def window_of(op: Op) -> tuple[int, ...]:
    if weights := op.operand("weights"):
        return weights.shape[1:3]
    return op.options.get("filter_height", 1), op.options.get("filter_width", 1)


def padding_of(op: Op) -> list[int]:
    """How much it pads the height and the width, on both sides together."""
    sizes = op.present_inputs[0].shape[1:3]
    if op.options.get("padding") != Padding.SAME:
        return [0] * len(sizes)
    axes = zip(sizes, window_of(op), strides_of(op), dilations_of(op), strict=False)
    return [max((taps - 1) * gap - (size - 1) % step, 0) for size, taps, step, gap in axes]


def remainders_of(op: Op) -> list[int]:
    """How many rows and columns lie beyond the last window of a pool that does not pad."""
    axes = zip(op.present_inputs[0].shape[1:3], window_of(op), strides_of(op), strict=False)
    is_valid = op.options.get("padding") == Padding.VALID
    return [(size - taps) % step if is_valid else 0 for size, taps, step in axes]


def _channels(node: Node) -> int:
    return max(node["input"].shape[3:], default=0)


@rules.hazard("AVERAGE_POOL_2D", "npu-average-pool", WRONG_OUTPUT, "use DEPTHWISE_CONV_2D")
def average_pool(node: Node) -> str | None:
    """It pads, or it is float and has windows longer than 3 that overlap. Padding is safe for a
    quantized window of 2x2 or 3x3 on a map of at least 3x3."""
    window, is_float = window_of(node.op), node.output.dtype in FLOATS
    is_usual = window in ((2, 2), (3, 3)) and min(node["input"].shape[1:3], default=0) >= 3
    if any(padding_of(node.op)) and (is_float or not is_usual):
        return "it may average the edge wrongly"
    axes = zip(window, strides_of(node.op), node.output.shape[1:3], strict=False)
    overlaps = any(count > 1 and taps > max(step, 3) for taps, step, count in axes)
    return "it may average overlapping windows wrongly" if is_float and overlaps else None


@rules.hazard("MAX_POOL_2D", "npu-max-pool", WRONG_OUTPUT, "pool with a stride of 1, and slice")
def max_pool(node: Node) -> str | None:
    """It is float, with a stride of 2 and a window that is neither 1x1 nor 2 or 3 wide."""
    window = window_of(node.op)
    is_odd = window != (1, 1) and window[1] not in (2, 3) and strides_of(node.op) == (2, 2)
    return "it may go wrong with such a window" if is_odd and node.output.dtype in FLOATS else None


@rules.hazard(POOLS, "npu-pool-remainder", WRONG_OUTPUT, "slice those pixels off first")
def pool_remainder(node: Node) -> str | None:
    """Its window is longer than 3, and leaves pixels over at the end, as 4 does of 18."""
    is_odd = max(window_of(node.op)) > 3 and any(remainders_of(node.op))
    return "it may crash or go wrong if its windows leave pixels over" if is_odd else None


@rules.hazard("CONV_2D", "npu-narrow-convolution", WRONG_OUTPUT, "pad the input to 8 channels")
def narrow_convolution(node: Node) -> str | None:
    """It is float and has at most 4 input channels. It is dilated, or has a stride of 2 and a
    window longer than 8, or has a stride of 1, such a window and at most 32 terms."""
    window, strides = window_of(node.op), strides_of(node.op)
    if node.output.dtype not in FLOATS or _channels(node) > _FEW_CHANNELS or len(window) != 2:
        return None
    is_long = max(window) > _LONGEST_WINDOW
    is_short_sum = window[0] * window[1] * _channels(node) <= _FEW_TERMS
    is_wrong = is_long and (strides == (2, 2) or (strides == (1, 1) and is_short_sum))
    if is_wrong or max(dilations_of(node.op)) > 1:
        return "it may go wrong with such a window on so few channels"
    return None


@rules.hazard("CONV_2D", "npu-padded-row", WRONG_OUTPUT, "use PAD, and put another op behind it")
def padded_row(node: Node) -> str | None:
    """It is float and keeps the length of a single row or column, which is a multiple of 8. It or a
    PAD adds over an eighth of that on a side, as a long or dilated Conv1D may do."""
    old, new, own = node["input"].shape[1:3], node.output.shape[1:3], padding_of(node.op)
    if node.output.dtype not in FLOATS or len(old) != 2 or len(new) != 2 or 1 not in new:
        return None
    axis = int(new[0] == 1)
    added, length = own[axis] + old[axis] - new[axis], new[axis]
    if strides_of(node.op)[axis] > 1 or length % _PARTS or (added + 1) // 2 <= length // _PARTS:
        return None
    producer, source = node.look_around().producer, node["input"]
    is_padded = any(own) or made_by(producer, source, (*_PADS, "CONCATENATION"))
    return "it goes wrong with so much padding on so short a row" if is_padded else None


@rules.hazard(
    "DEPTHWISE_CONV_2D", "npu-depth-multiplier", WRONG_OUTPUT, "repeat the channels first"
)
def depth_multiplier(node: Node) -> str | None:
    """It has a multiplier, and a dilation, a window longer than 8, or strides other than 1x1 and
    2x2."""
    is_plain = max(dilations_of(node.op)) == 1 and strides_of(node.op) in ((1, 1), (2, 2))
    is_plain &= max(window_of(node.op), default=0) <= _LONGEST_WINDOW
    multiplies = node.output.shape[3:] != node["input"].shape[3:]
    return "it may mix up the channels of its multiplier" if multiplies and not is_plain else None


@rules.hazard(
    "DEPTHWISE_CONV_2D", "npu-strided-depthwise", WRONG_OUTPUT, "use a stride of 1, and slice"
)
def strided_depthwise(node: Node) -> str | None:
    """It has a stride of 2 and a window longer than 8. Or it has a stride and at most 4 output
    channels, unless that is a stride of 2 with a window of 3x3 to 8x8."""
    window, strides = window_of(node.op), strides_of(node.op)
    if strides == (2, 2) and max(window, default=0) > _LONGEST_WINDOW:
        return "it may go wrong with so long a window and a stride"
    is_narrow = max(node.output.shape[3:], default=0) <= _FEW_CHANNELS
    is_usual = strides == (1, 1) or (strides == (2, 2) and min(window, default=0) >= 3)
    return (
        "it may go wrong with a stride on so few channels" if is_narrow and not is_usual else None
    )


@rules.hazard("DEPTHWISE_CONV_2D", "npu-long-depthwise", WRONG_OUTPUT, "use several shorter ones")
def long_depthwise(node: Node) -> str | None:
    """It is float, and its window is longer than 128, or than 8 if it is dilated."""
    longest = _LONGEST_WINDOW if max(dilations_of(node.op)) > 1 else _LONGEST_DEPTHWISE
    is_wrong = max(window_of(node.op), default=0) > longest and node.output.dtype in FLOATS
    return "it may go wrong with so long a window" if is_wrong else None


@rules.hazard(_PADS, "npu-padded-channels", WRONG_OUTPUT, "use CONCATENATION")
def padded_channels(node: Node) -> str | None:
    """It pads the last axis at its end alone. That is safe only if the axis before is not padded,
    and it follows a convolution or a pool, or only ADD, RESHAPE and FULLY_CONNECTED read it. An ADD
    must then have several rows."""
    amounts = node["paddings"].ints() or ()
    if len(amounts) < 2 or not amounts[-2] == 0 < amounts[-1]:
        return None
    subgraph = node.look_around()
    readers = {op.type for op in subgraph.consumers(node.output)}
    is_tiled = made_by(subgraph.producer, node["input"], _WINDOWED)
    is_ignored = readers <= _IGNORE_GARBAGE and node.output not in subgraph.outputs
    is_ignored &= "ADD" not in readers or node.output.shape[-3:-2] > (1,)
    is_safe = (is_tiled or is_ignored) and not any(amounts[-4:-2])
    return None if is_safe else "the added channels may hold garbage"


@rules.hazard(MERGE_PADDING, "npu-merged-padding", WRONG_OUTPUT, "put another op between the two")
def merged_padding(node: Node) -> str | None:
    """A pad follows a pad. Or it follows a pad of the height or width, or a CONCATENATION with a
    constant, which is safe only if less than a window is added, and only for a convolution behind
    zeros or a MAX_POOL_2D of 3x3, if that does not pad too."""
    source, subgraph = node["input"], node.look_around()
    pad = made_by(subgraph.producer, source, (*_PADS, "CONCATENATION"))
    inner = [tensor for tensor in pad.present_inputs if not tensor.is_constant] if pad else []
    if not pad or len(inner) != 1:
        return None
    message = f"the compiler may merge the {pad.type} into it wrongly"
    if node.key in _PADS or not source.rank == inner[0].rank == 4:
        return message if node.key in _PADS and pad.type in _PADS else None
    added = [new - old for new, old in zip(source.shape[1:3], inner[0].shape[1:3], strict=True)]
    if (stated := pad.operand("paddings")) and len(amounts := stated.ints() or ()) == 8:
        added = [max(amounts[2:4]), max(amounts[4:6])]
    if node.key == "MAX_POOL_2D":
        is_safe = window_of(node.op) == (3, 3)
    else:
        is_safe = node.key in LAYERS and pad.type != "PADV2"
    is_safe = is_safe and not any(padding_of(node.op))
    axes = zip(added, window_of(node.op), dilations_of(node.op), strict=False)
    is_narrow = all(amount <= (taps - 1) * gap for amount, taps, gap in axes)
    return message if any(added) and not (is_safe and is_narrow) else None


@rules.hazard(
    "TRANSPOSE_CONV", "npu-output-padding", WRONG_OUTPUT, "pad the result in place of that"
)
def output_padding(node: Node) -> str | None:
    """Its padding is VALID, and its output is larger than its windows reach."""
    shapes = (
        node["input"].shape[1:3],
        window_of(node.op),
        strides_of(node.op),
        node.output.shape[1:3],
    )
    is_larger = any(
        new > (old - 1) * step + taps for old, taps, step, new in zip(*shapes, strict=False)
    )
    is_wrong = is_larger and node.options.get("padding") == Padding.VALID
    return "it may go wrong where no window reaches" if is_wrong else None


@rules.hazard("RESIZE_NEAREST_NEIGHBOR", "npu-nearest-tie", WRONG_OUTPUT, "use GATHER")
def nearest_tie(node: Node) -> str | None:
    """It aligns corners or centres, and a pixel lies just between two others, unless one size is a
    multiple of the other and it aligns the centres."""
    for old, new in zip(node["input"].shape[1:3], node.output.shape[1:3], strict=False):
        if node.options.get("align_corners"):
            has_tie = new > 1 and Fraction(old - 1, new - 1).denominator % 2 == 0
        else:
            is_centred = bool(node.options.get("half_pixel_centers") and new and old % new)
            has_tie = is_centred and Fraction(old, 2 * new).denominator % 2 == 1
        if has_tie:
            return f"from {old} to {new} it may take the other of two nearest pixels"
    return None


@rules.hazard("RESIZE_BILINEAR", "npu-resized-column", WRONG_OUTPUT, "resize the height, and TILE")
def resized_column(node: Node) -> str | None:
    """It is float, and widens a map that is one pixel wide and several high."""
    old, new = node["input"].shape[1:3], node.output.shape[1:3]
    is_column = old[1:] == (1,) != new[1:] and old[0] > 1 and node.output.dtype in FLOATS
    return "it may go wrong on a single column" if is_column else None
