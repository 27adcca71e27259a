"""Ops that the GPU gets wrong for negative values."""

import pytest

import tflite_tac
from tests.graphs import several
from tests.rewrites.cases import MATRIX, declines_ops, fires
from tflite_tac.serde.new_model import model_bytes


@fires("pow-of-magnitude")
def test_a_power_for_each_channel(g):
    return g.op("POW", [g.data([1, g.size(), 4]), g.constant([1, 2, 3, 5])])


@fires("pow-of-magnitude")
def test_computed_powers(g):
    exponents = g.op("CAST", [g.fed([[1, 2, 3, -1]])], dtype="FLOAT32")
    return g.op("POW", [g.fed([[-2, -3, 0.5, -4]], "FLOAT32"), exponents])


@fires("clamp-update-start")
def test_a_start_before_the_first_entry(g):
    flags = g.op("CAST", [g.fed([0, 0, 1, 1], "BOOL")], dtype="INT32")
    start = g.op("NEG", [flags])
    return g.op("DYNAMIC_UPDATE_SLICE", [g.data([1, 1, 4, 5]), g.data([1, 1, 2, 3]), start])


test_the_rule_declines = declines_ops(
    ("pow-of-magnitude", "one number", "POW", [MATRIX, 4.0], MATRIX, {}),
    ("clamp-update-start", "not negative", "DYNAMIC_UPDATE_SLICE", [(4,), (2,), [1]], [4], {}),
)


def update(g, sign):
    return g("DYNAMIC_UPDATE_SLICE", ["f 1x1x4x5", "f 1x1x2x3", g.fed([0, 0, sign, 0])])


def power(g, sign):
    return g("POW", [g.fed([[2 * sign, 3]], "FLOAT32"), g.fed([[3, 2]], "FLOAT32")])


@pytest.mark.parametrize(
    ("build", "kind"), [(update, "negative-start"), (power, "pow-negative-base")]
)
@pytest.mark.parametrize("sign", [1, -1])
def test_samples_settle_the_risk(build, kind, sign):
    case = several(lambda g: [build(g, sign)])
    data = model_bytes(case.model)
    unknown = tflite_tac.inspect(data, precision="float32")
    assert ([risk.kind for risk in unknown.risks], unknown.hazards) == ([kind], [])
    known = tflite_tac.inspect(data, precision="float32", inputs=case.inputs)
    assert (known.risks, [each.kind for each in known.hazards]) == ([], [kind] * (sign < 0))
    mended = tflite_tac.annotate(data, precision="float32", inputs=case.inputs, rewrite=True)
    assert mended.report.hazards == []
