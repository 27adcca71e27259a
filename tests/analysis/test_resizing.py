"""A file that marks nothing as resizable, but reads its sizes at run time, still takes any size."""

from dataclasses import replace

import numpy as np
import pytest

from tests.graphs import RandomGraph
from tests.rewrites.harness import assert_reaches_gpu, rewritten
from tflite_tac.analysis.resizing import unmarked_inputs
from tflite_tac.graph import Tensor
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.verification.verify import verify_in


def upsampler(computes_size=True):
    """As old converters wrote it: no signatures, and no shape after a computed size."""
    g = RandomGraph()
    image = g.input([1, 6, 6, 4], name="image")
    margins = g.ints([[0, 0], [1, 1], [1, 1], [0, 0]])
    padded = g.op("MIRROR_PAD", [image, margins], [1, 8, 8, 4], mode=1)
    size = g.ints([16, 16])
    if computes_size:
        shape = g.op("SHAPE", [padded], [4], dtype="INT32", out_type=2)
        size = g.op("MUL", [g.op("SLICE", [shape, g.ints([1]), g.ints([2])], [2]), g.ints(2)])
    output = Tensor("large", "FLOAT32", (), has_rank=False)
    g.add("RESIZE_NEAREST_NEIGHBOR", [padded, size], [output])
    return replace(g.model(output), signatures=())


def test_a_plain_rewrite_keeps_every_size_working(runtime):
    result = rewritten(upsampler(), rewrite=True)
    with runtime.load_cpu(result.after) as loaded:
        found = loaded.run({"image": np.ones((1, 3, 9, 4), "f4")})
    assert found["large"].shape == (1, 10, 22, 4)
    assert "--static-shapes" in result.report.notes[0]


@pytest.mark.accelerator
def test_static_shapes_fix_the_stored_size(runtime):
    result = assert_reaches_gpu(runtime, upsampler(), static_shapes=True)
    assert result.subgraph.outputs[0].shape == (1, 16, 16, 4)


def test_verify_tries_a_second_size(runtime):
    original, folded = model_bytes(upsampler()), model_bytes(upsampler(computes_size=False))
    assert verify_in(runtime, original, original).passed
    assert not verify_in(runtime, original, folded).passed


@pytest.mark.parametrize(("wanted", "is_unmarked"), [([-1, 2], True), ([6, 2], False)])
def test_a_size_that_a_reshape_dictates_does_not_count(wanted, is_unmarked):
    g = RandomGraph()
    rows = g.op("RESHAPE", [g.input([3, 4]), g.ints(wanted)], [6, 2])
    model = g.model(g.op("SHAPE", [rows], [2], dtype="INT32", out_type=2))
    assert unmarked_inputs(model) == (g.inputs if is_unmarked else [])
