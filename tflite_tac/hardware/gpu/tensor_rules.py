"""Rules on ranks, types and which inputs are constant."""

from collections.abc import Iterable

from tflite_tac.graph import Tensor
from tflite_tac.hardware.gpu.forms import (
    COMPARISONS,
    CUSTOM_NORMS,
    FORMS,
    LLM_KERNELS,
    PADS,
    POOLS,
    REDUCTIONS,
    RELUS,
    RESIZES,
    SELECTS,
    UNARY,
    Delegate,
)
from tflite_tac.hardware.gpu.node import Node
from tflite_tac.hardware.gpu.preparation import is_stored, prepared
from tflite_tac.hardware.gpu.rulebook import BOTH, CLASSIC, EVERY_OP, LITERT, either, requires

MAX_RANK = 4

# These are INT32 by nature, so their type only offends when they are not constant.
_INTEGER_OPERANDS = ("output_shape", "axis", "axes", "size", "sizes", "paddings", "k")

_BASE = "FLOAT32 FLOAT16 INT8 UINT8"
_INTEGERS = "INT16 INT32"
_ALL = "INT16 INT32 UINT16 UINT32 BOOL BFLOAT16"

# Ops, and the types that they take as input and as output on top of the first row's.
_TYPES: dict[Delegate, list[tuple[str, str, str]]] = {
    "litert": [
        (EVERY_OP, f"{_BASE} BOOL INT4 INT2", f"{_BASE} INT4 INT2"),
        (
            f"BITCAST CAST CONCATENATION DYNAMIC_UPDATE_SLICE GATHER PACK PAD PADV2 RESHAPE "
            f"REVERSE_V2 {SELECTS} SLICE STRIDED_SLICE TRANSPOSE STABLEHLO_BROADCAST_IN_DIM",
            _ALL,
            _ALL,
        ),
        (
            "ABS ADD ATAN2 COS DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM MUL NEG REDUCE_MAX "
            "REDUCE_MIN REDUCE_PROD RIGHT_SHIFT SIGN SIN SUB SUM TILE STABLEHLO_CLAMP "
            "STABLEHLO_REMAINDER STABLEHLO_SHIFT_LEFT",
            _INTEGERS,
            _INTEGERS,
        ),
        (
            "ABS ADD ATAN2 CEIL CONV_2D COS DIV EXP FLOOR LOG LOGISTIC MAXIMUM MINIMUM MUL NEG "
            "POW ROUND RSQRT SIGN SIN SQRT SUB TANH STABLEHLO_CBRT STABLEHLO_CLAMP",
            "BFLOAT16",
            "BFLOAT16",
        ),
        (COMPARISONS, f"{_INTEGERS} UINT16 UINT32", "BOOL"),
        ("TOPK_V2", "", "INT32"),
        (f"EMBEDDING_LOOKUP ONE_HOT {LLM_KERNELS}", "INT32", ""),
        ("composite:odml.sdpa_transposed", "", "BOOL"),
    ],
    "classic": [
        (EVERY_OP, _BASE, _BASE),
        (COMPARISONS, "", "BOOL"),
        ("CAST", "BOOL INT32", "BOOL INT32"),
        ("ONE_HOT GATHER", "INT32", ""),
        (SELECTS, "BOOL", ""),
        ("LOGICAL_AND", "BOOL", "BOOL"),
    ],
}
# Ops that take only these.
_ONLY_TYPES: dict[Delegate, list[tuple[str, str, str]]] = {
    "litert": [
        ("LOGICAL_AND LOGICAL_OR LOGICAL_NOT", f"BOOL INT8 {_INTEGERS}", f"BOOL INT8 {_INTEGERS}"),
        ("REDUCE_ALL REDUCE_ANY", "BOOL", "BOOL"),
        ("ARG_MAX", f"{_BASE} BOOL INT4 INT2 INT32", "INT32"),
    ],
    "classic": [],
}


