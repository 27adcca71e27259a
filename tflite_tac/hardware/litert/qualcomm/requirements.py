"""When the plugin or the compiler's check of single ops leaves an op to the CPU."""

import math
from collections.abc import Sequence
from itertools import zip_longest

from tflite_tac.analysis.dims import dims
from tflite_tac.analysis.op_facts import OpFacts
from tflite_tac.analysis.propagation import stored_values
from tflite_tac.analysis.shapes import misfit, output_shapes
from tflite_tac.analysis.unknown import Unknown
from tflite_tac.graph import Activation, Padding, Tensor
from tflite_tac.graph.op import CLAMPS
from tflite_tac.graph.ops import LAYERS, PADS, REDUCTIONS, SELECTS, group
from tflite_tac.hardware.litert.common.tensors import has_rank, has_type, is_constant
from tflite_tac.hardware.litert.qualcomm.kernels import CASTS, FLOATS, MAX_RANK, RANKS
from tflite_tac.hardware.node import Node
from tflite_tac.hardware.refusals import Refusal, RefusalKind, wrong_type
from tflite_tac.hardware.rulebook import EVERY_OP, Rules

rules = Rules()

_DATA = ("input", "left", "then", "table", "indices")
_TAKE_BYTES = group("CAST RESHAPE SLICE STRIDED_SLICE REVERSE_V2")
_WIDENING = "CAST", "INT16"
_STEPS = ("stride_h", "stride_w"), ("dilation_h_factor", "dilation_w_factor")


def data_of(node: Node) -> Tensor:
    """The operand whose type decides which kernel runs. Float16 weights count as dequantized."""
    return next(filter(None, map(node.op.operand, _DATA)))


@rules.requires(EVERY_OP, limit=MAX_RANK)
def type_and_rank(node: Node, limit: int) -> Refusal | None:
    """The kernel takes the data's type at its rank, which is at most 4 or {limit}."""
    data, op = data_of(node), node.op
    # The plugin reshapes a single input, and concatenates scalars.
    is_joined = op.type == "PACK" and (len(op.inputs) == 1 or not data.rank)
    ranks = RANKS["CONCATENATION" if is_joined else node.key]
    dtype = "INT8" if data.dtype in ("INT4", "INT2") else data.dtype
    if dtype not in ranks:
        return wrong_type(dtype, f"its data is {dtype}, which this op can't have here")
    if dtype in ("INT8", "UINT8", "INT16") and not data.is_quantized:
        is_taken = op.type in _TAKE_BYTES if dtype == "UINT8" else (op.type, dtype) == _WIDENING
        if not is_taken:
            return wrong_type(dtype, f"its data is {dtype} with no scale")
    inputs = data.rank if op.type == "PACK" else max(t.rank for t in (data, *op.outputs))
    for rank, most in ((inputs, ranks[dtype]), (max(t.rank for t in op.tensors), limit)):
        if rank > most:
            return Refusal(f"it has rank {rank}; the limit is {most}", RefusalKind.HIGH_RANK)
    return None


for _ops, _names in (
    ("TRANSPOSE", "permutation"),
    ("TILE", "multiples"),
    (group(PADS, "SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND"), "paddings"),
    ("SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND", "block_shape"),
    (group(REDUCTIONS - {"REDUCE_ALL", "REDUCE_ANY"}, "REVERSE_V2"), "axes"),
    ("ARG_MAX ARG_MIN CUMSUM SPLIT SPLIT_V", "axis"),
    ("SPLIT_V", "sizes"),
    ("SLICE", "begin size"),
    ("STRIDED_SLICE", "begin end strides"),
    ("TOPK_V2", "k"),
    ("SCATTER_ND", "shape"),
    ("ONE_HOT", "depth on_value off_value"),
):
    for _name in _names.split():
        rules.require(is_constant, _ops, name=_name)

for _ops, _name in (
    ("SLICE STRIDED_SLICE", "begin"),
    (group(REDUCTIONS, "REVERSE_V2"), "axes"),
    ("CUMSUM", "axis"),
    ("DYNAMIC_UPDATE_SLICE", "start"),
    ("GATHER GATHER_ND SCATTER_ND", "indices"),
):
    rules.require(has_type, _ops, name=_name, types=("INT32",))
