"""Scales on which the CPU's kernels abort, each beside the nearest that works."""

import math
from contextlib import nullcontext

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
        ("ADD", "INT8", (1, 1, 0), {"scale-ratio", "undefined-scale"}),
        ("SUB", "INT8", (0, 1, 1), {"scale-ratio", "undefined-scale"}),
        ("SUB", "INT8", (1, 1, 2**-18.9), set()),
        ("SQUARED_DIFFERENCE", "INT8", (1, 1, 2**-12), {"scale-ratio"}),
        ("SQUARED_DIFFERENCE", "INT8", (1, 1, 2**-11.9), set()),
        ("LESS", "UINT8", (0.5, 1), {"comparison-scale"}),
        ("LESS", "INT8", (1, 2), {"comparison-scale"}),
        ("LESS", "UINT8", (0.5, 0.9), set()),
        ("LESS", "INT16", (1, 1), set()),
        ("EQUAL", "INT16", (1, 1), {"comparison-scale"}),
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


@pytest.mark.parametrize("op_type", ["ADD", "SUB"])
@pytest.mark.parametrize(
    ("scales", "loads"),
    [((1, 1, 1), True), ((0.5, 1, 1), True), ((2, 1, 1), False), ((1, 1, 2), False)],
)
def test_powers_of_two_allow_one_shift_to_the_right(runtime, op_type, scales, loads):
    model = binary(op_type, "INT16", *scales)
    assert tflite_tac.inspect(model, devices="CPU").forecast.loads == loads
    expected = nullcontext() if loads else pytest.raises(RuntimeFailure, match="shift")
    with expected, runtime.load_cpu(model) as loaded:
        loaded.run(dict.fromkeys("xy", np.zeros((1, 8), np.int16)))


@pytest.mark.parametrize(
    ("dtype", "scales", "is_wrong"),
    [
        ("INT8", (0.9, 0.9), False),
        ("INT8", (1.5, 1.5), True),
        ("INT16", (1.5, 1.5), False),
        ("INT16", (0.5, 0.11), True),
    ],
)
def test_where_the_cpu_compares_wrongly(runtime, dtype, scales, is_wrong):
    model = binary("LESS", dtype, *scales)
    assert bool(tflite_tac.inspect(model, devices="CPU").hazards) == is_wrong
    x = np.arange(-4, 4, dtype=dtype.lower())[None]
    with runtime.load_cpu(model) as loaded:
        right = [
            np.array_equal(loaded.run({"x": x, "y": y})["z"], x * scales[0] < y * scales[1])
            for y in (np.roll(x, step) for step in range(8))
        ]
    assert all(right) != is_wrong


@pytest.mark.parametrize(("scale", "is_wrong"), [(1e-6, False), (1e-7, True)])
def test_the_cpu_overflows_in_a_magnified_difference(runtime, scale, is_wrong):
    model = binary("SUB", "INT8", 0.1, 0.1, scale)
    assert bool(tflite_tac.inspect(model, devices="CPU").hazards) == is_wrong
    with runtime.load_cpu(model) as loaded:
        found = loaded.run({"x": np.full((1, 8), 7, np.int8), "y": np.zeros((1, 8), np.int8)})
    assert (found["z"] == 127).all() != is_wrong


@pytest.mark.parametrize("scales", [(1, 1, math.nan), (math.nan, 1, 1), (1, 1, 0), (1, 0, 1)])
def test_a_scale_that_makes_no_sense_is_a_hazard(scales):
    report = tflite_tac.inspect(binary("MUL", "INT8", *scales))
    assert ("undefined-scale", True) in {(each.kind, each.strikes) for each in report.hazards}


def test_scales_that_are_all_0_mark_plain_integers():
    assert not tflite_tac.inspect(binary("MAXIMUM", "INT8", 0, 0, 0), devices="CPU").hazards


def test_nobody_is_sent_to_a_cpu_that_aborts():
    model = binary("LESS", "INT8", 1, 1)
    assert "The GPU is needed" in str(tflite_tac.inspect(model))
    assert "turn the GPU off" not in str(
        tflite_tac.annotate(model, enforce_plan=True).report.warnings
    )
