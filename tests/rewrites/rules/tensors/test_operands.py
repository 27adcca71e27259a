"""Operands and versions that the GPU can't take as they come, or merges wrongly."""

import numpy as np
import pytest

from tests.fixtures.models import cpu_versions
from tests.graphs import RandomGraph
from tests.graphs.parts import (
    MOVABLE,
    REAL,
    any_activation,
    any_image,
    binary_op,
    convolution,
    layer_weights,
)
from tests.rewrites.cases import (
    IMAGE,
    MATRIX,
    declines_ops,
    fires,
)
from tests.rewrites.harness import (
    assert_declines,
    assert_fires,
    assert_reaches_gpu,
    seeded,
)
from tflite_tac.graph import (
    Padding,
    Quantization,
)


@fires("widen-float16-constants")
def test_float16_constant(g):
    shape = g.shape()
    inputs = [g.data(shape), g.dequantized(shape)]
    if len(shape) < 4 and g.pick(True, False):
        return g.op("PACK", inputs, [2, *shape], values_count=2)
    inputs.insert(0, g.data(shape, "BOOL"))
    return g.result(g.pick("SELECT", "SELECT_V2"), inputs, shape, "FLOAT32")


@fires("separate-operands")
def test_same_operands(g):
    dtype = g.pick(*REAL, "INT32")
    source = g.data([g.pick(-1, 2), *g.shape(0, 3)], dtype)
    op_type = g.pick("SUB", "MAXIMUM", "NOT_EQUAL", "GREATER_EQUAL")
    if op_type == "MAXIMUM":
        return g.op(op_type, [source, source])
    return binary_op(g, op_type, [source, source], source.shape_signature or source.shape, dtype)


@fires("separate-operands")
def test_pack_of_copies(g):
    shape, count = g.shape(1, 3), g.number(2, 4)
    source = g.data(shape, g.pick(*MOVABLE))
    return g.op("PACK", [source] * count, [*shape, count], values_count=count, axis=len(shape))


@fires("separate-operands")
def test_gram_matrix(g):
    rows, columns = g.shape(2)
    source = g.data([1, rows, columns])
    return g.op("BATCH_MATMUL", [source, source], [1, rows, rows], adj_y=True)


@fires("dequantize-to-cast")
def test_runtime_float16(g):
    shape = g.shape()
    half = g.result("CAST", [g.data(shape)], shape, "FLOAT16")
    return g.result("DEQUANTIZE", [half], shape, "FLOAT32", version=3)


@fires("dequantize-at-rank-4")
def test_dequantized_constant(g):
    shape = g.shape(1, 3)
    axis = g.number(0, len(shape) - 1)
    count = g.pick(1, shape[axis])
    scales = Quantization(tuple(np.arange(1, count + 1) / 128), (0,) * count, axis)
    stored = g.constant(g.rng.integers(-99, 99, shape), "INT8", scales)
    values = g.result("DEQUANTIZE", [stored], shape, "FLOAT32", version=2 + 3 * (count > 1))
    return g.op("MUL", [g.data(shape), values])


@fires("prevent-layer-merge")
def test_scaled_output_of_layer(g):
    layer = convolution(g, "CONV_2D", any_image(g, 4), g.weights([4, 3, 3, 4]))
    factor = layer_weights(g, g.pick([4], [1, 1, 1, 4], [1]), "FLOAT32")
    inputs = [layer, factor][:: g.pick(1, -1)]
    shape = layer.shape_signature or layer.shape
    scaled = g.op(g.pick("ADD", "MUL"), inputs, shape, **any_activation(g))
    if g.pick(True, False):
        return [layer, scaled]
    return [scaled, convolution(g, "CONV_2D", scaled, g.weights([4, 1, 1, 4]))]


@fires("prevent-layer-merge")
def test_padded_pool(g):
    source = any_image(g, 4)
    batch, height, width, _ = source.shape_signature or source.shape
    paddings = g.ints([(0, 0), (1, 1), (1, 1), (0, 0)])
    padded = g.op("PAD", [source, paddings], [batch, height + 2, width + 2, 4])
    window = {"filter_height": 3, "filter_width": 3, "stride_h": 1, "stride_w": 1}
    op_type = g.pick("MAX_POOL_2D", "AVERAGE_POOL_2D")
    return g.op(op_type, [padded], [batch, height, width, 4], padding=Padding.VALID, **window)


@pytest.mark.parametrize("op_type", ["SUB", "NOT_EQUAL"])
def test_a_tensor_against_itself_still_shows_nan_and_infinity(runtime, op_type):
    g = RandomGraph(sizes=(2, 3, 4, 5, 6), scales=None)
    source = g.fed([1, np.nan, np.inf, -2], "FLOAT32")
    result = g.result(op_type, [source, source], [4], "FLOAT32" if op_type == "SUB" else "BOOL")
    assert_fires(runtime, g.model(result), "separate-operands", inputs=g.given)


@pytest.mark.parametrize(("dtype", "lowest"), [("FLOAT32", 1), ("INT8", 2)])
def test_lower_version(runtime, dtype, lowest):
    for rng in seeded(5):
        g = RandomGraph(rng, dtype)
        x = g.data(g.shape(rng.integers(1, 5)))
        for op_type in ("SUB", "MAXIMUM", "ADD"):
            x = g.op(op_type, [x, g.data(x.shape)], version=cpu_versions()[op_type][-1])
        x = g.op("REDUCE_MAX", [x, g.ints([-1])], x.shape[:-1], version=3)
        ops = assert_fires(runtime, g.model(x), "lower-version").subgraph.ops
        assert [op.version for op in ops] == [lowest] * 4


@pytest.mark.parametrize(("dtype", "version"), [("INT16", 3), ("FLOAT32", 1), ("FLOAT32", 99)])
def test_lower_version_declines_one_that_is_needed_or_unknown(dtype, version):
    g = RandomGraph(dtype=dtype)
    model = g.model(g.op("RELU", [g.data([4])], version=version))
    assert_declines(model, "lower-version", f"below {version}")


@pytest.mark.accelerator
def test_a_version_above_the_gpus_limit_is_lowered(runtime):
    g = RandomGraph()
    x = g.op("SUB", [g.op("RELU", [g.data([1, 8])], version=3), g.data([1, 8])], version=5)
    assert "lower-version" in assert_reaches_gpu(runtime, g.model(x)).rules


@fires("lower-version")
def test_a_float_op_with_the_version_for_int16(g):
    return g("RELU", ["f 1x8"], version=3)


test_the_rule_declines = declines_ops(
    ("prevent-layer-merge", "constant", "ADD", [IMAGE, IMAGE], IMAGE, {}),
    ("widen-float16-constants", "FLOAT16", "GATHER", [MATRIX, [1]], [1, 2], {}),
    ("separate-operands", "no tensor twice", "SUB", [MATRIX, MATRIX], MATRIX, {}),
    ("dequantize-to-cast", "not FLOAT16", "DEQUANTIZE", [("INT8", 2)], [2], {}),
    ("dequantize-at-rank-4", "no plain", "DEQUANTIZE", [("INT8", 2)], [2], {}),
    ("lower-version", "below 1", "RELU", [MATRIX], MATRIX, {}),
)  # fmt: skip
