"""Random ops of any rank, for the tests of rank lowering, folding and shape inference."""

import math
from dataclasses import replace

import numpy as np

from tflite_tac.analysis.op_facts import OpFacts
from tflite_tac.analysis.shapes import output_shapes
from tflite_tac.graph import Op, Quantization
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.graph.builtin import options_for
from tflite_tac.rewrites.versions import lowest_version

SCALES = {
    "INT8": Quantization((0.05,), (3,)),
    "UINT8": Quantization((0.05,), (120,)),
    "INT16": Quantization((0.001,), (0,)),
}
OTHER_SCALES = {dtype: replace(q, scale=(q.scale[0] * 1.7,)) for dtype, q in SCALES.items()}
COMPARISONS = ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]


class Draw:
    """Builds one model. In a shape, -1 is a resizable batch.

    `ends` says where data comes from: "inputs", "constants", or "flat" for inputs and outputs of
    rank 4 with RESHAPEs between, as a real model has around a region of higher rank.
    """

    def __init__(self, rng, dtype="FLOAT32", ranks=(5, 6), ends="inputs", resizable=False):
        self.rng, self.dtype, self.ranks = rng, dtype, ranks
        self.ends, self.resizable = ends, resizable
        self.graph = GraphBuilder()
        self.results = []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def shape(self, most=8):
        rank = min(self.pick(*self.ranks), most)
        sizes = [self.pick(1, 2, 2, 3, 3, 4) for _ in range(rank)]
        return [-1, *sizes[1:]] if self.resizable else sizes

    def axis(self, shape):
        """Never the resizable one, and as often negative as not."""
        return int(self.rng.integers(self.resizable, len(shape))) - self.pick(0, len(shape))

    def axes(self, shape):
        found = {self.axis(shape) % len(shape) for _ in range(self.pick(1, 2, 3, 5))}
        return [axis - self.pick(0, len(shape)) for axis in found]

    def broadcast(self, shape):
        """A shape that broadcasts to this one."""
        sizes = [size if size < 0 else self.pick(size, size, 1) for size in shape]
        return sizes[self.pick(0, 0, 0, 1, len(shape) - 1, len(shape)) :]

    def values(self, shape, dtype, positive=False):
        if dtype == "BOOL":
            return self.rng.random(shape) < 0.5
        signs = 1 if positive or dtype == "UINT8" else self.rng.choice([-1, 1], shape)
        sizes = (
            self.rng.uniform(0.2, 3, shape) if "FLOAT" in dtype else self.rng.integers(1, 9, shape)
        )
        return signs * sizes

    def constant(self, shape, dtype=None, positive=False):
        dtype = dtype or self.dtype
        return self.graph.constant(self.values(shape, dtype, positive), dtype, SCALES.get(dtype))

    def source(self, shape, dtype=None, positive=False):
        dtype = dtype or self.dtype
        if self.ends == "constants":
            return self.constant(shape, dtype, positive)
        given = _flat(shape) if self.ends == "flat" else shape
        tensor = self.graph.input(given, dtype, quantization=SCALES.get(dtype))
        return tensor if given == shape else self._reshape(tensor, shape)

    def op(self, op_type, inputs, *, outputs=1, dtype=None, quantization=None, **options):
        """Lists among the inputs become INT32 constants. Its outputs are the model's."""
        inputs = [self.graph.ints(x) if isinstance(x, list | int) else x for x in inputs]
        op = Op(op_type, tuple(inputs), (None,) * outputs, options_for(op_type, **options))
        dtypes = dtype if isinstance(dtype, list) else [dtype or self.dtype] * outputs
        results = []
        for one, two, dtype in zip(_shapes(op, 1), _shapes(op, 2), dtypes, strict=True):
            tensor = self.graph.tensor(one, dtype, quantization=quantization or SCALES.get(dtype))
            signature = tuple(a if a == b else -1 for a, b in zip(one, two, strict=True))
            results.append(replace(tensor, shape_signature=signature if one != two else ()))
        op = replace(op, outputs=tuple(results))
        self.graph.ops.append(replace(op, version=lowest_version(op)))
        for tensor in results:
            shape = list(tensor.shape_signature or tensor.shape)
            is_hidden = self.ends == "flat" and tensor.rank > 4
            self.results.append(self._reshape(tensor, _flat(shape)) if is_hidden else tensor)

    def model(self):
        return self.graph.model(*self.results)

    def _reshape(self, tensor, shape):
        return self.graph.op("RESHAPE", [tensor, self.graph.ints(shape)], shape)


