"""Rules for elementwise ops, selects and casts."""

from tflite_tac.graph import Activation, Tensor
from tflite_tac.graph.tensor import BITS
from tflite_tac.hardware.gpu.forms import BINARY, COMPARISONS, POOLS, SELECTS
from tflite_tac.hardware.gpu.node import Node, bhwc, is_vector, right_aligned
from tflite_tac.hardware.gpu.rulebook import BOTH, CLASSIC, LITERT, requires

FLOATS = ("FLOAT32", "FLOAT16")


def reads_as_float(constant: Tensor) -> bool:
    """Whether ML Drift folds this constant into an elementwise op as float values."""
    is_quantized = constant.is_quantized and constant.dtype in ("INT8", "UINT8", "INT4")
    return is_quantized or constant.dtype in FLOATS


@requires(BOTH, f"MUL DIV SUB CONV_2D DEPTHWISE_CONV_2D {POOLS}")
@requires(LITERT, "ADD CONCATENATION FULLY_CONNECTED")
def fusable_activation(node: Node) -> str | None:
    """The fused activation is not SIGN_BIT."""
    is_sign_bit = node.options.get("fused_activation_function") == Activation.SIGN_BIT
    return "the fused activation is SIGN_BIT" if is_sign_bit else None


@requires(BOTH, BINARY)
def two_inputs(node: Node) -> str | None:
    """There are exactly 2 inputs."""
    count = len(node.inputs)
    return None if count == 2 else f"it has {count} inputs; it needs exactly 2"


@requires(LITERT, "GATHER STABLEHLO_REMAINDER")
@requires(
    CLASSIC,
    "DIV SUB FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM POW SQUARED_DIFFERENCE LOGICAL_AND GATHER",
)
def some_runtime_input(node: Node) -> str | None:
    """Not every input is constant."""
    return None if node.runtime_inputs else "every input is constant"


@requires(LITERT, " ".join(op for op in BINARY.split() if op not in ("ADD", "ADD_N", "MUL")))
def distinct_inputs(node: Node) -> str | None:
    """The inputs are two different tensors."""
    is_repeated = node["left"] is node["right"] and not node["left"].is_constant
    return "both inputs are the same tensor" if is_repeated else None


@requires(LITERT, BINARY)
def plain_constant_pair(node: Node) -> str | None:
    """Two constant inputs have one rank and one type: float, INT32, BOOL or quantized to 8 bits."""
    left, right = node["left"], node["right"]
    if not (left.is_constant and right.is_constant):
        return None
    is_readable = reads_as_float(left) or left.dtype in ("INT32", "BOOL")
    if is_readable and (left.dtype, left.rank) == (right.dtype, right.rank):
        return None
    found = " and ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in (left, right))
    return f"both inputs are constant: {found}"


@requires(LITERT, BINARY)
def no_runtime_scalar(node: Node) -> str | None:
    """Of two runtime inputs, neither or both have rank 0."""
    left, right = node["left"], node["right"]
    if bool(left.shape) == bool(right.shape) or left.is_constant or right.is_constant:
        return None
    scalar, other = (right, left) if left.shape else (left, right)
    return f"{node.name(scalar)} is a runtime scalar, and the other has rank {other.rank}"


@requires(LITERT, BINARY)
def readable_constant(node: Node) -> str | None:
    """A constant input is dense; with one element, it is float, quantized or INT32."""
    for tensor in (node["left"], node["right"]):
        if not tensor.is_constant:
            continue
        if tensor.sparsity:
            return f"{node.name(tensor)} is sparse"
        is_readable = tensor.dtype == "INT32" or reads_as_float(tensor)
        if tensor.elements == 1 and not is_readable and node.runtime_inputs:
            return f"{node.name(tensor)} is a constant {tensor.dtype} with one element"
    return None


@requires(CLASSIC, "ADD MUL")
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


@requires(CLASSIC, COMPARISONS)
def result_becomes_float(node: Node) -> str | None:
    """The result has one reader: a CAST, SELECT or SELECT_V2 with a float output."""
    readers = node.subgraph.readers.get(node.output, ())
    if len(readers) != 1:
        return f"its result has {len(readers)} readers; it needs exactly 1"
    reader = node.subgraph.ops[readers[0]]
    is_float = bool(reader.outputs) and reader.outputs[0].dtype in FLOATS
    if reader.type in ("CAST", "SELECT", "SELECT_V2") and is_float:
        return None
    return f"its result goes to {reader.label}, not to a CAST or SELECT with a float output"


