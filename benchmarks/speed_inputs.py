"""Build the inputs of speed.py in a folder: `speed_inputs.py FOLDER [NAME...]`."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from tflite_tac.files import write_file
from tflite_tac.graph import Model, SparseDimension, Sparsity, Tensor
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


def mixed_ranks(ops: int) -> Model:
    """No two stretches alike: each views the values at a random rank up to 6, and works on them."""
    graph, rng = GraphBuilder(), np.random.default_rng(0)
    x = graph.input([2**12])
    while len(graph.ops) < ops:
        cuts = np.sort(rng.choice(np.arange(1, 12), rng.integers(0, 6), replace=False))
        shape = (2 ** np.diff([0, *cuts, 12])).tolist()
        x, order = graph.op("RESHAPE", [x, graph.ints(shape)], shape), rng.permutation(len(shape))
        x = graph.op("TRANSPOSE", [x, graph.ints(order)], [shape[axis] for axis in order])
        x = graph.op("MUL", [x, graph.constant(rng.random(x.shape[rng.integers(x.rank) :]))])
        x = graph.op("SOFTMAX", [x], beta=1.0) if rng.random() < 0.5 else graph.op("TANH", [x])
        if rng.random() < 0.1 and x.rank > 1:
            lengths = graph.ints([x.shape[1]] * x.shape[0])
            x = graph.op("REVERSE_SEQUENCE", [x, lengths], seq_dim=1)
    return graph.model(x)


def float16_layers() -> Model:
    """1 GiB of float16 weights. Each is a left operand, so a rule must transpose it."""
    graph, rng, width = GraphBuilder(), np.random.default_rng(0), 4096
    x, values = (
        graph.input([width, 4]),
        (rng.random((width, width), np.float32) / width).astype("f2"),
    )
    for _ in range(32):
        weights = graph.tensor([width, width])
        graph.add("DEQUANTIZE", [graph.constant(values, "FLOAT16")], [weights], version=3)
        x = graph.op("BATCH_MATMUL", [weights, x], [width, 4])
    return graph.model(x)


def sparse_layers() -> Model:
    """1 GiB of weights that keep every other block of four, and must be stored dense."""
    graph, rng, width = GraphBuilder(), np.random.default_rng(0), 2048
    blocks = width // 8
    segments = np.arange(width + 1, dtype="<i4") * blocks
    indices = np.tile(np.arange(blocks, dtype="<u2") * 2, width)
    levels = SparseDimension(width), SparseDimension(0, segments, indices), SparseDimension(4)
    sparsity = Sparsity((0, 1, 2), (1,), levels)
    x, values = graph.input([1, width]), rng.random(4 * len(indices), np.float32) / width
    for _ in range(114):
        weights = replace(graph.constant(values), shape=(width, width), sparsity=sparsity)
        source, x = x, graph.tensor([1, width])
        graph.add("FULLY_CONNECTED", [source, weights, None], [x], version=8)
    return graph.model(x)


def transformer(ops: int, stuck: bool) -> Model:
    """Layers of uneven widths, each with a blocker that rules remove: keys repeated at rank 5.

    If `stuck`, each also has a blocker that no rule removes.
    """
    graph, rng = GraphBuilder(), np.random.default_rng(0)
    tokens, width = 512, 32

    def dense(source: Tensor, units: int) -> Tensor:
        weights = graph.constant(rng.normal(0, 0.05, (units, source.shape[-1])))
        inputs = [source, weights, graph.constant(rng.normal(0, 0.05, units))]
        return graph.op("FULLY_CONNECTED", inputs, [1, tokens, units], keep_num_dims=True)

    def moved(op_type: str, source: Tensor, operand: list[int], shape: list[int]) -> Tensor:
        return graph.op(op_type, [source, graph.ints(operand)], shape)

    def reshaped(source: Tensor, *shape: int) -> Tensor:
        return moved("RESHAPE", source, list(shape), list(shape))

    def normalized(x: Tensor) -> Tensor:
        squares = [graph.op("MUL", [x, x]), graph.ints([2])]
        mean = graph.op("MEAN", squares, [1, tokens, 1], keep_dims=True)
        scale = graph.op("RSQRT", [graph.op("ADD", [mean, graph.constant(1e-3)])])
        return graph.op("MUL", [graph.op("MUL", [x, scale]), graph.constant(rng.random(width))])

    def heads(source: Tensor, count: int, size: int) -> Tensor:
        split = reshaped(dense(source, count * size), 1, tokens, count, size)
        return moved("TRANSPOSE", split, [0, 2, 1, 3], [1, count, tokens, size])

    x = graph.input([1, tokens, width])
    while len(graph.ops) < ops:
        size, source = 4 * int(rng.integers(1, 9)), normalized(x)
        wide = [1, 2, 2, tokens, size]
        narrow, keys = reshaped(heads(source, 2, size), 1, 2, 1, tokens, size), graph.tensor(wide)
        graph.add("BROADCAST_TO", [narrow, graph.ints(wide)], [keys], version=2)
        pair = [heads(source, 4, size), reshaped(keys, 1, 4, tokens, size)]
        scores = graph.op("BATCH_MATMUL", pair, [1, 4, tokens, tokens], adj_y=True)
        pair = [graph.op("SOFTMAX", [scores], beta=1.0), heads(source, 4, size)]
        mixed = graph.op("BATCH_MATMUL", pair, [1, 4, tokens, size])
        mixed = moved("TRANSPOSE", mixed, [0, 2, 1, 3], [1, tokens, 4, size])
        x = graph.op("ADD", [x, dense(reshaped(mixed, 1, tokens, 4 * size), width)])
        hidden = graph.op("GELU", [dense(normalized(x), int(rng.integers(32, 128)))])
        if stuck:
            hidden = graph.op("REVERSE_SEQUENCE", [hidden, graph.ints([tokens])], seq_dim=1)
        x = graph.op("ADD", [x, dense(hidden, width)])
    return graph.model(x)


INPUTS = {
    "140 ops": lambda: gated_blocks(140, channels=30),
    "2,000 ops": lambda: gated_blocks(2_000, channels=8),
    "20,000 ops": lambda: gated_blocks(20_000, channels=8),
    "mixed ranks": lambda: mixed_ranks(300),
    "transformer": lambda: transformer(8_000, stuck=False),
    "stuck transformer": lambda: transformer(8_000, stuck=True),
    "0.1 GiB": lambda: dense_layers(648),
    "1 GiB": lambda: dense_layers(2048),
    "1 GiB of float16": float16_layers,
    "1 GiB sparse": sparse_layers,
}

if __name__ == "__main__":
    for name in sys.argv[2:] or INPUTS:
        write_file(Path(sys.argv[1], name), model_chunks(INPUTS[name]()))
