"""The forms for Qualcomm's NPU. tests/hardware/litert/qualcomm shows that it takes them."""

from dataclasses import replace

from tests.graphs.generator import spanning
from tests.hardware.litert.qualcomm.examples import in_blocks, table_in_blocks
from tests.rewrites.cases import BATCH, MATRIX, RESIZABLE, declines, declines_ops, fires


def layer(g, weights):
    return g.op("FULLY_CONNECTED", [g.data([3, 8]), weights, None], [3, 4])


# The original rounds its input to 8 bits.
@fires("dequantize-weights", gpu=False, tolerance=0.03)
def test_a_dynamic_range_layer(g):
    return layer(g, g.filter([4, 8], g.pick(0, None), dtype="INT8"))


@fires("scale-after-dequantize", gpu=False)
def test_weights_with_a_scale_and_a_zero_point_for_each_channel(g):
    axis = g.pick(0, 1)
    stored = g.filter([4, 8], axis, dtype="INT8")
    zeros = tuple(g.rng.integers(-3, 3, stored.shape[axis]).tolist())
    stored = replace(stored, quantization=replace(stored.quantization, zero_point=zeros))
    return layer(g, g.op("DEQUANTIZE", [stored], dtype="FLOAT32", version=5))


@fires("gather-quantized-rows", gpu=False)
def test_a_lookup_that_dequantizes(g):
    table = g.filter([6, 4], g.pick(0, None), dtype="INT8")
    return g.result("EMBEDDING_LOOKUP", [g.fed([5, 0, 2]), table], [3, 4], version=3)


@fires("floor-div-to-div", gpu=False)
def test_floor_division_with_either_sign(g):
    return g.op("FLOOR_DIV", [g.fed(range(-12, 12)), g.ints(g.pick(5, -5, 3, -4))])


@fires("update-slice-to-select", gpu=False)
def test_an_update_along_any_axis_whose_start_may_be_clamped(g):
    shape = g.shape(2, 4)
    axis, part = g.number(0, len(shape) - 1), list(shape)
    part[axis] = g.number(1, shape[axis] - 1)
    start = g.fed(g.rng.integers(-1, 7, len(shape)))
    return g.op("DYNAMIC_UPDATE_SLICE", [g.data(shape), g.data(part), start])


@fires("cast-to-not-equal", gpu=False)
def test_a_cast_to_bool(g):
    return g.op("CAST", [g.fed([0, 0.25, -3, 1], g.pick("FLOAT32", "INT32"))], dtype="BOOL")


@fires("read-both-results", gpu=False, tolerance=0)
def test_the_best_classes_or_their_scores(g):
    results = [g.typed([2, 3]), g.typed([2, 3], "INT32")]
    return g.pick(*g.writing("TOPK_V2", [g.data([2, 8]), g.ints(3)], results))


@fires("clamp-exponent", gpu=False)
def test_a_power_of_a_large_negative_number(g):
    return g.op("EXP", [g.fed([1, 0, -20, -90, -1e9], "FLOAT32")])


@fires("plain-axes", gpu=False)
def test_axes_in_descending_order(g):
    return g.op("SUM", [g.data([2, 4, 3]), g.ints([g.pick(2, -1), 0])], [4])


@fires("plain-axes", gpu=False)
def test_an_axis_of_size_1(g):
    source, keeps = g.data([1, 4, 3], g.pick("FLOAT32", "INT16")), g.chance(0.5)
    shape = [1, 4, 1] if keeps else [4]
    return g.op(g.pick("SUM", "MEAN"), [source, g.ints([0, 2])], shape, keep_dims=keeps)


@fires("cast-through-int32", gpu=False, tolerance=0)
def test_pixels_that_become_floats(g):
    return g.op("CAST", [g.data([2, 8], "plain UINT8")], dtype="FLOAT32")