def _allowed_types(delegate: Delegate) -> dict[str, list[tuple[str, ...]]]:
    allowed = {key: ["", ""] for key in FORMS[delegate]}
    for ops, inputs, outputs in _TYPES[delegate]:
        for key in allowed if ops == EVERY_OP else ops.split():
            allowed[key] = [f"{allowed[key][0]} {inputs}", f"{allowed[key][1]} {outputs}"]
    for ops, inputs, outputs in _ONLY_TYPES[delegate]:
        allowed.update(dict.fromkeys(ops.split(), [inputs, outputs]))  # noqa: RUF024
    return {
        key: [tuple(dict.fromkeys(end.split())) for end in ends] for key, ends in allowed.items()
    }


BASE_TYPES = {delegate: [end.split() for end in rows[0][1:]] for delegate, rows in _TYPES.items()}
ALLOWED_TYPES = {delegate: _allowed_types(delegate) for delegate in FORMS}
"""For each delegate and op, the types that runtime inputs and outputs may have."""


def rank_and_type_refusals(node: Node, delegate: Delegate) -> list[str]:
    """Every op is held to these, so they are one pass: the first offender of each kind and end."""
    found = []
    input_types, output_types = ALLOWED_TYPES[delegate][node.form.key]
    ends: tuple[tuple[Iterable[Tensor | None], tuple[str, ...]], ...] = (
        (node.inputs, input_types),
        (node.op.outputs, output_types),
    )
    for tensors, allowed in ends:
        by_rank = by_type = None
        for tensor in tensors:
            if tensor is None:
                continue
            if len(tensor.shape) > MAX_RANK:
                by_rank = by_rank or tensor
            if tensor.dtype not in allowed and not by_type and _type_is_checked(node, tensor):
                by_type = tensor
        if by_rank:
            found.append(f"{node.name(by_rank)} has rank {by_rank.rank}; the limit is {MAX_RANK}")
        if by_type:
            found.append(_type_refusal(node, by_type))
    return found


def _type_refusal(node: Node, tensor: Tensor) -> str:
    name = node.name(tensor)
    if tensor.dtype == "INT32" and name in _INTEGER_OPERANDS:
        return f"{name} is computed at run time"
    return f"{name} is {tensor.dtype}, which this op can't have here"


def _type_is_checked(node: Node, tensor: Tensor) -> bool:
    if is_stored(tensor) or tensor.is_variable:
        return False
    return tensor not in prepared(node.subgraph).known


@requires(LITERT, EVERY_OP)
def quantized_per_tensor(node: Node) -> str | None:
    """Quantized data, as opposed to weights, has one scale."""
    for tensor in (*node.inputs, *node.op.outputs):
        if tensor and tensor.quantization and _has_many_scales(tensor) and _is_data(node, tensor):
            return (
                f"{node.name(tensor)} has {len(tensor.quantization.scale)} scales; the limit is 1"
            )
    return None


def _has_many_scales(tensor: Tensor) -> bool:
    assert tensor.quantization
    return tensor.quantization.per_channel and tensor.dtype in ("INT8", "UINT8")


def _is_data(node: Node, tensor: Tensor) -> bool:
    if node.op.type == "FULLY_CONNECTED" and tensor is node["weights"]:
        return False
    return not tensor.is_constant or node.op.type in ("CONCATENATION", "GATHER", "PACK")


@requires(
    BOTH,
    f"{UNARY} {POOLS} {REDUCTIONS} {RESIZES} HARD_SWISH CAST BITCAST QUANTIZE RESHAPE TILE "
    "TRANSPOSE DEPTH_TO_SPACE SPACE_TO_DEPTH REVERSE_V2 ARG_MAX TOPK_V2 FULLY_CONNECTED "
    "STABLEHLO_CBRT STABLEHLO_BROADCAST_IN_DIM custom:MaxPoolingWithArgmax2D",
    name="input",
)
@requires(LITERT, f"{RELUS} SOFTMAX CONV_2D TRANSPOSE_CONV SLICE SPLIT_V", name="input")
@requires(LITERT, "custom:Convolution2DTransposeBias", name="input")
@requires(CLASSIC, PADS, name="input")
@requires(LITERT, "DYNAMIC_UPDATE_SLICE", name="start")
@requires(LITERT, "BATCH_MATMUL", name="left")
def not_constant(node: Node, name: str) -> str | None:
    """`{name}` is not constant."""
    return f"{node.name(node[name])} is constant" if node[name].is_constant else None


