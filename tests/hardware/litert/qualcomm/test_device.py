"""The NPU through the commands: its partitions, its rewrites, its rounding and its stored plan."""

import numpy as np
import pytest

import tflite_tac
from tests.cli import tac
from tests.graphs import RandomGraph, several
from tests.hardware.litert.qualcomm.examples import CURABLE, EXAMPLES
from tflite_tac.bundles.optimize import short_report
from tflite_tac.emulation import emulated
from tflite_tac.graph.builtin import TYPE_CODES
from tflite_tac.hardware.registry import DEFAULT_PROFILE
from tflite_tac.hardware.target import resolve_target
from tflite_tac.placement.forecast import forecast_model
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.serde.reader import read_model

NPU = {"devices": "NPU,CPU"}


def branches(g):
    """Three branches side by side, each with an op in its middle that only the GPU takes."""
    x = g.data([1, 4, 4, 4])
    return [g("TANH", [g("ATAN2", [g(first, [x]), x])]) for first in ("ABS", "NEG", "RELU")]


def shares(model, **options):
    found = tflite_tac.inspect(model, **options).forecast.by_device
    return {name: (each.ops, each.partitions) for name, each in found.items() if each.ops}


def rules(result):
    return {each.rule for each in result.report.rewrites}


def test_the_default_devices_leave_it_out():
    assert set(shares(model_bytes(several(branches).model))) == {"GPU"}


def test_a_partition_is_a_run_of_ops_in_the_file():
    data = model_bytes(several(branches).model)
    assert shares(data, **NPU) == {"NPU": (6, 4), "CPU": (3, 3)}
    # The GPU keeps one partition of what the NPU leaves.
    assert shares(data, devices="NPU,GPU,CPU") == {"NPU": (6, 4), "GPU": (1, 1), "CPU": (2, 2)}


def test_no_delegate_can_come_before_it():
    with pytest.raises(tflite_tac.UsageError, match="list NPU first"):
        resolve_target(DEFAULT_PROFILE, "GPU,NPU,CPU")


def test_each_partition_has_a_price():
    report = tflite_tac.inspect(model_bytes(several(branches).model), **NPU)
    each = resolve_target(DEFAULT_PROFILE, "NPU").devices[0].partitioning.cost
    assert report.forecast.cost > 4 * each > 0


@pytest.mark.parametrize("devices", ["NPU,CPU", "NPU,GPU,CPU"])
def test_optimize_orders_the_ops_and_stores_the_device(devices):
    result = tflite_tac.optimize(model_bytes(several(branches).model), devices=devices)
    assert "order-ops" in rules(result)
    assert shares(result.to_bytes())["NPU"] == (6, 2)
    assert tflite_tac.inspect(result.to_bytes()).stored_plan == "current"
    lines = short_report(result.report, "m", []).splitlines()
    (row,) = (line for line in lines if "NPU partitions" in line)
    assert row.split() == ["NPU", "partitions", "4", "2"]


def test_ordering_keeps_float16_weights_with_their_reader():
    def build(g):
        first, second = (g("ATAN2", [g("ABS", ["f 2x4"]), "f 2x4"]) for _ in range(2))
        return [g("ADD", [first, "cd 2x4"]), g("MUL", [second, "cd 2x4"])]

    result = tflite_tac.optimize(model_bytes(several(build).model), **NPU)
    assert shares(result.to_bytes())["NPU"] == (6, 2)


@pytest.mark.parametrize("options", [{}, {"allow_lossy": True}, {"no_run": True}])
def test_quantized_weights_reach_it_and_the_report_says_what_they_become(options):
    data = model_bytes(CURABLE["dynamic-range weights"].model)
    assert shares(data, **NPU) == {"CPU": (1, 1)}
    result = tflite_tac.optimize(data, **NPU, **options)
    if "no_run" in options:
        # The scale of its input is not known, so it may not move to 16 bits.
        assert result.report.forecast.cpu_ops
    else:
        assert set(shares(result.to_bytes())) == {"NPU"}
        assert "as float16, which doubles them" in short_report(result.report, "m", [])


def test_its_rules_are_not_tried_for_the_gpu():
    for case in CURABLE.values():
        result = tflite_tac.annotate(model_bytes(case.model), rewrite=True, no_run=True)
        assert rules(result).isdisjoint({"dequantize-weights", "update-slice-to-select"})


def test_a_resizable_size_other_than_1_is_a_hazard():
    def kinds(batch):
        model = several(lambda g: [g.op("TANH", [g.data([batch, 4])])]).model
        return [each.kind for each in tflite_tac.inspect(model_bytes(model), **NPU).hazards]

    assert (kinds(-1), kinds(-3)) == ([], ["npu-resizable", "npu-stored-shape"])


def test_an_image_of_any_size_needs_the_apps_size():
    data = model_bytes(several(lambda g: [g.op("TANH", [g.data([1, -1, -1, 3])])]).model)
    with pytest.raises(tflite_tac.OptimizationError, match="each resizable size as 1"):
        tflite_tac.optimize(data, **NPU)
    assert not tflite_tac.optimize(data, input_shape=["input_1=1,8,8,3"], **NPU).report.hazards


