"""Models that are awkward to cut."""

from dataclasses import replace

import numpy as np

from tflite_tac.graph import Model, Op, Quantization, SparseDimension, Sparsity
from tflite_tac.graph.builder import GraphBuilder, signature_of
from tflite_tac.graph.builtin import options_for

SHAPE = [2, 8]


def on_cpu(g, x, name=""):
    """An op that the GPU refuses."""
    return g.op("ADD_N", [x, x, x], name=name)


def skipping():
    """The first op's result is an output, is read by the next op, and skips the CPU's piece."""
    g = GraphBuilder()
    first = g.op("TANH", [g.input(SHAPE, name="x")], name="first")
    middle = on_cpu(g, g.op("SIN", [first]))
    return g.model(g.op("MUL", [middle, first], name="y"), first)


def odd_ends():
    """Inputs that pass through or go unread, a constant and a repeat as outputs, no good names."""
    g = GraphBuilder()
    x, through = g.input(SHAPE, name="same"), g.input([3], name="same")
    g.input([1], name="never read \N{SNOWMAN}")
    y = replace(x, name="")
    g.add("TANH", [on_cpu(g, g.op("SIN", [x], name="same"), name="same")], [y])
    g.op("COS", [x], name="dead")
    return Model((g.subgraph(y, through, g.constant([1.5, 2.5]), y),))


def float16_weights():
    """One DEQUANTIZE feeds three pieces."""
    g, rng = GraphBuilder(), np.random.default_rng(0)
    weights = g.tensor([8, 8], name="weights")
    g.add("DEQUANTIZE", [g.constant(rng.normal(size=(8, 8)), "FLOAT16")], [weights], version=3)
    x = g.op("FULLY_CONNECTED", [g.input(SHAPE), weights, None])
    x = g.op("FULLY_CONNECTED", [x, weights, None], name="pinned")
    return g.model(g.op("FULLY_CONNECTED", [x, weights, None]))


def typed_boundaries():
    """INT8, INT32 and BOOL tensors leave one GPU piece and enter another."""
    g = GraphBuilder()
    x = g.input(SHAPE)
    small = g.tensor(SHAPE, "INT8", quantization=Quantization((1 / 64,), (3,)))
    flags, whole = g.tensor(SHAPE, "BOOL"), g.tensor(SHAPE, "INT32")
    g.add("QUANTIZE", [g.op("ROUND", [x])], [small])
    g.add("GREATER", [x, g.op("NEG", [x])], [flags])
    g.add("CAST", [g.op("FLOOR", [x])], [whole])
    later = on_cpu(g, g.op("TANH", [x]))
    real, cast = g.tensor(SHAPE), g.tensor(SHAPE)
    g.add(
        "DEQUANTIZE", [g.op("RESHAPE", [small, g.ints(SHAPE)], name="pinned_8")], [real], version=2
    )
    g.add("CAST", [g.op("ADD", [whole, whole], name="pinned_32")], [cast])
    flags = g.op("LOGICAL_NOT", [flags], name="pinned_bool")
    picked = g.tensor(SHAPE)
    g.add("SELECT", [flags, later, g.op("ADD", [real, cast])], [picked])
    return g.model(picked)


def folded_batch():
    """The batch is resizable, and the cut falls where four rows stand for one item."""
    g = GraphBuilder()
    rows = g.op("RESHAPE", [g.op("SIN", [g.input([-1, 4, 8], name="x")]), g.ints([-1, 8])], [-1, 8])
    rows = g.op("TANH", [on_cpu(g, rows)])
    return g.model(g.op("RESHAPE", [rows, g.ints([-1, 32])], [-1, 32], name="y"))


def computed_shape():
    """A GPU piece starts right after a RESHAPE whose shape is computed."""
    g = GraphBuilder()
    x, shape = g.input([16]), g.tensor([2], "INT32")
    g.add("SHAPE", [g.input(SHAPE)], [shape], out_type=2)
    return g.model(g.op("TANH", [g.op("RESHAPE", [on_cpu(g, x), shape], SHAPE)]))


