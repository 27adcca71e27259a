"""The version that an op must declare.

Each version of an op adds one feature, and an op needs the highest among those that it uses. The
facts are those of LiteRT's `tflite/converter/tools/versioning/op_version.cc`.
"""

from collections.abc import Callable

from tflite_tac.graph import Op, Tensor
from tflite_tac.hardware.litert.cpu_kernels import CPU_KERNELS

_ABSENT = Tensor("", "", ())

# A feature is a type of the op's data, `weights.TYPE`, `out.TYPE`, `rankN` for data of that rank
# or more, an option that is set, or a name in _CONDITIONS. `+` joins features that count together.
_FEATURES = {
    "ABS": "INT8=2 UINT8=2 INT16=3 INT16+plain=4 INT32=5",
    "ADD": "INT8=2 INT16+any_scale=3 INT64=4 INT16+plain=5 FLOAT16=6",
    "ARG_MAX ARG_MIN": "INT8=2 BOOL=3",
    "AVERAGE_POOL_2D MAX_POOL_2D LOGISTIC TANH RELU6 RSQRT": "INT8=2 INT16=3",
    "MEAN REDUCE_MAX REDUCE_MIN MIRROR_PAD LESS GREATER_EQUAL": "INT8=2 INT16=3",
    "BATCH_MATMUL": """INT8=2 INT16=3 hybrid+asymmetric_quantize_inputs=4 blockwise=5
        weights.INT4=5 weights.UINT4=5 weights.INT2=5""",
    "BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND": "INT8=2 not_rank4=3 INT16=4",
    "BROADCAST_TO": "INT8=3 INT16=3 FLOAT8=4 FLOAT16=5",
    "CAST": """UINT32=2 out.UINT32=2 INT8=3 out.INT8=3 UINT16=4 out.UINT16=4 FLOAT16=5
        out.FLOAT16=5 FLOAT64=5 out.FLOAT64=5 INT4=6 BFLOAT16=7 out.BFLOAT16=7 INT2=8 out.INT2=8
        UINT4=8 out.UINT4=8 FLOAT8=9 out.FLOAT8=9 unpacks=10""",
    "CONCATENATION": "INT8=2 INT16=3 UINT32=4 INT4=5 FLOAT16=6 FLOAT8=7",
    "CONV_2D": """hybrid=2 INT8=3 INT16=4 hybrid+per_channel=5 grouped=6 weights.INT4=7
        INT16+quantized_bias_type=8""",
    "COS SIN": "FLOAT16=2",
    "DEPTH_TO_SPACE SPACE_TO_DEPTH L2_NORMALIZATION LOG_SOFTMAX": "INT8=2",
    "LESS_EQUAL SQUARED_DIFFERENCE SUM": "INT8=2",
    "DEPTHWISE_CONV_2D": "dilated=2 INT8=3 hybrid=4 INT16=5 hybrid+per_channel=6 weights.INT4=7",
    "DEQUANTIZE": """INT8=2 INT16=3 FLOAT16=3 per_channel=5 INT4=6 INT2=7 UINT4=8 FLOAT8=9
        blockwise=10""",
    "DIV": "broadcasts_rank5=2",
    "DYNAMIC_UPDATE_SLICE": "long_starts=2 FLOAT16=3 INT16=4 INT4=5 BFLOAT16=6",
    "EMBEDDING_LOOKUP": "weights.INT4=4 per_channel=4 weights.INT2=5",
    "EQUAL": "INT8=2 STRING=3 INT16=5",
    "EXP LOG REDUCE_PROD SQRT FLOOR_MOD": "INT8=2 INT16=2",
    "FILL": "BOOL=2 STRING=2 INT8=3 INT16=3 FLOAT16=4 FLOAT8=5",
    "FLOOR_DIV": "FLOAT32=2 INT8=3 INT16=3",
    "FULLY_CONNECTED": """weights_format=2 hybrid=3 INT8=4 keep_num_dims=5 two_inputs=6 INT16=7
        sparse=8 hybrid+asymmetric_quantize_inputs=9 INT8+weights.INT4=10
        INT16+quantized_bias_type=11 hybrid+per_channel=12 INT16+weights.INT4=13 weights.INT2=14
        quant_spec=15 blocks_of_any_rank=16""",
    "GATHER": "INT8=2 BOOL=3 INT16=4 batch_dims=5 weights.INT16=6 INT4=7 FLOAT8=8",
    "GATHER_ND": "STRING=2 INT16=3 weights.INT16=4 BOOL=5 FLOAT8=6",
    "GELU": "INT8=2 UINT8=2 FLOAT16=3",
    "GREATER": "INT8=2 FLOAT16=3",
    "LEAKY_RELU": "INT16=2",
    "MAXIMUM MINIMUM": "INT8=2 broadcasts_rank5=3 INT16=4",
    "MUL": "INT8=2 scales_up=3 INT16=4 INT64=5 COMPLEX64=6 INT16+plain=7 UINT32=7 FLOAT16=8",
    "NOT_EQUAL": "INT8=2 STRING=3 INT16=4",
    "PACK": "INT8=2 INT16=3 UINT32=4 FLOAT8=5",
    "PAD PADV2": "INT8=2 INT16=3 rank5=4 BOOL=5 FLOAT8=6",
    "QUANTIZE": """out.INT16=2 out_per_channel=3 INT4=4 out.INT4=4 UINT4=5 out.UINT4=5""",
    "RANGE": "INT64=2",
    "RELU": "INT8=2 UINT8=2 INT16=3",
    "RESIZE_BILINEAR": "INT8=2 half_pixel_centers=3 INT16=4",
    "RESIZE_NEAREST_NEIGHBOR": "INT8=2 half_pixel_centers=3 align_corners=3 INT16=4",
    "REVERSE_V2": "BOOL=2 INT8=3 FLOAT8=4",
    # The converter takes the condition for the data, so it never raises these two for INT8.
    "SELECT": "rank5=3 UINT32=4",
    "SELECT_V2": "UINT32=2",
    "SIGN": "INT32=2",
    "SLICE": "INT8=2 STRING=3 INT16=4 rank5=5 UINT32=6 INT4=7 FLOAT16=8",
    "SOFTMAX": "INT8=2 INT16=3 FLOAT16=4",
    "SPLIT": "INT8=2 INT32=3 INT16=4 FLOAT8=5",
    "SPLIT_V": "INT8=2 FLOAT8=3",
    "SQUEEZE": "STRING=2",
    "STRIDED_SLICE": """INT8=2 BOOL=3 rank5=4 STRING=5 ellipsis_mask=6 new_axis_mask=6 UINT32=7
        offset=8""",
    "SUB": "INT8=2 broadcasts_rank5=3 INT64=4 INT16+any_scale=5",
    "TILE": "STRING=2 INT8=3",
    "TOPK_V2": "INT8=2 INT16=3 weights.INT16=3 short_indices=3",
    "TRANSPOSE": "INT8=2 BOOL=3 rank5=4 INT16=5 rank6=6 INT4=7 rank7=8 BFLOAT16=8 FLOAT16=9",
    "TRANSPOSE_CONV": """weights.INT8=2 fourth_input=3 fused_activation_function=4
        INT16+quantized_bias_type=5""",
    "UNPACK": "INT8=2 UINT8=2 BOOL=3 INT16=4 FLOAT16=5 BFLOAT16=5 FLOAT8=6",
}


