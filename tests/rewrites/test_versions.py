"""The version that an op must declare."""

import pytest

from tests import corpus
from tests.fixtures.models import cpu_versions
from tests.graphs import RandomGraph
from tflite_tac.graph import (
    Op,
)
from tflite_tac.rewrites.versions import lowest_version
from tflite_tac.serde.reader import read_model


@pytest.mark.parametrize(
    ("op_type", "dtype", "rank", "options", "version"),
    [
        ("ADD", "FLOAT32", 4, {}, 1),
        ("ADD", "INT8", 4, {}, 2),
        ("ADD", "INT16", 4, {"pot_scale_int16": False}, 3),
        ("ADD", "INT64", 4, {}, 4),
        ("BROADCAST_TO", "FLOAT32", 2, {}, 2),
        ("DEPTHWISE_CONV_2D", "FLOAT32", 4, {"dilation_h_factor": 2}, 2),
        ("FULLY_CONNECTED", "INT8", 2, {}, 6),
        ("GATHER", "FLOAT32", 2, {"batch_dims": 1}, 5),
        ("RESHAPE", "INT16", 5, {}, 1),
        ("RESIZE_BILINEAR", "INT8", 4, {"half_pixel_centers": True}, 3),
        ("SLICE", "INT8", 5, {}, 5),
        ("SPLIT", "INT32", 2, {}, 3),
        ("STRIDED_SLICE", "FLOAT32", 2, {"new_axis_mask": 1}, 6),
        ("TRANSPOSE", "BOOL", 6, {}, 6),
    ],
)
def test_lowest_version(op_type, dtype, rank, options, version):
    g = RandomGraph(dtype=dtype)
    g.op(op_type, [g.data([2] * rank), g.data([2] * rank)], **options)
    assert lowest_version(g.ops[0]) == version


def test_an_op_with_no_operands_gets_a_version_that_the_runtime_has():
    for op_type, versions in cpu_versions().items():
        assert lowest_version(Op(op_type, (), (), version=versions[0])) in versions


@pytest.mark.corpus
@pytest.mark.parametrize("name", ["conformer_f32", "movenet_lightning_int8", "yamnet_zip"])
def test_it_agrees_with_the_converter(name):
    """The converter gives all ops of a type the highest version that any of them needs."""
    ops = [op for each in read_model(corpus.model(name)).model.subgraphs for op in each.ops]
    for op_type, version in {(op.type, op.version) for op in ops}:
        assert max(lowest_version(op) for op in ops if op.type == op_type) == version
