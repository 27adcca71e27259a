"""For each hazard of the classic delegate: a model that has it, and a neighbour that does not."""

from dataclasses import replace

import pytest

import tflite_tac
from tests.graphs import STRIDE_1, one, several
from tests.hardware.litert import hazard_examples as shared
from tests.hardware.litert.classic.differential import forecast, observe
from tflite_tac.graph import Quantization
from tflite_tac.hardware.litert.classic.book import CLASSIC
from tflite_tac.hardware.litert.common.terms import READ
from tflite_tac.hardware.rulebook import SUBGRAPH
from tflite_tac.serde.new_model import model_bytes

IMAGE = "f 1x4x6x8"


def strided(source, begin, end, shape, strides=None):
    return one("STRIDED_SLICE", [source, begin, end, strides or [1] * len(begin)], shape)


def twice(op_type):
    return several(lambda g: [g(op_type, [x := g.operand("f 1x4"), x])])


def computed_begin(begin):
    return several(lambda g: [g("SLICE", [IMAGE, begin(g), [1, 2, 6, 8]], "1x2x6x8")])


def scalar_inside(shape):
    def build(g):
        small = g.op("RESHAPE", [g.operand("f 1x1")], shape, new_shape=shape)
        return [g("RESHAPE", [g("ABS", [small]), [1, 1]], "1x1")]

    return several(build)


def reshaped_bytes(scales):
    def build(g):
        source = g.operand("q 1x4")
        quantization = Quantization((0.5,) * scales, (0,) * scales, axis=1)
        output = replace(g.like(source, (1, 4)), quantization=quantization)
        return g.writing("RESHAPE", [source, g.operand([1, 4])], [output])

    return several(build)


def grouped(weights):
    return one("CONV_2D", ["f 1x3x3x8", weights, "cf 8"], **STRIDE_1)


EXAMPLES = {
    "backward-slice": (
        strided(IMAGE, [0, 3, 0, 0], [1, 0, 6, 8], "1x3x6x8", [1, -1, 1, 1]),
        strided(IMAGE, [0, 0, 0, 0], [1, 3, 6, 8], "1x3x6x8"),
    ),
    "batch-matmul-constant": (
        one("BATCH_MATMUL", ["f 1x4x4", "cf 1x4x4"]),
        one("BATCH_MATMUL", ["f 1x4x4", "cf 4x4"]),
    ),
    "constant-batch": (
        one("ADD", ["f 2x3x4x4", "cf 2x3x4x4"]),
        one("ADD", ["f 2x3x4x4", "cf 1x3x4x4"]),
    ),
    "constant-data": tuple(
        several(lambda g, table=table: [g("GATHER", [table, g.fed([2, 0])], "2x4")])
        for table in ("cf 5x4", "f 5x4")
    ),
    "constant-inputs": (one("ADD", ["cf 1x4", "cf 1x4"]), one("ADD", ["f 1x4", "cf 1x4"])),
    "constant-rank": (
        one("CONCATENATION", ["f 1x2x4", "cf 1x2x4"], "1x4x4", axis=1),
        one("CONCATENATION", ["f 1x1x2x4", "cf 1x1x2x4"], "1x1x4x4", axis=2),
    ),
    "fully-connected-flatten": shared.EXAMPLES["fully-connected-flatten"],
    "grouped-runtime-weights": (grouped("f 8x3x3x4"), grouped("f 8x3x3x8")),
    "infinite-channels": shared.EXAMPLES["infinite-channels, in a division"],
    "lstm-cells": shared.EXAMPLES["lstm-cells"],
    "merged-padding": shared.EXAMPLES["merged-padding"],
    "pad-infinity": shared.EXAMPLES["pad-infinity"],
    "prelu-alpha-shape": (one("PRELU", [IMAGE, "cf 1"]), one("PRELU", [IMAGE, "cf 8"])),
    "repeated-input": (twice("MAXIMUM"), twice("MUL")),
    "repeated-input, in a product": shared.EXAMPLES["repeated-input"],
    "runtime-bias": shared.EXAMPLES["runtime-bias"],
    "runtime-scalar": (scalar_inside(()), scalar_inside((1,))),
    "runtime-slice-bounds": (
        computed_begin(lambda g: g("MUL", [[0, 1, 0, 0], [1, 1, 1, 1]])),
        computed_begin(lambda g: [0, 1, 0, 0]),
    ),
    "slice-bounds": (
        strided(IMAGE, [0, 1, 0, 0], [1, 2**31 - 1, 6, 8], "1x3x6x8"),
        strided(IMAGE, [0, 1, 0, 0], [1, 4, 6, 8], "1x3x6x8"),
    ),
    "slice-bounds, at rank 3": (
        strided("f 4x6x8", [1, 0, 0], [3, 6, 8], "2x6x8"),
        strided("f 1x6x8", [0, 1, 0], [1, 3, 8], "1x2x8"),
    ),
    "transpose-conv-activation": shared.EXAMPLES["transpose-conv-activation"],
    "transpose-conv-padding": shared.EXAMPLES["transpose-conv-padding"],
    "transpose-rank-1": (one("TRANSPOSE", ["f 1", [0]]), one("TRANSPOSE", ["f 1x4", [0, 1]])),
    "unusable-quantization": (reshaped_bytes(4), reshaped_bytes(1)),
}


def test_every_kind_has_an_example_unless_it_is_only_read_in_the_source():
    kinds = {
        rule.name
        for rule in CLASSIC.hazards
        if rule.scope != SUBGRAPH and rule.evidence != READ and not rule.precision
    }
    assert kinds == {name.partition(",")[0] for name in EXAMPLES}


@pytest.mark.parametrize("kind", EXAMPLES)
def test_the_delegate_shows_the_hazard_and_not_on_its_neighbour(kind, runtime, classic):
    harmful, harmless = (forecast(case.model) for case in EXAMPLES[kind])
    assert kind.partition(",")[0] in harmful.remarks.split("; ")
    assert (harmless.loads, harmless.wrong) == (True, False)
    for case, expected in zip(EXAMPLES[kind], (harmful, harmless), strict=True):
        observed = observe(case, runtime, classic)
        assert observed.same_placement(expected), observed
        assert bool(observed.wrong) == bool(expected.wrong), observed


@pytest.mark.parametrize(
    ("case", "is_risky"),
    [
        (one("RESHAPE", ["f 1x6x8", [6, 8]], "6x8"), True),
        (one("TANH", ["f 2x8"]), True),
        (one("RESHAPE", ["f 1x6x8", [1, 48]], "1x48"), False),
        (one("SQUEEZE", ["f 1x6x8"], "6x8"), False),
    ],
)
def test_a_first_axis_above_1_is_a_risk_on_opengl(case, is_risky, classic):
    data = model_bytes(case.model)
    report = tflite_tac.inspect(data, profile="tflite-classic")
    assert report.forecast.loads
    assert [risk.kind for risk in report.risks] == ["opengl-first-axis"] * is_risky
    assert ("Batch size" in classic.load_as_an_app(data).opengl_error) == is_risky
    assert not tflite_tac.inspect(data).risks