@requires(BOTH, "RESHAPE", name="shape")
@requires(BOTH, "TRANSPOSE", name="permutation")
@requires(BOTH, "TILE", name="multiples")
@requires(BOTH, PADS, name="paddings")
@requires(BOTH, "PADV2", name="value")
@requires(BOTH, f"{REDUCTIONS} REVERSE_V2 STABLEHLO_BROADCAST_IN_DIM", name="axes")
@requires(BOTH, "ARG_MAX CUMSUM", name="axis")
@requires(BOTH, RESIZES, name="size")
@requires(LITERT, "TOPK_V2", name="k")
@requires(LITERT, "SPLIT_V", name="sizes")
@requires(LITERT, "SPLIT_V", name="axis")
@requires(LITERT, "PRELU", name="alpha")
@requires(LITERT, "TRANSPOSE_CONV", name="bias")
@requires(LITERT, "EMBEDDING_LOOKUP", name="table")
@requires(LITERT, f"{CUSTOM_NORMS} composite:odml.rms_norm", name="scale")
@requires(LITERT, CUSTOM_NORMS, name="bias")
@requires(LITERT, "custom:Convolution2DTransposeBias", name="weights")
@requires(CLASSIC, "ONE_HOT", name="on_value")
@requires(CLASSIC, "ONE_HOT", name="off_value")
def constant(node: Node, name: str) -> str | None:
    """`{name}` is constant."""
    tensor = node.get(name)
    return f"{name} is computed at run time" if tensor and not is_stored(tensor) else None


@requires(BOTH, "GATHER", name="indices", types=("INT32",))
@requires(
    BOTH, f"{REDUCTIONS} REVERSE_V2 STABLEHLO_BROADCAST_IN_DIM", name="axes", types=("INT32",)
)
@requires(BOTH, "CUMSUM", name="axis", types=("INT32",))
@requires(BOTH, "CUMSUM", name="input", types=("FLOAT32", "FLOAT16"))
@requires(BOTH, SELECTS, name="condition", types=("BOOL", "FLOAT32", "FLOAT16"))
@requires(LITERT, "DYNAMIC_UPDATE_SLICE", name="start", types=("INT32",))
@requires(LITERT, "EMBEDDING_LOOKUP", name="table", types=("FLOAT32", "INT8", "INT4", "INT2"))
@requires(LITERT, "STABLEHLO_CBRT", name="input", types=("FLOAT32", "FLOAT16", "BFLOAT16"))
@requires(CLASSIC, "ONE_HOT", name="indices", types=("INT32",))
@requires(CLASSIC, "ONE_HOT", name="on_value", types=("FLOAT32",))
def has_type(node: Node, name: str, types: tuple[str, ...]) -> str | None:
    """`{name}` is {types}."""
    dtype = node[name].dtype
    return None if dtype in types else f"{name} is {dtype}; it must be {either(types)}"


@requires(BOTH, "GATHER EMBEDDING_LOOKUP", name="indices", ranks=(1,))
@requires(BOTH, PADS, name="input", ranks=(3, 4))
@requires(BOTH, "DEPTHWISE_CONV_2D", name="input", ranks=(4,))
@requires(LITERT, "DYNAMIC_UPDATE_SLICE", name="start", ranks=(1,))
@requires(CLASSIC, "SLICE STRIDED_SLICE", name="input", ranks=(3, 4))
@requires(CLASSIC, "custom:Resampler", name="input", ranks=(4,))
@requires(CLASSIC, "custom:Resampler", name="warp", ranks=(4,))
def has_rank(node: Node, name: str, ranks: tuple[int, ...]) -> str | None:
    """`{name}` has rank {ranks}."""
    rank = node[name].rank
    return None if rank in ranks else f"{name} has rank {rank}; it must be {either(ranks)}"


@requires(LITERT, "TRANSPOSE", name="input", least=2)
@requires(LITERT, "SLICE DYNAMIC_UPDATE_SLICE STABLEHLO_BROADCAST_IN_DIM", name="input", least=1)
@requires(LITERT, "EMBEDDING_LOOKUP", name="table", least=2)
def has_least_rank(node: Node, name: str, least: int) -> str | None:
    """`{name}` has rank {least} or more."""
    rank = node[name].rank
    return f"{name} has rank {rank}; it needs {least} or more" if rank < least else None
