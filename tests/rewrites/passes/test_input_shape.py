"""--input-shape."""

import pytest

import tflite_tac
from tests.graphs import RandomGraph
from tests.graphs.parts import stuck_behind
from tests.rewrites.harness import assert_reaches_gpu, rewritten


def upsampler(shape=(1, -1, -1, 3)):
    g = RandomGraph()
    image = g.input(shape, name="image:0")
    sizes = g.op("SHAPE", [image], [4], dtype="INT32", out_type=2)
    sizes = g.op("MUL", [g.op("SLICE", [sizes, g.ints([1]), g.ints([2])], [2]), g.ints([2, 2])])
    doubled = [1, *(size if size < 0 else 2 * size for size in shape[1:3]), 3]
    return g.model(g.op("RESIZE_NEAREST_NEIGHBOR", [image, sizes], doubled))


@pytest.mark.accelerator
@pytest.mark.parametrize("stored", [(1, -1, -1, 3), (1, 8, 8, 3)], ids=["marked", "unmarked"])
def test_a_given_size_reaches_the_gpu(runtime, stored):
    result = assert_reaches_gpu(runtime, upsampler(stored), input_shape="image:0=1,5,7,3")
    assert result.op_types == ["RESIZE_NEAREST_NEIGHBOR"]
    assert [each.shape for each in result.report.interface_changes] == [
        [1, 5, 7, 3],
        [1, 10, 14, 3],
    ]


def test_it_needs_no_other_flag(runtime):
    result = rewritten(upsampler(), input_shape={"image:0": (1, 4, 6, 3)})
    assert result.subgraph.outputs[0].shape == (1, 8, 12, 3)
    assert not result.report.warnings
    result.verify(runtime)


def test_other_inputs_stay_resizable(runtime):
    g = RandomGraph()
    parts = [g.input([-1, 4], name=name) for name in "ab"]
    result = rewritten(g.model(g.op("CONCATENATION", parts, axis=0)), input_shape="a=3,4")
    ends = result.subgraph.inputs + result.subgraph.outputs
    assert [(t.shape[0], t.is_resizable) for t in ends] == [(3, False), (1, True), (4, True)]
    result.verify(runtime)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ("1,4,4,3", "takes NAME="),
        ("image:0=1,0,4,3", "takes NAME="),
        ("image:0=1,-1,4,3", "takes NAME="),
        ("picture=1,4,4,3", "no input 'picture'.*'image:0'"),
        ("image:0=1,4,4", r"is \[1, -1, -1, 3\], so it can't"),
        ("image:0=1,4,4,2", r"is \[1, -1, -1, 3\], so it can't"),
        (["image:0=1,4,4,3", "image:0=1,5,5,3"], "two shapes"),
    ],
)
def test_a_wrong_shape(given, reason):
    with pytest.raises(tflite_tac.UsageError, match=reason):
        rewritten(upsampler(), input_shape=given)


def test_a_size_at_which_the_model_cannot_run():
    g = RandomGraph()
    parts = [g.input([1, -1], name="a"), g.weights([1, 4])]
    model = g.model(g.op("CONCATENATION", parts, [2, 4], axis=0))
    with pytest.raises(tflite_tac.UsageError, match=r"CONCATENATION.*\[1, 5\] and \[1, 4\]"):
        rewritten(model, input_shape="a=1,5")


def test_a_size_that_cannot_be_followed():
    g = RandomGraph()
    model = g.model(stuck_behind(g, g.input([1, 4], name="a")))
    with pytest.raises(tflite_tac.UsageError, match="after Mine"):
        rewritten(model, input_shape="a=2,4")
