"""What is worked out for one op must be right for each op that is taken to repeat it."""

import pytest

from tests import corpus
from tests.fixtures.models import chain
from tests.graphs import sweep
from tflite_tac.analysis.repeats import first_alike
from tflite_tac.graph import Model, Subgraph
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.hardware.target import resolve_target
from tflite_tac.placement.table import cost_tables
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.serde.reader import read_model

TARGETS = [resolve_target(name, "gpu,nnapi") for name in ("litert", "tflite-classic", "tac")]


def assert_as_if_judged_one_by_one(model):
    for target in TARGETS:
        for table in cost_tables(model, target):
            table, graph = table.op_by_op or table, table.subgraph
            for position, op in enumerate(graph.ops):
                if op.called_subgraphs or position in table.problem.idle:
                    continue
                verdicts = [device.verdict(op, graph) for device in target.devices]
                assert [column[position] for column in table.verdicts] == verdicts
                assert list(table.problem.costs[position]) == [d.cost(op) for d in target.devices]


def test_a_chain_has_two_kinds_of_op():
    (graph,) = read_model(model_bytes(chain("gcggc"))).model.subgraphs
    assert first_alike(graph) == [0, 1, 0, 0, 1]


def test_ops_that_differ_only_in_weights_or_readers():
    g = GraphBuilder()
    x, flags = g.input([1, 2]), [g.tensor([1, 2], "BOOL") for _ in range(2)]
    outputs = [g.op("POW", [x, g.constant(values)]) for values in ([0.5, 1.5], [2, 3])]
    for flag in flags:
        g.add("LESS", [x, g.input([1, 2])], [flag])
    g.add("CAST", [flags[0]], [cast := g.tensor([1, 2])])
    model = read_model(model_bytes(g.model(*outputs, flags[1], cast))).model
    assert first_alike(model.subgraphs[0]) == [0, 0, 2, 2, 4]
    assert_as_if_judged_one_by_one(model)


@pytest.mark.parametrize("seed", range(2))
def test_many_random_graphs_side_by_side(seed):
    models = [sweep.small_graph(f"{seed}-{n}").model for n in range(300)]
    parts = [model.subgraphs[0] for model in models if len(model.subgraphs) == 1]
    joined = Subgraph(
        "", *(sum((getattr(p, f) for p in parts), ()) for f in ("inputs", "outputs", "ops"))
    )
    assert_as_if_judged_one_by_one(read_model(model_bytes(Model((joined,)))).model)


@corpus.each_model("models")
def test_public_models(path):
    assert_as_if_judged_one_by_one(read_model(path).model)
