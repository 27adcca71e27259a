"""Ops that the GPU would merge wrongly, and the channels that it adds."""

from tests.rewrites.cases import MATRIX, declines_ops, fires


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


test_the_rule_declines = declines_ops(
    ("copy-result", "constant operand", "ADD", [MATRIX, [1.0, 2.0]], MATRIX, {}),
    ("clear-added-channels", "not FLOAT32", "SUB", [("INT32", 2), [1, 2]], [2], {"dtype": "INT32"}),
)
