"""Valid ops of any rank, for the tests of rank lowering, folding and shape inference."""

from dataclasses import replace

from tests.graphs.generator import RandomGraph, spanning
from tflite_tac.analysis.op_facts import OpFacts
from tflite_tac.analysis.shapes import output_shapes
from tflite_tac.graph import Op, Quantization
from tflite_tac.graph.builtin import options_for
from tflite_tac.rewrites.versions import lowest_version

COMPARISONS = ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]


def inferred(g, op_type, inputs, *, outputs=1, dtype=None, quantization=None, **options):
    """Add an op with inferred shapes, and return its outputs. Lists become INT32 constants."""
    inputs = [g.operand(each) for each in inputs]
    op = Op(op_type, tuple(inputs), (None,) * outputs, options_for(op_type, **options))
    dtypes = dtype if isinstance(dtype, list) else [dtype] * outputs
    results = []
    for one, two, dtype in zip(_shapes(op, 1), _shapes(op, 2), dtypes, strict=True):
        tensor = g.typed(one, dtype, quantization=quantization)
        signature = tuple(a if a == b else -1 for a, b in zip(one, two, strict=True))
        results.append(replace(tensor, shape_signature=signature if one != two else ()))
    op = replace(op, outputs=tuple(results))
    g.append(replace(op, version=lowest_version(op)))
    return results


def _is_resizable(g):
    return -1 in g.batches


def _axis(g, shape):
    """Never the resizable one, and as often negative as not."""
    return g.either_end(g.number(_is_resizable(g), len(shape) - 1), len(shape))


def _axes(g, shape):
    found = {_axis(g, shape) % len(shape) for _ in range(g.pick(1, 2, 3, 5))}
    return [g.either_end(axis, len(shape)) for axis in found]


def _broadcast(g, shape):
    """A shape that broadcasts to this one."""
    sizes = [size if size < 0 else g.pick(size, size, 1) for size in shape]
    return sizes[g.pick(0, 0, 0, 1, len(shape) - 1, len(shape)) :]


def _other_scale(g):
    return spanning(g.dtype, -3.4, 3.4)


def _shapes(op, batch):
    def sized(tensor):
        return tuple(batch if n < 0 else n for n in tensor.shape_signature or tensor.shape)

    shapes = [tensor and sized(tensor) for tensor in op.inputs]
    return output_shapes(OpFacts(op, shapes, [tensor and tensor.values() for tensor in op.inputs]))


def unary(g, op_type, **options):
    positive = op_type in ("SQRT", "RSQRT", "LOG")
    return inferred(g, op_type, [g.data(g.shape(), positive=positive)], **options)


def binary(g, op_type):
    shape = g.shape()
    left = [size if size < 0 else g.pick(size, size, size, 1) for size in shape]
    right = _broadcast(g, left if op_type == "PRELU" else shape)
    must_be_constant = op_type in ("DIV", "FLOOR_DIV", "FLOOR_MOD", "PRELU") or g.pick(0, 0, 1)
    if must_be_constant:
        other = g.weights([abs(size) for size in right], positive=op_type == "POW")
    else:
        other = g.data(right, positive=op_type == "POW")
    options = {}
    if op_type in ("ADD", "SUB", "MUL"):
        options["quantization"] = _other_scale(g)
        options["fused_activation_function"] = g.pick(0, 1, 3) * (g.dtype not in ("INT32", "INT64"))
    inputs = [g.data(left, positive=op_type == "POW"), other]
    return inferred(g, op_type, inputs, dtype="BOOL" if op_type in COMPARISONS else None, **options)


def add_n(g, op_type):
    shape = g.shape()
    return inferred(g, op_type, [g.data(shape) for _ in range(3)])


def select(g, op_type):
    shape = g.shape()[:5]
    if op_type == "SELECT":
        shapes = g.pick(shape, shape[:1]), shape, shape
    else:
        shapes = _broadcast(g, shape), shape, _broadcast(g, shape)
    return inferred(g, op_type, [g.data(shapes[0], "BOOL"), g.data(shapes[1]), g.data(shapes[2])])


def convert(g, op_type):
    if op_type == "QUANTIZE":
        return inferred(g, op_type, [g.data(g.shape(), "FLOAT32")])
    else:
        wanted = "INT32" if g.dtype == "FLOAT32" else "FLOAT32"
        return inferred(g, op_type, [g.data(g.shape())], dtype=wanted)


