"""The Interpreter's GPU delegate, with OpenCL and quantized models enabled.

Its load failures are ops that it accepts and then can't build, which cancels it for the model.
"""

from tflite_tac.graph.ops import (
    COMPARISONS,
    MATH_FUNCTIONS,
    PADS,
    POOLS,
    REDUCTIONS,
    RELUS,
    RESIZES,
    SELECTS,
    OpTypes,
    group,
)
from tflite_tac.hardware.device import LOAD_FAILURE, WRONG_OUTPUT
from tflite_tac.hardware.litert.common.book import GPU_DELEGATE
from tflite_tac.hardware.litert.common.elementwise import FLOATS, alpha_mismatch, some_runtime_input
from tflite_tac.hardware.litert.common.layers import _BASIC_LSTM, runtime_input_count
from tflite_tac.hardware.litert.common.layout import AT_RANK_4, backward_strides, pad_rank_3
from tflite_tac.hardware.litert.common.tensors import has_rank, has_type, is_constant, not_constant
from tflite_tac.hardware.litert.common.terms import READ, bhwc, right_aligned
from tflite_tac.hardware.node import ANY_VERSION, Node
from tflite_tac.hardware.rulebook import EVERY_OP, Rules, kernel_table

rules = Rules()


@rules.requires("ADD MUL")
def limited_broadcast(node: Node) -> str | None:
    """Inputs whose ranks exceed 1 and differ are [1,h,w,c] with rank 3 or [1,1], or [b,h,w,c]
    with [b,c]."""
    short, long = sorted((node["left"].shape, node["right"].shape), key=len)
    if len(short) < 2 or len(short) == len(long):
        return None
    if len(long) == 4 and (
        (long[0] == 1 and (len(short) == 3 or short == (1, 1))) or short == (long[0], long[3])
    ):
        return None
    return f"it can't broadcast {list(short)} to {list(long)}"


@rules.requires(COMPARISONS)
def result_becomes_float(node: Node) -> str | None:
    """The result has one reader: a CAST, SELECT or SELECT_V2 with a float output."""
    readers = node.look_around().readers.get(node.output, ())
    if len(readers) != 1:
        return f"its result has {len(readers)} readers; it needs exactly 1"
    reader = node.look_around().ops[readers[0]]
    is_float = bool(reader.outputs) and reader.outputs[0].dtype in FLOATS
    if reader.type in ("CAST", "SELECT", "SELECT_V2") and is_float:
        return None
    return f"its result goes to {reader.label}, not to a CAST or SELECT with a float output"


@rules.requires("CAST")
def castable_types(node: Node) -> str | None:
    """It casts between BOOL and a float, or among FLOAT32 and INT32."""
    types = {node["input"].dtype, node.output.dtype}
    if types <= {"FLOAT32", "INT32"} or ("BOOL" in types and not types.isdisjoint(FLOATS)):
        return None
    return f"it casts {node['input'].dtype} to {node.output.dtype}"


@rules.requires("CAST")
def lone_bool_cast(node: Node) -> str | None:
    """A BOOL input comes from an op and has no other reader, and the output has one reader."""
    source, readers = node["input"], node.look_around().readers
    if source.dtype != "BOOL":
        return None
    if source not in node.look_around().producers:
        return "its BOOL input does not come from an op"
    for tensor in (source, node.output):
        if (count := len(readers.get(tensor, ()))) != 1:
            return f"{node.name(tensor)} has {count} readers; a cast from BOOL needs exactly 1"
    return None


@rules.requires(SELECTS)
def constant_matrix_branches(node: Node) -> str | None:
    """A branch of rank 2 is constant."""
    for branch in (node["then"], node["else"]):
        if branch.rank == 2 and not branch.is_constant:
            return f"{node.name(branch)} has rank 2 and is not constant"
    return None


@rules.requires(SELECTS)
def broadcastable_condition(node: Node) -> str | None:
    """The condition broadcasts to the output."""
    shape, output = node["condition"].shape, node.output.shape
    pairs = zip(right_aligned(shape, len(output)), output, strict=False)
    if all(size in (1, wanted) for size, wanted in pairs):
        return None
    return f"condition has shape {list(shape)}, and output {list(output)}"


@rules.hazard(
    group(COMPARISONS, RELUS, "ADD ADD_N MUL"), "constant-inputs", LOAD_FAILURE, "fold the op away"
)
def constant_inputs(node: Node) -> str | None:
    """Every input is constant."""
    return None if node.runtime_inputs else "every input is constant"


@rules.hazard(
    group(
        COMPARISONS,
        "DIV SUB FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM POW SQUARED_DIFFERENCE LOGICAL_AND",
    ),
    "repeated-input",
    LOAD_FAILURE,
    "simplify the op away",
)
def repeated_input(node: Node) -> str | None:
    """Both inputs are the same tensor."""
    return "both inputs are the same tensor" if node["left"] is node["right"] else None


@rules.hazard("PRELU", "prelu-alpha-shape", LOAD_FAILURE, "store one alpha for each channel")
def prelu_alpha_shape(node: Node) -> str | None:
    """`alpha` is neither a vector of C values nor the input's HxWxC."""
    return alpha_mismatch(node)


rules.requires(
    "DIV SUB FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM POW SQUARED_DIFFERENCE LOGICAL_AND GATHER"
)(some_runtime_input)


@rules.requires("ONE_HOT")
def one_row_of_indices(node: Node) -> str | None:
    """Only the indices' last axis, and at rank 4 the first, is longer than 1."""
    shape = node["indices"].shape
    inner = shape[len(shape) > 3 : -1]
    return f"indices has shape {list(shape)}" if any(size != 1 for size in inner) else None


