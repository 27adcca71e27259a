"""What the compiler accepts op by op, and then fails to compile or computes wrongly."""

import math

import numpy as np

from tflite_tac.analysis.patterns import floats_of, made_by
from tflite_tac.graph import Activation, Op
from tflite_tac.graph.op import CLAMPS
from tflite_tac.graph.ops import COMPARISONS, SELECTS, group
from tflite_tac.hardware.device import LOAD_FAILURE, WRONG_OUTPUT
from tflite_tac.hardware.litert.qualcomm.kernels import FLOATS, MAX_RANK
from tflite_tac.hardware.node import Node
from tflite_tac.hardware.rulebook import Rules

rules = Rules()

LAST_EXPONENT = 88.0
"""Beyond this on either side, EXP gives numbers of any size and sign."""
WIDEST_GAP = 200.0
"""A score that lies further below its row's peak can spoil the whole row of a LOG_SOFTMAX."""

# The range of a whole type tells nothing of the values.
_LOWEST_KNOWN = -(2**31)
_EIGHT_BITS = ("INT8", "UINT8")
_HARMLESS_STEPS = 2
_TILE = 32

_LOGICAL = group("REDUCE_ALL REDUCE_ANY")
_NEVER_RANK_5 = group(_LOGICAL, "FLOOR_MOD")
_TYPES_BELOW_RANK_5 = ("BOOL", "FLOAT32"), ("UINT8", "FLOAT32"), ("INT16", "INT16")

PICK_A_VALUE = group(_LOGICAL, "REDUCE_MAX REDUCE_MIN")
MISREAD_AXES = group(PICK_A_VALUE, "SUM MEAN")
ABSORB_CLAMPS = group("CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED ADD SUB MUL")
TWO_SIDED = {
    "RELU6": CLAMPS[Activation.RELU6],
    "RELU_N1_TO_1": CLAMPS[Activation.RELU_N1_TO_1],
    "RELU_0_TO_1": (0, 1),
}


@rules.hazard("DEQUANTIZE", "npu-channel-scales", LOAD_FAILURE, "apply the scales by a MUL")
def channel_scales(node: Node) -> str | None:
    """The input has a scale for each channel."""
    found = node["input"].quantization
    return "scales by channel do not compile" if found and found.per_channel else None


@rules.hazard("DYNAMIC_UPDATE_SLICE", "npu-update-slice", WRONG_OUTPUT, "use SELECT_V2 with a mask")
def update_slice(node: Node) -> str | None:
    """The update is anything but one whole step of axis 1, at rank 4."""
    whole, part = node["input"].shape, node["update"].shape
    if len(whole) == 4 and part == (whole[0], 1, *whole[2:]):
        return None
    return f"the plugin writes one step of axis 1, not {list(part)} into {list(whole)}"


@rules.hazard("EXP", "npu-exp-range", WRONG_OUTPUT, "take the MAXIMUM with -88 first")
def exp_range(node: Node) -> str | None:
    """The input is a distance below a peak, as in a softmax that is written out, and may be below
    -88."""
    source, producer = node["input"], node.look_around().producer
    known, shift = node.range_of(source), made_by(producer, source, ("SUB",))
    is_shifted = shift and made_by(producer, shift.present_inputs[-1], ("REDUCE_MAX",))
    if source.dtype in FLOATS and known.low < -LAST_EXPONENT and (known.high <= 0 or is_shifted):
        return f"below -{LAST_EXPONENT:g} it gives huge numbers in place of 0"
    return None


@rules.hazard("LOG_SOFTMAX", "npu-log-softmax", WRONG_OUTPUT, "write it out, with EXP and LOG")
def log_softmax(node: Node) -> str | None:
    """Its float input is masked with a constant beyond 200, or its rows are one longer than a
    multiple of 64."""
    source, producer = node["input"], node.look_around().producer
    if source.dtype in FLOATS and (length := max(source.shape[-1:], default=1)) % 64 == 1:
        return f"it is wrong for rows of {length}"
    masking = made_by(producer, source, group(SELECTS, "ADD SUB"))
    if not masking or source.dtype not in FLOATS:
        return None
    terms = [t for t in masking.present_inputs if t.dtype in FLOATS]
    makers = (made_by(producer, t, group(SELECTS, "MUL")) for t in terms)
    parts = [*terms, *(t for maker in makers if maker for t in maker.present_inputs)]
    constants = (floats_of(producer, t) for t in parts if t.dtype in FLOATS)
    is_masked = any(each is not None and (np.abs(each) > WIDEST_GAP).any() for each in constants)
    return "a score far below the others spoils its whole row" if is_masked else None


