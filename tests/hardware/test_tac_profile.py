"""The figures that upstream's own tests expect."""

import numpy as np
import pytest

import tflite_tac
from tflite_tac.graph import Op, Quantization
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.serde.new_model import model_bytes

SCALE = Quantization((0.5,), (0,))


def report_of(g):
    model = model_bytes(g.model(*g.ops[-1].outputs))
    return tflite_tac.annotate(model, profile="tac", devices="GPU,NNAPI,CPU").report


def costs_of(op_type, inputs, output, dtype="FLOAT32"):
    g = GraphBuilder()
    scale = SCALE if dtype == "INT8" else None
    g.op(op_type, [g.input(shape, dtype, quantization=scale) for shape in inputs], output)
    return report_of(g).subgraphs[0].ops[0].costs


@pytest.mark.parametrize(
    ("op_type", "inputs", "output", "cpu", "gpu"),
    [
        ("ADD", [[10, 10, 10], [10]], [10, 10, 10], 1000, 200),
        ("MUL", [[10, 10, 10], [10]], [10, 10, 10], 1000, 200),
        ("ADD", [[256, 32, 32, 3]] * 2, [256, 32, 32, 3], 786_432, 157_286.4),
        ("PACK", [[100]] * 2, [2, 100], 100, None),
        ("CONCATENATION", [[100]] * 2, [200], 100, 40),
        ("RESHAPE", [[200], [2]], [2, 100], 101, 40.4),
        (
            "CONV_2D",
            [[256, 32, 32, 3], [16, 3, 3, 3], [16]],
            [256, 32, 32, 16],
            230_686_720,
            46_137_344,
        ),
        (
            "CONV_2D",
            [[128, 32, 32, 3], [64, 3, 3, 3]],
            [128, 32, 32, 64],
            452_984_832,
            90_596_966.4,
        ),
        ("DEPTHWISE_CONV_2D", [[1, 4, 4, 8], [1, 3, 3, 8]], [1, 4, 4, 8], 2304, 460.8),
        ("TANH", [[8]], [8], 1_000_000, 0),
        ("SUB", [[8]] * 2, [8], 1_000_000, None),
        ("ADD", [[-1, 8]] * 2, [-1, 8], 10_000, 10_000),
        ("RESHAPE", [[-1, 8], [1]], [8], 10_000, 10_000),
    ],
)
def test_float_ops(op_type, inputs, output, cpu, gpu):
    assert costs_of(op_type, inputs, output) == {
        "CPU": pytest.approx(cpu, rel=1e-6),
        "GPU": gpu and pytest.approx(gpu, rel=1e-6),
        "NNAPI": pytest.approx(cpu / 5, rel=1e-6),
    }


def test_a_quantized_graph():
    g = GraphBuilder()
    x = g.input([384, 512], "INT8", quantization=SCALE)
    weights, row = (g.constant(np.ones(shape), "INT8", SCALE) for shape in ((128, 512), 128))
    x = g.op("FULLY_CONNECTED", [x, weights, g.constant(np.ones(128), "INT32", SCALE)], [384, 128])
    x = g.op("RESHAPE", [x, g.ints([1, 384, 128])], [1, 384, 128])
    g.op("ADD", [g.op("MUL", [x, row]), row])
    report = report_of(g)

    assert report.cpu_only.cost == pytest.approx(15_151_105, rel=1e-6)
    assert [op.costs["GPU"] for op in report.subgraphs[0].ops] == [None] * 4


def test_a_conversion_costs_the_same_everywhere():
    assert costs_of("DEQUANTIZE", [[50]], [50], "INT8") == {"GPU": 100, "NNAPI": 100, "CPU": 100}


@pytest.mark.parametrize(("code", "device"), [("MyOp", "GPU"), ("FlexErf", "CPU")])
def test_custom_ops_go_to_the_gpu_but_flex_ops_do_not(code, device):
    g = GraphBuilder()
    g.ops.append(Op("CUSTOM", (g.input([4]),), (g.tensor([4]),), custom_code=code))
    assert report_of(g).subgraphs[0].ops[0].device == device


@pytest.mark.parametrize(("shape", "cost"), [([1, 8], 10 + 5 * 32), ([-1, 8], 10)])
def test_a_transfer(shape, cost):
    g = GraphBuilder()
    x = g.op("TANH", [g.input(shape)])
    g.op("SUB", [g.op("FLOOR", [x]), x])
    assert report_of(g).plan.transfer_cost == cost