def sparse_weights():
    """The GPU can't unpack these weights, so a CPU piece hands them over."""
    g, kept = GraphBuilder(), np.arange(8, dtype="<i4")
    dimensions = [SparseDimension(size) for size in (8, 1, 1)]
    dimensions.append(SparseDimension(0, np.arange(9, dtype="<i4"), kept))
    sparsity = Sparsity((0, 1, 2, 3), (), tuple(dimensions))
    packed = replace(g.constant(kept + 1), shape=(8, 1, 1, 8), sparsity=sparsity)
    inputs = [g.input([1, 2, 2, 8]), g.op("DENSIFY", [packed]), g.constant(np.zeros(8))]
    steps = dict.fromkeys(("stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor"), 1)
    return g.model(g.op("CONV_2D", inputs, **steps))


def fused_composite():
    """The accelerator accepts this composite, and may crash on it."""
    g, body = GraphBuilder(), GraphBuilder("body")
    x = g.op("SIN", [g.input([1, 1, 2, 8])])
    name = "odml.scaled_dot_product_attention"
    y = g.tensor(x.shape)
    options = options_for("STABLEHLO_COMPOSITE", name=name, decomposition_subgraph_index=1)
    g.ops.append(Op("STABLEHLO_COMPOSITE", (x, x, x), (y,), options))
    first, second, _ = (body.input(x.shape) for _ in range(3))
    return g.model(g.op("SIN", [y]), callees=[body.subgraph(body.op("MUL", [first, second]))])


def _handle(g, name):
    handle = g.tensor([], "RESOURCE")
    g.add("VAR_HANDLE", [], [handle], shared_name=name)
    return handle


def _with_variable(g, name, x, writes):
    handle, old = _handle(g, name), g.tensor(SHAPE)
    g.add("READ_VARIABLE", [handle], [old])
    total = g.op("ADD", [old, x])
    if writes:
        g.add("ASSIGN_VARIABLE", [handle, total], [])
    return total


def accumulating(keys=("serving_default",), writes=True):
    """Each signature adds into two variables, with a GPU op before, between and after."""
    init, subgraphs = GraphBuilder("init"), []
    for start, name in enumerate("ab", 1):
        init.add("ASSIGN_VARIABLE", [_handle(init, name), init.constant(np.full(SHAPE, start))], [])
    for key in keys:
        g = GraphBuilder(key)
        g.add("CALL_ONCE", [], [], init_subgraph_index=len(keys))
        x = g.input(SHAPE, name="x")
        for name in "ab":
            x = _with_variable(g, name, g.op("SIN", [x]), writes)
        subgraphs.append(g.subgraph(g.op("SIN", [x], name="y")))
    signatures = tuple(map(signature_of, subgraphs, keys, range(len(keys))))
    return Model((*subgraphs, init.subgraph()), signatures)


def two_branches():
    """Two IFs with a GPU op between, so the second one's subgraphs get new numbers."""
    g, callees = GraphBuilder(), []
    condition, x = g.input([1], "BOOL"), g.input(SHAPE)
    for pair in (("SIN", "COS"), ("ABS", "NEG")):
        for op_type in pair:
            body = GraphBuilder(op_type)
            callees.append(body.subgraph(body.op(op_type, [body.input(SHAPE)])))
        y, count = g.tensor(SHAPE), len(callees)
        g.add("IF", [condition, x], [y], then_subgraph_index=count - 1, else_subgraph_index=count)
        x = g.op("TANH", [y])
    return g.model(x, callees=callees)


def random_graph(seed):
    g, rng = GraphBuilder(), np.random.default_rng(seed)
    pool = [g.input(SHAPE), g.input(SHAPE)]

    def pick():
        return pool[-1 - int(rng.integers(min(len(pool), 5)))]

    for kind in rng.choice(["TANH", "SIN", "ADD", "MUL", "ADD_N"], 14):
        pool.append(
            g.op(str(kind), [pick() for _ in range({"ADD": 2, "MUL": 2, "ADD_N": 3}.get(kind, 1))])
        )
    return g.model(*dict.fromkeys([pool[-1], pick(), pool[rng.integers(len(pool))]]))
