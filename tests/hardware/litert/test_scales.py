"""Scales on which the CPU's kernels abort, each beside the nearest that works."""

import math

import numpy as np
import pytest

import tflite_tac
from tflite_tac.graph import Quantization, Tensor
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.runtime import Runtime, RuntimeFailure
from tflite_tac.serde.new_model import model_bytes


def binary(op_type, dtype, *scales):
    """Without a third scale, the output is BOOL."""
    x, y, *z = (
        Tensor(name, dtype, (1, 8), quantization=Quantization((scale,), (0,)))
        for name, scale in zip("xyz", scales, strict=False)
    )
    g, outputs = GraphBuilder(), z or [Tensor("z", "BOOL", (1, 8))]
    g.inputs += [x, y]
    g.add(op_type, [x, y], outputs)
    return model_bytes(g.model(*outputs))


@pytest.mark.parametrize(
    ("op_type", "dtype", "scales", "kinds"),
    [
        ("ADD", "INT8", (1, 0.5, 2**-19), {"scale-ratio"}),
        ("ADD", "INT8", (1, 0.5, 2**-18.9), set()),
        ("ADD", "INT16", (0.3, 1, 2**-14), {"scale-ratio"}),
        ("ADD", "INT16", (0.3, 1, 2**-13.9), set()),
        ("ADD", "INT8", (1, 1, math.nan), {"scale-ratio", "undefined-scale"}),
        ("SUB", "INT8", (1, 1, 2**-19), {"scale-ratio"}),
        ("SUB", "INT8", (1, 1, 2**-21), set()),
        ("SQUARED_DIFFERENCE", "INT8", (1, 1, 2**-12), {"scale-ratio"}),
        ("SQUARED_DIFFERENCE", "INT8", (1, 1, 2**-11.9), set()),
        ("LESS", "UINT8", (0.5, 1), {"comparison-scale"}),
        ("LESS", "UINT8", (0.5, 0.9), set()),
    ],
)
def test_the_forecast_knows_where_the_cpu_aborts(op_type, dtype, scales, kinds):
    model = binary(op_type, dtype, *scales)
    report = tflite_tac.inspect(model, devices="CPU")
    assert {hazard.kind for hazard in report.hazards} == kinds
    assert report.forecast.loads == (not kinds)
    inputs = dict.fromkeys("xy", np.zeros((1, 8), dtype.lower()))
    with Runtime() as runtime:
        if kinds:
            with pytest.raises(RuntimeFailure, match="crashed"):
                runtime.load_cpu(model, xnnpack=False).run(inputs)
        else:
            assert runtime.load_cpu(model).run(inputs)["z"].shape == (1, 8)


@pytest.mark.parametrize(("scale", "is_wrong"), [(0.9, False), (1.5, True)])
def test_the_cpu_compares_coarse_values_wrongly(runtime, scale, is_wrong):
    model = binary("LESS", "INT8", scale, scale)
    assert bool(tflite_tac.inspect(model, devices="CPU").hazards) == is_wrong
    x = np.arange(-4, 4, dtype=np.int8)[None]
    others = [np.roll(x, step) for step in range(8)]
    with runtime.load_cpu(model) as loaded:
        right = [np.array_equal(loaded.run({"x": x, "y": y})["z"], x < y) for y in others]
    assert all(right) != is_wrong


def test_a_scale_of_nan_is_a_hazard_whatever_the_op():
    report = tflite_tac.inspect(binary("MUL", "INT8", 1, 1, math.nan))
    assert ("undefined-scale", True) in {(each.kind, each.strikes) for each in report.hazards}
