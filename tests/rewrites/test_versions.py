"""Op versions, and the metadata that follows from them."""

from dataclasses import replace

import pytest

from tests import corpus
from tests.fixtures.models import cpu_versions
from tests.rewrites.harness import (
    assert_declines,
    assert_fires,
    assert_reaches_gpu,
    rewritten,
    seeded,
)
from tests.rewrites.typed_graphs import TypedGraph, random_shape
from tflite_tac.graph import Metadata, Op
from tflite_tac.rewrites.passes.metadata import first_release
from tflite_tac.rewrites.versions import lowest_version
from tflite_tac.serde.reader import read_model


def graph(dtype="FLOAT32"):
    return TypedGraph(seeded(1)[0], dtype)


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
    g = graph(dtype)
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


@pytest.mark.parametrize(("dtype", "lowest"), [("FLOAT32", 1), ("INT8", 2)])
def test_lower_version(runtime, dtype, lowest):
    for rng in seeded(5):
        g = TypedGraph(rng, dtype)
        x = g.data(random_shape(rng, rng.integers(1, 5)))
        for op_type in ("SUB", "MAXIMUM", "ADD"):
            x = g.op(op_type, [x, g.data(x.shape)], version=cpu_versions()[op_type][-1])
        x = g.op("REDUCE_MAX", [x, g.ints([-1])], x.shape[:-1], version=3)
        ops = assert_fires(runtime, g.model(x), "lower-version").subgraph.ops
        assert [op.version for op in ops] == [lowest] * 4


@pytest.mark.parametrize(("dtype", "version"), [("INT16", 3), ("FLOAT32", 1), ("FLOAT32", 99)])
def test_lower_version_declines_one_that_is_needed_or_unknown(dtype, version):
    g = graph(dtype)
    model = g.model(g.op("RELU", [g.data([4])], version=version))
    assert_declines(model, "lower-version", f"below {version}")


@pytest.mark.accelerator
def test_a_version_above_the_gpus_limit_is_lowered(runtime):
    g = graph()
    x = g.op("SUB", [g.op("RELU", [g.data([1, 8])], version=3), g.data([1, 8])], version=5)
    assert "lower-version" in assert_reaches_gpu(runtime, g.model(x)).rules


@pytest.mark.parametrize(
    ("op_type", "version", "release"),
    [("ADD", 1, (1, 5, 0)), ("CONV_2D", 3, (1, 14, 0)), ("SLICE", 8, (2, 21, 0))],
)
def test_first_release(op_type, version, release):
    assert first_release(op_type, version) == release


def after_split(*entries, **options):
    """SPLIT dates from 1.5.0, and SLICE from 1.14.0."""
    g = graph()
    parts = [g.tensor([2]), g.tensor([2])]
    g.add("SPLIT", [g.ints(0), g.data([4])], parts, num_splits=2)
    model = replace(g.model(*parts), metadata=tuple(Metadata(*entry) for entry in entries))
    result = rewritten(model, **options)
    return read_model(result.after).model, result.report.warnings


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"1.5.0", b"1.14.0"),
        (b"2.3.0", b"2.3.0"),
        (b"1.14", b"1.14"),
        (b"", b""),
        (b"\xff", b"\xff"),
    ],
)
def test_min_runtime_version_only_rises(before, after):
    entry = "min_runtime_version", before.ljust(16, b"\0")
    model, warnings = after_split(entry, rule="split-to-slices")
    assert model.find_metadata("min_runtime_version") == after.ljust(16, b"\0")
    assert not warnings


def test_a_memory_plan_is_dropped_only_if_the_graph_changes():
    entries = ("OfflineMemoryAllocation", bytes(12)), ("own", b"kept")
    assert after_split(*entries, rewrite=True)[0].find_metadata("OfflineMemoryAllocation")

    model, warnings = after_split(*entries, rule="split-to-slices")

    assert model.find_metadata("OfflineMemoryAllocation") is None
    assert model.find_metadata("own") == b"kept"
    assert ["OfflineMemoryAllocation" in warning for warning in warnings] == [True]
