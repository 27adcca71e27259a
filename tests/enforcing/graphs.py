"""Models on which a stock runtime departs from a good plan."""

import numpy as np

from tflite_tac.graph import Op
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.graph.builtin import options_for

IMAGE = [1, 64, 64, 32]


def layers(pattern, shape=IMAGE):
    """An op for each letter, named by the letter and its position.

    `h` is a heavy op and `g` a light one that the GPU takes. `c` is one that it refuses.
    """
    g, rng = GraphBuilder(), np.random.default_rng(0)
    depth = shape[-1]
    weights = g.constant(rng.normal(size=(depth, 3, 3, depth)) / (3 * depth))
    x, bias = g.input(shape, name="x"), g.constant(np.zeros(depth))
    for position, letter in enumerate(pattern):
        name = f"{letter}{position}"
        if letter == "h":
            x = g.op("CONV_2D", [x, weights, bias], name=name, stride_h=1, stride_w=1)
        else:
            x = g.op("TANH", [x], name=name) if letter == "g" else g.op("ADD_N", [x] * 3, name=name)
    return g.model(x)


def small(pattern):
    return layers(pattern, [1, 4, 4, 8])


def refused_composite():
    """The GPU has no kernel for it, but takes the op in its body and those around it."""
    g, body = GraphBuilder(), GraphBuilder("body")
    callee = body.subgraph(body.op("SIN", [body.input([1, 8])], name="inner"))
    first = g.op("TANH", [g.input([1, 8])])
    outer = g.tensor([1, 8], name="outer")
    options = options_for("STABLEHLO_COMPOSITE", name="unknown", decomposition_subgraph_index=1)
    g.append(Op("STABLEHLO_COMPOSITE", (first,), (outer,), options))
    return g.model(g.op("COS", [outer]), callees=[callee])


def loop_over_text():
    """It carries a string along, which no op touches."""
    g, cond, body = GraphBuilder(), GraphBuilder("cond"), GraphBuilder("body")
    types = (([1], "INT32"), ([1], "INT32"), ([1], "STRING"))
    start, tested, carried = ([each.input(*kind) for kind in types] for each in (g, cond, body))
    callees = (
        cond.subgraph(cond.op("LESS", tested[:2], dtype="BOOL")),
        body.subgraph(body.op("ADD", [carried[0], carried[1]]), *carried[1:]),
    )
    results = [g.tensor(*kind) for kind in types]
    g.add("WHILE", start, results, cond_subgraph_index=1, body_subgraph_index=2)
    return g.model(g.op("NEG", [results[0]]), callees=callees)


def size_from_data(returns_it_directly=False):
    """It returns the places of the positive values."""
    g = GraphBuilder()
    values = g.op("SIN", [g.op("TANH", [g.input([4, 4], name="x")], name="tanh")], name="sin")
    is_positive = g.op("GREATER", [values, g.constant(0.0)], dtype="BOOL")
    places = g.op("WHERE", [is_positive], [-1, 2], dtype="INT64")
    return g.model(places if returns_it_directly else g.op("NEG", [places], name="found"))