def lowest_version(op: Op) -> int:
    """The lowest version whose kernel supports the op's types, ranks and options.

    An op keeps its version if that, or its type, is unknown here.
    """
    if op.type not in _STEPS or op.version > CPU_KERNELS[op.type].highest_version:
        return op.version
    for version, features in _STEPS[op.type]:
        if all(feature(op) for feature in features):
            return version
    return CPU_KERNELS[op.type].lowest_version


def _input(op: Op, position: int) -> Tensor:
    return op.input(position) or _ABSENT


def _data(op: Op) -> Tensor:
    return op.operand("input") or op.operand("then") or _input(op, 0)


def _weights(op: Op) -> Tensor:
    return _input(op, 0 if op.type == "DEQUANTIZE" else 1)


def _output(op: Op) -> Tensor:
    return op.outputs[0] if op.outputs else _ABSENT


def _is_per_channel(tensor: Tensor) -> bool:
    return tensor.quantization is not None and tensor.quantization.per_channel


def _has_blocks(op: Op, of_any_rank: bool) -> bool:
    found = _weights(op).quantization
    details = found and found.details
    return bool(details and details.kind == "blockwise" and (details.dimensions or not of_any_rank))


def _is_dilated(op: Op) -> bool:
    return any(op.options.get(f"dilation_{axis}_factor", 1) != 1 for axis in "hw")


