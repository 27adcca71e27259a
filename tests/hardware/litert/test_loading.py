"""Files that the Interpreter runs, and that CompiledModel's own reader refuses."""

from dataclasses import replace

import pytest

import tflite_tac
from tests.rewrites.harness import assert_reaches_gpu
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.runtime import RuntimeFailure
from tflite_tac.serde.new_model import model_bytes


def at_rank(rank):
    g, shape = GraphBuilder(), [1] + [2] * (rank - 1)
    x = g.input([1, 2 ** (rank - 1)])
    negated = g.op("NEG", [g.op("RESHAPE", [x, g.ints(shape)], shape)])
    return g.model(g.op("RESHAPE", [negated, g.ints(x.shape)], x.shape))


def op_with(fields):
    g = GraphBuilder()
    y = g.op("TANH", [g.input([1, 4])])
    g.ops[0] = replace(g.ops[0], **fields(g))
    return g.model(y)


def signed(inputs=(0, 1), outputs=(0, 1)):
    """The signature names these of two inputs and two outputs."""
    g = GraphBuilder()
    model = g.model(g.op("TANH", [g.input([1, 4])]), g.op("NEG", [g.input([1, 4])]))
    main = model.subgraphs[0]
    signature = replace(
        model.signatures[0],
        inputs=tuple((f"x{n}", main.inputs[at]) for n, at in enumerate(inputs)),
        outputs=tuple((f"y{n}", main.outputs[at]) for n, at in enumerate(outputs)),
    )
    return replace(model, signatures=(signature,))


CASES = {
    "rank 8": (at_rank(8), []),
    "rank 9": (at_rank(9), ["unreadable-rank"]),
    "intermediates": (op_with(lambda g: {"intermediates": (g.tensor([1]),)}), ["unreadable-op"]),
    "mutating inputs": (op_with(lambda g: {"mutating_inputs": (False,)}), ["unreadable-op"]),
    "another order": (signed((1, 0), (1, 0)), []),
    "an unnamed input": (signed(inputs=(0,)), ["signature-mismatch"]),
    "an unnamed output": (signed(outputs=(1,)), ["signature-mismatch"]),
    "two names for an output": (signed(outputs=(0, 1, 1)), ["signature-mismatch"]),
}


@pytest.mark.accelerator
@pytest.mark.parametrize("case", CASES)
def test_the_forecast_knows_what_loads(runtime, case):
    data, kinds = model_bytes(CASES[case][0]), CASES[case][1]
    report = tflite_tac.inspect(data)
    assert [hazard.kind for hazard in report.hazards] == kinds
    assert report.forecast.loads == (not kinds)
    runtime.load_cpu(data).close()
    if kinds:
        with pytest.raises(RuntimeFailure):
            runtime.load_gpu(data)
    else:
        runtime.load_gpu(data).close()


@pytest.mark.accelerator
def test_a_rewrite_lowers_an_unreadable_rank(runtime):
    assert_reaches_gpu(runtime, at_rank(9))
