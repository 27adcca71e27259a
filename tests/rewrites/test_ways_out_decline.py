"""For each way out, an op that it must leave alone."""

from dataclasses import replace

import numpy as np
import pytest

from tests.rewrites.harness import assert_declines
from tests.rewrites.ways_out import elementwise, layers, layout  # noqa: F401 (they fill CASES)
from tests.rewrites.ways_out.draw import CASES, LOSSY, Draw
from tflite_tac.graph import SparseDimension

IMAGE, MATRIX, BATCH = (1, 4, 4, 2), (4, 2), (-1, 2)
STEPS = {"stride_h": 1, "stride_w": 1}
RELU = {"fused_activation_function": 1}
RESIZABLE = "a dimension that it needs is resizable"

# The rule, its reason, and the op: type, inputs, output shape, options. Among the inputs a tuple is
# the shape of a model input, with its type in front if that is not FLOAT32; the rest are constants.
DECLINED = [
    ("drop-whole-slice", "reverse", "STRIDED_SLICE", [(4,), [3], [-5], [-1]], [4], {}),
    ("plain-slice", "constant", "STRIDED_SLICE", [(4,), ("INT32", 1), [3], [1]], [2], {}),
    ("plain-slice", "empty", "STRIDED_SLICE", [(4,), [3], [1], [1]], [0], {}),
    ("slice-at-rank-4", "one resizable", "SLICE", [(-1, -1), [0, 1], [-1, -1]], [-1, -1], {}),
    ("slice-to-gather", "size depends", "SLICE", [(4,), ("INT32", 1), [-1]], [2], {}),
    ("index-to-gather", "does more", "STRIDED_SLICE", [(4,), ("INT32", 1), [3], [1]], [2], {}),
    ("unpack-to-slices", "one resizable", "UNPACK", [(1, -1, -1)], [-1, -1], {"num": 1}),
    ("flatten-gather", "out of range", "GATHER", [MATRIX, [[-1]]], [1, 1, 2], {}),
    ("flatten-gather", RESIZABLE, "GATHER",
     [BATCH, ("INT32", -1)], [-1], {"axis": 1, "batch_dims": 1}),
    ("gather-nd-to-gather", RESIZABLE, "GATHER_ND", [(2, -1), [[1, 0]]], [1], {}),
    ("gather-nd-to-gather", "out of range", "GATHER_ND", [MATRIX, [[1, -1]]], [1], {}),
    ("scatter-nd-to-gather", "several updates", "SCATTER_ND", [[[1], [1]], (2,), [4]], [4], {}),
    ("embedding-lookup-to-gather", "dequantizes", "EMBEDDING_LOOKUP",
     [("INT32", 1), ("qINT8", 4, 2)], [1, 2], {}),
    ("embedding-scale-per-row", "does not dequantize", "EMBEDDING_LOOKUP",
     [("INT32", 1), MATRIX], [1, 2], {}),
    ("reverse-to-gather", RESIZABLE, "REVERSE_V2", [BATCH, [0]], BATCH, {}),
    ("drop-empty-pad", "it pads", "PAD", [(4,), [[0, 1]]], [5], {}),
    ("pad-at-rank-4", "one resizable", "PAD", [(-1, -1), [[0, 1], [0, 0]]], [-1, -1], {}),
    ("pad-to-concatenation", RESIZABLE, "PAD", [BATCH, [[0, 0], [0, 1]]], [-1, 3], {}),
    ("mirror-pad-to-gather", "more than it can", "MIRROR_PAD", [(4,), [[0, 4]]], [8], {}),
    ("plain-cumsum", "already", "CUMSUM", [IMAGE, 1], IMAGE, {}),
    ("positive-permutation", "no axis", "TRANSPOSE", [MATRIX, [1, 0]], [2, 4], {}),
    ("pad-top-k", RESIZABLE, "TOPK_V2", [(2, -1), 1], [2, 1], {}),
    ("update-slice-at-rank-4", "rank is 4", "DYNAMIC_UPDATE_SLICE",
     [IMAGE, IMAGE, ("INT32", 4)], IMAGE, {}),
    ("compute-update-constants", "not constant", "DYNAMIC_UPDATE_SLICE",
     [(4,), (2,), ("INT32", 1)], [4], {}),
    ("one-hot-to-select", "constant", "ONE_HOT", [("INT32", 2), ("INT32",), 1.0, 0.0], [2, 3], {}),
    ("space-to-batch-to-transpose", "not divide", "SPACE_TO_BATCH_ND",
     [IMAGE, [3, 1], [[0, 0]] * 2], IMAGE, {}),
    ("batch-to-space-to-transpose", RESIZABLE, "BATCH_TO_SPACE_ND",
     [(-1, 2, 2), [2], [[0, 0]]], [-1, 4, 2], {}),
    ("dilate-convolution", "no convolution", "BATCH_TO_SPACE_ND",
     [(2, 2, 2), [2], [[0, 0]]], [1, 4, 2], {}),
    ("drop-empty-inputs", "no empty input", "CONCATENATION", [BATCH, BATCH], BATCH, {}),
    ("drop-idle-resize", "may change", "RESIZE_BILINEAR",
     [(1, -1, -1, 2), [1, 1]], [1, 1, 1, 2], {}),
    ("prevent-layer-merge", "constant", "ADD", [IMAGE, IMAGE], IMAGE, {}),
    ("broadcast-to-tile", RESIZABLE, "BROADCAST_TO", [BATCH, [4, 2]], MATRIX, {}),
    ("fill-to-tile", "constant", "FILL", [("INT32", 2), ()], MATRIX, {}),
    ("match-operand-ranks", "output's rank", "ADD", [MATRIX, (1, 2)], MATRIX, {}),
    ("elementwise-at-rank-4", "several values", "ADD", [MATRIX, 1.0], MATRIX, {}),
    ("scalar-as-vector", "no scalar", "SUM", [MATRIX, [0]], [2], {}),
    ("tile-operand-batch", "not broadcast", "ADD", [IMAGE, [1.0, 2.0]], IMAGE, {}),
    ("broadcast-select", RESIZABLE, "SELECT_V2", [("BOOL", -1, 2), BATCH, (2,)], BATCH, {}),
    ("widen-float16-constants", "FLOAT16", "GATHER", [MATRIX, [1]], [1, 2], {}),
    ("add-n-to-adds", "missing", "ADD_N", [MATRIX, MATRIX, None], MATRIX, {}),
    ("separate-operands", "no tensor twice", "SUB", [MATRIX, MATRIX], MATRIX, {}),
    ("compute-left-constant", "not INT32", "SUB", [[1.0, 2.0], MATRIX], MATRIX, {}),
    ("dequantize-to-cast", "not FLOAT16", "DEQUANTIZE", [("qINT8", 2)], [2], {}),
    ("dequantize-at-rank-4", "no plain", "DEQUANTIZE", [("qINT8", 2)], [2], {}),
    ("widen-to-int32", "without a scale", "TILE", [("qINT8", 2), [2]], [4], {}),
    ("cast-stored-values", "not quantized", "CAST", [("INT8", 2)], [2], {}),
    ("expand-relu-0-to-1", "missing", "RELU_0_TO_1", [None], [2], {}),
    ("unfuse-activation", "not INT32", "ADD", [MATRIX, MATRIX], MATRIX, RELU),
    ("prelu-alpha-per-channel", "no single alpha", "PRELU", [MATRIX, [1.0, 2.0]], MATRIX, {}),
    ("expand-prelu", "not FLOAT32", "PRELU", [("qINT8", 2), ("qINT8", 2)], [2], {}),
    ("pow-to-products", "whole number", "POW", [MATRIX, 1.5], MATRIX, {}),
    ("pow-to-products", "at most 32", "POW", [MATRIX, 500.0], MATRIX, {}),
    ("arg-min-to-arg-max", "out of range", "ARG_MIN", [MATRIX, 2], [4], {}),
    ("arg-max-off-channels", "not the last", "ARG_MAX", [MATRIX, 0], [2], {}),
    ("repeat-integer-scalar", "no large", "ADD", [("INT32", 2), 7], [2], {}),
    ("softmax-at-rank-2", "rank is 2", "SOFTMAX", [MATRIX], MATRIX, {"beta": 1.0}),
    ("scale-before-softmax", "beta is -1", "SOFTMAX", [MATRIX], MATRIX, {"beta": -1.0}),
    ("expand-log-softmax", "not FLOAT32", "LOG_SOFTMAX", [("qINT8", 2)], [2], {}),
    ("expand-l2-normalization", "not FLOAT32", "L2_NORMALIZATION", [("qINT8", 2)], [2], {}),
    ("expand-l2-pool", "TANH", "L2_POOL_2D", [IMAGE], IMAGE, {"fused_activation_function": 4}),
    ("expand-response-normalization", "positive", "LOCAL_RESPONSE_NORMALIZATION",
     [IMAGE], IMAGE, {}),
    ("flatten-before-fully-connected", "not divide", "FULLY_CONNECTED",
     [IMAGE, (2, 5)], [6, 2], {}),
    ("swap-fully-connected", "only constant", "FULLY_CONNECTED", [MATRIX, MATRIX], [4, 4], {}),
    ("swap-matmul-operands", "differ in type", "BATCH_MATMUL",
     [[[1.0]], ("qINT8", 1, 2)], [1, 2], {}),
    ("transpose-matmul-operands", "neither", "BATCH_MATMUL", [MATRIX, (2, 2)], MATRIX, {}),
    ("flatten-matmul-batches", "share one", "BATCH_MATMUL", [(2, 2, 2), (2, 2, 2)], [2, 2, 2], {}),
    ("tile-matmul-batches", RESIZABLE, "BATCH_MATMUL", [(-1, 2, 2), (2, 2)], [-1, 2, 2], {}),
    ("slice-pointwise-stride", "no 1x1", "CONV_2D", [IMAGE, (2, 3, 3, 2), (2,)], IMAGE, STEPS),
    ("widen-pointwise-kernel", "INT8", "CONV_2D", [IMAGE, (2, 1, 1, 1), (2,)], IMAGE, STEPS),
    ("split-grouped-conv", "not grouped", "CONV_2D", [IMAGE, (2, 1, 1, 2), (2,)], IMAGE, STEPS),
    ("restate-depth-multiplier", "already", "DEPTHWISE_CONV_2D",
     [IMAGE, (1, 1, 1, 2)], IMAGE, {**STEPS, "depth_multiplier": 1}),
    ("repeat-depthwise-channels", "is 1", "DEPTHWISE_CONV_2D", [IMAGE, (1, 1, 1, 2)], IMAGE, STEPS),
    ("crop-transpose-conv", "not SAME", "TRANSPOSE_CONV",
     [list(IMAGE), (2, 1, 1, 2), IMAGE], IMAGE, {**STEPS, "padding": 1}),
    ("add-bias-after", "constant", "CONV_2D", [IMAGE, (2, 1, 1, 2), [1.0, 2.0]], IMAGE, STEPS),
    ("fold-zero-product", "not all zeros", "FULLY_CONNECTED", [[[0.0, 1.0]], MATRIX], [1, 4], {}),
    ("fold-zero-product", "not finite", "FULLY_CONNECTED", [[[0.0]], [[np.inf]]], [1, 1], {}),
    ("concatenation-to-update-slice", "no SLICE", "CONCATENATION", [(1,), (1,), (1,)], [3], {}),
    ("fold-densify", "not a sparse", "DENSIFY", [[1.0, 2.0]], [2], {}),
    ("densify-weights", "not a sparse", "FULLY_CONNECTED", [MATRIX, [[1.0, 2.0]]], [4, 1], {}),
    ("spectrum-to-matmul", "no RFFT2D", "COMPLEX_ABS", [("COMPLEX64", 2)], [2], {}),
]  # fmt: skip


