"""Outputs that share a tensor with an input, or with each other."""

from dataclasses import replace

import numpy as np
import pytest

import tflite_tac
from tests.rewrites.harness import rewritten
from tflite_tac.graph import Quantization
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.graph.interface import named_ends
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.serde.reader import read_model
from tflite_tac.verification.verify import verify_in

RETURNED, REPEATED = "returned-input", "repeated-output"
CASES = {
    "an input that is read": (lambda g, x, y: [y, x], {RETURNED}),
    "an unread input": (lambda g, x, y: [y, g.input([1, 3], "INT32")], {RETURNED}),
    "a type that the GPU lacks": (lambda g, x, y: [y, g.input([1, 3], "INT64")], {RETURNED}),
    "two resizable sizes": (lambda g, x, y: [y, g.input([-1, -1, 3])], {RETURNED}),
    "a result twice": (lambda g, x, y: [y, g.op("NEG", [y]), y], {REPEATED}),
    "both, many times": (lambda g, x, y: [x, y, x, y, y], {RETURNED, REPEATED}),
    "a constant twice": (lambda g, x, y: [y, *[g.constant(np.arange(1.0, 5))] * 2], {REPEATED}),
    "nothing shared": (lambda g, x, y: [y, g.constant(np.arange(1.0, 5))], set()),
}


def returning(outputs, has_signature=True):
    g = GraphBuilder()
    x = g.input([1, 4, 4, 8], name="x")
    model = g.model(*outputs(g, x, g.op("TANH", [x])))
    named = tuple((f"output_{at}", t) for at, t in enumerate(model.subgraphs[0].outputs))
    signatures = (replace(model.signatures[0], outputs=named),) * has_signature
    return replace(model, signatures=signatures)


def ends(data):
    found = named_ends(read_model(data).model)
    return [(*place, t.name, t.dtype, t.shape, t.shape_signature) for *place, t in found]


@pytest.mark.accelerator
@pytest.mark.parametrize("has_signature", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_a_shared_tensor_is_reported_and_mended(runtime, case, has_signature):
    outputs, kinds = CASES[case]
    result = rewritten(returning(outputs, has_signature), rewrite=True)
    assert {each.kind for each in tflite_tac.inspect(result.before).hazards} == kinds
    assert verify_in(runtime, result.before, gpu=True).passed == (not kinds)
    assert not result.report.hazards
    assert ends(result.after) == ends(result.before)
    result.verify(runtime, gpu=True)


@pytest.mark.accelerator
@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("dtype", ["FLOAT16", "INT8", "UINT8"])
def test_a_dequantized_constant_is_returned_as_a_constant(runtime, dtype, times):
    values = np.arange(1, 9)

    def anchors(g, x, y):
        stored = g.constant(values, dtype, None if dtype == "FLOAT16" else Quantization((1,), (0,)))
        wide = g.op("DEQUANTIZE", [stored], dtype="FLOAT32")
        return [g.op("ADD", [y, wide]), *[wide] * times]

    result = rewritten(returning(anchors), rewrite=True)
    kinds = {each.kind for each in tflite_tac.inspect(result.before).hazards}
    assert ("returned-weights" in kinds) == (dtype != "UINT8")
    assert not result.report.hazards
    assert ends(result.after) == ends(result.before)
    inputs = {"x": np.ones((1, 4, 4, 8), "f4")}
    with runtime.load_cpu(result.before) as loaded:
        assert np.array_equal(loaded.run(inputs)[f"output_{times}"], values) == (dtype == "UINT8")
    for load in (runtime.load_cpu, runtime.load_gpu):
        with load(result.after) as loaded:
            found = loaded.run(inputs)
        assert all(np.array_equal(found[f"output_{1 + at}"], values) for at in range(times))


def test_the_interpreter_still_runs_a_copy_of_rank_9(runtime):
    model = returning(lambda g, x, y: [g.op("NEG", [g.input([1] * 8 + [3])])] * 2)
    result = rewritten(model, rewrite=True)
    assert "copy-outputs" in result.rules
    result.verify(runtime)


def test_the_copies_can_be_skipped():
    model = returning(CASES["a result twice"][0])
    result = rewritten(model, rewrite=True, skip_rule="copy-outputs")
    assert [each.kind for each in result.report.hazards] == [REPEATED]


def test_a_model_without_ops_is_not_cleared():
    g = GraphBuilder()
    report = tflite_tac.annotate(model_bytes(g.model(g.input([1, 3]))), rewrite=True).report
    assert [(each.kind, each.strikes) for each in report.hazards] == [(RETURNED, True)]
    assert "expect wrong output" in str(report)


def branching(results):
    g, branch = GraphBuilder(), GraphBuilder()
    x = branch.input([1, 4])
    body = branch.subgraph(*results(x, branch.op("NEG", [x])))
    outputs = [g.tensor([1, 4], name=name) for name in ("first", "second")]
    inputs = [g.input([1], "BOOL", name="condition"), g.input([1, 4], name="x")]
    g.add("IF", inputs, outputs, then_subgraph_index=1, else_subgraph_index=1)
    return g.model(*outputs, callees=[body])


def test_a_branch_that_returns_a_result_twice(runtime):
    result = rewritten(branching(lambda x, y: [y, y]), rewrite=True)
    assert [each.kind for each in tflite_tac.inspect(result.before).hazards] == [REPEATED]
    assert not result.report.hazards
    assert "itself wrong on the CPU" in str(verify_in(runtime, result.before, result.after))
    x = np.float32([[1, 2, 3, 4]])
    for model, is_right in ((result.before, False), (result.after, True)):
        with runtime.load_cpu(model) as loaded:
            found = loaded.run({"condition": np.array([True]), "x": x})
        assert np.array_equal(found["second"], -x)
        assert np.array_equal(found["first"], -x) == is_right


def test_a_branch_may_return_its_input():
    assert not tflite_tac.inspect(model_bytes(branching(lambda x, y: [x, y]))).hazards
