"""Build the inputs of speed.py in a folder."""

import sys
from pathlib import Path

import numpy as np

from tflite_tac.files import write_file
from tflite_tac.graph import Model, Tensor
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.serde.new_model import model_chunks


def gated_blocks(ops: int, channels: int) -> Model:
    """Residual convolution blocks, of which every eighth ends in an op that the GPU refuses."""
    graph, rng = GraphBuilder(), np.random.default_rng(0)

    def conv(source: Tensor, kernel: int) -> Tensor:
        weights = graph.constant(rng.normal(0, 0.05, (channels, kernel, kernel, channels)))
        bias = graph.constant(np.zeros(channels))
        return graph.op("CONV_2D", [source, weights, bias], stride_h=1, stride_w=1)

    x, block = graph.input([1, 64, 64, channels]), 0
    while len(graph.ops) < ops:
        block += 1
        hidden = graph.op("TANH", [conv(x, 1)])
        gated = graph.op(
            "MUL", [conv(hidden, 1 if block % 4 else 3), graph.op("LOGISTIC", [hidden])]
        )
        x = graph.op("ADD", [x, gated]) if block % 8 else graph.op("ADD_N", [x, gated, hidden])
    return graph.model(x)


def dense_layers(width: int) -> Model:
    """64 square layers, and one op to rewrite. A width of 2,048 makes 1 GiB."""
    graph, rng = GraphBuilder(), np.random.default_rng(0)
    x = graph.input([1, width])
    for _ in range(64):
        weights = graph.constant(rng.random((width, width), np.float32) / width)
        x = graph.op("FULLY_CONNECTED", [x, weights, None])
    return graph.model(graph.op("SQUEEZE", [x], [width], squeeze_dims=[0]))


INPUTS = {
    "140 ops": lambda: gated_blocks(140, channels=30),
    "2,000 ops": lambda: gated_blocks(2_000, channels=8),
    "20,000 ops": lambda: gated_blocks(20_000, channels=8),
    "0.1 GiB": lambda: dense_layers(648),
    "1 GiB": lambda: dense_layers(2048),
}

if __name__ == "__main__":
    for name, build in INPUTS.items():
        write_file(Path(sys.argv[1], name), model_chunks(build()))