@rules.hazard("BROADCAST_TO", "npu-broadcast-rank-5", WRONG_OUTPUT, "use TILE")
def broadcast_rank_5(node: Node) -> str | None:
    """It gives floats at rank 5, as when attention repeats its keys for several heads."""
    is_wrong = node.output.dtype in FLOATS and node.output.rank == MAX_RANK
    return "at rank 5 it gives garbage" if is_wrong else None


@rules.hazard("CUMSUM", "npu-cumsum-options", LOAD_FAILURE, "shift or reverse the input")
def cumsum_options(node: Node) -> str | None:
    """It is exclusive or reversed."""
    names = [name for name in ("exclusive", "reverse") if node.options.get(name)]
    return f"it does not compile with {names[0]}" if names else None


@rules.hazard("CAST", "npu-cast-to-bool", WRONG_OUTPUT, "use NOT_EQUAL with 0")
def cast_to_bool(node: Node) -> str | None:
    """It makes a BOOL of a float, or of an integer that is known to go below 0. An integer mask of
    zeros and ones is safe."""
    source = node["input"]
    if node.output.dtype != "BOOL" or source.dtype == "BOOL":
        return None
    if source.dtype in FLOATS or _LOWEST_KNOWN < node.range_of(source).low < 0:
        return "it gives false for every value below 1"
    return None


@rules.hazard("CAST", "npu-cast-bytes", WRONG_OUTPUT, "cast to INT32 first")
def cast_bytes(node: Node) -> str | None:
    """It makes FLOAT32 of UINT8 values that have no scale, as of an image's pixels."""
    source = node["input"]
    is_wrong = (source.dtype, node.output.dtype) == ("UINT8", "FLOAT32") and not source.is_quantized
    return "it gives 1 for every value but 0" if is_wrong else None


@rules.hazard(
    group(_NEVER_RANK_5, "CAST PAD MIRROR_PAD"), "npu-rank-5", LOAD_FAILURE, "do it at rank 4"
)
def rank_5(node: Node) -> str | None:
    """At rank 5, it reduces BOOL values, takes a remainder, pads INT16, casts INT64, or makes
    FLOAT32 of a BOOL or a UINT8."""
    if all(tensor.rank < MAX_RANK for tensor in node.present_inputs):
        return None
    types = node.present_inputs[0].dtype, node.output.dtype
    fails = node.key in _NEVER_RANK_5 or "INT64" in types or types in _TYPES_BELOW_RANK_5
    return "it does not compile at rank 5" if fails else None


@rules.hazard(
    MISREAD_AXES, "npu-reduced-axes", WRONG_OUTPUT, "list only the longer axes, in ascending order"
)
def reduced_axes(node: Node) -> str | None:
    """A SUM drops its axes, and does not list them in ascending order. Or an axis has size 1, and
    the data is BOOL, or is INT16 with further axes, as in every LayerNorm from PyTorch. Or a
    quantized maximum or minimum has no other axis."""
    shape = node["input"].shape
    axes = [axis % len(shape) for axis in node["axes"].ints() or () if shape]
    is_unsorted = node.key == "SUM" and axes != sorted(axes) and not node.options.get("keep_dims")
    is_touchy = node.key in _LOGICAL or (node.output.dtype == "INT16" and len(axes) > 1)
    is_idle = is_touchy and any(shape[axis] == 1 for axis in axes)
    if node.key in PICK_A_VALUE and node.output.is_quantized:
        is_idle |= bool(axes) and all(shape[axis] == 1 for axis in axes)
    return f"it misreads the axes {axes}" if is_unsorted or is_idle else None


@rules.hazard("GATHER_ND", "npu-gather-rows", WRONG_OUTPUT, "use GATHER")
def gather_rows(node: Node) -> str | None:
    """It takes several parts of a table of rank 3 or more, or repeats a table's only row."""
    table, (*listed, depth) = node["input"], node["indices"].shape or (1,)
    is_odd = table.rank > max(depth, 2) or table.shape[:depth] == (1,)
    return "it may take the wrong rows" if is_odd and math.prod(listed) > 1 else None