@fires("bounds-for-masks", gpu=False, tolerance=0)
def test_a_slice_with_masks(g):
    step, shrinks = g.pick(1, 2), g.chance(0.5)
    bounds = map(g.ints, ([0, -4, 0], [1, 0, 0], [1, step, 1]))
    masks = {"begin_mask": 4, "end_mask": 6, "shrink_axis_mask": int(shrinks)}
    shape = [2, 4 // step, 3][1:] if shrinks else [1, 4 // step, 3]
    return g.op("STRIDED_SLICE", [g.data([2, 5, 3], "INT8"), *bounds], shape, **masks)


@fires("copy-input", gpu=False, tolerance=0)
def test_a_reshape_of_a_copy(g):
    return g.reshape(g.data([1, 2, 3, 2, 4], g.pick("FLOAT32", "INT8", "INT16")), [12, 4])


@fires("dequantize-weights", gpu=False, tolerance=0.03)
def test_weights_in_blocks(g):
    return in_blocks(g)


@fires("gather-quantized-rows", gpu=False)
def test_a_table_in_blocks(g):
    return table_in_blocks(g)


@fires("one-sided-clamp", gpu=False, tolerance=0)
def test_a_fused_clamp_with_one_bound_out_of_range(g):
    dtype = g.pick("INT8", "UINT8")
    activation, *span = g.pick((3, -4, 4), (3, 0, 10), (2, -4, 0.8), (2, -0.8, 4))
    operands = [g.data([8, 8], dtype, -6, 6) for _ in range(2)]
    output = g.typed([8, 8], dtype, quantization=spanning(dtype, *span))
    return g.op(g.pick("ADD", "MUL"), operands, like=output, fused_activation_function=activation)


@fires("one-sided-clamp", gpu=False)
def test_a_clamp_that_rescales_with_one_bound_out_of_range(g):
    clamp, *span = g.pick(("RELU6", -4, 4), ("RELU6", 0, 10), ("RELU_N1_TO_1", -4, 0.8))
    source = g.fed(range(-128, 128), "INT8")
    return g.op(clamp, [source], like=g.typed([256], "INT8", *span))


@declines("read-both-results", "no single result")
def test_both_results_are_read_already(g):
    results = [g.typed([2, 3]), g.typed([2, 3], "INT32")]
    return g.writing("TOPK_V2", [g.data([2, 8]), g.ints(3)], results)


@declines("copy-input", "a constant")
def test_a_constant_needs_no_copy(g):
    return g.op("ADD", [g.data([8]), g.reshape(g.weights([2, 4]), [8])])


@declines("scale-after-dequantize", "no dense constant")
def test_a_computed_tensor_keeps_its_dequantize(g):
    return g.op("DEQUANTIZE", [g.data([4], "INT8")], dtype="FLOAT32")


test_declines = declines_ops(
    ("dequantize-weights", "no dense constant", "FULLY_CONNECTED", [MATRIX, (3, 2)], (4, 3), {}),
    ("gather-quantized-rows", "plain scales", "EMBEDDING_LOOKUP", [[0], MATRIX], (1, 2), {}),
    ("floor-div-to-div", "not INT32", "FLOOR_DIV", [MATRIX, MATRIX], MATRIX, {}),
    (
        "update-slice-to-select",
        "several axes",
        *("DYNAMIC_UPDATE_SLICE", [MATRIX, (1, 1), ("INT32", 2)], MATRIX, {}),
    ),
    ("cast-to-not-equal", "to BOOL", "CAST", [("INT32", 2)], (2,), {}),
    ("clamp-exponent", "not FLOAT32", "EXP", [("INT8", 2)], (2,), {}),
    ("cast-through-int32", "does not cast UINT8", "CAST", [("INT32", 2)], (2,), {}),
    (
        "bounds-for-masks",
        RESIZABLE,
        "STRIDED_SLICE",
        [BATCH, [0, 1], [0, 2], [1, 1]],
        (-1, 1),
        {"end_mask": 1},
    ),
    ("one-sided-clamp", "no 8-bit clamp", "RELU6", [MATRIX], MATRIX, {}),
    ("plain-axes", "plain already", "SUM", [MATRIX, [0, 1]], (), {}),
)
