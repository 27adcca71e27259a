"""`optimize` does no harm, and cures what emulation finds. The accelerator is the judge."""

import numpy as np
import pytest

import tflite_tac
from tests import corpus
from tests.curing.front_ends import RIGHT, WRONG, blocked
from tests.graphs import several
from tests.hardware.float16.examples import Formula
from tests.hardware.litert.qualcomm.examples import running_total
from tests.rewrites.harness import float16_error
from tflite_tac.graph import Model
from tflite_tac.graph.builder import signature_of
from tflite_tac.graph.model import entry_points
from tflite_tac.hardware.registry import DEFAULT_PROFILE
from tflite_tac.hardware.target import resolve_target
from tflite_tac.placement.forecast import forecast_model
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.serde.reader import read_model
from tflite_tac.verification.assessor import Assessor
from tflite_tac.verification.guessing import domains_of


def rules(report):
    return {each.rule for each in report.rewrites}


def assert_same_on_the_cpu(runtime, original, other, inputs, tolerance=1e-3):
    with runtime.load_cpu(original) as first, runtime.load_cpu(other) as second:
        expected, found = first.run(inputs), second.run(inputs)
    for name, values in expected.items():
        assert found[name].shape == values.shape
        assert np.abs(found[name] - values).max() <= tolerance * np.abs(values).max()


@pytest.mark.accelerator
@pytest.mark.parametrize("no_run", [False, True])
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_model_stays_right_on_inputs_that_were_not_shown(name, no_run, runtime):
    model, inputs = RIGHT[name]
    result = tflite_tac.optimize(model, no_run=no_run).to_bytes()
    assert float16_error(runtime, model, result, inputs) < 0.02
    assert_same_on_the_cpu(runtime, model, result, inputs)


@pytest.mark.accelerator
def test_that_takes_the_evidence(runtime):
    model, inputs = RIGHT["prices"]
    blind = tflite_tac.annotate(model, rule="expand-dims-to-reshape").to_bytes()
    assert float16_error(runtime, model, blind, inputs) > 0.1


def test_the_report_names_a_range_that_frees_the_ops():
    model = RIGHT["distances"].model
    held = tflite_tac.optimize(model).report
    words = held.given_up[0].removesuffix(".").split()
    ranges = [words[at + 1] for at, word in enumerate(words) if word == "--input-range"]
    assert held.forecast.cpu_ops
    assert ranges
    freed = tflite_tac.optimize(model, input_range=ranges).report
    assert (freed.forecast.cpu_ops, freed.given_up) == (0, [])


def test_that_range_is_for_the_signature_at_fault():
    g, h = Formula(), Formula()
    plain = g.subgraph(g.dense(g.input((1, 8), name="x")))
    loudness = h.SQRT(h.ADD(h.SQUARE(h.input((2, 8), name="pcm")), 1))
    raw = h.subgraph(h.dense(h.dense(h.dense(h.dense(blocked(h, loudness))))))
    model = Model((plain, raw), (signature_of(plain, "a", 0), signature_of(raw, "b", 1)))
    assert "--input-range pcm=" in tflite_tac.optimize(model_bytes(model)).report.given_up[0]


def test_samples_that_lie_far_apart_free_a_difference():
    model, inputs = RIGHT["centred_readings"]
    assert "Samples (--inputs)" in tflite_tac.optimize(model).report.given_up[0]
    assert not tflite_tac.optimize(model, inputs={"hpa": inputs["hpa"] - 1013}).report.given_up


def test_small_samples_free_the_ops_and_large_ones_do_not():
    model, inputs = RIGHT["prices"]
    assert tflite_tac.optimize(model, inputs=inputs).report.forecast.cpu_ops
    model, inputs = RIGHT["distances"]
    small = {name: values / 100 for name, values in inputs.items()}
    assert not tflite_tac.optimize(model, inputs=small).report.forecast.cpu_ops


@pytest.mark.accelerator
@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("pressure", None),
        ("positions", "split-angle"),
        ("positions_by_a_matrix_product", "split-angle"),
        ("seconds_since", "split-offset"),
        ("warp", "split-offset"),
        ("wide_stream", "rescale-activations"),
    ],
)
def test_a_wrong_model_gets_the_mildest_cure(name, cure, runtime):
    model, inputs = WRONG[name]
    assert float16_error(runtime, model, model, inputs) > 0.05
    result = tflite_tac.optimize(model, inputs=inputs)
    assert float16_error(runtime, model, result.to_bytes(), inputs) < 0.02
    assert_same_on_the_cpu(runtime, model, result.to_bytes(), inputs)
    assert result.report.forecast.cpu_ops == (0 if cure else 1)
    assert cure is None or cure in rules(result.report)
    assert tflite_tac.check(result.to_bytes(), inputs=inputs).passed
    assert not tflite_tac.check(model, inputs=inputs).passed


@pytest.mark.accelerator
@pytest.mark.parametrize("name", ["pressure", "positions", "warp", "wide_stream"])
def test_the_file_tells_enough_for_these_cures(name, runtime):
    model, inputs = WRONG[name]
    assert float16_error(runtime, model, tflite_tac.optimize(model).to_bytes(), inputs) < 0.02


@pytest.mark.accelerator
def test_the_next_cure_takes_the_place_of_a_skipped_one(runtime):
    model, inputs = WRONG["positions"]
    result = tflite_tac.optimize(model, inputs=inputs, skip_rule="split-angle")
    assert result.report.enforcement
    assert float16_error(runtime, model, result.to_bytes(), inputs) < 0.02


