"""Seeded random models: single ops, and small graphs of them."""

import random
from contextlib import suppress
from dataclasses import dataclass

from tests.hardware.litert.cases import elementwise, fused, layers, layout, refused  # noqa: F401
from tests.hardware.litert.cases.draw import MAKERS, Draw, Unfit
from tflite_tac.graph import Model

OPS = sorted(MAKERS)
_IN_GRAPHS = [op for op in OPS for _ in range(MAKERS[op].weight)]

# The GPU merges these with their neighbours.
_IN_CONVNETS = [
    *(
        "CONV_2D",
        "DEPTHWISE_CONV_2D",
        "TRANSPOSE_CONV",
        "FULLY_CONNECTED",
        "ADD",
        "MUL",
        "ADD",
        "MUL",
    ),
    *(
        "PAD",
        "PADV2",
        "MAX_POOL_2D",
        "AVERAGE_POOL_2D",
        "RELU",
        "RELU_0_TO_1",
        "CONCATENATION",
        "MEAN",
    ),
]


@dataclass(frozen=True)
class Case:
    name: str
    model: Model
    inputs: dict


def single_op(op, seed):
    """One op on a new input. An fp16 weight adds its DEQUANTIZE."""
    rng = random.Random(f"{op} {seed}")
    while True:
        draw = Draw(rng, alone=True)
        with suppress(Unfit):
            outputs = MAKERS[op].make(draw, op, draw.first_input(MAKERS[op]))
            return Case(f"{op} {seed}", draw.finish(outputs), draw.values)


def small_graph(seed):
    """Up to eight ops, each on one of the latest tensors."""
    rng = random.Random(f"graph {seed}")
    draw = Draw(rng, alone=False)
    dtype = rng.choice(["FLOAT32"] * 6 + ["INT8", "INT32"])
    ops, ranks = (_IN_GRAPHS, [1, 2, 3, 3, 4, 4, 4]) if draw.chance(0.7) else (_IN_CONVNETS, [4])
    tensors = [draw.input(draw.shape(rng.choice(ranks)), dtype)]
    for _ in range(rng.randint(2, 8)):
        source = tensors[-1] if draw.chance(0.5) else rng.choice(tensors[-3:])
        fitting = [op for op in ops if MAKERS[op].fits(source)]
        if fitting and source.elements < 2000:
            op = rng.choice(fitting)
            with suppress(Unfit):
                tensors += MAKERS[op].make(draw, op, source)
    if len(tensors) == 1:
        return small_graph(f"{seed}'")
    read = {tensor for op in draw.graph.ops for tensor in op.inputs}
    outputs = [tensor for tensor in tensors[1:] if tensor not in read or draw.chance(0.2)]
    return Case(f"graph {seed}", draw.finish(outputs), draw.values)


def by_name(name):
    op, seed = name.split()
    return small_graph(seed) if op == "graph" else single_op(op, seed)


def names(seed, each_op, graphs):
    singles = [f"{op} {seed}-{number}" for number in range(each_op) for op in OPS]
    return singles + [f"graph {seed}-{number}" for number in range(graphs)]
