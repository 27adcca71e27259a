"""Common ops that the GPU lacks, control flow, and shapes that are computed in the graph."""

import numpy as np

from tests.graphs.ops.makers import (
    ANY_TYPE,
    FLOAT,
    SOME_RANK,
    Unfit,
    integers,
    maker,
)
from tflite_tac.graph import SparseDimension, Sparsity, Tensor
from tflite_tac.graph.builder import GraphBuilder


@maker("L2_NORMALIZATION LOG_SOFTMAX ZEROS_LIKE", FLOAT, SOME_RANK[:-1])
def unary(g, op, x):
    return g.op(op, [x])


@maker("SQUEEZE", ANY_TYPE)
def squeeze(g, op, x):
    return g.op(op, [x], [size for size in x.shape if size != 1])


@maker("EXPAND_DIMS", ANY_TYPE)
def expand_dims(g, op, x):
    return g.op(op, [x, integers(g, 0)], (1, *x.shape))


@maker("BROADCAST_TO", ANY_TYPE)
@maker("STABLEHLO_BROADCAST_IN_DIM", FLOAT, weight=0)
def broadcast(g, op, x):
    shape = (2, *x.shape)
    return g.op(
        op, [x, integers(g, shape if op == "BROADCAST_TO" else range(1, x.rank + 1))], shape
    )


@maker("GATHER_ND", ANY_TYPE, SOME_RANK)
def gather_nd(g, op, x):
    return g.op(op, [x, integers(g, [[0], [x.shape[0] - 1]])], (2, *x.shape[1:]))


@maker("DENSIFY", FLOAT, (2,), weight=0)
def densify(g, op, x):
    rows = x.shape[0]
    columns = SparseDimension(0, np.arange(rows + 1, dtype="i4"), np.zeros(rows, "i4"))
    sparsity = Sparsity((0, 1), (), (SparseDimension(rows), columns))
    dtype = g.pick(FLOAT, "FLOAT16")
    data = memoryview(g.values((rows,), dtype).tobytes())
    dense = g.op(op, [Tensor("sparse", dtype, x.shape, data=data, sparsity=sparsity)])
    if dtype != FLOAT:
        dense = g.op("DEQUANTIZE", [dense], dtype=FLOAT, version=3)
    return g.op("ADD", [x, dense])


@maker("SHAPE", FLOAT, SOME_RANK[:-1])
def computed_shape(g, op, x):
    """The shape passes through ops that the runtime may or may not fold, then sizes a tensor."""
    shape = g.result(op, [x], [x.rank], "INT32", out_type=2)
    for _ in range(g.pick(0, 1, 1, 2)):
        shape = _same_values(g, shape)
    user = g.pick("RESHAPE", "BROADCAST_TO", "SLICE", "STRIDED_SLICE", "FILL")
    zeros, ones = (g.ints([value] * x.rank) for value in (0, 1))
    inputs = {
        "SLICE": [x, zeros, shape],
        "STRIDED_SLICE": [x, zeros, shape, ones],
        "FILL": [shape, g.constant(1.5)],
    }
    return g.writing(user, inputs.get(user, [x, shape]), [g.like(x)])


def _same_values(g, vector):
    ints, (size,) = g.ints, vector.shape
    operands = {
        **{op: [ints(0)] for op in ("ADD", "SUB", "MAXIMUM")},
        **{op: [ints(1)] for op in ("MUL", "DIV", "FLOOR_DIV")},
        "CAST": [],
        "CONCATENATION": [],
        "ABS": [],
        "SQUEEZE": [],
        "GATHER": [ints(range(size))],
        "RESHAPE": [ints([size])],
        "TILE": [ints([1])],
        "TRANSPOSE": [ints([0])],
        "SLICE": [ints([0]), ints([size])],
        "STRIDED_SLICE": [ints([0]), ints([size]), ints([1])],
        "PACK": [],
    }
    op = g.pick(*[op for op in operands if op != "SQUEEZE" or size > 1])
    if op == "PACK":
        packed = g.op(op, [vector], (1, size), values_count=1)
        return g.op("RESHAPE", [packed, ints([size])], (size,))
    return g.op(op, [vector, *operands[op]])


def body(g, like, op="ABS"):
    """Add a subgraph that maps a tensor to its like, and return its index."""
    graph = GraphBuilder(f"body_{len(g.callees)}")
    value = graph.input(like.shape)
    for _ in range(g.pick(1, 3)):
        value = graph.op(g.pick(op, "NEG", "TANH", "RELU_0_TO_1"), [value])
    g.callees.append(graph.subgraph(value))
    return len(g.callees)


@maker("IF", FLOAT)
def branch(g, op, x):
    bodies = {"then_subgraph_index": body(g, x), "else_subgraph_index": body(g, x)}
    return g.writing(op, [g.data((1,), "BOOL"), x], [g.like(x)], **bodies)


@maker("WHILE", FLOAT, SOME_RANK)
def loop(g, op, x):
    if x.is_constant:
        raise Unfit
    test, step = (
        GraphBuilder(f"test_{len(g.callees)}"),
        GraphBuilder(f"step_{len(g.callees)}"),
    )
    counter, _ = test.input((), "INT32"), test.input(x.shape)
    going = test.tensor((), "BOOL")
    test.add("LESS", [counter, test.ints(3)], [going])
    counter, value = step.input((), "INT32"), step.input(x.shape)
    results = (
        step.op("ADD", [counter, step.ints(1)]),
        step.op(g.pick("SIN", "RELU_0_TO_1"), [value]),
    )
    g.callees += [test.subgraph(going), step.subgraph(*results)]
    start, count = g.ints(0), len(g.callees)
    bodies = {"cond_subgraph_index": count - 1, "body_subgraph_index": count}
    return g.writing(op, [start, x], [g.like(start), g.like(x)], **bodies)[1:]
