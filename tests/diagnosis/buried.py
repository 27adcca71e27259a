"""Bury a small faulty model in a larger one, and switch the list of known hazards off."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np

from tests.graphs import Case, RandomGraph
from tflite_tac.graph import Subgraph
from tflite_tac.graph.edit import rewired
from tflite_tac.hardware.registry import hazard_kinds
from tflite_tac.hardware.rulebook import RuleBook

WIDTH = 8
DEPTHS = ("both ends", "inputs", "outputs", "beside")
"""Which ends of the small model are wired into the larger one. Some faults need an end to be the
model's own."""


@contextmanager
def hazards_off():
    """Every rule book still knows which ops its device takes, and nothing else."""
    hazard_kinds()
    verdict = RuleBook.verdict

    def harmless(book, op, subgraph):
        found = verdict(book, op, subgraph)
        return type(found)(found.refusals, (), found.is_general)

    with mock.patch.multiple(
        RuleBook, verdict=harmless, graph_hazards=lambda *_: [], graph_risks=lambda *_: []
    ):
        yield


@dataclass(frozen=True)
class Buried:
    case: Case
    starts: list
    """The position of each small model's first op."""


def buried(*cases, depth=DEPTHS[0], seed=0, filler=25):
    """A residual network with `filler` ops or more before, between and after the small models."""
    g = RandomGraph(seed)
    g._names = 1000
    trunk, kept, starts = _blocks(g, g.data([1, WIDTH]), filler), [], []
    for number, case in enumerate(cases):
        small = _own_ends(g, case, number)
        if depth in ("both ends", "inputs"):
            small = _fed_from(g, trunk, small)
        starts.append(len(g.ops))
        g.ops += small.ops
        for output in small.outputs:
            if depth in ("both ends", "outputs") and output.elements:
                trunk = g.op("ADD", [trunk, _projected(g, output)])
            else:
                kept.append(output)
        trunk = _blocks(g, trunk, filler)
    return Buried(g.case(trunk, *kept), starts)


def _own_ends(g, case, number):
    """Its inputs become the graph's, under names of their own."""
    (small,) = case.model.subgraphs
    new = {t: g.tensor_like(t.shape, t, name=f"{t.name}_{number}") for t in small.inputs}
    new |= {t: g.tensor_like(t.shape, t, name=f"{t.name}_{number}") for t in small.outputs}
    g.inputs += [new[tensor] for tensor in small.inputs]
    g.given |= {new[tensor].name: case.inputs[tensor.name] for tensor in small.inputs}
    return rewired(small, new)


def _fed_from(g, trunk, small):
    """Each float input gets a little of the trunk added, so that it stays in its domain."""
    mixed = {}
    for x in small.inputs:
        if x.dtype == "FLOAT32" and x.elements and 0 < x.rank <= 4:
            some = _dense(g, g.op("TANH", [trunk]), x.elements, 0.01)
            mixed[x] = g.op("ADD", [x, g.reshape(some, list(x.shape))])
    return rewired(Subgraph("", (), small.outputs, small.ops), mixed)


def _projected(g, tensor):
    if tensor.dtype != "FLOAT32":
        tensor = g.op("DEQUANTIZE" if tensor.is_quantized else "CAST", [tensor], dtype="FLOAT32")
    return _dense(g, g.reshape(tensor, [1, tensor.elements]), WIDTH, tensor.elements**-0.5)


def _dense(g, x, width, largest):
    weights = g.filter([width, x.shape[-1]], largest=largest)
    return g.op("FULLY_CONNECTED", [x, weights, g.constant(np.zeros(width))], [1, width])


def _blocks(g, x, count):
    end = len(g.ops) + count
    while len(g.ops) < end:
        hidden = g.op(g.pick("TANH", "LOGISTIC", "RELU6", "SIN"), [_dense(g, x, 16, 0.3)])
        if g.chance(0.5):
            hidden = g.op("MUL", [hidden, g.op("LOGISTIC", [_dense(g, x, 16, 0.3)])])
        x = g.op(g.pick("ADD", "SUB"), [x, _dense(g, hidden, WIDTH, 0.1)])
    return x
