"""Weights and tables that are larger than one buffer of the GPU."""

from functools import partial

import numpy as np
import pytest

import tflite_tac
from tests.graphs import STRIDE_1, RandomGraph
from tests.rewrites.cases import MATRIX, declines_ops, fires
from tflite_tac.graph import Quantization, Tensor
from tflite_tac.serde.new_model import model_bytes


def matrix(g, shape, form):
    if form == "float16":
        return g.dequantized(shape)
    if form == "INT4":
        scales = Quantization(tuple(np.linspace(0.1, 0.2, shape[0])), (0,) * shape[0])
        return Tensor("w", form, shape, (), scales, memoryview(g.rng.bytes(np.prod(shape) // 2)))
    return g.filter(shape, 0, dtype=form)


def dense(g, units, depth, form, rows=3):
    inputs = [g.data([1, rows, depth]), matrix(g, (units, depth), form), g.weights([units])]
    options = {"keep_num_dims": True, "fused_activation_function": 1, "version": 12}
    return g.op("FULLY_CONNECTED", inputs, [1, rows, units], **options)


def lookup(g, rows, width, form):
    inputs = [g.fed([rows - 1, 0, rows // 2]), matrix(g, (rows, width), form)]
    return g.op("EMBEDDING_LOOKUP", inputs, [3, width], dtype="FLOAT32", version=4)


@fires("split-large-weights")
def test_a_dense_layer(g):
    return dense(g, g.number(5, 20), 8, g.pick("FLOAT32", "float16"))


@fires("split-large-weights")
def test_other_layers(g):
    units, image = g.number(5, 20), g.data([1, 3, 3, 4])
    weights, shape = g.weights([units, 3, 3, 4]), [1, 3, 3, units]
    return [
        g.op("CONV_2D", [image, weights, g.weights([units])], shape, **STRIDE_1),
        g.op("TRANSPOSE_CONV", [g.ints(shape), weights, image], shape, like=image, **STRIDE_1),
        g.op("BATCH_MATMUL", [image, g.weights([4, units])], shape),
    ]


@fires("split-large-table")
def test_a_table(g):
    width = g.pick(6, 8, 20)
    gathered = g.op("GATHER", [g.weights([7, width]), g.fed([6, 0])], [2, width])
    return [gathered, lookup(g, 7, width, g.pick("FLOAT32", "INT8", "INT4"))]


test_the_rule_declines = declines_ops(
    ("split-large-weights", "plain constant", "FULLY_CONNECTED", [MATRIX, (8, 2)], [4, 8], {}),
    ("split-large-table", "last axis", "GATHER", [[1.0, 2.0], ("INT32", 1)], [1], {}),
)


def hazards(data, **options):
    return [(each.kind, each.effect) for each in tflite_tac.inspect(data, **options).hazards]


@pytest.mark.parametrize(
    ("build", "form", "precision", "largest", "effect"),
    [
        (dense, "FLOAT32", "float32", 256, "load-failure"),
        (dense, "FLOAT32", "float16", 512, "load-failure"),
        (dense, "float16", "float32", 256, "load-failure"),
        (dense, "INT8", "float32", 1024, "load-failure"),
        (partial(dense, rows=17), "INT8", "float16", 512, "wrong-output"),
        (lookup, "FLOAT32", "float16", 512, "wrong-output"),
        (lookup, "INT8", "float16", 1024, "wrong-output"),
    ],
)
def test_the_limit_counts_at_the_precision(
    runtime, tmp_path, build, form, precision, largest, effect
):
    (tmp_path / "small.toml").write_text("[hardware.GPU]\nmax_buffer_mib = 0.0625\n")
    options = {"profile": tmp_path / "small.toml", "precision": precision}
    sizes = largest, largest + 1, 3 * largest + 1
    fitting, over, large = (one_case(build, rows, form) for rows in sizes)
    assert hazards(model_bytes(fitting.model), **options) == []
    assert hazards(model_bytes(over.model), **options) == [("buffer-limit", effect)]
    before = model_bytes(large.model)
    after = tflite_tac.annotate(before, rewrite=True, **options)
    assert (after.report.hazards, after.report.forecast.cpu_ops) == ([], 0)
    found, expected = (
        runtime.load_cpu(data, xnnpack=False).run(large.inputs)
        for data in (after.to_bytes(), before)
    )
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-5)


def one_case(build, rows, form):
    g = RandomGraph()
    return g.case(build(g, rows, 64, form))


def test_only_a_device_with_buffers_has_a_limit(tmp_path):
    (tmp_path / "cpu.toml").write_text("[hardware.CPU]\nmax_buffer_mib = 1\n")
    with pytest.raises(tflite_tac.UsageError, match="no buffer limit"):
        hazards(model_bytes(one_case(dense, 4, "FLOAT32").model), profile=tmp_path / "cpu.toml")