@rules.hazard("MUL", "npu-shift-and-scale", WRONG_OUTPUT, "put another op between the two")
def shift_and_scale(node: Node) -> str | None:
    """It multiplies fewer than 32 float channels by one number, straight after an ADD of several,
    as when an image is normalized."""
    factors = [tensor for tensor in node.present_inputs if tensor.is_constant]
    is_narrow = node.output.dtype in FLOATS and max(node.output.shape[-1:], default=0) < _TILE
    if not is_narrow or [tensor.elements for tensor in factors] != [1]:
        return None
    producer = node.look_around().producer
    shift = made_by(producer, node.runtime_inputs[0], ("ADD",))
    terms = (floats_of(producer, t) for t in shift.present_inputs) if shift else ()
    if shift and not shift.activation and any(t is not None and t.size > 1 for t in terms):
        return "the compiler merges the two, and adds the first number to every channel"
    return None


@rules.hazard("BATCH_MATMUL", "npu-both-transposed", WRONG_OUTPUT, "use TRANSPOSE")
def both_transposed(node: Node) -> str | None:
    """It transposes both of its operands."""
    is_wrong = node.options.get("adj_x") and node.options.get("adj_y")
    return "it may go wrong with adj_x and adj_y" if is_wrong else None


@rules.hazard("SCATTER_ND", "npu-scatter-zero", WRONG_OUTPUT, "use PAD or GATHER")
def scatter_zero(node: Node) -> str | None:
    """Its data has a zero point."""
    found = node["input"].quantization
    is_wrong = found and any(found.zero_point)
    return "it fills the gaps with 0 in place of the zero point" if is_wrong else None


@rules.hazard("POW", "npu-power-of-zero", WRONG_OUTPUT, "use MUL or SQRT")
def power_of_zero(node: Node) -> str | None:
    """Its exponent is a constant that is even or 0.5, and its float base may be 0 or less."""
    base, exponent = node["left"], node["right"]
    values = node.weights(exponent) if exponent.is_constant and base.dtype in FLOATS else None
    is_odd = values is None or not ((values % 2 == 0) | (values == 0.5)).any()
    return None if is_odd or node.range_of(base).low > 0 else "it gives garbage for a negative zero"


@rules.hazard("RESHAPE", "npu-reshaped-rows", WRONG_OUTPUT, "copy the result first")
def reshaped_rows(node: Node) -> str | None:
    """It splits the rows of a quantized FULLY_CONNECTED that has a scale for each channel and no
    activation, as when tokens go back to a map."""
    producer, source, shape = node.look_around().producer, node["input"], node.output.shape
    while (before := made_by(producer, source, ("RESHAPE",))) and before.has_operands:
        source = before.present_inputs[0]
    layer = made_by(producer, source, ("FULLY_CONNECTED",)) if source.is_quantized else None
    scales = (weights := layer and layer.operand("weights")) and weights.quantization
    if not (layer and scales and scales.per_channel) or layer.activation:
        return None
    splits = shape[-1:] == source.shape[-1:] and math.prod(shape[:-2]) > 1
    is_flat = math.prod(source.shape[:-2]) == 1
    return "the compiler misplaces the layer's scales" if splits and is_flat else None


@rules.hazard("STRIDED_SLICE", "npu-masked-slice", LOAD_FAILURE, "use SLICE")
def masked_slice(node: Node) -> str | None:
    """It has masks, and cuts quantized values that have just been joined or split, as a streaming
    model does with its state."""
    has_masks = node.options.get("begin_mask") or node.options.get("end_mask")
    if not has_masks or not node.output.is_quantized:
        return None
    joined = made_by(
        node.look_around().producer, node["input"], ("CONCATENATION", "SPLIT", "SPLIT_V")
    )
    return "it may not compile behind such an op" if joined else None


@rules.hazard("FULLY_CONNECTED", "npu-single-product", LOAD_FAILURE, "use MUL and ADD")
def single_product(node: Node) -> str | None:
    """Its input is a single quantized value, and its weights have a scale for each row."""
    scales = node["weights"].quantization
    hangs = node["input"].elements == 1 and scales and scales.per_channel
    return "the compiler never finishes" if hangs else None


