import numpy as np

from tests.rewrites.cases import declines, fires
from tflite_tac.graph import Quantization


def gathered(g, indices, dtype="FLOAT32", size=9):
    shape, axis = list(g.shape(3)), g.number(0, 2)
    shape[axis] = size
    table = g.data(shape, dtype)
    shape[axis] = len(indices)
    return g.op("GATHER", [table, g.ints(indices)], shape, axis=axis)


@fires("gather-to-slices", runtime_version="2.2")
def test_a_few_runs_become_slices(g):
    return gathered(g, g.pick([0, 2, 4], [3, 1, 2, 5], [4, 4, 0, 8], [1, 2, 3, 0, 3, 6]))


@declines("gather-to-slices", "more than 6 slices")
def test_many_runs_stay(g):
    return gathered(g, range(8, -1, -1))


@declines("gather-to-slices", "everything in order")
def test_a_gather_that_separates_two_kernels_stays(g):
    return gathered(g, range(9))


@fires("compute-gather-indices", runtime_version="2.2")
def test_indices_are_computed(g):
    return gathered(g, range(8, -1, -1), g.pick("FLOAT32", "INT8", "INT32"))


@fires("compute-gather-indices", gpu=False)
def test_indices_are_computed_from_an_entry_that_is_not_finite(g):
    table = g.fed([g.pick(np.inf, -np.inf, np.nan), *range(8)], "FLOAT32")
    return g.op("GATHER", [table, g.ints(range(8, 0, -1))], [8], axis=0)


@declines("compute-gather-indices", "at constant INT32 indices")
def test_runtime_indices_stay(g):
    return g.op("GATHER", [g.data([5, 4]), g.fed([1, 0])], [2, 4], axis=0)


@fires("merge-block-batches", runtime_version="2.2")
def test_a_batch_becomes_one_image(g):
    shapes = [3, 4, 6, 2], [3, 2, 3, 8]
    if g.chance(0.5):
        return g.op("SPACE_TO_DEPTH", [g.data(shapes[0])], shapes[1], block_size=2)
    return g.op("DEPTH_TO_SPACE", [g.data(shapes[1])], shapes[0], block_size=2)


@declines("merge-block-batches", "batch is 1")
def test_one_image_stays(g):
    return g.op("SPACE_TO_DEPTH", [g.data([1, 2, 2, 1])], [1, 1, 1, 4], block_size=2)


def lookup(g, scales):
    quantization = Quantization(scales, (0,) * len(scales))
    table = g.constant(g.rng.integers(-127, 128, (3, 4)), "INT8", quantization)
    return g.op("EMBEDDING_LOOKUP", [g.fed([2, 0]), table], [2, 4], dtype="FLOAT32")


@fires("gather-then-dequantize")
def test_a_table_with_one_scale_is_gathered(g):
    return lookup(g, (0.25,) * g.pick(1, 3))


@declines("gather-then-dequantize", "several scales")
def test_a_table_with_a_scale_for_each_row_stays(g):
    return lookup(g, (0.25, 0.5, 1.0))


def convolved(g, width):
    inputs = [g.data([1, 3, 5, 6]), g.weights([6, 2, 2, width]), g.weights([6])]
    return g.op("CONV_2D", inputs, [1, 3, 5, 6], stride_h=1, stride_w=1)


@fires("split-narrow-groups", runtime_version="2.2")
def test_each_group_is_convolved_alone(g):
    return convolved(g, g.pick(2, 3))


@fires("split-narrow-groups", runtime_version="2.2", allow_lossy=True, tolerance=0.02)
def test_each_group_keeps_the_scales_of_its_filters(g):
    scales = Quantization(tuple(g.rng.uniform(0.005, 0.01, 6)), (0,) * 6)
    weights = g.constant(g.rng.integers(-127, 128, (6, 2, 2, 3)), "INT8", scales)
    inputs = [g.data([1, 3, 5, 6]), weights, g.weights([6])]
    return g.op("CONV_2D", inputs, [1, 3, 5, 6], stride_h=1, stride_w=1)


@declines("split-narrow-groups", "one group")
def test_a_plain_convolution_stays(g):
    return convolved(g, 6)