@requires(CLASSIC, "CAST")
def castable_types(node: Node) -> str | None:
    """It casts between BOOL and a float, or among FLOAT32 and INT32."""
    types = {node["input"].dtype, node.output.dtype}
    if types <= {"FLOAT32", "INT32"} or ("BOOL" in types and not types.isdisjoint(FLOATS)):
        return None
    return f"it casts {node['input'].dtype} to {node.output.dtype}"


@requires(CLASSIC, "CAST")
def lone_bool_cast(node: Node) -> str | None:
    """A BOOL input comes from an op and has no other reader, and the output has one reader."""
    source, readers = node["input"], node.subgraph.readers
    if source.dtype != "BOOL":
        return None
    if source not in node.subgraph.producers:
        return "its BOOL input does not come from an op"
    for tensor in (source, node.output):
        if (count := len(readers.get(tensor, ()))) != 1:
            return f"{node.name(tensor)} has {count} readers; a cast from BOOL needs exactly 1"
    return None


@requires(BOTH, SELECTS)
def full_or_single_branches(node: Node) -> str | None:
    """Each branch has the output's shape, or shape [] or [1]."""
    for branch in (node["then"], node["else"]):
        if branch.shape not in (node.output.shape, (), (1,)):
            wanted = list(node.output.shape)
            return f"{node.name(branch)} has shape {list(branch.shape)}, not {wanted} or [1]"
    return None


@requires(CLASSIC, SELECTS)
def constant_matrix_branches(node: Node) -> str | None:
    """A branch of rank 2 is constant."""
    for branch in (node["then"], node["else"]):
        if branch.rank == 2 and not branch.is_constant:
            return f"{node.name(branch)} has rank 2 and is not constant"
    return None


@requires(CLASSIC, SELECTS)
def broadcastable_condition(node: Node) -> str | None:
    """The condition broadcasts to the output."""
    shape, output = node["condition"].shape, node.output.shape
    pairs = zip(right_aligned(shape, len(output)), output, strict=False)
    if all(size in (1, wanted) for size, wanted in pairs):
        return None
    return f"condition has shape {list(shape)}, and output {list(output)}"


def alpha_mismatch(node: Node) -> str | None:
    alpha, (_, height, width, channels) = node["alpha"].shape, bhwc(node["input"].shape)
    if is_vector(alpha):
        fits = alpha[-1] == channels
    else:
        fits = alpha in ((height, width, channels), (1, height, width, channels))
    return None if fits else f"alpha has shape {list(alpha)}, and input {list(node['input'].shape)}"


@requires(LITERT, "PRELU")
def alpha_per_channel_or_element(node: Node) -> str | None:
    """`alpha` is a vector of C values, or has the input's HxWxC."""
    return alpha_mismatch(node)


@requires(LITERT, "BITCAST")
def matching_bitcast_shapes(node: Node) -> str | None:
    """The shapes are equal, but for a last axis on the narrower type that holds the size ratio."""
    narrow, wide = sorted((node["input"], node.output), key=lambda t: BITS.get(t.dtype, 8))
    ratio = BITS.get(wide.dtype, 8) // BITS.get(narrow.dtype, 8)
    if narrow.shape == (wide.shape if ratio == 1 else (*wide.shape, ratio)):
        return None
    return f"input has shape {list(node['input'].shape)}, and output {list(node.output.shape)}"


@requires(LITERT, "STABLEHLO_CLAMP")
def plain_bounds(node: Node) -> str | None:
    """All inputs are runtime tensors of one type; a bound has one element or the input's shape."""
    for tensor in node.present_inputs:
        if tensor.is_constant or tensor.dtype != node["input"].dtype:
            return f"{node.name(tensor)} is {'constant' if tensor.is_constant else tensor.dtype}"
        if tensor.elements != 1 and tensor.shape != node["input"].shape:
            return f"{node.name(tensor)} has shape {list(tensor.shape)}"
    return None


@requires(LITERT, "QUANTIZE")
def quantized_output(node: Node) -> str | None:
    """The output is quantized."""
    return None if node.output.is_quantized else "output has no quantization"


@requires(BOTH, "DEQUANTIZE")
def not_from_int16(node: Node) -> str | None:
    """`input` is not INT16."""
    source = node["input"]
    # The rule on types already names a runtime tensor.
    return "input is INT16" if source.dtype == "INT16" and source.is_constant else None


@requires(LITERT, "DEQUANTIZE")
def dequantizable_input(node: Node) -> str | None:
    """A constant input has rank 2 or more; a runtime input is quantized."""
    source = node["input"]
    if source.is_constant:
        return (
            f"the constant has rank {source.rank}; it needs 2 or more" if source.rank < 2 else None
        )
    return (
        None if source.is_quantized else f"input is a runtime {source.dtype} with no quantization"
    )