def matmul(g, op_type):
    *batch, rows, depth = g.shape()[:5]
    if op_type == "FULLY_CONNECTED":
        inputs = [g.data([*batch, rows, depth]), g.weights([5, depth]), None]
        return inferred(g, op_type, inputs, keep_num_dims=g.pick(True, False))
    adj_x, adj_y = g.pick(True, False), g.pick(True, False)
    left = [*batch, *([depth, rows] if adj_x else [rows, depth])]
    right = [*_broadcast(g, batch), *([3, depth] if adj_y else [depth, 3])]
    return inferred(g, op_type, [g.data(left), g.data(right)], adj_x=adj_x, adj_y=adj_y)


def transpose(g, op_type):
    shape = g.shape()[:6]
    order = [int(axis) - g.pick(0, 0, len(shape)) for axis in g.rng.permutation(len(shape))]
    return inferred(g, op_type, [g.data(shape), order])


def reshape(g, op_type):
    shape = g.shape()
    if op_type == "EXPAND_DIMS":
        return inferred(g, op_type, [g.data(shape), _axis(g, [*shape, 1])])
    elif op_type == "SQUEEZE":
        axis = _axis(g, shape)
        shape[axis] = 1
        named = [axis] if _is_resizable(g) else g.pick([axis], [])
        return inferred(g, op_type, [g.data(shape)], squeeze_dims=named)
    else:
        return inferred(g, op_type, [g.data(shape), [-1, abs(shape[-1])]])


def plain_slice(g, op_type):
    shape = g.shape()[:5]
    begin = [int(g.rng.integers(abs(size))) * g.pick(0, 1) for size in shape]
    pairs = zip(shape, begin, strict=True)
    sizes = [-1 if n < 0 else g.pick(-1, int(g.rng.integers(n - at)) + 1) for n, at in pairs]
    return inferred(g, op_type, [g.data(shape), begin, sizes])


def strided_slice(g, op_type):
    shape = g.shape()[:5]
    entries = [_bounds(g, size) for size in shape]
    if len(shape) > 1:
        at = int(g.rng.integers(1, len(shape)))
        ellipsis = [*entries[:at], (0, 0, 1, ["ellipsis"]), *entries[at + 1 :]]
        entries = g.pick(entries, entries, entries[:at], ellipsis)
    if len(shape) < 5 and g.pick(0, 1):
        entries.insert(0, (0, 0, 1, ["new_axis"]))
    masks = {}
    for at, entry in enumerate(entries):
        for name in entry[3]:
            masks[f"{name}_mask"] = masks.get(f"{name}_mask", 0) | 1 << at
    bounds = [[entry[which] for entry in entries] for which in range(3)]
    return inferred(g, op_type, [g.data(shape), *bounds], **masks)


def _bounds(g, size):
    whole = (0, 0, 1, ["begin", "end"])
    if size < 0:
        return whole
    at = int(g.rng.integers(size))
    start = at - g.pick(0, size)
    return g.pick(
        whole,
        (start, start + 1, 1, ["shrink_axis"]),
        (start, size + 3, g.pick(1, 2), []),
        (0, at + 1, g.pick(1, 2), ["begin"]),
        (start, 0, g.pick(-1, -2), ["end"]),
    )


def pad(g, op_type):
    shape = g.shape()[:5]
    reach = [abs(size) if op_type == "MIRROR_PAD" else 3 * (size > 0) + 1 for size in shape]
    paddings = [(g.rng.integers(most, size=2) * g.pick(0, 1, 1)).tolist() for most in reach]
    inputs = [g.data(shape), paddings] + [g.weights([])] * (op_type == "PADV2")
    return inferred(
        g, op_type, inputs, **({"mode": g.pick(0, 1)} if op_type == "MIRROR_PAD" else {})
    )


def tile(g, op_type):
    shape = g.shape()
    times = [g.pick(1, 2) for _ in shape]
    if op_type == "BROADCAST_TO":
        return inferred(g, op_type, [g.data(_broadcast(g, shape)), shape])
    else:
        return inferred(g, op_type, [g.data(shape), times])


def reverse(g, op_type):
    shape = g.shape()
    first = _axis(g, shape) % len(shape)
    return inferred(g, op_type, [g.data(shape), list(range(first, len(shape)))[: g.pick(1, 2)]])


def along_axis(g, op_type):
    shape = g.shape()
    if op_type == "CUMSUM":
        plain = g.ends == "constants"
        flags = {name: not plain and g.pick(True, False) for name in ("exclusive", "reverse")}
        return inferred(g, op_type, [g.data(shape), _axis(g, shape)], **flags)
    elif op_type == "TOPK_V2":
        return inferred(
            g, op_type, [g.data([*shape[:-1], 5]), 2], outputs=2, dtype=[g.dtype, "INT32"]
        )
    else:
        return inferred(
            g, op_type, [g.data(shape), [_axis(g, shape)]], dtype="INT32", output_type=2
        )