rules.require(has_rank, "SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND", name="input", ranks=(4,))
rules.require(has_rank, "UNPACK", name="input", ranks=(2, 3, 4, 5))
rules.require(has_rank, "ONE_HOT", name="indices", ranks=(1, 2))


@rules.requires("ARG_MAX ARG_MIN", types=("INT32",))
@rules.requires("ONE_HOT", types=("FLOAT32", "INT8", "UINT8"))
def gives_type(node: Node, types: tuple[str, ...]) -> Refusal | None:
    """The output is {types}."""
    dtype = node.output.dtype
    return None if dtype in types else wrong_type(dtype, f"output is {dtype}")


@rules.requires(group(LAYERS, "EMBEDDING_LOOKUP"))
def weights_like_data(node: Node) -> str | None:
    """A float result does not come from quantized weights."""
    weights = node.op.present_inputs[1]
    if node.output.dtype in FLOATS and weights.dtype not in FLOATS:
        return f"its weights are {weights.dtype}, and its result is float"
    return None


@rules.requires("PADV2")
def stored_value(node: Node) -> str | None:
    """`value` is a constant, with no DEQUANTIZE before it."""
    value = node.op.operand("value")
    return "its value is not a constant" if value and not value.is_constant else None


@rules.requires("FULLY_CONNECTED")
def narrow_weights(node: Node) -> str | None:
    """The weights are not INT16."""
    return "its weights are INT16" if node["weights"].dtype == "INT16" else None


@rules.requires(EVERY_OP)
def fused_clamp(node: Node) -> str | None:
    """A fused activation is one that takes the output's type as an op of its own."""
    if node.op.activation not in (*CLAMPS, Activation.TANH):
        return None
    name, dtype = Activation(node.op.activation).name, node.output.dtype
    return None if dtype in RANKS[name] else f"its fused {name} can't be {dtype}"


@rules.requires("GATHER", name="batch_dims")
@rules.requires("STRIDED_SLICE", name="ellipsis_mask")
def lacks_option(node: Node, name: str) -> str | None:
    """`{name}` is 0."""
    return f"{name} is {value}" if (value := node.options.get(name)) else None


@rules.requires("SPLIT")
def several_parts(node: Node) -> str | None:
    """It has more than one output."""
    return "it has one output" if len(node.op.outputs) == 1 else None


@rules.requires("REVERSE_V2")
def one_axis(node: Node) -> str | None:
    """It reverses one axis."""
    count = node["axes"].elements
    return f"it reverses {count} axes" if count != 1 else None


@rules.requires("CAST")
def known_cast(node: Node) -> Refusal | None:
    """The two types are a pair that it converts. INT64 goes only to and from 32-bit integers."""
    source, output = node["input"], node.output
    lacks_scale = output.dtype == "INT8" and not output.is_quantized
    if source.dtype == "INT16" and source.is_quantized:
        return Refusal("it does not cast quantized INT16")
    if output.dtype in CASTS.get(source.dtype, (output.dtype,)) and not lacks_scale:
        return None
    return Refusal(f"it does not cast {source.dtype} to {output.dtype}")


@rules.requires("GATHER")
def indices_have_axes(node: Node) -> str | None:
    """The indices are no scalar, unless the table is a vector."""
    is_scalar = node["indices"].rank == 0 and node["input"].rank > 1
    return "its index is a scalar" if is_scalar else None


@rules.requires("TRANSPOSE")
def axes_from_the_front(node: Node) -> str | None:
    """No axis is negative."""
    return "an axis is negative" if min(node["permutation"].ints() or (0,)) < 0 else None


@rules.requires("TRANSPOSE_CONV")
def narrow_bias(node: Node) -> Refusal | None:
    """The bias is not INT64."""
    bias = node.get("bias")
    return Refusal("its bias is INT64") if bias and bias.dtype == "INT64" else None


