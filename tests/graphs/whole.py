"""Whole graphs, with branches and shared tensors."""

from contextlib import suppress
from dataclasses import replace

from tests.graphs.ops.blocks import BLOCKS
from tests.graphs.ops.makers import FLOAT, MAKERS, Unfit, add_op
from tests.graphs.sweep import IN_GRAPHS, new_graph

_LARGEST_SOURCE = 1500
# A composite crashes the Linux wheel, and a computed shape stops nearly every graph from loading.
_ANY_OP = [op for op in IN_GRAPHS if ":" not in op and op != "SHAPE"]
_FLOAT_ONLY = [op for op in _ANY_OP if op != "QUANTIZE"]


def _grow(g, tensors, count, op_types, blocks):
    """Add about `count` ops, each on one of `tensors` or on what was made from them.

    Returns the new tensors. Those that no op reads must become outputs.
    """
    known, goal = list(tensors), len(g.ops) + count
    for _ in range(20 * count):
        if len(g.ops) >= goal:
            break
        source = g.pick(*known[-g.pick(1, 1, 1, 2, 3, 6, len(known)) :])
        fitting = [op for op in op_types if MAKERS[op].fits(source)]
        first_op, first_input, first_callee = len(g.ops), len(g.inputs), len(g.callees)
        with suppress(Unfit):
            if source.elements > _LARGEST_SOURCE or not fitting:
                continue
            if source.dtype == FLOAT and source.rank < 5 and g.chance(0.45):
                g.pick(*blocks)(g, source)
            else:
                add_op(g, g.pick(*fitting), source)
            computed = [op for op in g.ops[first_op:] if not _is_weight(op)]
            known += [tensor for op in computed for tensor in op.outputs]
            continue
        del g.ops[first_op:], g.inputs[first_input:], g.callees[first_callee:]
    return known[len(tensors) :]


def _is_weight(op):
    return op.type == "DEQUANTIZE" and op.inputs[0].is_constant


def _results(g, tensors, share):
    """Those that no op reads, and a share of the others."""
    read = {tensor for op in g.ops for tensor in op.inputs}
    return [tensor for tensor in tensors if tensor not in read or g.chance(share)]


def whole_graph(seed):
    """10 to 40 ops. Four graphs in five hold no quantized tensor, and can be judged exactly."""
    g = new_graph(f"whole {seed}", oddness=0.02)
    g.quantizes = g.chance(0.2)
    dtype = "INT8" if g.quantizes and g.chance(0.25) else FLOAT
    source = g.data(g.shape(g.pick(2, 3, 3, 4, 4, 4, 4)), dtype)
    op_types = _ANY_OP if g.quantizes else _FLOAT_ONLY
    tensors = _grow(g, [source], g.number(10, 36), op_types, BLOCKS)
    if not 10 <= len(g.ops) <= 40:
        return replace(whole_graph(f"{seed}'"), name=f"whole {seed}")
    outputs = _results(g, tensors, g.pick(0, 0, 0.05, 0.2))
    read = {tensor for op in g.ops for tensor in op.inputs}
    g.inputs = [tensor for tensor in g.inputs if tensor in read]
    return g.case(*outputs, name=f"whole {seed}")