def operand(draw, given):
    if given is None:
        return None
    if not isinstance(given, tuple):
        return draw.constant(given, "INT32" if np.asarray(given).dtype.kind == "i" else "FLOAT32")
    is_typed = given and isinstance(given[0], str)
    return draw.data(given[1:], given[0]) if is_typed else draw.data(given)


@pytest.mark.parametrize("row", DECLINED, ids=[row[0] for row in DECLINED])
def test_the_rule_declines(row):
    rule, reason, op_type, inputs, shape, options = row
    draw = Draw(np.random.default_rng(0))
    inputs = [operand(draw, given) for given in inputs]
    model = draw.finish(draw.result(op_type, inputs, shape, "FLOAT32", **options))
    assert_declines(model, rule, reason, allow_lossy=rule in LOSSY)


@pytest.mark.parametrize("step", [0, 2])
def test_slices_that_leave_out_more_or_less_than_one_entry_stay(step):
    draw = Draw(np.random.default_rng(0))
    model = draw.finish(layout.with_entry(draw, [5, 3], step=step))
    assert_declines(model, "concatenation-to-update-slice", "fits no op")


def test_every_rule_with_cases_also_declines_one():
    assert {rule for rule, _ in CASES.values()} == {row[0] for row in DECLINED}


@pytest.mark.parametrize(
    ("segments", "indices", "reason"),
    [
        ([0, 1, 2], [0, 2], "index is out of range"),
        ([0, 2, 1], [0, 1], "segments do not fit"),
        ([0, 1], [0], "segments do not fit"),
        ([0, 2, 4], [0, 1, 0, 1], "fewer values than indices"),
    ],
)
def test_broken_sparse_indices_are_left_to_the_runtime(segments, indices, reason):
    draw = Draw(np.random.default_rng(0))
    sound = layers.sparse(draw.constant(np.eye(2)), [0, 1], {}, [False, True])
    level = SparseDimension(0, np.int32(segments), np.int32(indices))
    sparsity = replace(sound.sparsity, dimensions=(SparseDimension(2), level))
    model = draw.finish(draw.op("DENSIFY", [replace(sound, sparsity=sparsity)]))
    assert_declines(model, "fold-densify", reason)
