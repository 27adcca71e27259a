"""Strategies, partitions, pins and filters."""

import numpy as np
import pytest

import tflite_tac
from tests import corpus
from tests.fixtures.models import DEMO, branching, chain, running_example
from tflite_tac.graph import Op, Quantization
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.serde.new_model import model_bytes


def report_of(model, **options):
    return tflite_tac.annotate(model_bytes(model), **options).report


def letters(report, which="device"):
    return " ".join("".join(getattr(op, which)[0] for op in s.ops) for s in report.subgraphs)


def greedy_tac(model, **options):
    return report_of(model, profile="tac", strategy="greedy", **options)


def test_greedy_annotates_the_running_example_as_upstream_does():
    report = greedy_tac(running_example())
    assert [(p.name, p.ops) for p in report.subgraphs[0].partitions] == [
        ("func_0_GPU_FLOAT", [0, 1, 2]),
        ("func_1_CPU_FLOAT", [3]),
    ]
    # Three ops at 0.2, PACK at 1, and two transfers of 10 + 5 x 4 bytes.
    assert report.plan.cost == pytest.approx(61.6)
    assert not report.plan.optimal


def test_the_optimal_plan_avoids_those_transfers():
    report = report_of(running_example(), profile="tac")
    assert (letters(report), report.plan.cost, report.plan.optimal) == ("CCCC", 4, True)


def test_the_demo_uses_both_devices_and_the_gpu_pays():
    report = tflite_tac.inspect(DEMO)
    assert all(share.ops for share in report.plan.by_device.values())
    assert report.plan.cost < report.forecast.cost < report.cpu_only.cost


def test_greedy_keeps_to_the_partition_limit():
    assert letters(report_of(chain("ggcgggcg"), strategy="greedy")) == "CCCGGGCC"


def test_a_later_device_is_offered_what_an_earlier_one_left():
    report = report_of(chain("ggcgggcg"), devices="gpu,nnapi")
    assert letters(report, "forecast") == "NNCGGGCN"


def test_nothing_is_delegated_when_the_cpu_is_listed_first():
    report = report_of(chain("gcg"), devices="cpu,gpu")
    assert (letters(report, "forecast"), report.blockers) == ("CCC", [])


def test_a_dequantized_constant_is_free_and_goes_with_its_first_reader():
    g = GraphBuilder()
    weights = g.tensor([1000])
    g.add("DEQUANTIZE", [g.constant(np.ones(1000), "FLOAT16")], [weights], version=3)
    x = g.op("FLOOR", [g.input([1000])])
    report = greedy_tac(g.model(g.op("ADD", [x, weights])))

    assert report.subgraphs[0].ops[0].costs == {"GPU": 0, "CPU": 0}
    assert [(p.device, p.ops) for p in report.subgraphs[0].partitions] == [
        ("CPU", [1]),
        ("GPU", [0, 2]),
    ]
    assert report.plan.transfer_cost == 10 + 5 * 4000


@pytest.mark.parametrize(
    ("types", "expected"),
    [
        (("FLOAT32", "FLOAT32"), "FLOAT"),
        (("INT32", "INT32"), "FLOAT"),
        (("INT8", "INT32"), "QUANTIZED_INT8"),
        (("UINT8", "UINT8"), "QUANTIZED_UINT8"),
        (("FLOAT32", "INT8"), "HYBRID"),
        (("INT8", "UINT8"), "UNKNOWN"),
    ],
)
def test_partitions_are_named_after_the_inference_type(types, expected):
    g, scale = GraphBuilder(), Quantization((0.5,), (0,))
    inputs = [g.input([4], t, quantization=scale if "8" in t else None) for t in types]
    (partition,) = report_of(g.model(g.op("ADD", inputs)), devices="cpu").subgraphs[0].partitions
    assert partition.name == f"func_0_CPU_{expected}"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"pin": "left=cpu"}, "CCGC"),
        ({"pin": {"^left/": "CPU", "mul": "GPU"}}, "CGGC"),
        ({"pin": ["mul=GPU", "left=CPU"]}, "CCGC"),
        ({"pin": "(?=right)=CPU"}, "GGCC"),
        ({"pin_except": "add=CPU"}, "GCGC"),
        ({"pin_type": "add=CPU"}, "CGCC"),
        ({"pin_type": "ADD=CPU", "pin": "right=GPU"}, "CGGC"),
        ({"pin_except": "nothing=CPU", "pin": "mul=GPU"}, "CGCC"),
    ],
)
def test_pins(options, expected):
    report = greedy_tac(running_example(), **options)
    assert (letters(report), letters(report, "forecast")) == (expected, "GGGC")


