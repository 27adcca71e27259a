"""Fixed shapes are the ones that LiteRT gives the tensors."""

from dataclasses import replace

import numpy as np
import pytest

from tests import corpus
from tests.graphs import RandomGraph
from tests.graphs.any_rank import MAKERS, independent_ops, inferred
from tests.graphs.parts import (
    reshaped_to,
    size_of,
)
from tests.rewrites.harness import (
    assert_reaches_gpu,
    rewritten,
)
from tflite_tac.analysis.propagation import contradicted, proven_shapes
from tflite_tac.graph import (
    Padding,
)
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.rewrites.passes.static_shapes import with_static_shapes
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.serde.reader import read_model


def assert_true_shapes(runtime, model):
    static = with_static_shapes(model).model
    assert not any(tensor.is_resizable for tensor in static.subgraphs[0].tensors)
    (signature,) = static.signatures
    with runtime.load_cpu(model_bytes(model), xnnpack=False) as loaded:
        found = loaded.run(
            {name: np.ones(t.shape, t.dtype.lower()) for name, t in signature.inputs}
        )
    assert {name: tensor.shape for name, tensor in signature.outputs} == {
        name: array.shape for name, array in found.items()
    }
    return static


@pytest.mark.parametrize("op_type", sorted(MAKERS.keys() - {"BROADCAST_TO"}))
def test_each_op_has_the_shape_that_litert_gives_it(runtime, op_type):
    is_logic = op_type.startswith(("LOGICAL", "REDUCE_A"))
    dtype = "BOOL" if is_logic else "INT8" if "QUANTIZE" in op_type else "FLOAT32"
    assert_true_shapes(
        runtime, independent_ops(op_type, 8, dtype=dtype, ranks=(2, 3, 4), resizable=True)
    )


@pytest.mark.parametrize("seed", range(6))
def test_layers_have_the_shapes_that_litert_gives_them(runtime, seed):
    rng = np.random.default_rng(seed)
    g, outputs = RandomGraph(rng), []
    image = g.data([-1, 2 * g.pick(4, 5, 6), 2 * g.pick(4, 7), 4])
    window = {
        "padding": g.pick(*Padding),
        "stride_h": g.pick(1, 2, 3),
        "stride_w": g.pick(1, 2, 3),
    }
    dilation = {"dilation_h_factor": g.pick(1, 2), "dilation_w_factor": g.pick(1, 3)}
    outputs += inferred(
        g, "CONV_2D", [image, g.weights([5, 3, 2, 4]), g.weights([5])], **window, **dilation
    )
    depthwise = [image, g.weights([1, 2, 3, 8]), g.weights([8])]
    outputs += inferred(g, "DEPTHWISE_CONV_2D", depthwise, depth_multiplier=2, **window, **dilation)
    outputs += inferred(g, "MAX_POOL_2D", [image], filter_height=3, filter_width=2, **window)
    outputs += inferred(g, "RESIZE_BILINEAR", [image, [g.pick(3, 9), 5]])
    outputs += inferred(g, "DEPTH_TO_SPACE", [image], block_size=2)
    outputs += inferred(g, "SPACE_TO_DEPTH", [image], block_size=2)
    outputs += inferred(g, "SPACE_TO_BATCH_ND", [image, [2, 1], [[1, 3], [0, 1]]])
    outputs += inferred(g, "BATCH_TO_SPACE_ND", [g.data([4, 3, 5, 2]), [2, 1], [[1, 0], [0, 2]]])
    outputs += inferred(g, "GATHER_ND", [image, [[0, 1], [0, 2], [0, 3]]])
    outputs += inferred(g, "EMBEDDING_LOOKUP", [g.data([-1], "INT32"), g.weights([6, 3])])
    outputs += inferred(g, "RFFT2D", [image, [4, 8]], dtype="COMPLEX64")
    assert_true_shapes(runtime, g.model(*outputs))


def computed_reshape():
    """Its inner shapes are placeholders, as a converter stores them."""
    graph = GraphBuilder()
    source = replace(graph.tensor([-1, -1, 8], name="x"), shape=(2, 6, 8))
    graph.inputs.append(source)
    half = graph.op("FLOOR_DIV", [size_of(graph, source, 1), graph.ints(2)])
    output = reshaped_to(graph, source, [size_of(graph, source, 0), half, 16], [-1, -1, 16])
    return graph.model(graph.op("TANH", [output]))


