"""Forms for what Qualcomm's NPU refuses or gets wrong, where the GPU needs none."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_tac.analysis.constants import stored_values
from tflite_tac.analysis.dims import dims, fixed, normal_axis, with_size
from tflite_tac.graph import Activation, Op, Quantization, Tensor
from tflite_tac.graph.ops import LAYERS, group
from tflite_tac.graph.tensor import QuantizationDetails
from tflite_tac.hardware.device import QUALCOMM_NPU
from tflite_tac.hardware.litert.qualcomm.graphs import READ_INPUTS_WRONGLY
from tflite_tac.hardware.litert.qualcomm.hazards import (
    ABSORB_CLAMPS,
    LAST_EXPONENT,
    MISREAD_AXES,
    PICK_A_VALUE,
    TWO_SIDED,
    lone_bound,
)
from tflite_tac.hardware.litert.qualcomm.windows import MERGE_PADDING
from tflite_tac.rewrites.emit.basics import cast, clone_op, filled, float_input, positions
from tflite_tac.rewrites.emit.slices import forwards, sliced, slices_of
from tflite_tac.rewrites.emit.weights import fp16_source
from tflite_tac.rewrites.engine.builder import Builder, Declined, ints_of, operands, values_of
from tflite_tac.rewrites.engine.rule import rule

_WHOLE_NUMBERS = Quantization((1.0,), (0,))


@rule("dequantize-weights", LAYERS, book=QUALCOMM_NPU)
def dequantize_weights(op: Op, build: Builder) -> Tensor:
    """A float layer reads its quantized weights through a DEQUANTIZE.

    The CPU then no longer rounds the layer's input to 8 bits, which no accelerator does either.
    """
    weights = operands(op, 2)[1]
    if op.outputs[0].dtype != "FLOAT32" or op.options.get("weights_format"):
        raise Declined("its result is not FLOAT32, or its weights are shuffled")
    if weights.quantization and weights.quantization.details:
        real = _from_blocks(build, weights, weights.quantization.details)
    else:
        _scales(weights)
        real = _dequantized(build, weights)
    return clone_op(op, build, [op.inputs[0], real, *op.inputs[2:]])


def _from_blocks(build: Builder, weights: Tensor, blocks: QuantizationDetails) -> Tensor:
    """Each block becomes a row, which a MUL scales."""
    scales = build.constant(_block_scales(weights, blocks).reshape(-1, 1))
    shape = scales.elements, weights.elements // scales.elements
    stored = replace(
        weights, shape=shape, shape_signature=(), quantization=_WHOLE_NUMBERS, origin=None
    )
    return build.reshape(build.op("MUL", [_dequantized(build, stored), scales]), weights.shape)


@rule("scale-after-dequantize", "DEQUANTIZE", mends="npu-channel-scales")
def scale_after_dequantize(op: Op, build: Builder) -> Tensor:
    """Weights with a scale for each channel are dequantized with one, and a MUL does the rest.

    The NPU's compiler folds both ops, so the file need not grow and no weight is rounded.
    """
    (weights,) = operands(op, 1)
    scales = _scales(weights)
    values = _dequantized(build, replace(weights, quantization=_WHOLE_NUMBERS, origin=None))
    shape = with_size((1,) * weights.rank, scales.axis, len(scales.scale))
    if any(scales.zero_point):
        values = build.op("SUB", [values, build.constant(np.reshape(scales.zero_point, shape))])
    return build.op("MUL", [values, build.constant(np.reshape(scales.scale, shape))])


@rule("gather-quantized-rows", "EMBEDDING_LOOKUP", book=QUALCOMM_NPU)
def gather_quantized_rows(op: Op, build: Builder) -> Tensor:
    """EMBEDDING_LOOKUP in a quantized table becomes GATHER, DEQUANTIZE and a MUL by the scales."""
    indices, table = operands(op, 2)
    if table.quantization and table.quantization.details and op.outputs[0].dtype == "FLOAT32":
        rows = _rows_from_blocks(build, table, table.quantization.details, indices)
        return build.reshape(rows, dims(op.outputs[0]))
    scales, shape = _scales(table), dims(op.outputs[0])
    if op.outputs[0].dtype != "FLOAT32":
        raise Declined("it does not dequantize its table")
    if any(scales.zero_point) or (scales.per_channel and scales.axis):
        raise Declined("its table has zero points, or scales by column")
    stored = _whole_bytes(build, table, table.shape)
    rows = _dequantized(build, build.op("GATHER", [stored, indices], shape, axis=0))
    factors = build.constant(np.reshape(scales.scale, (-1, *[1] * (table.rank - 1))))
    if scales.per_channel:
        factors = build.op("GATHER", [factors, indices], (shape[0], *factors.shape[1:]), axis=0)
    return build.op("MUL", [rows, factors], shape)


def _rows_from_blocks(
    build: Builder, table: Tensor, blocks: QuantizationDetails, indices: Tensor
) -> Tensor:
    scales = _block_scales(table, blocks).reshape(table.shape[0], -1, 1)
    stored = _whole_bytes(build, table, (*scales.shape[:2], table.elements // scales.size))
    rows, factors = (
        build.op("GATHER", [each, indices], (*dims(indices), *each.shape[1:]), axis=0)
        for each in (stored, build.constant(scales))
    )
    return build.op("MUL", [_dequantized(build, rows), factors], dims(rows))


@rule("floor-div-to-div", "FLOOR_DIV", book=QUALCOMM_NPU)
def floor_div_to_div(op: Op, build: Builder) -> Tensor:
    """FLOOR_DIV of INT32 values becomes DIV, once the remainder has been taken off."""
    left, right = operands(op, 2)
    if left.dtype != "INT32":
        raise Declined(f"it works on {left.dtype}, not INT32")
    shape, ranges = dims(op.outputs[0]), build.ranges()
    if min(ranges.of(left).low, ranges.of(right).low) < 0:
        left = build.op("SUB", [left, build.op("FLOOR_MOD", [left, right], shape)], shape)
    return build.op("DIV", [left, right], shape)


@rule("update-slice-to-select", "DYNAMIC_UPDATE_SLICE", book=QUALCOMM_NPU)
def update_slice_to_select(op: Op, build: Builder) -> Tensor:
    """DYNAMIC_UPDATE_SLICE along one axis becomes a GATHER of the update, and SELECT_V2."""
    whole, update, start = operands(op, 3)
    shape, part = fixed(*dims(whole)), fixed(*dims(update))
    axes = [axis for axis in range(whole.rank) if part[axis] != shape[axis]]
    if not axes:
        return update
    if axes[1:] or start.dtype != "INT32":
        raise Declined("it covers a part of several axes, or its start is not INT32")
    (axis,) = axes

    def clamped(value: Tensor, most: int) -> Tensor:
        return build.op(
            "MINIMUM", [build.op("MAXIMUM", [value, build.ints([0])]), build.ints([most])]
        )

    first = build.op("SLICE", [start, build.ints([axis]), build.ints([1])], [1])
    first = clamped(first, shape[axis] - part[axis])
    offsets = build.op("SUB", [build.ints(positions(shape[axis])), first])
    rows = clamped(offsets, part[axis] - 1)
    is_inside = build.op("EQUAL", [offsets, rows], dtype="BOOL")
    mask = build.reshape(is_inside, with_size((1,) * whole.rank, axis, shape[axis]))
    spread = update if part[axis] == 1 else build.op("GATHER", [update, rows], shape, axis=axis)
    return build.op("SELECT_V2", [mask, spread, whole], shape, like=op.outputs[0])


@rule("cast-to-not-equal", "CAST", mends="npu-cast-to-bool")
def cast_to_not_equal(op: Op, build: Builder) -> Tensor:
    """CAST to BOOL becomes NOT_EQUAL with 0."""
    (source,) = operands(op, 1)
    if source.dtype not in ("FLOAT32", "INT32") or op.outputs[0].dtype != "BOOL":
        raise Declined("it does not cast FLOAT32 or INT32 to BOOL")
    return build.op("NOT_EQUAL", [source, filled(build, 0, source)], dims(source), dtype="BOOL")


@rule("read-both-results", "TOPK_V2", mends="npu-unread-result")
def read_both_results(op: Op, build: Builder) -> Sequence[Tensor]:
    """The result of a TOPK_V2 that nothing reads becomes the condition of a SELECT_V2, which gives
    the other result either way."""
    results = [build.tensor_like(dims(each), each) for each in op.outputs]
    if len(unread := [at for at, each in enumerate(op.outputs) if not build.is_used(each)]) != 1:
        raise Declined("it has no single result that nothing reads")
    build.append(replace(op, outputs=tuple(results), origin=None))
    idle, wanted = results[unread[0]], results[1 - unread[0]]
    flags = build.op("EQUAL", [idle, idle], dims(idle), dtype="BOOL")
    results[1 - unread[0]] = build.op("SELECT_V2", [flags, wanted, wanted], like=wanted)
    return results


@rule("clamp-exponent", "EXP", mends="npu-exp-range")
def clamp_exponent(op: Op, build: Builder) -> Tensor:
    """The input of EXP is raised to -88, where the result is 0 for every purpose."""
    source = float_input(op)
    raised = build.op("MAXIMUM", [source, build.constant(-LAST_EXPONENT)], dims(source))
    return clone_op(op, build, [raised])


@rule("plain-axes", MISREAD_AXES, mends="npu-reduced-axes")
def plain_axes(op: Op, build: Builder) -> Tensor:
    """The axes of a reduction are listed in ascending order, without those of size 1."""
    source, axes = operands(op, 2)
    shape, given = dims(source), sorted({normal_axis(axis, source.rank) for axis in ints_of(axes)})
    plain = tuple([axis for axis in given if shape[axis] != 1] or given[:1])
    is_copy = op.type in PICK_A_VALUE and source.quantization == op.outputs[0].quantization
    if is_copy and all(shape[axis] == 1 for axis in plain):
        return build.reshape(source, dims(op.outputs[0]))
    if plain == ints_of(axes):
        raise Declined("they are plain already")
    if len(plain) == len(given):
        return clone_op(op, build, [source, build.ints(plain)])
    kept = [1 if axis in plain else size for axis, size in enumerate(shape)]
    result = clone_op(op, build, [source, build.ints(plain)], kept, keep_dims=True)
    return build.reshape(result, dims(op.outputs[0]))


@rule("cast-through-int32", "CAST", mends="npu-cast-bytes")
def cast_through_int32(op: Op, build: Builder) -> Tensor:
    """A CAST of UINT8 values to floats goes through INT32, where a MAXIMUM with 0 keeps the two
    casts apart."""
    (source,), (output,) = operands(op, 1), op.outputs
    if source.dtype != "UINT8":
        raise Declined("it does not cast UINT8")
    whole = build.op("MAXIMUM", [cast(build, source, "INT32"), build.ints([0])], dims(source))
    return cast(build, whole, output.dtype)


@rule("bounds-for-masks", "STRIDED_SLICE", mends="npu-masked-slice")
def bounds_for_masks(op: Op, build: Builder) -> Tensor:
    """A STRIDED_SLICE states its bounds, in place of masks."""
    (source,) = operands(op, 1)
    source, cuts = forwards(build, source, slices_of(op))
    cuts = [replace(cut, end=fixed(cut.size)[0]) if cut.end is None else cut for cut in cuts]
    return build.reshape(sliced(build, source, cuts), dims(op.outputs[0]))


@rule(
    "copy-input",
    group(MERGE_PADDING, READ_INPUTS_WRONGLY, "MUL"),
    mends="""npu-partition-input npu-reshaped-rows npu-merged-padding npu-padded-row
    npu-shift-and-scale""",
)
def copy_input(op: Op, build: Builder) -> Tensor:
    """An op's input passes through a MAXIMUM with itself, so that the compiler does not merge the
    op with the one before it."""
    computed = (t for t in op.present_inputs if not fp16_source(build, t).is_constant)
    if (source := next(computed, None)) is None:
        raise Declined("its input is a constant")
    copy = build.op("MAXIMUM", [source, source], dims(source))
    return clone_op(op, build, [copy if tensor is source else tensor for tensor in op.inputs])


@rule("one-sided-clamp", group(ABSORB_CLAMPS, *TWO_SIDED), mends="npu-lost-clamp")
def one_sided_clamp(op: Op, build: Builder) -> Tensor:
    """An 8-bit clamp with one bound out of range becomes RELU, MAXIMUM or MINIMUM."""
    if not (found := lone_bound(op)):
        raise Declined("it has no 8-bit clamp with one bound out of range")
    (kind, bound), (output,) = found, op.outputs
    zeros = output.quantization and output.quantization.zero_point
    is_relu = kind == "MAXIMUM" and zeros == (bound,)
    if op.type in ABSORB_CLAMPS:
        activation = Activation.RELU if is_relu else Activation.NONE
        result = clone_op(op, build, op.inputs, fused_activation_function=activation)
    else:
        (result,) = operands(op, 1)
        if is_relu or result.quantization != output.quantization:
            result = build.op("RELU" if is_relu else "QUANTIZE", [result], like=output)
    if is_relu:
        return result
    return build.op(kind, [result, filled(build, bound, output)], dims(output), like=output)


def _scales(weights: Tensor) -> Quantization:
    found = weights.quantization
    if weights.data is None or weights.sparsity or not found or found.details:
        raise Declined("its weights are no dense constant with plain scales")
    if weights.dtype not in ("INT8", "UINT8", "INT4"):
        raise Declined(f"its weights are {weights.dtype}")
    return found


def _whole_bytes(build: Builder, table: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The NPU gathers no INT4 values, so each of those gets a byte."""
    if table.dtype == "INT4" and not table.sparsity:
        return build.constant(stored_values(table).reshape(shape), "INT8", _WHOLE_NUMBERS)
    if table.dtype != "INT8":
        raise Declined(f"its table is {table.dtype}")
    return replace(table, shape=shape, shape_signature=(), quantization=_WHOLE_NUMBERS, origin=None)


def _block_scales(weights: Tensor, blocks: QuantizationDetails) -> NDArray[Any]:
    if weights.data is None or blocks.scales is None or blocks.zero_points is not None:
        raise Declined("its blocks have no plain scales, or have zero points")
    return values_of(blocks.scales)


def _dequantized(build: Builder, stored: Tensor) -> Tensor:
    return build.op("DEQUANTIZE", [stored], dims(stored), dtype="FLOAT32")
