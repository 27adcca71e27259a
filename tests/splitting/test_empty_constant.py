import pytest

import tflite_tac
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.serde.new_model import model_bytes


@pytest.mark.accelerator
def test_the_shape_of_a_scalar_stays_a_constant(runtime, tmp_path):
    g = GraphBuilder()
    scalar = g.op("RESHAPE", [g.op("TANH", [g.input([1])]), g.ints([])], [])
    tflite_tac.split(model_bytes(g.model(g.op("ABS", [scalar]))), devices="cpu").save(tmp_path)

    (piece,) = tmp_path.glob("*.tflite")
    # With a runtime tensor for a shape, the accelerator would refuse the whole model.
    runtime.load_gpu(piece).close()
