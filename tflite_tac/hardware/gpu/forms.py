"""The ops that each delegate knows: their inputs' names, and the highest version that it takes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tflite_tac.graph import Op

Delegate = Literal["litert", "classic"]

ANY = 2**31
"""The delegate does not look at the version."""
NO = 0
"""The delegate refuses the op."""

COMPARISONS = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"
ARITHMETIC = (
    "ADD MUL SUB DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM POW SQUARED_DIFFERENCE ATAN2 "
    "RIGHT_SHIFT STABLEHLO_SHIFT_LEFT"
)
BINARY = f"{ARITHMETIC} ADD_N {COMPARISONS} LOGICAL_AND LOGICAL_OR"
UNARY = (
    "ABS CEIL COS ELU EXP FLOOR GELU LOG LOGICAL_NOT LOGISTIC NEG ROUND RSQRT SIGN SIN SQRT "
    "SQUARE TANH"
)
RELUS = "RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 LEAKY_RELU"
REDUCTIONS = "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_ALL REDUCE_ANY"
PADS = "PAD PADV2 MIRROR_PAD"
POOLS = "AVERAGE_POOL_2D MAX_POOL_2D"
RESIZES = "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR"
SELECTS = "SELECT SELECT_V2"
CUSTOM_NORMS = (
    "custom:custom_call.GroupNorm custom:custom_call.LayerNorm custom:custom_call.RmsNorm"
)
ROTARY_EMBEDDINGS = (
    "custom:custom_call.rotary_positional_embedding "
    "composite:custom_call.rotary_positional_embedding"
)
LLM_KERNELS = (
    "composite:odml.cache_update composite:odml.runtime_bmm composite:odml.sdpa_transposed "
    "composite:odml.rope composite:odml.swiglu composite:odml.qkv_norm_rope "
    "composite:odml.short_conv_step composite:moe custom:moe"
)

# Ops; their inputs, where "?" marks an optional one; the highest version for litert and classic.
_TABLE = (
    ("COS ELU EXP FLOOR LOG LOGISTIC NEG RSQRT SIGN SIN SQRT SQUARE TANH", "input", 2, 2),
    ("ABS", "input", 5, 2),
    ("GELU", "input", 3, 2),
    ("CEIL ROUND LOGICAL_NOT", "input", 2, NO),
    ("RELU RELU6 RELU_N1_TO_1 LEAKY_RELU", "input", 2, 2),
    ("RELU_0_TO_1", "input", NO, 2),
    ("HARD_SWISH CAST DEPTH_TO_SPACE UNPACK PACK", "input", ANY, ANY),
    ("PRELU", "input alpha", 1, 1),
    ("SOFTMAX", "input", 4, 2),
    ("ADD ADD_N", "left right", 6, 2),
    ("MUL", "left right", 8, 3),
    ("MAXIMUM MINIMUM", "left right", 4, 2),
    ("FLOOR_DIV GREATER", "left right", 3, 2),
    ("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER_EQUAL", "left right", 2, 2),
    ("DIV SUB FLOOR_MOD POW SQUARED_DIFFERENCE LOGICAL_AND", "left right", 2, 2),
    ("ATAN2 LOGICAL_OR RIGHT_SHIFT STABLEHLO_SHIFT_LEFT", "left right", 2, NO),
    (SELECTS, "condition then else", 1, 1),
    (f"{POOLS} SPACE_TO_DEPTH", "input", 2, 2),
    ("CONV_2D DEPTHWISE_CONV_2D", "input weights bias?", 6, 6),
    ("TRANSPOSE_CONV", "output_shape weights input bias?", 3, 3),
    ("FULLY_CONNECTED", "input weights bias?", 17, 9),
    ("BATCH_MATMUL", "left right", ANY, ANY),
    ("LSTM", "input", 4, 4),
    ("CONCATENATION", "input", 6, 2),
    ("SPLIT", "axis input", ANY, ANY),
    ("SPLIT_V", "input sizes axis", ANY, ANY),
    ("RESHAPE", "input shape?", 1, 1),
    ("TRANSPOSE", "input permutation", 9, 4),
    ("TILE", "input multiples", ANY, ANY),
    ("SLICE", "input begin size", 8, 2),
    ("STRIDED_SLICE", "input begin end strides", 2, 4),
    (PADS, "input paddings value?", 5, 2),
    ("MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD", "input axes", ANY, ANY),
    ("REDUCE_ALL REDUCE_ANY REVERSE_V2", "input axes", ANY, NO),
    ("ARG_MAX", "input axis", ANY, NO),
    ("CUMSUM", "input axis", 1, 1),
    ("TOPK_V2", "input k", 1, NO),
    (RESIZES, "input size", 3, 3),
    ("GATHER", "input indices", ANY, 1),
    ("EMBEDDING_LOOKUP", "indices table", ANY, NO),
    ("ONE_HOT", "indices depth on_value off_value", 1, 1),
    ("DYNAMIC_UPDATE_SLICE", "input update start", ANY, NO),
    ("BITCAST STABLEHLO_CBRT", "input", ANY, NO),
    ("STABLEHLO_REMAINDER", "left right", ANY, NO),
    ("STABLEHLO_CLAMP", "min input max", ANY, NO),
    ("STABLEHLO_BROADCAST_IN_DIM", "input axes", ANY, NO),
    ("QUANTIZE", "input", 4, 2),
    ("DEQUANTIZE", "input", 6, 3),
    ("DENSIFY", "input", NO, 1),
    ("custom:Convolution2DTransposeBias", "input weights bias?", ANY, ANY),
    ("custom:MaxPoolingWithArgmax2D", "input", 2, 2),
    ("custom:MaxUnpooling2D", "input indices", ANY, ANY),
    ("custom:Resampler", "input warp", ANY, ANY),
    (f"{CUSTOM_NORMS} composite:odml.group_norm", "input scale? bias?", ANY, NO),
    ("composite:odml.rms_norm", "input scale?", ANY, NO),
    ("custom:custom_call.PixelShuffle", "input", ANY, NO),
    ("custom:custom_call.absolute_positional_embedding", "input positions", ANY, NO),
    (ROTARY_EMBEDDINGS, "input positions", ANY, NO),
    ("composite:odml.scaled_dot_product_attention", "query key value mask?", ANY, NO),
    (LLM_KERNELS, "input", ANY, NO),
)


@dataclass(frozen=True, eq=False)
class Form:
    """One op as one delegate knows it."""

    key: str
    inputs: tuple[str, ...]
    required_inputs: int
    highest_version: int

    def fits(self, op: Op) -> bool:
        """Whether the op has an output, and every input that is required."""
        required = op.inputs[: self.required_inputs]
        return len(required) == self.required_inputs and None not in required and bool(op.outputs)

    @cached_property
    def positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.inputs)}


def _forms(column: int) -> dict[str, Form]:
    forms = {}
    for keys, inputs, *versions in _TABLE:
        names = tuple(name.removesuffix("?") for name in inputs.split())
        for key in keys.split() if versions[column] != NO else ():
            forms[key] = Form(key, names, len(names) - inputs.count("?"), versions[column])
    return forms


FORMS: dict[Delegate, dict[str, Form]] = {"litert": _forms(0), "classic": _forms(1)}


def key_of(op: Op) -> str:
    """The op's type, or `custom:` or `composite:` and its name."""
    if op.type == "CUSTOM":
        return f"custom:{op.custom_code}"
    if op.type == "STABLEHLO_COMPOSITE":
        return f"composite:{op.options.get('name', '')}"
    return op.type