def _flat(shape):
    return (
        shape if len(shape) <= 4 else [min(shape[0], 1), 1, abs(math.prod(shape[:-1])), shape[-1]]
    )


def _shapes(op, batch):
    def sized(tensor):
        return tuple(batch if n < 0 else n for n in tensor.shape_signature or tensor.shape)

    shapes = [tensor and sized(tensor) for tensor in op.inputs]
    return output_shapes(OpFacts(op, shapes, [tensor and tensor.values() for tensor in op.inputs]))


def unary(d, op_type, **options):
    positive = op_type in ("SQRT", "RSQRT", "LOG")
    d.op(op_type, [d.source(d.shape(), positive=positive)], **options)


def binary(d, op_type):
    shape = d.shape()
    left = [size if size < 0 else d.pick(size, size, size, 1) for size in shape]
    right = d.broadcast(left if op_type == "PRELU" else shape)
    must_be_constant = op_type in ("DIV", "FLOOR_DIV", "FLOOR_MOD", "PRELU") or d.pick(0, 0, 1)
    if must_be_constant:
        other = d.constant([abs(size) for size in right], positive=op_type == "POW")
    else:
        other = d.source(right, positive=op_type == "POW")
    options = {}
    if op_type in ("ADD", "SUB", "MUL"):
        options["quantization"] = OTHER_SCALES.get(d.dtype)
        options["fused_activation_function"] = d.pick(0, 1, 3) * (d.dtype not in ("INT32", "INT64"))
    inputs = [d.source(left, positive=op_type == "POW"), other]
    d.op(op_type, inputs, dtype="BOOL" if op_type in COMPARISONS else None, **options)


def add_n(d, op_type):
    shape = d.shape()
    d.op(op_type, [d.source(shape) for _ in range(3)])


def select(d, op_type):
    shape = d.shape(5)
    if op_type == "SELECT":
        shapes = d.pick(shape, shape[:1]), shape, shape
    else:
        shapes = d.broadcast(shape), shape, d.broadcast(shape)
    d.op(op_type, [d.source(shapes[0], "BOOL"), d.source(shapes[1]), d.source(shapes[2])])


def convert(d, op_type):
    if op_type == "QUANTIZE":
        d.op(op_type, [d.source(d.shape(), "FLOAT32")])
    else:
        wanted = "INT32" if d.dtype == "FLOAT32" else "FLOAT32"
        d.op(op_type, [d.source(d.shape())], dtype=wanted)


def matmul(d, op_type):
    *batch, rows, depth = d.shape(5)
    if op_type == "FULLY_CONNECTED":
        inputs = [d.source([*batch, rows, depth]), d.constant([5, depth]), None]
        d.op(op_type, inputs, keep_num_dims=d.pick(True, False))
        return
    adj_x, adj_y = d.pick(True, False), d.pick(True, False)
    left = [*batch, *([depth, rows] if adj_x else [rows, depth])]
    right = [*d.broadcast(batch), *([3, depth] if adj_y else [depth, 3])]
    d.op(op_type, [d.source(left), d.source(right)], adj_x=adj_x, adj_y=adj_y)


def transpose(d, op_type):
    shape = d.shape(6)
    order = [int(axis) - d.pick(0, 0, len(shape)) for axis in d.rng.permutation(len(shape))]
    d.op(op_type, [d.source(shape), order])


def reshape(d, op_type):
    shape = d.shape()
    if op_type == "EXPAND_DIMS":
        d.op(op_type, [d.source(shape), d.axis([*shape, 1])])
    elif op_type == "SQUEEZE":
        axis = d.axis(shape)
        shape[axis] = 1
        named = [axis] if d.resizable else d.pick([axis], [])
        d.op(op_type, [d.source(shape)], squeeze_dims=named)
    else:
        d.op(op_type, [d.source(shape), [-1, abs(shape[-1])]])


def plain_slice(d, op_type):
    shape = d.shape(5)
    begin = [int(d.rng.integers(abs(size))) * d.pick(0, 1) for size in shape]
    pairs = zip(shape, begin, strict=True)
    sizes = [-1 if n < 0 else d.pick(-1, int(d.rng.integers(n - at)) + 1) for n, at in pairs]
    d.op(op_type, [d.source(shape), begin, sizes])