@rules.hazard("PRELU", "npu-int16-slopes", WRONG_OUTPUT, "quantize to INT8")
def int16_slopes(node: Node) -> str | None:
    """Its data is INT16."""
    return "it is wrong in INT16, or does not compile" if node.output.dtype == "INT16" else None


@rules.hazard(
    group(SELECTS, "BATCH_MATMUL DYNAMIC_UPDATE_SLICE"),
    "npu-int16",
    LOAD_FAILURE,
    "quantize to INT8",
)
def int16(node: Node) -> str | None:
    """Its data is INT16. A select is safe unless it broadcasts its values or its condition compares
    floats, and a BATCH_MATMUL unless it multiplies batches of the model's own inputs."""
    shape, (*_, first, second) = node.output.shape, node.present_inputs
    if node.output.dtype != "INT16":
        return None
    if node.key in SELECTS:
        test = made_by(node.look_around().producer, node.present_inputs[0], COMPARISONS)
        compares_floats = bool(test and test.present_inputs[0].dtype in FLOATS)
        fails = compares_floats or not first.shape == second.shape == shape
    elif node.key == "BATCH_MATMUL":
        fails = math.prod(shape[:-2]) > 1 and {first, second} <= {*node.look_around().inputs}
    else:
        fails = True
    return "it may not compile or load for INT16" if fails else None


@rules.hazard(SELECTS, "npu-broadcast-select", LOAD_FAILURE, "broadcast the values first")
def broadcast_select(node: Node) -> str | None:
    """It broadcasts INT8 values, other than a single one."""
    is_broadcast = any(1 < t.elements < node.output.elements for t in node.present_inputs[1:])
    fails = is_broadcast and node.output.dtype == "INT8"
    return "it does not compile if it broadcasts INT8 values" if fails else None


def lone_bound(op: Op) -> tuple[str, int] | None:
    """MAXIMUM or MINIMUM, and the stored value, if the op clamps 8-bit values on both sides and
    only one of its bounds lies inside the output's range."""
    name = next((each.name for each in Activation if each == op.activation != 0), op.type)
    output, scales = op.outputs[0], op.outputs[0].quantization
    if name not in TWO_SIDED or output.dtype not in _EIGHT_BITS or not scales:
        return None
    if len(scales.scale) != 1 or len(scales.zero_point) != 1 or not scales.scale[0] > 0:
        return None
    limits, steps = np.iinfo(output.dtype.lower()), np.divide(TWO_SIDED[name], scales.scale[0])
    # The CPU's kernels round a half away from 0.
    low, high = scales.zero_point[0] + np.trunc(steps + np.copysign(0.5, steps))
    if high >= limits.max and low > limits.min + _HARMLESS_STEPS:
        return "MAXIMUM", int(low)
    if low <= limits.min and high < limits.max - _HARMLESS_STEPS:
        return "MINIMUM", int(high)
    return None


@rules.hazard(
    group(ABSORB_CLAMPS, *TWO_SIDED), "npu-lost-clamp", WRONG_OUTPUT, "clamp on one side only"
)
def lost_clamp(node: Node) -> str | None:
    """It clamps the 8-bit result of a layer, ADD, SUB or MUL on both sides, as RELU6 does,
    and only one bound lies inside the output's range."""
    if not lone_bound(node.op):
        return None
    is_absorbed = node.op.type in ABSORB_CLAMPS or made_by(
        node.look_around().producer, node["input"], ABSORB_CLAMPS
    )
    return "the compiler drops a clamp if one bound is out of range" if is_absorbed else None


@rules.hazard("MAXIMUM MINIMUM", "npu-constant-bound", LOAD_FAILURE, "compute it in float")
def constant_bound(node: Node) -> str | None:
    """It has 8 bits and a constant, and neither operand is broadcast."""
    count, operands = node.output.elements, node.present_inputs
    is_whole = all(t.elements == count for t in operands) and any(t.is_constant for t in operands)
    fails = is_whole and node.output.dtype in _EIGHT_BITS and count > 1
    return "it does not compile with such a constant" if fails else None