def test_the_bodies_of_composites_move_behind_those_of_loops():
    result = tflite_tac.optimize(
        model_bytes(CURABLE["npu-renumbered-subgraph"].model), **NPU, skip_rule=["unroll-loops"]
    )
    assert "order-subgraphs" in rules(result)
    assert read_model(result.to_bytes()).model.subgraphs[-1].name.startswith("odml.rms_norm")


def normalization(gain):
    def build(g):
        x = g("MUL", [g("TANH", ["f 1x4x64"]), g.constant(gain)])
        x = g("FULLY_CONNECTED", [x, g.filter([64, 64]), None], keep_num_dims=True)
        mean = g("MEAN", [g("MUL", [x, x]), [2]], "1x4x1", keep_dims=True)
        return [g("MUL", [x, g("RSQRT", [g("ADD", [mean, g.constant(1e-3)])])])]

    return model_bytes(several(build).model)


@pytest.mark.parametrize(("gain", "is_needed"), [(1, False), (3000, True)])
def test_a_safe_form_is_used_only_where_a_run_shows_the_need(gain, is_needed):
    result = tflite_tac.optimize(normalization(gain), **NPU)
    assert ("safe-normalization" in rules(result)) == is_needed
    assert result.report.rewrite_effect.before.right != is_needed
    assert result.report.emulated.right


def test_it_rounds_whatever_the_app_asks_of_the_gpu():
    options = {**NPU, "precision": "float32"}
    result = tflite_tac.optimize(normalization(3000), **options)
    assert "safe-normalization" in rules(result)
    assert any("the NPU computes floats in 16 bits" in each for each in result.report.warnings)


# What the simulator of QNN 2.51 gave, in place of the exact result.
SIMULATED = {
    "SQUARE": (lambda g, x: g("SQUARE", [x]), [300, 6e4], [89984, 131008]),
    "mask": (lambda g, x: g("MUL", [x, g.constant(-3e38)]), [0, 1], [0, -65536]),
    "DIV": (lambda g, x: g("DIV", [x, g("ABS", [x])]), [1e-5, 16000, 17000], [0.65576, 1, 0]),
    "EXP": (lambda g, x: g("EXP", [x]), [-88, -90, 11, 20], [0, -131008, 59872, 131008]),
    "LOG_SOFTMAX": (lambda g, x: g("LOG_SOFTMAX", [x]), [1000, 0], [-65.1875, -1065]),
    "LOG_SOFTMAX, close": (lambda g, x: g("LOG_SOFTMAX", [x]), [0, -150], [0, -150.125]),
    "LOGISTIC": (lambda g, x: g("LOGISTIC", [x]), [-9, -7.312, 0], [0, 0.000488, 0.5]),
    "RSQRT": (lambda g, x: g("RSQRT", [x]), [0, 1e-4], [12856, 100]),
}