def test_the_optimal_plan_obeys_a_costly_pin():
    assert letters(report_of(chain("ggg"), pin="g1=GPU"))[1] == "G"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"skip_subgraph": "branch"}, "C C C"),
        ({"skip_subgraph": "branch", "include_subgraph": "^else"}, "C C G"),
        ({"skip_subgraph": "branch", "pin": "then=GPU"}, "C G C"),
    ],
)
def test_subgraph_filters(options, expected):
    assert letters(greedy_tac(branching(), **options)) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"pin": "nothing=CPU"},
        {"pin_except": "nothing=CPU"},
        {"pin_type": "CONV_2D=CPU"},
        {"skip_subgraph": "nothing"},
        {"include_subgraph": "nothing"},
    ],
)
def test_a_filter_that_matches_nothing_warns(options):
    (warning,) = greedy_tac(branching(), **options).warnings
    assert repr(*options.values()) in warning


def test_a_signature_totals_the_subgraphs_that_it_calls():
    (signature,) = greedy_tac(branching()).signatures
    assert (signature.subgraphs, signature.costs.plan) == ([0, 1, 2], 1_000_400)


def padded_at_rank_3():
    g = GraphBuilder()
    paddings = g.ints([[0, 0], [1, 1], [0, 0]])
    padded = g.op("PAD", [g.op("TANH", [g.input([2, 500, 4000])]), paddings], [2, 502, 4000])
    return g.model(g.op("TANH", [padded]))


@pytest.mark.parametrize("strategy", ["optimal", "greedy"])
def test_a_plan_avoids_a_wrong_result_that_the_runtime_walks_into(strategy):
    report = report_of(padded_at_rank_3(), strategy=strategy)
    assert (letters(report, "forecast"), letters(report)[1]) == ("GGG", "C")


def test_a_pin_into_a_wrong_result_is_an_error():
    with pytest.raises(tflite_tac.UsageError, match="pinned to GPU, which would go wrong"):
        report_of(padded_at_rank_3(), pin_type="PAD=GPU")


def devices_by_subgraph(**options):
    report = tflite_tac.inspect(corpus.model("sdpa_composite"), **options)
    return [{op.device for op in subgraph.ops} for subgraph in report.subgraphs], report


@pytest.mark.corpus
def test_a_pin_in_the_body_of_a_composite_pins_it_whole():
    assert devices_by_subgraph(pin_type="SOFTMAX=GPU")[0][1] == {"GPU"}
    assert devices_by_subgraph(pin_type="SOFTMAX=CPU", strategy="greedy")[0][1] == {"CPU"}
    with pytest.raises(tflite_tac.UsageError, match="runs as a whole"):
        devices_by_subgraph(pin_type=["SOFTMAX=GPU", "STABLEHLO_COMPOSITE=CPU"])


@pytest.mark.corpus
def test_a_device_without_the_kernel_must_take_the_whole_body(tmp_path):
    profile = tmp_path / "dsp.toml"
    profile.write_text("[hardware.DSP]\nrefused_ops = ['SOFTMAX']\nadvantage = 1000")
    devices, report = devices_by_subgraph(profile=profile, devices="DSP,GPU")
    (composite,) = (op for op in report.subgraphs[0].ops if op.op == "STABLEHLO_COMPOSITE")
    assert "DSP" not in devices[1]
    assert composite.refusals["DSP"][0].startswith("SOFTMAX in its body is refused")


@pytest.mark.parametrize("name", ["gelu", "CUSTOM:Gelu"])
def test_a_custom_op_is_pinned_by_its_code(name):
    g = GraphBuilder()
    g.ops.append(Op("CUSTOM", (g.input([4]),), (g.tensor([4]),), custom_code="Gelu"))
    assert letters(greedy_tac(g.model(*g.ops[0].outputs), pin_type=f"{name}=CPU")) == "C"


@pytest.mark.parametrize("strategy", ["optimal", "greedy"])
def test_a_plan_avoids_a_wrong_result_at_an_edge_of_its_own(strategy):
    """With TANH on the CPU, the GPU would fold MUL into CONV_2D and never write what TANH reads."""
    g = GraphBuilder()
    weights = [g.constant(np.ones(shape)) for shape in ((64, 3, 3, 64), 64)]
    x = g.op("CONV_2D", [g.input([1, 64, 64, 64]), *weights], stride_h=1, stride_w=1)
    scaled = g.op("MUL", [x, g.constant([2.0])])
    model = g.model(g.op("CONV_2D", [scaled, *weights], stride_h=1, stride_w=1), g.op("TANH", [x]))

    assert letters(report_of(model, strategy=strategy))[:3] == "GGG"
    assert letters(report_of(model, strategy=strategy, pin_type="TANH=CPU"))[1] == "C"


@pytest.mark.parametrize("devices", ["GPU,CPU", "CPU,GPU"])
def test_a_plan_avoids_a_load_hazard_wherever_the_device_is_listed(devices):
    g = GraphBuilder()
    x = g.op("RESHAPE", [g.input([1, 2**22]), g.input([2], "INT32")], [2**11, 2**11])
    for _ in range(20):
        x = g.op("TANH", [x])
    report = tflite_tac.inspect(model_bytes(g.model(x)), devices=devices)
    assert report.plan.by_device["GPU"].ops == 0
    assert [hazard.strikes for hazard in report.hazards] == [devices == "GPU,CPU"]
    assert report.forecast.loads == (devices == "CPU,GPU")