def strided_slice(d, op_type):
    shape = d.shape(5)
    entries = [_bounds(d, size) for size in shape]
    if len(shape) > 1:
        at = int(d.rng.integers(1, len(shape)))
        ellipsis = [*entries[:at], (0, 0, 1, ["ellipsis"]), *entries[at + 1 :]]
        entries = d.pick(entries, entries, entries[:at], ellipsis)
    if len(shape) < 5 and d.pick(0, 1):
        entries.insert(0, (0, 0, 1, ["new_axis"]))
    masks = {}
    for at, entry in enumerate(entries):
        for name in entry[3]:
            masks[f"{name}_mask"] = masks.get(f"{name}_mask", 0) | 1 << at
    bounds = [[entry[which] for entry in entries] for which in range(3)]
    d.op(op_type, [d.source(shape), *bounds], **masks)


def _bounds(d, size):
    whole = (0, 0, 1, ["begin", "end"])
    if size < 0:
        return whole
    at = int(d.rng.integers(size))
    start = at - d.pick(0, size)
    return d.pick(
        whole,
        (start, start + 1, 1, ["shrink_axis"]),
        (start, size + 3, d.pick(1, 2), []),
        (0, at + 1, d.pick(1, 2), ["begin"]),
        (start, 0, d.pick(-1, -2), ["end"]),
    )


def pad(d, op_type):
    shape = d.shape(5)
    reach = [abs(size) if op_type == "MIRROR_PAD" else 3 * (size > 0) + 1 for size in shape]
    paddings = [(d.rng.integers(most, size=2) * d.pick(0, 1, 1)).tolist() for most in reach]
    inputs = [d.source(shape), paddings] + [d.constant([])] * (op_type == "PADV2")
    d.op(op_type, inputs, **({"mode": d.pick(0, 1)} if op_type == "MIRROR_PAD" else {}))


def tile(d, op_type):
    shape = d.shape()
    times = [d.pick(1, 2) for _ in shape]
    if op_type == "BROADCAST_TO":
        d.op(op_type, [d.source(d.broadcast(shape)), shape])
    else:
        d.op(op_type, [d.source(shape), times])


def reverse(d, op_type):
    shape = d.shape()
    first = d.axis(shape) % len(shape)
    d.op(op_type, [d.source(shape), list(range(first, len(shape)))[: d.pick(1, 2)]])


def along_axis(d, op_type):
    shape = d.shape()
    if op_type == "CUMSUM":
        plain = d.ends == "constants"
        flags = {name: not plain and d.pick(True, False) for name in ("exclusive", "reverse")}
        d.op(op_type, [d.source(shape), d.axis(shape)], **flags)
    elif op_type == "TOPK_V2":
        d.op(op_type, [d.source([*shape[:-1], 5]), 2], outputs=2, dtype=[d.dtype, "INT32"])
    else:
        d.op(op_type, [d.source(shape), [d.axis(shape)]], dtype="INT32", output_type=2)


def softmax(d, op_type):
    scale, zero = (1 / 256, -128) if op_type == "SOFTMAX" else (1 / 16, 127)
    quantization = Quantization((scale,), (zero,)) if d.dtype == "INT8" else None
    unary(d, op_type, quantization=quantization, **({"beta": 1.0} if op_type == "SOFTMAX" else {}))


def join(d, op_type):
    shape = d.shape()
    if op_type == "PACK":
        d.op(op_type, [d.source(shape), d.source(shape)], axis=d.axis([*shape, 1]), values_count=2)
        return
    axis = d.axis(shape)
    other = list(shape)
    other[axis] = d.pick(1, 2, 5)
    d.op(op_type, [d.source(shape), d.source(other)], axis=axis)


def split(d, op_type):
    shape = d.shape()
    axis = d.axis(shape)
    shape[axis] = 4
    if op_type == "SPLIT":
        d.op(op_type, [axis, d.source(shape)], outputs=2, num_splits=2)
    elif op_type == "SPLIT_V":
        d.op(op_type, [d.source(shape), d.pick([1, 3], [-1, 1]), axis], outputs=2, num_splits=2)
    else:
        d.op(op_type, [d.source(shape)], outputs=4, num=4, axis=axis)