def test_a_model_with_no_cure_is_refused():
    with pytest.raises(tflite_tac.OptimizationError, match="error of") as raised:
        tflite_tac.optimize(WRONG["pressure"].model, skip_rule="keep-on-cpu")
    assert raised.value.report.emulated.right is False


@pytest.mark.parametrize("name", ["pressure", "positions"])
def test_a_second_run_changes_nothing(name):
    once = tflite_tac.optimize(WRONG[name].model)
    again = tflite_tac.optimize(once.to_bytes()).report
    assert (again.rewrites, again.forecast.cpu_ops) == ([], once.report.forecast.cpu_ops)


def test_a_rescaled_input_is_not_taken_for_a_large_one():
    g = Formula()
    wide = g.dense(g.input((4, 16), name="x"), 60_000)
    result = tflite_tac.optimize(model_bytes(g.model(g.TANH(g.DIV(wide, 30_000)))))
    assert "rescale-activations" in rules(result.report)
    model = read_model(result.to_bytes()).model
    assert domains_of(model, *entry_points(model).values())["x"].ends == (-1, 1)


def test_the_plan_keeps_the_ops_at_fault_on_the_cpu():
    model, inputs = WRONG["pressure"]
    report = tflite_tac.annotate(model, inputs=inputs, strategy="greedy").report
    assert [op.device for op in report.subgraphs[0].ops] == ["CPU", "GPU", "GPU"]
    assert [(each.ops, each.strikes) for each in report.hazards] == [([0], True)]


def test_an_enforced_plan_does_no_harm_either():
    g = Formula()
    x = g.input((1, 4))
    scaled = blocked(g, g.MUL(g.SUB(x, 400_000), 5e-6))
    model = model_bytes(g.model(g.dense(g.dense(g.dense(scaled)))))
    report = tflite_tac.annotate(model, enforce_plan=True, strategy="greedy").report
    assert report.emulated.right
    assert report.forecast.cpu_ops >= 2


def squeezed(g):
    pooled = g.over("MEAN", g.input((1, 16, 16, 8), name="x"), 1, 2)
    return g.op("SQUEEZE", [pooled], (1, 8), squeeze_dims=(1, 2))


def of_four(g):
    pooled = g.over("MEAN", g.input((4, 16, 16, 8), name="x"), 1, 2)
    return g.op("SQUEEZE", [pooled], (4, 8), squeeze_dims=(1, 2))


def averaged(g):
    return g.MUL(g.over("SUM", g.input((1, 128, 128, 8), name="x"), 1, 2), 2.0**-14)


@pytest.mark.parametrize("no_run", [False, True])
@pytest.mark.parametrize("build", [squeezed, of_four, averaged])
def test_a_model_still_runs_at_sizes_that_its_file_does_not_mark(build, no_run, runtime):
    g = Formula()
    model = model_bytes(g.model(build(g)))
    result = tflite_tac.optimize(model, no_run=no_run)
    assert not result.report.forecast.cpu_ops
    (before,), (after,) = (
        read_model(m).model.subgraphs[0].inputs for m in (model, result.to_bytes())
    )
    assert (after.shape, after.shape_signature) == (before.shape, before.shape_signature)
    for shape in ((3, *before.shape[1:]), (before.shape[0], 200, 72, 8)):
        inputs = {"x": g.rng.uniform(0, 1, shape).astype("f4")}
        assert_same_on_the_cpu(runtime, model, result.to_bytes(), inputs)


def test_samples_that_break_the_bound_of_an_adapted_input_decline_it(runtime):
    g = Formula()
    ids = g.input((4,), "INT64", "id")
    for op_type, number in (("MUL", 7919), ("FLOOR_MOD", 100)):
        ids = g.op(op_type, [ids, g.constant(number, "INT64")])
    model = model_bytes(
        g.model(g.op("GATHER", [g.constant(g.rng.normal(size=(100, 8))), ids], (4, 8)))
    )
    small, large = (
        tflite_tac.optimize(
            model, adapt_io="int64", inputs={"id": np.array([1, 2, 3, most])}
        ).report
        for most in (60_000, 4_000_003)
    )
    assert small.interface_changes
    assert not large.interface_changes
    assert "adapt-io-int64 is left out" in large.given_up[0]


@pytest.mark.accelerator
@corpus.each_model("faults/harm", "faults/precision")
def test_a_known_fault_has_its_right_result(path, runtime):
    samples = path.with_suffix(".npz")
    is_shown = path.parent.name == "precision" and samples.exists()
    shown = samples if is_shown else None
    result = tflite_tac.optimize(path, inputs=shown).to_bytes()
    assert tflite_tac.check(result, inputs=shown).passed
    if path.parent.name == "precision":
        assert not tflite_tac.check(path, inputs=shown).passed
    if samples.exists():
        arrays = np.load(samples).items()
        inputs = {name: each.astype("f4") if each.dtype == "f8" else each for name, each in arrays}
        assert float16_error(runtime, path.read_bytes(), result, inputs) <= 0.02


def test_no_trial_gives_a_variable_a_larger_batch():
    file = read_model(model_bytes(several(lambda g: running_total(g, (1, 4))).model))
    forecast = forecast_model(file.model, resolve_target(DEFAULT_PROFILE, "GPU,CPU"))
    with Assessor(file, forecast, None, (), resizes=True) as assessor:
        fed = (array for trial in assessor.trials for array in trial.calls[0].inputs.values())
        assert {array.shape for array in fed} == {(1, 4)}
