"""The head writer stores any edit of a model: its interface and its subgraphs too."""

from dataclasses import replace

import numpy as np

import tflite_tac
from tests.fixtures.models import branching, dense
from tflite_tac.graph import Model, Op, Tensor
from tflite_tac.graph.builder import GraphBuilder, signature_of
from tflite_tac.graph.edit import renumbered, replace_tensors
from tflite_tac.serde.edit import edit_file
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.serde.reader import read_model


def edited(model, change):
    file = read_model(model_bytes(model))
    return b"".join(edit_file(file, change(file.model), {}).chunks())


def outputs(runtime, data, **inputs):
    with runtime.load_cpu(data) as loaded:
        return loaded.run(inputs)


def with_main(model, main):
    subgraphs = (main, *model.subgraphs[1:])
    return replace(model, subgraphs=subgraphs, signatures=(signature_of(main, "new", 0),))


X = np.linspace(-1, 1, 16, dtype="f4").reshape(1, 16)


def test_an_added_output_is_written(runtime):
    def change(model):
        (main,) = model.subgraphs
        inner = replace(main.ops[1].outputs[0], name="inner")
        (main,) = replace_tensors(model, {main.ops[1].outputs[0]: inner}).subgraphs
        return with_main(model, replace(main, outputs=(*main.outputs, inner)))

    found = outputs(runtime, edited(dense(), change), x=X)
    np.testing.assert_allclose(np.tanh(found["inner"]), found["y"], atol=1e-6)


def test_a_new_input_may_take_the_name_and_the_index_of_the_old_one(runtime):
    def change(model):
        (main,) = model.subgraphs
        (old,) = main.inputs
        for new in (replace(old, dtype="INT32"), Tensor("x", "INT32", old.shape)):
            yield with_main(
                model, replace(main, inputs=(new,), ops=(Op("CAST", (new,), (old,)), *main.ops))
            )

    whole = np.arange(16, dtype="i4").reshape(1, 16) % 3 - 1
    expected = outputs(runtime, model_bytes(dense()), x=whole.astype("f4"))["y"]
    for which in range(2):
        data = edited(dense(), lambda model: list(change(model))[which])  # noqa: B023
        np.testing.assert_array_equal(outputs(runtime, data, x=whole)["y"], expected)


def test_subgraphs_may_move_come_and_go(runtime):
    def change(model):
        main, then, _ = model.subgraphs
        body = GraphBuilder("negate")
        negate = body.subgraph(body.op("NEG", [body.input([1, 1000])]))
        return replace(
            model, subgraphs=(renumbered(main, {1: 3, 2: 1}), negate, replace(negate), then)
        )

    data, x = edited(branching(), change), np.ones((1, 1000), "f4")
    results = [
        outputs(runtime, data, condition=np.array([c]), x=x)["y"][0, 0] for c in (True, False)
    ]
    assert results == [2, -1]


def test_ops_may_move_to_another_subgraph(runtime):
    def change(model):
        main, then, _ = model.subgraphs
        moved = replace(main, inputs=then.inputs, outputs=then.outputs, ops=then.ops)
        return with_main(replace(model, subgraphs=(main,)), moved)

    data = edited(branching(), change)
    (name,) = dict(read_model(data).model.signatures[0].inputs)
    (found,) = outputs(runtime, data, **{name: np.full((1, 1000), 3, "f4")}).values()
    assert (found == 6).all()


def test_new_tensor_names_are_unique_in_the_whole_model():
    subgraphs = []
    for key in ("first", "second"):
        g = GraphBuilder(key)
        x = g.op(
            "SQUEEZE",
            [g.input([1, 1, 8], name=f"{key}/x")],
            [1, 8],
            name=f"{key}/a",
            squeeze_dims=[0],
        )
        x = g.op("SQUEEZE", [x], [8], name=f"{key}/b", squeeze_dims=[0])
        subgraphs.append(g.subgraph(g.op("TANH", [x], name=f"{key}/y")))
    signatures = tuple(signature_of(each, each.name, at) for at, each in enumerate(subgraphs))
    data = tflite_tac.annotate(
        model_bytes(Model(tuple(subgraphs), signatures)), rewrite=True
    ).to_bytes()
    names = [tensor.name for tensors in read_model(data).tensors for tensor in tensors]
    assert sum(name.startswith("unused") for name in names) == 2
    assert len(set(names)) == len(names)