@rules.requires("GATHER")
def same_scale(node: Node) -> str | None:
    """The output has the table's scale."""
    is_same = node["input"].quantization == node.output.quantization
    return None if is_same else "its output has another scale than its table"


@rules.requires("DEPTHWISE_CONV_2D")
def stride_or_dilation(node: Node) -> str | None:
    """It does not have both a stride and a dilation."""
    has_both = all(any(node.options.get(name, 1) > 1 for name in pair) for pair in _STEPS)
    return "it has both a stride and a dilation" if has_both else None


@rules.requires("TRANSPOSE_CONV")
def padding_fits(node: Node) -> str | None:
    """With SAME padding, the padding that a plain convolution of its input would have fits."""
    shapes = node["input"].shape, node["weights"].shape, node.output.shape
    for size, window, result, name in zip(*(s[1:3] for s in shapes), _STEPS[0], strict=False):
        stride = max(node.options.get(name, 1), 1)
        padding = max(window - 1 - (size - 1) % stride, 0)
        is_same = node.options.get("padding") == Padding.SAME
        if is_same and padding and result != (size - 1) * stride + window - padding:
            return f"the plugin pads a size of {size} wrongly for a stride of {stride}"
    return None


@rules.requires("REDUCE_MAX REDUCE_MIN")
def one_axis_at_rank_5(node: Node) -> Refusal | None:
    """A float input of rank 5 is reduced along one axis."""
    source = node["input"]
    if source.rank == MAX_RANK and source.dtype in FLOATS and node["axes"].elements > 1:
        return Refusal("it reduces several axes at rank 5", RefusalKind.HIGH_RANK)
    return None


@rules.requires("STRIDED_SLICE")
def bounds_for_each_axis(node: Node) -> str | None:
    """It has bounds for every axis."""
    count, rank = node["begin"].elements, node["input"].rank
    return f"it has bounds for {count} of {rank} axes" if count < rank else None


@rules.requires("STRIDED_SLICE")
def keeps_an_axis(node: Node) -> str | None:
    """The output is no scalar."""
    return None if node.output.rank else "its output is a scalar"


@rules.requires(EVERY_OP)
def fits_at_size_1(node: Node) -> str | None:
    """Its shapes fit each other with every resizable size set to 1 and an unknown shape taken for
    a scalar, as the plugin has them."""
    op = node.op
    if not any(map(is_open, op.tensors)):
        return None
    shapes = [_at_size_1(tensor) if tensor else None for tensor in op.inputs]
    facts = OpFacts(op, shapes, [stored_values(tensor) if tensor else None for tensor in op.inputs])
    wanted = [*map(_at_size_1, op.outputs)]
    if op.type == "RESHAPE":
        fits = math.prod(facts.shape()) == math.prod(wanted[0])
    else:
        try:
            fits = not misfit(facts) and output_shapes(facts) == wanted
        except Unknown:
            return None
    return None if fits else "its shapes do not fit when each open size is 1"


def is_open(tensor: Tensor) -> bool:
    """Old converters store an unknown shape as that of a scalar."""
    return tensor.is_resizable or not (tensor.rank or tensor.has_rank or tensor.is_constant)


def _at_size_1(tensor: Tensor) -> tuple[int, ...]:
    return tuple(max(size, 1) for size in dims(tensor))


@rules.requires(SELECTS)
def condition_broadcasts(node: Node) -> str | None:
    """The condition broadcasts from the last axis."""
    fits = _broadcasts(node["condition"].shape, node.output.shape)
    return None if fits else "its condition picks rows"


@rules.requires("DYNAMIC_UPDATE_SLICE")
def update_broadcasts(node: Node) -> str | None:
    """The update broadcasts to the input, and so does a mask for the input's second axis."""
    whole, part = node["input"].shape, node["update"].shape
    if len(whole) > 2 and _broadcasts(part, whole) and _broadcasts((whole[1], 1, 1), whole):
        return None
    return f"it writes {list(part)} into {list(whole)}; the plugin writes one step of axis 1"


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip_longest(reversed(shape), reversed(to), fillvalue=1)
    return all(size in (1, goal) for size, goal in pairs)
