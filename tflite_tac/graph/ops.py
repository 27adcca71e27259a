"""Groups of op types that are treated alike, and the names of ops' operands."""

from collections.abc import Iterable
from typing import NamedTuple

OpTypes = str | Iterable[str]
"""A group, or op types with spaces between them."""


def group(*parts: OpTypes) -> frozenset[str]:
    return frozenset(
        name for part in parts for name in (part.split() if isinstance(part, str) else part)
    )


RELUS = group("RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 LEAKY_RELU")
MATH_FUNCTIONS = group(
    "ABS CEIL COS ELU EXP FLOOR GELU LOG LOGICAL_NOT LOGISTIC NEG ROUND RSQRT SIGN SIN SQRT",
    "SQUARE TANH",
)
CONVERSIONS = group("CAST QUANTIZE DEQUANTIZE")
UNARY = group(MATH_FUNCTIONS, RELUS, CONVERSIONS, "COMPLEX_ABS FAKE_QUANT HARD_SWISH IMAG REAL")
ARITHMETIC = group(
    "ADD SUB MUL DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM POW SQUARED_DIFFERENCE ATAN2 RIGHT_SHIFT"
)
COMPARISONS = group("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL")
BINARY = group(ARITHMETIC, COMPARISONS, "LOGICAL_AND LOGICAL_OR BITWISE_XOR")
BROADCASTING = group(BINARY, "ADD_N PRELU SELECT_V2")
SELECTS = group("SELECT SELECT_V2")
REDUCTIONS = group("MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_ALL REDUCE_ANY")
RESHAPES = group("RESHAPE SQUEEZE EXPAND_DIMS")
PADS = group("PAD PADV2 MIRROR_PAD")
SLICES = group("SLICE STRIDED_SLICE")
POOLS = group("AVERAGE_POOL_2D MAX_POOL_2D")
RESIZES = group("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR")
LAYERS = group("CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED BATCH_MATMUL")
RANDOM = group("RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL")
LOOPS = group("WHILE STABLEHLO_WHILE")

# Custom ops and composites go by `Op.key`.
CUSTOM_NORMS = group(f"custom:custom_call.{name}Norm" for name in ("Group", "Layer", "Rms"))
ROTARY_EMBEDDINGS = group(
    f"{kind}:custom_call.rotary_positional_embedding" for kind in ("custom", "composite")
)
CPU_CALL = "odml.cpu_call"
"""The composite with which a model keeps ops from a compiler plugin."""
CACHE_UPDATE, TRANSPOSED_ATTENTION = "composite:odml.cache_update", "composite:odml.sdpa_transposed"
LLM_KERNELS_SINCE = {
    release: group(f"composite:odml.{name}" for name in names.split())
    for release, names in {
        "2.2": "cache_update runtime_bmm sdpa_transposed rope",
        "2.3": "swiglu qkv_norm_rope short_conv_step",
        "2.4": "blocked_ffw fused_sdpa_cache_update sparse_sdpa_transposed qsa_indexer_update "
        "gated_delta_block block_ffw block_ffw_silu block_ffw_pack_parts block_ffw_unpack_part",
    }.items()
}
"""By the release of LiteRT that brought each."""
LLM_KERNELS = group(*LLM_KERNELS_SINCE.values(), "composite:moe custom:moe")

_FIRST = """RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE SLICE STRIDED_SLICE GATHER GATHER_ND TILE
    BROADCAST_TO REVERSE_V2 UNPACK SPLIT_V PAD MIRROR_PAD SPACE_TO_DEPTH DEPTH_TO_SPACE
    SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND"""
MOVERS: dict[str, slice] = {
    **dict.fromkeys(_FIRST.split(), slice(0, 1)),
    **dict.fromkeys(("CONCATENATION", "PACK"), slice(None)),
    **dict.fromkeys(("SPLIT", "FILL"), slice(1, 2)),
    **dict.fromkeys(("SELECT", "SELECT_V2"), slice(1, 3)),
    "PADV2": slice(0, 3, 2),
    "DYNAMIC_UPDATE_SLICE": slice(0, 2),
}
"""Ops that only move values, and the inputs that hold those. Some also add zeros."""

# "?" marks an operand that may be left out. An op that is not listed has just `input`.
_OPERANDS: list[tuple[OpTypes, str]] = [
    (group(BINARY, "ADD_N BATCH_MATMUL STABLEHLO_SHIFT_LEFT STABLEHLO_REMAINDER"), "left right"),
    ("PRELU", "input alpha"),
    (SELECTS, "condition then else"),
    ("WHERE", "condition"),
    ("STABLEHLO_CLAMP", "min input max"),
    ("CONV_2D DEPTHWISE_CONV_2D CONV_3D FULLY_CONNECTED", "input weights bias?"),
    ("TRANSPOSE_CONV CONV_3D_TRANSPOSE", "output_shape weights input bias?"),
    ("SPLIT", "axis input"),
    ("SPLIT_V", "input sizes axis"),
    ("RESHAPE", "input shape?"),
    ("BROADCAST_TO", "input shape"),
    ("FILL", "shape input"),
    ("RANDOM_UNIFORM RANDOM_STANDARD_NORMAL", "shape"),
    ("RANGE", "start limit delta"),
    ("TRANSPOSE", "input permutation"),
    ("TILE", "input multiples"),
    ("SLICE", "input begin size"),
    ("STRIDED_SLICE", "input begin end strides"),
    ("DYNAMIC_UPDATE_SLICE", "input update start"),
    (PADS, "input paddings value?"),
    ("DILATE", "input dilations value"),
    ("SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND", "input block_shape paddings"),
    (group(REDUCTIONS, "REVERSE_V2 STABLEHLO_BROADCAST_IN_DIM"), "input axes"),
    ("ARG_MAX ARG_MIN CUMSUM EXPAND_DIMS", "input axis"),
    ("TOPK_V2 MULTINOMIAL", "input k"),
    ("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5", "input scores k"),
    (group(RESIZES, "RFFT2D"), "input size"),
    ("GATHER GATHER_ND", "input indices"),
    ("EMBEDDING_LOOKUP", "indices table"),
    ("ONE_HOT", "indices depth on_value off_value"),
    ("SCATTER_ND", "indices input shape"),
    ("SPARSE_TO_DENSE", "indices shape input value"),
    ("SEGMENT_SUM", "input segment_ids"),
    ((f"UNSORTED_SEGMENT_{name}" for name in ("SUM", "PROD", "MAX", "MIN")), "input segment_ids k"),
    ("custom:Convolution2DTransposeBias", "input weights bias?"),
    ("custom:MaxUnpooling2D", "input indices"),
    ("custom:Resampler", "input warp"),
    (group(CUSTOM_NORMS, "composite:odml.group_norm"), "input scale? bias?"),
    ("composite:odml.rms_norm", "input scale?"),
    (
        group(ROTARY_EMBEDDINGS, "custom:custom_call.absolute_positional_embedding"),
        "input positions",
    ),
    ("composite:odml.scaled_dot_product_attention", "query key value mask?"),
]


class OpSchema(NamedTuple):
    """The operands of one op type."""

    names: tuple[str, ...]
    required: int
    """How many of the first ones must be present."""


_JUST_INPUT = OpSchema(("input",), 1)
_SCHEMAS = {
    key: OpSchema(tuple(text.replace("?", "").split()), len(text.split()) - text.count("?"))
    for types, text in _OPERANDS
    for key in group(types)
}


def op_schema(key: str) -> OpSchema:
    return _SCHEMAS.get(key, _JUST_INPUT)