def gather(d, op_type):
    shape = d.shape()
    axis = d.axis(shape)
    has_batch = d.ends == "inputs" and not d.resizable
    batch = d.pick(0, axis % len(shape)) if has_batch else 0
    picks = [*shape[:batch], *d.pick([3], [2, 2], [1, 2])]
    indices = d.graph.ints(d.rng.integers(shape[axis], size=picks))
    d.op(op_type, [d.source(shape), indices], axis=axis, batch_dims=batch)


def one_hot(d, op_type):
    shape = d.shape()[:-1]
    inputs = [d.source(shape, "INT32"), 4, d.constant([]), d.constant([])]
    d.op(op_type, inputs, axis=d.pick(-1, d.axis([*shape, 1]) % (len(shape) + 1)))


def convolution_3d(d, op_type):
    channels, filters = d.pick(1, 3, 4), d.pick(2, 5)
    batch = -1 if d.resizable else d.pick(1, 1, 2)
    weights = d.constant([d.pick(1, 2, 3), d.pick(1, 3), d.pick(1, 2), channels, filters])
    inputs = [d.source([batch, d.pick(5, 6), 6, 5, channels]), weights]
    steps = {f"stride_{letter}": d.pick(1, 1, 2) for letter in "dhw"}
    steps |= {f"dilation_{letter}_factor": d.pick(1, 1, 2) for letter in "dhw"}
    d.op(
        op_type,
        [*inputs, d.pick(None, d.constant([filters]))],
        padding=d.pick(0, 1),
        fused_activation_function=d.pick(0, 1, 3),
        **steps,
    )


def update(d, op_type):
    shape = d.shape()
    part = list(shape)
    axis = d.axis(shape)
    shape[axis], part[axis] = 5, 2
    d.op(op_type, [d.source(shape), d.source(part), d.source([len(shape)], "INT32")])


def reduction(d, op_type):
    shape = d.shape()
    scales = OTHER_SCALES.get(d.dtype) if op_type in ("MEAN", "SUM") else None
    inputs = [d.source(shape), d.axes(shape)]
    if op_type == "REDUCE_PROD":
        inputs[1] = inputs[1][:1]
    d.op(op_type, inputs, quantization=scales, keep_dims=d.pick(True, False))


_MAKERS = {
    unary: """ABS NEG SIGN SQUARE FLOOR CEIL ROUND SQRT RSQRT EXP LOG SIN COS TANH LOGISTIC RELU
        RELU6 RELU_N1_TO_1 ELU HARD_SWISH GELU LOGICAL_NOT ZEROS_LIKE""",
    binary: f"""ADD SUB MUL DIV FLOOR_DIV FLOOR_MOD POW MAXIMUM MINIMUM SQUARED_DIFFERENCE PRELU
        LOGICAL_AND LOGICAL_OR {" ".join(COMPARISONS)}""",
    add_n: "ADD_N",
    select: "SELECT SELECT_V2",
    convert: "CAST QUANTIZE DEQUANTIZE",
    matmul: "BATCH_MATMUL FULLY_CONNECTED",
    transpose: "TRANSPOSE",
    reshape: "RESHAPE SQUEEZE EXPAND_DIMS",
    plain_slice: "SLICE",
    strided_slice: "STRIDED_SLICE",
    pad: "PAD PADV2 MIRROR_PAD",
    tile: "TILE BROADCAST_TO",
    reverse: "REVERSE_V2",
    along_axis: "CUMSUM TOPK_V2 ARG_MAX ARG_MIN",
    softmax: "SOFTMAX LOG_SOFTMAX",
    join: "CONCATENATION PACK",
    split: "SPLIT SPLIT_V UNPACK",
    gather: "GATHER",
    one_hot: "ONE_HOT",
    convolution_3d: "CONV_3D",
    update: "DYNAMIC_UPDATE_SLICE",
    reduction: "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_ANY REDUCE_ALL",
}
MAKERS = {name: maker for maker, names in _MAKERS.items() for name in names.split()}


def drawn_model(op_type, count, seed=0, **settings):
    """A model of `count` independent ops of one type."""
    draw = Draw(np.random.default_rng(seed), **settings)
    for _ in range(count):
        MAKERS[op_type](draw, op_type)
    return draw.model()


def each(table):
    """Spell out {"OP OP": "TYPE TYPE"} as pairs."""
    return [(op, t) for ops, types in table.items() for op in ops.split() for t in types.split()]