def test_computed_sizes_are_followed_and_all_else_is_kept(runtime):
    model = read_model(model_bytes(computed_reshape())).model
    before, after = model.subgraphs[0], assert_true_shapes(runtime, model).subgraphs[0]
    assert after.outputs[0].shape == (2, 3, 16)
    assert [(op.type, op.origin) for op in after.ops] == [(op.type, op.origin) for op in before.ops]
    assert [(t.name, t.origin) for t in after.tensors] == [
        (t.name, t.origin) for t in before.tensors
    ]


@pytest.mark.accelerator
def test_computed_sizes_reach_the_gpu(runtime):
    result = assert_reaches_gpu(runtime, computed_reshape(), static_shapes=True)
    assert result.op_types == ["RESHAPE", "TANH"]


def test_a_fixed_model_is_the_same_object():
    model = independent_ops("ADD", 2)
    assert with_static_shapes(model).model is model


def test_a_size_that_depends_on_the_data_stays_resizable():
    graph = GraphBuilder()
    places = graph.tensor([-1, 2], "INT64")
    graph.add("WHERE", [graph.input([-1, 4], "BOOL")], [places])
    subgraph = with_static_shapes(graph.model(graph.op("NEG", [places]))).model.subgraphs[0]
    assert [tensor.is_resizable for tensor in subgraph.tensors] == [False, True, True]


def loop(grows):
    condition, body, main = GraphBuilder("condition"), GraphBuilder("body"), GraphBuilder()
    goes_on = condition.tensor([], "BOOL")
    condition.add("LESS", [condition.input([], "INT32"), condition.ints(3)], [goes_on])
    condition.input([-1, 4])
    count = body.op("ADD", [body.input([], "INT32"), body.ints(1)])
    carried = body.op("TILE", [body.input([-1, 4]), body.ints([1 + grows, 1])])
    outputs = main.tensor([], "INT32"), main.tensor([-1, 4])
    inputs = main.ints(0), main.op("TILE", [main.input([-1, 4]), main.ints([5, 1])])
    main.add("WHILE", inputs, outputs, cond_subgraph_index=1, body_subgraph_index=2)
    callees = condition.subgraph(goes_on), body.subgraph(count, carried)
    return main.model(outputs[1], callees=callees)


def test_a_steady_loop_takes_its_callers_shapes(runtime):
    static = assert_true_shapes(runtime, loop(grows=False))
    assert static.subgraphs[2].outputs[1].shape == (5, 4)


def test_a_loop_that_grows_is_followed_to_its_result(runtime):
    static = assert_true_shapes(runtime, loop(grows=True))
    assert static.subgraphs[0].outputs[0].shape == (40, 4)
    assert static.subgraphs[2].outputs[1].is_resizable


@corpus.each_model("models")
def test_proven_shapes_agree_with_the_converters(path):
    for tensor, shape in proven_shapes(read_model(path).model).items():
        # Old converters store no shape for some outputs.
        if declared := tensor.shape_signature or tensor.shape:
            assert all(a in (-1, b) for a, b in zip(declared, shape, strict=True)), (tensor, shape)


def test_a_shape_that_the_file_rules_out_wrongly_is_found():
    graph = GraphBuilder()
    source = graph.input([-1, 6])
    marked = graph.op("RESHAPE", [source, graph.ints([-1, 2])], [-1, 2])
    unmarked = graph.op("RESHAPE", [source, graph.ints([-1, 2])], [3, 2])
    fixed = graph.op("RESHAPE", [source, graph.ints([3, 2])], [3, 2])
    wrong = graph.op("NEG", [fixed], [1, 1])
    assert contradicted(graph.model(marked, unmarked, wrong)) == {unmarked, wrong}


def test_a_size_at_which_the_model_cannot_run_is_not_fixed():
    g = GraphBuilder()
    x = g.input([1, -1, -1, 4])
    inputs = [x, g.constant(np.ones((4, 3, 3, 4))), g.constant(np.ones(4))]
    filtered = g.op("CONV_2D", inputs, stride_h=1, stride_w=1, padding=Padding.VALID)
    model = g.model(filtered, g.op("SQUEEZE", [x], [-1, -1, 4], squeeze_dims=[0]))
    assert rewritten(model, rewrite=True, static_shapes=True).subgraph.inputs[0].is_resizable
