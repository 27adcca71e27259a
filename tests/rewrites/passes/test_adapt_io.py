"""Inputs and outputs of another type or rank."""

import numpy as np
import pytest

import tflite_tac
from tests.graphs import RandomGraph
from tests.graphs.parts import stuck_behind
from tests.rewrites.harness import assert_reaches_gpu, rewritten, seeded
from tflite_tac.verification.verify import verify_in


def changes(result):
    return [(each.kind, each.end, each.shape) for each in result.report.interface_changes]


def video(rng, batch=1):
    g = RandomGraph(rng)
    shape = [batch, *g.shape(4, 5)]
    return g.model(g.op("TANH", [g.op("ADD", [g.data(shape), g.data(shape)])]))


def tokens(rng):
    g = RandomGraph(rng)
    count = g.number(2, 6)
    ids = g.fed(g.rng.integers(0, 8, [1, count]), "INT64")
    shifted = g.op("ADD", [ids, g.constant(2, "INT64")])
    rows = g.op("GATHER", [g.weights([10, 4]), shifted], [1, count, 4])
    best = g.op("ARG_MAX", [rows, g.ints(2)], [1, count], dtype="INT64", output_type=4)
    return g.model(rows, best), g.given


@pytest.mark.accelerator
def test_a_high_rank_reaches_the_gpu(runtime):
    for rng in seeded(2):
        result = assert_reaches_gpu(runtime, video(rng), adapt_io="rank")
        assert [len(shape) for *_, shape in changes(result)] == [4, 4, 4]


def test_a_resizable_batch_stays_resizable(runtime):
    result = rewritten(video(0, batch=-1), rewrite=True, adapt_io="rank")
    assert [shape[0] for *_, shape in changes(result)] == [-1, -1, -1]
    result.verify(runtime)


@pytest.mark.accelerator
def test_int64_reaches_the_gpu(runtime):
    for rng in seeded(2):
        model, inputs = tokens(rng)
        result = assert_reaches_gpu(runtime, model, inputs=inputs, adapt_io="int64")
        ends = result.subgraph.inputs + result.subgraph.outputs
        assert [tensor.dtype for tensor in ends] == ["INT32", "FLOAT32", "INT32"]


def test_only_the_given_kind_changes_and_the_report_names_the_other():
    result = rewritten(tokens(0)[0], rewrite=True, adapt_io=["rank", "state"])
    assert not changes(result)
    assert any("--adapt-io int64" in note for note in result.report.notes)


def test_an_end_that_gains_nothing_stays():
    g = RandomGraph()
    idle = stuck_behind(g, g.data([1, 2, 2, 2, 2]))
    long = g.reshape(g.data([1, 1, 32, 32, 512]), [1, 32, 32, 512])
    for _ in range(2):
        long = g.op("FULLY_CONNECTED", [long, g.filter([512, 512]), None], keep_num_dims=True)
    result = rewritten(g.model(idle, long), rewrite=True, adapt_io="all")
    assert [tensor.rank for tensor in result.subgraph.inputs] == [5, 4]


def product(factor):
    g = RandomGraph()
    return g.model(g.op("MUL", [g.data([1, 4], "INT64"), g.constant([factor] * 4, "INT64")]))


def test_the_app_is_told_the_bound_that_arithmetic_needs(runtime):
    result = rewritten(product(100), rewrite=True, adapt_io="int64")
    assert "below 16,777,216" in result.report.interface_changes[0].message
    name = result.subgraph.inputs[0].name
    result.verify(runtime, inputs={name: np.array([[2**24 - 1, 1 - 2**24, 0, 1]])})
    beyond = {name: np.array([[2**30, 0, 1, 2]])}
    assert not verify_in(runtime, result.before, result.after, inputs=beyond).passed


def test_an_output_that_may_not_fit_stays():
    result = rewritten(product(2**30), rewrite=True, adapt_io="int64")
    assert not changes(result)
    assert any("may not fit in 32 bits" in warning for warning in result.report.warnings)


def test_an_unknown_kind():
    with pytest.raises(tflite_tac.UsageError, match=r"unknown kind 'rnak'.*rank"):
        rewritten(video(0), rewrite=True, adapt_io="int64,rnak")
