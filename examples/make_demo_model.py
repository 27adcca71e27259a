"""Build demo.tflite: a small image classifier with random weights and one op that the GPU refuses.

    python examples/make_demo_model.py [OUT]

It uses the package's internal builder. Your own models come from a converter.
"""

import sys
from pathlib import Path

import numpy as np

from tflite_tac.graph import Activation, Model, Tensor
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.serde.new_model import model_bytes

CHANNELS = 24
CLASSES = 10


def demo_model() -> Model:
    graph, random = GraphBuilder(), np.random.RandomState(0)

    def weights(*shape: int) -> Tensor:
        return graph.constant(random.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape))

    def conv(name: str, source: Tensor, kernel: int, stride: int = 1) -> Tensor:
        _, size, _, depth = source.shape
        return graph.op(
            "CONV_2D",
            [source, weights(CHANNELS, kernel, kernel, depth), graph.constant(np.zeros(CHANNELS))],
            [1, size // stride, size // stride, CHANNELS],
            name=name,
            stride_h=stride,
            stride_w=stride,
            fused_activation_function=Activation.RELU,
        )

    image = graph.input([1, 192, 192, 3], name="image")
    stem = conv("stem/conv2", conv("stem/conv1", image, 3, stride=2), 3)
    stem = conv("stem/conv3", stem, 3, stride=2)
    branches = [conv(f"mix/branch{kernel}x{kernel}", stem, kernel) for kernel in (1, 3, 5)]
    # The GPU's ADD_N takes two inputs, so this one cuts the model in two.
    features = graph.op("ADD_N", branches, name="mix/sum")
    for number in (1, 2):
        features = conv(f"head/conv{number}", features, 3)
    pooled = graph.op("MEAN", [features, graph.ints([1, 2])], [1, CHANNELS], name="head/pool")
    operands = [pooled, weights(CLASSES, CHANNELS), graph.constant(np.zeros(CLASSES))]
    logits = graph.op("FULLY_CONNECTED", operands, [1, CLASSES], name="head/logits")
    return graph.model(graph.op("SOFTMAX", [logits], name="scores", beta=1.0))


if __name__ == "__main__":
    path = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("demo.tflite")
    path.write_bytes(model_bytes(demo_model()))