@rules.hazard("TRANSPOSE", "transpose-rank-1", LOAD_FAILURE, "remove the op")
def short_permutation(node: Node) -> str | None:
    """The input has rank 1."""
    return "input has rank 1; the delegate transposes 2 to 4" if node["input"].rank == 1 else None


@rules.hazard(
    "SLICE STRIDED_SLICE", "runtime-slice-bounds", LOAD_FAILURE, "make the bounds constant"
)
def runtime_bounds(node: Node) -> str | None:
    """A bound is not constant."""
    computed = [tensor for tensor in node.present_inputs[1:] if not tensor.is_constant]
    return f"{node.name(computed[0])} is computed at run time" if computed else None


@rules.hazard("STRIDED_SLICE", "backward-slice", LOAD_FAILURE, "use GATHER with constant indices")
def backward_slice(node: Node) -> str | None:
    """A stride is not positive."""
    return backward_strides(node)


rules.hazard(PADS, "pad-rank-3", WRONG_OUTPUT, AT_RANK_4)(pad_rank_3)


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
    if weights.is_constant and weights.shape[-1:] != shape[-1:]:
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


@rules.hazard("BATCH_MATMUL", "batch-matmul-adjoint", WRONG_OUTPUT, "TRANSPOSE first")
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


rules.require(runtime_input_count, "DENSIFY", counts=(0,))


@rules.hazard(EVERY_OP, "runtime-scalar", LOAD_FAILURE, "give the tensor shape [1]")
def runtime_scalar(node: Node) -> str | None:
    """A runtime tensor has rank 0."""
    for tensor in (*node.inputs, *node.op.outputs):
        if tensor and not tensor.shape and not tensor.is_constant:
            return f"{node.name(tensor)} is a runtime tensor of rank 0, which has no GPU layout"
    return None


@rules.hazard(EVERY_OP, "unusable-quantization", LOAD_FAILURE, "quantize the tensor with one scale")
def unusable_quantization(node: Node) -> str | None:
    """A runtime INT8 or UINT8 tensor has no scale, or several."""
    for tensor in (*node.inputs, *node.op.outputs):
        if tensor and tensor.dtype in ("INT8", "UINT8") and not tensor.is_constant:
            scales = len(tensor.quantization.scale) if tensor.quantization else 0
            if scales != 1:
                return f"{node.name(tensor)} is {tensor.dtype} with {scales} scales, not 1"
    return None


@rules.hazard("DEQUANTIZE", "dequantize-unquantized", LOAD_FAILURE, "use CAST")
def unquantized_input(node: Node) -> str | None:
    """A runtime input is not quantized, and does not come from DENSIFY."""
    source = node["input"]
    producer = node.look_around().producer(source)
    if source.is_constant or source.is_quantized or (producer and producer.type == "DENSIFY"):
        return None
    return f"input is a runtime {source.dtype} with no quantization"


@rules.hazard("DENSIFY", "densify-dense", LOAD_FAILURE, "remove the op")
def dense_input(node: Node) -> str | None:
    """The input is not sparse."""
    return None if node["input"].sparsity else "input is not sparse"


rules.require(not_constant, PADS, name="input")
rules.require(is_constant, "ONE_HOT", name="off_value")
rules.require(is_constant, "ONE_HOT", name="on_value")
rules.require(has_type, "ONE_HOT", name="on_value", types=("FLOAT32",))
rules.require(has_type, "ONE_HOT", name="indices", types=("INT32",))
rules.require(has_rank, "custom:Resampler", name="warp", ranks=(4,))
rules.require(has_rank, "custom:Resampler", name="input", ranks=(4,))
rules.require(has_rank, "SLICE STRIDED_SLICE", name="input", ranks=(3, 4))


_VERSIONS: dict[int, OpTypes] = {
    1: group(SELECTS, "PRELU RESHAPE CUMSUM GATHER ONE_HOT DENSIFY"),
    2: group(
        MATH_FUNCTIONS - {"CEIL", "ROUND", "LOGICAL_NOT"},
        *(RELUS, COMPARISONS, POOLS, PADS),
        "ADD ADD_N SUB DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM POW SQUARED_DIFFERENCE LOGICAL_AND",
        "SOFTMAX SPACE_TO_DEPTH CONCATENATION SLICE QUANTIZE custom:MaxPoolingWithArgmax2D",
    ),
    3: group(RESIZES, "MUL TRANSPOSE_CONV DEQUANTIZE"),
    4: "LSTM TRANSPOSE STRIDED_SLICE",
    6: "CONV_2D DEPTHWISE_CONV_2D",
    9: "FULLY_CONNECTED",
    ANY_VERSION: group(
        REDUCTIONS - {"REDUCE_ALL", "REDUCE_ANY"},
        "HARD_SWISH CAST DEPTH_TO_SPACE UNPACK PACK BATCH_MATMUL SPLIT SPLIT_V TILE",
        "custom:Convolution2DTransposeBias custom:MaxUnpooling2D custom:Resampler",
    ),
}
_TYPES: list[tuple[OpTypes, str, str]] = [
    (EVERY_OP, "FLOAT32 FLOAT16 INT8 UINT8", "FLOAT32 FLOAT16 INT8 UINT8"),
    (COMPARISONS, "", "BOOL"),
    ("CAST", "BOOL INT32", "BOOL INT32"),
    ("ONE_HOT GATHER", "INT32", ""),
    (SELECTS, "BOOL", ""),
    ("LOGICAL_AND", "BOOL", "BOOL"),
]

CLASSIC = GPU_DELEGATE.extended(rules, kernels=kernel_table(_VERSIONS, _TYPES), evidence=READ)