def _broadcasts_rank5(op: Op) -> bool:
    left, right = _input(op, 0), _input(op, 1)
    return left.shape != right.shape and max(left.rank, right.rank) > 4


def _scales_up(op: Op) -> bool:
    scales = [
        t.quantization.scale[0] for t in op.tensors if t.quantization and t.quantization.scale
    ]
    return len(scales) == 3 and 0 < scales[2] <= scales[0] * scales[1]


def _unpacks(op: Op) -> bool:
    packed = ("INT2", "INT4", "UINT4")
    target = _output(op).dtype
    return _data(op).dtype in packed and not target.startswith((*packed, "FLOAT32", "FLOAT8"))


_Feature = Callable[[Op], object]

_CONDITIONS: dict[str, _Feature] = {
    "any_scale": lambda op: not op.options.get("pot_scale_int16", True),
    "blocks_of_any_rank": lambda op: _has_blocks(op, of_any_rank=True),
    "blockwise": lambda op: _has_blocks(op, of_any_rank=False),
    "broadcasts_rank5": _broadcasts_rank5,
    "dilated": _is_dilated,
    "fourth_input": lambda op: op.input(3),
    "grouped": lambda op: _data(op).shape[3:] != _weights(op).shape[3:],
    "hybrid": lambda op: (_data(op).dtype, _weights(op).dtype) == ("FLOAT32", "INT8"),
    "long_starts": lambda op: _input(op, 2).dtype == "INT64",
    "not_rank4": lambda op: _data(op).rank != 4,
    "out_per_channel": lambda op: _is_per_channel(_output(op)),
    "per_channel": lambda op: _is_per_channel(_weights(op)),
    "plain": lambda op: not _data(op).is_quantized,
    "scales_up": _scales_up,
    "short_indices": lambda op: any(tensor.dtype == "INT16" for tensor in op.outputs[1:]),
    "sparse": lambda op: _weights(op).sparsity,
    "two_inputs": lambda op: len(op.inputs) == 2,
    "unpacks": _unpacks,
}


def _feature(name: str) -> _Feature:
    if name in _CONDITIONS:
        return _CONDITIONS[name]
    if name.startswith("rank"):
        return lambda op: _data(op).rank >= int(name.removeprefix("rank"))
    if name.islower():
        return lambda op: op.options.get(name)
    role, _, dtype = name.rpartition(".")
    tensor = {"": _data, "weights": _weights, "out": _output}[role]
    # FLOAT8 stands for each of its variants.
    return lambda op: tensor(op).dtype.partition("_")[0] == dtype


def _steps(text: str) -> list[tuple[int, list[_Feature]]]:
    """Highest version first."""
    pairs = [word.split("=") for word in reversed(text.split())]
    return [(int(version), [*map(_feature, names.split("+"))]) for names, version in pairs]


_STEPS = {op: _steps(text) for ops, text in _FEATURES.items() for op in ops.split()}
