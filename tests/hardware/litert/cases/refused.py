"""Common ops that the GPU lacks, control flow, and shapes that are computed in the graph."""

import numpy as np

from tests.hardware.litert.cases.draw import ANY_TYPE, FLOAT, SOME_RANK, Unfit, maker
from tflite_tac.graph import SparseDimension, Sparsity, Tensor
from tflite_tac.graph.builder import GraphBuilder


@maker("L2_NORMALIZATION LOG_SOFTMAX ZEROS_LIKE", FLOAT, SOME_RANK[:-1])
def unary(draw, op, x):
    return draw.op(op, [x])


@maker("SQUEEZE", ANY_TYPE)
def squeeze(draw, op, x):
    return draw.op(op, [x], [size for size in x.shape if size != 1])


@maker("EXPAND_DIMS", ANY_TYPE)
def expand_dims(draw, op, x):
    return draw.op(op, [x, draw.ints(0)], (1, *x.shape))


@maker("BROADCAST_TO", ANY_TYPE)
@maker("STABLEHLO_BROADCAST_IN_DIM", FLOAT, weight=0)
def broadcast(draw, op, x):
    shape = (2, *x.shape)
    return draw.op(
        op, [x, draw.ints(shape if op == "BROADCAST_TO" else range(1, x.rank + 1))], shape
    )


@maker("GATHER_ND", ANY_TYPE, SOME_RANK)
def gather_nd(draw, op, x):
    return draw.op(op, [x, draw.ints([[0], [x.shape[0] - 1]])], (2, *x.shape[1:]))


@maker("DENSIFY", FLOAT, (2,), weight=0)
def densify(draw, op, x):
    rows = x.shape[0]
    columns = SparseDimension(0, np.arange(rows + 1, dtype="i4"), np.zeros(rows, "i4"))
    sparsity = Sparsity((0, 1), (), (SparseDimension(rows), columns))
    dtype = draw.pick([FLOAT, "FLOAT16"])
    data = memoryview(draw.array((rows,), dtype).tobytes())
    dense = draw.op(op, [Tensor("sparse", dtype, x.shape, data=data, sparsity=sparsity)])
    if dtype != FLOAT:
        dense = draw.op("DEQUANTIZE", dense, dtype=FLOAT, version=3)
    return draw.op("ADD", [x, *dense])


@maker("SHAPE", FLOAT, SOME_RANK[:-1])
def computed_shape(draw, op, x):
    """The shape passes through ops that the runtime may or may not fold, then sizes a tensor."""
    (shape,) = draw.op(op, [x], [x.rank], "INT32", out_type=2)
    for _ in range(draw.pick([0, 1, 1, 2])):
        (shape,) = _same_values(draw, shape)
    user = draw.pick(["RESHAPE", "BROADCAST_TO", "SLICE", "STRIDED_SLICE", "FILL"])
    zeros, ones = (draw.graph.ints([value] * x.rank) for value in (0, 1))
    inputs = {
        "SLICE": [x, zeros, shape],
        "STRIDED_SLICE": [x, zeros, shape, ones],
        "FILL": [shape, draw.graph.constant(1.5)],
    }
    return draw.add(user, inputs.get(user, [x, shape]), [draw.like(x)])


def _same_values(draw, vector):
    ints, (size,) = draw.graph.ints, vector.shape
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
    op = draw.pick([op for op in operands if op != "SQUEEZE" or size > 1])
    if op == "PACK":
        (packed,) = draw.op(op, [vector], (1, size), values_count=1)
        return draw.op("RESHAPE", [packed, ints([size])], (size,))
    return draw.op(op, [vector, *operands[op]])


def body(draw, like, op="ABS"):
    """Add a subgraph that maps a tensor to its like, and return its index."""
    graph = GraphBuilder(f"body_{len(draw.callees)}")
    value = graph.input(like.shape)
    for step in draw.rng.choices([op, "NEG", "TANH", "RELU_0_TO_1"], k=draw.pick([1, 3])):
        value = graph.op(step, [value])
    draw.callees.append(graph.subgraph(value))
    return len(draw.callees)


@maker("IF", FLOAT)
def branch(draw, op, x):
    bodies = {"then_subgraph_index": body(draw, x), "else_subgraph_index": body(draw, x)}
    return draw.add(op, [draw.input((1,), "BOOL"), x], [draw.like(x)], **bodies)


@maker("WHILE", FLOAT, SOME_RANK)
def loop(draw, op, x):
    if x.is_constant:
        raise Unfit
    test, step = (
        GraphBuilder(f"test_{len(draw.callees)}"),
        GraphBuilder(f"step_{len(draw.callees)}"),
    )
    counter, _ = test.input((), "INT32"), test.input(x.shape)
    going = test.tensor((), "BOOL")
    test.add("LESS", [counter, test.ints(3)], [going])
    counter, value = step.input((), "INT32"), step.input(x.shape)
    results = (
        step.op("ADD", [counter, step.ints(1)]),
        step.op(draw.pick(["SIN", "RELU_0_TO_1"]), [value]),
    )
    draw.callees += [test.subgraph(going), step.subgraph(*results)]
    start, count = draw.graph.ints(0), len(draw.callees)
    bodies = {"cond_subgraph_index": count - 1, "body_subgraph_index": count}
    return draw.add(op, [start, x], [draw.like(start), draw.like(x)], **bodies)[1:]
