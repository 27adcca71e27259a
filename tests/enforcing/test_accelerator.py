"""Enforced models on LiteRT's GPU accelerator, judged by its own profiler and by their outputs."""

import numpy as np
import pytest

import tflite_tac
from tests import corpus
from tests.enforcing.graphs import loop_over_text, refused_composite, size_from_data, small
from tests.enforcing.harness import (
    Profiler,
    departures,
    devices,
    logged_departures,
    pinned_graph,
    steps,
)
from tests.fixtures.models import saved
from tests.splitting.graphs import fused_composite
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.verification.verify import verify_in

pytestmark = pytest.mark.accelerator


@pytest.fixture(scope="module")
def profiler():
    with Profiler() as started:
        yield started


@pytest.fixture
def followed(runtime, profiler, tmp_path):
    """Enforce a plan, assert that the runtime follows it with right results, give the report."""

    def check(original, inputs=None, measures=False, **options):
        options |= {"inputs": inputs} if measures else {}
        result = tflite_tac.annotate(original, enforce_plan=True, **options)
        path = saved(result.to_bytes(), tmp_path)
        assert departures(profiler, path) == []
        assert logged_departures(runtime, path) == []
        assert not verify_in(runtime, original, path, gpu=True, inputs=inputs).failures
        return result.report

    return check


def test_both_checks_notice_a_plan_that_is_not_followed(runtime, profiler, tmp_path):
    result = tflite_tac.annotate(model_bytes(small("ggg")), strategy="greedy", pin={"g1": "CPU"})
    path = saved(result.to_bytes(), tmp_path)
    assert departures(profiler, path)
    assert logged_departures(runtime, path)


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_with_random_pins(followed, seed):
    model, options = pinned_graph(seed)
    followed(model_bytes(model), steps(seed), **options)


@pytest.mark.parametrize("pinned", ["inner", "outer"])
def test_a_pin_holds_though_the_runtime_inlines_composites(followed, pinned):
    report = followed(model_bytes(refused_composite()), strategy="greedy", pin={pinned: "CPU"})
    assert devices(report)["inner"] == "CPU"


def test_no_value_beyond_float16_is_handed_to_the_gpu(followed):
    g = GraphBuilder()
    x = g.op("RELU", [g.input([2, 8], name="x")])
    total = g.op("SUM", [g.op("MUL", [x, x]), g.ints([1])], [2, 1], keep_dims=True)
    scale = g.op("RSQRT", [g.op("ADD", [total, g.constant(1e-12)])])
    model = g.model(g.op("TANH", [g.op("MUL", [x, scale], name="scaled")], name="last"))
    inputs = {"x": np.array([[-1] * 8, range(8)], "f4")}
    placed = devices(followed(model_bytes(model), inputs, strategy="greedy", measures=True))
    assert (placed["scaled"], placed["last"]) == ("CPU", "GPU")


def test_a_size_from_the_data(followed):
    report = followed(model_bytes(size_from_data()), strategy="greedy")
    assert report.enforcement.gpu_calls == 1


@pytest.mark.parametrize("build", [loop_over_text, fused_composite])
def test_what_stops_the_load_is_kept_off_the_gpu(runtime, build):
    result = tflite_tac.annotate(model_bytes(build()), enforce_plan=True, strategy="greedy")
    assert result.report.forecast.loads
    runtime.load_gpu(result.to_bytes()).close()


@pytest.mark.corpus
def test_the_conformers_first_ops_are_no_longer_stranded():
    report = tflite_tac.annotate(corpus.model("conformer_f32"), enforce_plan=True).report
    assert (report.forecast.cpu_ops, report.enforcement.gpu_calls) == (3, 1)
