"""Ops that the GPU would merge wrongly, and the channels that it adds."""

import pytest

import tflite_tac
from tests.graphs import several
from tests.hardware.litert.whole_graphs import reference
from tests.rewrites.cases import MATRIX, declines_ops, fires
from tflite_tac.serde.new_model import model_bytes


@fires("copy-result")
def test_a_sum_that_is_reduced_and_returned(g):
    shape = g.shape(4)
    total = g.op("ADD", [g.data(shape), g.data(shape)])
    op_type = g.pick("SUM", "MEAN", "REDUCE_MAX")
    reduced = g.op(op_type, [total, g.ints([1, 2])], (shape[0], shape[3]))
    return reduced if op_type == "REDUCE_MAX" else [total, reduced]


@fires("clear-added-channels")
def test_a_broadcast_division_before_a_sum(g):
    shape = [1, *g.shape(2), g.pick(3, 5, 6)]
    divisor = g.op("EXP", [g.data([1, 1, 1, shape[3]])])
    quotient = g.op(
        "DIV", [g.data(shape), g.op("TANH", [g.op("MUL", [divisor, g.weights(shape[3:])])])]
    )
    return g.op("SUM", [quotient, g.ints([3])], shape[:3])


@fires("copy-operands")
def test_a_product_of_a_view(g):
    return g.op("MUL", [g.reshape(g.op("NEG", [g.data([1, 2, 4])]), [2, 4]), g.data([2, 4])])


@pytest.mark.parametrize(("kind", "is_harmed"), [("i", True), ("f", False)])
def test_the_planner_overwrites_integers_until_they_are_copied(runtime, kind, is_harmed):
    def build(g):
        total = g("ADD", [g("NEG", [f"{kind} 1x1x1x2x4"]), f"{kind} 1x1x1x2x4"])
        scaled = g("MUL", [g("RESHAPE", [total, [1, 1, 2, 1, 4]], "1x1x2x1x4"), f"c{kind} 4"])
        return [g("NEG", [scaled]), g("NEG", [total])]

    case = several(build)
    before, expected = model_bytes(case.model), reference(case, runtime)
    after = tflite_tac.annotate(before, rewrite=True, devices="CPU").to_bytes()
    for data, is_wrong in ((before, is_harmed), (after, False)):
        kinds = [each.kind for each in tflite_tac.inspect(data, devices="CPU").hazards]
        assert kinds == ["overwritten-tensor"] * is_wrong
        found = runtime.load_cpu(data).run(case.inputs)
        assert bool(expected.wrong_outputs(found, "float32")) == is_wrong


test_the_rule_declines = declines_ops(
    ("copy-operands", "no input", "ADD", [MATRIX, MATRIX], MATRIX, {}),
    ("copy-result", "constant operand", "ADD", [MATRIX, [1.0, 2.0]], MATRIX, {}),
    ("clear-added-channels", "not FLOAT32", "SUB", [("INT32", 2), [1, 2]], [2], {"dtype": "INT32"}),
)
