"""Seeded random models: single ops, and small graphs of them."""

from contextlib import suppress
from functools import partial
from itertools import count

from tests.graphs.generator import RandomGraph, stepping
from tests.graphs.ops import elementwise, fused, layers, layout, refused  # noqa: F401
from tests.graphs.ops.makers import MAKERS, Unfit, add_op

_SIZES = (1, 2, 3, 4, 5, 6, 8)
OPS = sorted(MAKERS)
IN_GRAPHS = [op for op in OPS for _ in range(MAKERS[op].weight)]

# The GPU merges these with their neighbours.
_IN_CONVNETS = str.split(
    """CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED ADD MUL ADD MUL PAD PADV2
    MAX_POOL_2D AVERAGE_POOL_2D RELU RELU_0_TO_1 CONCATENATION MEAN"""
)


def new_graph(seed, oddness):
    g = RandomGraph(seed, sizes=_SIZES, batches=(1, 1, 1, *_SIZES), oddness=oddness)
    g.scales = partial(stepping, offset=g.pick(0, -3))
    g.float16_weights = g.chance(0.15)
    return g


def single_op(op, seed):
    """One op on a new input. An fp16 weight adds its DEQUANTIZE."""
    for attempt in count():
        g = new_graph(f"{op} {seed} {attempt}", oddness=1)
        shape, dtype = g.shape(g.pick(*MAKERS[op].ranks)), g.pick(*MAKERS[op].types)
        source = (g.weights if g.chance(0.03) else g.data)(shape, dtype)
        with suppress(Unfit):
            return g.case(*add_op(g, op, source), name=f"{op} {seed}")


def small_graph(seed):
    """Up to eight ops, each on one of the latest tensors."""
    g = new_graph(f"graph {seed}", oddness=0.25)
    dtype = g.pick(*["FLOAT32"] * 6, "INT8", "INT32")
    ops, ranks = (IN_GRAPHS, [1, 2, 3, 3, 4, 4, 4]) if g.chance(0.7) else (_IN_CONVNETS, [4])
    tensors = [g.data(g.shape(g.pick(*ranks)), dtype)]
    for _ in range(g.number(2, 8)):
        source = tensors[-1] if g.chance(0.5) else g.pick(*tensors[-3:])
        fitting = [op for op in ops if MAKERS[op].fits(source)]
        if fitting and source.elements < 2000:
            with suppress(Unfit):
                tensors += add_op(g, g.pick(*fitting), source)
    if len(tensors) == 1:
        return small_graph(f"{seed}'")
    read = {tensor for op in g.ops for tensor in op.inputs}
    outputs = [tensor for tensor in tensors[1:] if tensor not in read or g.chance(0.2)]
    return g.case(*outputs, name=f"graph {seed}")


def by_name(name):
    op, seed = name.split()
    return small_graph(seed) if op == "graph" else single_op(op, seed)


def names(seed, each_op, graphs):
    singles = [f"{op} {seed}-{number}" for number in range(each_op) for op in OPS]
    return singles + [f"graph {seed}-{number}" for number in range(graphs)]