@pytest.mark.parametrize("name", SIMULATED)
def test_emulation_gives_what_the_simulator_gave(runtime, name):
    build, given, simulated = SIMULATED[name]
    g = RandomGraph()
    case = g.case(build(g, g.fed([given], "FLOAT32")))
    model = emulated(forecast_model(case.model, resolve_target(DEFAULT_PROFILE, "NPU")))
    with runtime.load_cpu(model_bytes(model)) as loaded:
        (found,) = loaded.run(case.inputs).values()
    np.testing.assert_allclose(found[0], simulated, rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize("op", ["SIN", "COS"])
@pytest.mark.parametrize(("largest", "simulated"), [(4, 0.003), (32, 0.027), (256, 0.25)])
def test_a_wave_is_about_as_far_off_as_in_the_simulator(runtime, op, largest, simulated):
    g = RandomGraph()
    angles = np.linspace(-largest, largest, 500).astype("f2").astype("f4")
    case = g.case(g(op, [g.fed(angles, "FLOAT32")]))
    model = emulated(forecast_model(case.model, resolve_target(DEFAULT_PROFILE, "NPU")))
    with runtime.load_cpu(model_bytes(model)) as loaded:
        (found,) = loaded.run(case.inputs).values()
    error = np.abs(found - getattr(np, op.lower())(angles)).max()
    assert error == pytest.approx(simulated, rel=0.35)


def test_an_installed_device_of_the_same_name_comes_first(monkeypatch):
    class Own(tflite_tac.Hardware):
        name = "NPU"

        def cost(self, op):
            return 1.0

    monkeypatch.setattr(
        "tflite_tac.hardware.target.installed_hardware", lambda: {"NPU": lambda: Own}
    )
    assert resolve_target(DEFAULT_PROFILE, "NPU").devices[0].is_users


def test_the_page_names_it():
    report = tflite_tac.inspect(model_bytes(several(branches).model), devices="NPU,GPU,CPU")
    assert "NPU+GPU" in report.render("html")


@pytest.mark.parametrize(("is_whole_row", "is_needed"), [(False, False), (True, True)])
def test_a_mask_is_made_safe_only_if_a_row_can_be_masked_whole(is_whole_row, is_needed):
    def build(g):
        hidden = np.triu(np.full((8, 8), -3e38), 0 if is_whole_row else 1)
        scores = g("MUL", [g("TANH", ["f 1x8x8"]), g.constant(40)])
        masked = g("ADD", [scores, g.constant(hidden[None])])
        return [g("SOFTMAX", [masked], beta=1.0)]

    result = tflite_tac.optimize(model_bytes(several(build).model), **NPU)
    assert ("safe-mask" in rules(result)) == is_needed
    assert result.report.emulated.right


def test_a_quantized_model_is_not_called_right(tmp_path):
    result = tflite_tac.optimize(model_bytes(EXAMPLES["npu-lost-clamp"][1].model), **NPU)
    assert result.report.emulated.unemulated_ops == 1
    brief = short_report(result.report, "m", [])
    assert brief.startswith("m has no known fault on the NPU")
    assert "Error in float16" not in brief
    (path := tmp_path / "m.tflite").write_bytes(result.to_bytes())
    checked = tflite_tac.check([path], **NPU).render("text")
    assert "1 quantized op judged from the file alone" in checked
    for text in (brief, checked, result.report.render("text"), result.report.render("html")):
        words = " ".join(text.split())
        assert "quantized kernels are not emulated" in words
        assert "output is right on" not in words
        assert "error 0" not in words
        assert "partitions and transfers is a guess" in words


@pytest.mark.parametrize("name", ["dynamic-range weights", "a quantized table"])
def test_quantized_weights_alone_are_emulated(name):
    result = tflite_tac.optimize(model_bytes(CURABLE[name].model), **NPU)
    assert short_report(result.report, "m", []).startswith("m is right on the NPU")


def test_the_verdict_counts_partitions_and_guesses_nothing_for_the_gpu():
    data = model_bytes(several(branches).model)
    words = " ".join(tflite_tac.inspect(data, **NPU).render("text").split())
    assert "3 ops fall back to the CPU. The NPU gets 4 partitions." in words
    assert "guess" not in tflite_tac.inspect(data).render("text")


@pytest.mark.parametrize(("devices", "is_left"), [("NPU,CPU", True), ("NPU,GPU,CPU", False)])
def test_an_op_that_the_gpu_takes_is_not_said_to_be_on_the_cpu(devices, is_left):
    result = tflite_tac.optimize(model_bytes(several(branches).model), devices=devices)
    assert ("On the CPU: no kernel for ATAN2" in short_report(result.report, "m", [])) == is_left


def test_check_follows_the_devices_that_the_file_was_made_for():
    data = tflite_tac.annotate(model_bytes(CURABLE["npu-cast-bytes"].model), **NPU).to_bytes()
    (found,) = tflite_tac.check(data).models
    assert "npu-cast-bytes" in str(found.failures)
    for other in ({"devices": "GPU,CPU"}, {"profile": "litert"}):
        assert "npu-" not in str(tflite_tac.check(data, **other).models)


def test_verify_holds_dequantized_layers_to_their_weights():
    data = model_bytes(CURABLE["dynamic-range weights"].model)
    result = tflite_tac.optimize(data, **NPU).to_bytes()
    found = tflite_tac.verify(data, result)
    assert found.passed
    assert {each.tolerance for each in found.outputs if each.backend == "CPU"} == {1e-5}
    assert "GPU" not in " ".join(found.notes)
    assert tflite_tac.annotate(data, **NPU, rewrite=True, verify=True).verification.passed


@pytest.mark.parametrize("kind", ["npu-cast-bytes", "npu-scatter-zero", "npu-constant-bound"])
def test_the_next_command_is_for_the_stored_devices(kind, tmp_path):
    path = tmp_path / "m.tflite"
    tflite_tac.annotate(model_bytes(EXAMPLES[kind][0].model), **NPU).save(path)
    advice = f"tflite-tac optimize {path} -o {tmp_path / 'm_npu.tflite'} --devices NPU,CPU"
    assert advice in tac("inspect", path).out


def with_zero_state(g):
    """As Keras writes it for a batch of any size."""
    x = g.op("TANH", [g.data([-1, 4])])
    sizes = g.op("SHAPE", [x], [2], dtype="INT32", out_type=TYPE_CODES["INT32"])
    state = g.op("FILL", [sizes, g.constant(0.5)], [-1, 4], dtype="FLOAT32")
    return [g.op("CONCATENATION", [x, state], [-1, 8], axis=1)]


def test_optimize_fixes_the_sizes_that_compiling_would_fix():
    data = model_bytes(several(with_zero_state).model)
    result = tflite_tac.optimize(data, **NPU)
    assert (result.report.forecast.cpu_ops, "static-shapes" in rules(result)) == (0, True)
    assert [list(each.shape) for each in result.report.interface_changes] == [[1, 4], [1, 8]]
    assert tflite_tac.verify(data, result.to_bytes()).passed
    kept = tflite_tac.optimize(data, **NPU, skip_rule=["static-shapes"])
    assert not kept.report.interface_changes
