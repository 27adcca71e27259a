"""Narrow integers and BOOL, where the GPU mistakes or refuses them."""

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, operands, present
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims
from tflite_tac.rewrites.idioms.basics import cast
from tflite_tac.rewrites.op_families import COMPARISONS, MOVERS, family
from tflite_tac.rewrites.rule import rule

_NARROW = ("BOOL", "INT8", "UINT8", "INT16", "UINT16")
_MOVERS = family("CONCATENATION PACK GATHER TILE STRIDED_SLICE SELECT SELECT_V2")
# Ops that only move, choose or compare values, and which of their inputs hold those.
_DATA = {
    **dict.fromkeys([*COMPARISONS, "MAXIMUM", "MINIMUM"], slice(None)),
    **{op_type: MOVERS[op_type] for op_type in _MOVERS},
}


@rule("widen-to-int32", _DATA)
def widen_to_int32(op: Op, build: Builder) -> Tensor:
    """An op that moves or compares BOOL or narrow integers works on INT32."""
    inputs, where = list(map(present, op.inputs)), _DATA[op.type]
    (output,) = op.outputs
    is_comparison = op.type in COMPARISONS
    data = inputs[where] if is_comparison else [*inputs[where], output]
    # The GPU holds quantized 8-bit tensors as floats, but INT16 ones as they are stored.
    if any(t.dtype not in _NARROW or (t.is_quantized and t.dtype != "INT16") for t in data):
        raise Declined("its data is not BOOL, INT16, or 8-bit integers without a scale")
    if len({tensor.quantization for tensor in data}) > 1:
        raise Declined("its tensors differ in scale")
    if op.options.get("fused_activation_function"):
        raise Declined("it has a fused activation")
    inputs[where] = [cast(build, tensor, "INT32") for tensor in inputs[where]]
    dtype = "BOOL" if is_comparison else "INT32"
    result = build.op(op.type, inputs, dims(output), dtype=dtype, **op.options)
    return result if is_comparison else build.op("CAST", [result], dims(output), like=output)


@rule("cast-stored-values", "CAST")
def cast_stored_values(op: Op, build: Builder) -> Tensor:
    """CAST of a quantized tensor, or from UINT8 to INT8, works out the stored values first."""
    (source,) = operands(op, 1)
    (output,) = op.outputs
    shape, wraps = dims(source), {source.dtype, output.dtype} == {"UINT8", "INT8"}
    if source.dtype not in ("INT8", "UINT8") or not (source.is_quantized or wraps):
        raise Declined("its input is not quantized to 8 bits, and no value wraps")
    if output.is_quantized and output.dtype != "FLOAT32":
        raise Declined("its output is quantized")
    values = _stored_values(build, source) if source.is_quantized else source
    if wraps:
        half = build.ints(128 if output.dtype == "INT8" else 0)
        values = build.op("ADD", [cast(build, values, "INT32"), half], shape)
        values = build.op("FLOOR_MOD", [values, build.ints(256)], shape)
        values = build.op("SUB", [values, half], shape)
    return cast(build, values, output.dtype)


def _stored_values(build: Builder, source: Tensor) -> Tensor:
    """As FLOAT32. The error of dequantizing is far below the half step that ROUND removes."""
    assert source.quantization
    (scale,), (zero_point,) = source.quantization.scale, source.quantization.zero_point
    if not 1e-30 < scale < 1e30:
        raise Declined(f"its input has scale {scale:g}")
    shape = dims(source)
    real = build.op("DEQUANTIZE", [source], shape, dtype="FLOAT32")
    steps = build.op("MUL", [real, build.constant(1 / scale, "FLOAT32")], shape)
    whole = build.op("ROUND", [steps], shape)
    return build.op("ADD", [whole, build.constant(zero_point, "FLOAT32")], shape)
