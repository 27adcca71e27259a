"""Keep a rewritten model's metadata true."""

from dataclasses import replace

import pytest

from tests.graphs import RandomGraph
from tests.rewrites.harness import (
    rewritten,
)
from tflite_tac.graph import (
    Metadata,
)
from tflite_tac.rewrites.passes.metadata import first_release
from tflite_tac.serde.reader import read_model


@pytest.mark.parametrize(
    ("op_type", "version", "release"),
    [("ADD", 1, (1, 5, 0)), ("CONV_2D", 3, (1, 14, 0)), ("SLICE", 8, (2, 23, 0))],
)
def test_first_release(op_type, version, release):
    assert first_release(op_type, version) == release


def after_split(*entries, **options):
    """SPLIT dates from 1.5.0, and SLICE from 1.14.0."""
    g = RandomGraph()
    parts = [g.tensor([1, 2, 2, 4]) for _ in range(2)]
    g.add("SPLIT", [g.ints(1), g.data([1, 4, 2, 4])], parts, num_splits=2)
    model = replace(g.model(*parts), metadata=tuple(Metadata(*entry) for entry in entries))
    result = rewritten(model, **options)
    return read_model(result.after).model, [
        each for each in result.report.warnings if " grows from " not in each
    ]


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