def softmax(g, op_type):
    scale, zero = (1 / 256, -128) if op_type == "SOFTMAX" else (1 / 16, 127)
    quantization = Quantization((scale,), (zero,)) if g.dtype == "INT8" else None
    return unary(
        g, op_type, quantization=quantization, **({"beta": 1.0} if op_type == "SOFTMAX" else {})
    )


def join(g, op_type):
    shape = g.shape()
    if op_type == "PACK":
        return inferred(
            g, op_type, [g.data(shape), g.data(shape)], axis=_axis(g, [*shape, 1]), values_count=2
        )
    axis = _axis(g, shape)
    other = list(shape)
    other[axis] = g.pick(1, 2, 5)
    return inferred(g, op_type, [g.data(shape), g.data(other)], axis=axis)


def split(g, op_type):
    shape = g.shape()
    axis = _axis(g, shape)
    shape[axis] = 4
    if op_type == "SPLIT":
        return inferred(g, op_type, [axis, g.data(shape)], outputs=2, num_splits=2)
    elif op_type == "SPLIT_V":
        return inferred(
            g, op_type, [g.data(shape), g.pick([1, 3], [-1, 1]), axis], outputs=2, num_splits=2
        )
    else:
        return inferred(g, op_type, [g.data(shape)], outputs=4, num=4, axis=axis)


def gather(g, op_type):
    shape = g.shape()
    axis = _axis(g, shape)
    has_batch = g.ends == "inputs" and not _is_resizable(g)
    batch = g.pick(0, axis % len(shape)) if has_batch else 0
    picks = [*shape[:batch], *g.pick([3], [2, 2], [1, 2])]
    indices = g.ints(g.rng.integers(shape[axis], size=picks))
    return inferred(g, op_type, [g.data(shape), indices], axis=axis, batch_dims=batch)


def one_hot(g, op_type):
    shape = g.shape()[:-1]
    inputs = [g.data(shape, "INT32"), 4, g.weights([]), g.weights([])]
    return inferred(g, op_type, inputs, axis=g.pick(-1, _axis(g, [*shape, 1]) % (len(shape) + 1)))


def convolution_3d(g, op_type):
    channels, filters = g.pick(1, 3, 4), g.pick(2, 5)
    batch = -1 if _is_resizable(g) else g.pick(1, 1, 2)
    weights = g.weights([g.pick(1, 2, 3), g.pick(1, 3), g.pick(1, 2), channels, filters])
    inputs = [g.data([batch, g.pick(5, 6), 6, 5, channels]), weights]
    steps = {f"stride_{letter}": g.pick(1, 1, 2) for letter in "dhw"}
    steps |= {f"dilation_{letter}_factor": g.pick(1, 1, 2) for letter in "dhw"}
    return inferred(
        g,
        op_type,
        [*inputs, g.pick(None, g.weights([filters]))],
        padding=g.pick(0, 1),
        fused_activation_function=g.pick(0, 1, 3),
        **steps,
    )


def update(g, op_type):
    shape = g.shape()
    part = list(shape)
    axis = _axis(g, shape)
    shape[axis], part[axis] = 5, 2
    return inferred(g, op_type, [g.data(shape), g.data(part), g.data([len(shape)], "INT32")])


def reduction(g, op_type):
    shape = g.shape()
    scales = _other_scale(g) if op_type in ("MEAN", "SUM") else None
    inputs = [g.data(shape), _axes(g, shape)]
    if op_type == "REDUCE_PROD":
        inputs[1] = inputs[1][:1]
    return inferred(g, op_type, inputs, quantization=scales, keep_dims=g.pick(True, False))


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


def independent_ops(op_type, count, seed=0, *, ranks=(5, 6), resizable=False, **settings):
    """A model of `count` ops of one type, side by side. Takes the settings of RandomGraph."""
    batches = (-1,) if resizable else ()
    g = RandomGraph(seed, ranks=ranks, sizes=(1, 2, 2, 3, 3, 4), batches=batches, **settings)
    return g.model(*(tensor for _ in range(count) for tensor in MAKERS[op_type](g, op_type)))


def each(table):
    """Spell out {"OP OP": "TYPE TYPE"} as pairs."""
    return [(op, t) for ops, types in table.items() for op in ops.split() for t in types.split()]
