"""The seeded graphs that the NPU's rule book is compared on. A name gives the whole case."""

import math
from contextlib import suppress
from dataclasses import replace
from itertools import count

import numpy as np

import tflite_tac
from tests.graphs import RandomGraph, sweep, whole
from tests.graphs.calibrated import calibrated
from tests.graphs.generator import LIMITS
from tests.graphs.ops import blocks
from tests.graphs.ops.makers import MAKERS, Maker, Unfit, add_op
from tests.hardware.litert.qualcomm import compiler, differential
from tests.hardware.litert.qualcomm.examples import CURABLE, EXAMPLES, HARMFUL, SHIELDED
from tflite_tac.graph.ops import COMPARISONS, CONVERSIONS, POOLS, group
from tflite_tac.hardware.litert.qualcomm.kernels import CASTS, KERNELS
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.serde.reader import read_model

_TYPES = ("FLOAT32", "INT8", "UINT8", "INT16", "INT32", "INT64", "BOOL")
_RANKS = range(1, 7)
_SIZES = (1, 2, 3, 4, 7, 8, 14, 16, 19, 24, 32, 33, 48, 64, 100, 128, 257, 384)
_MOST_ELEMENTS = 30_000
# A tie between two scales, or a step of rounding, would change their results by much.
_NEVER_CALIBRATED = group(COMPARISONS, CONVERSIONS, "FLOOR_DIV FLOOR_MOD")
_FOLLOWERS = str.split(
    """RELU RELU6 LEAKY_RELU PRELU HARD_SWISH LOGISTIC TANH GELU ADD ADD MUL MUL SUB CONV_2D CONV_2D
    DEPTHWISE_CONV_2D FULLY_CONNECTED MAX_POOL_2D AVERAGE_POOL_2D MEAN RESHAPE TRANSPOSE PAD
    CONCATENATION STRIDED_SLICE"""
)
_MOVERS = str.split(
    """SLICE SPLIT SPLIT_V RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR DEPTH_TO_SPACE SPACE_TO_DEPTH
    TRANSPOSE_CONV SOFTMAX BATCH_MATMUL SUM REDUCE_MAX MIRROR_PAD"""
)
_ON_IMAGES = (*_FOLLOWERS, *_MOVERS)
_ON_SIGNALS = (*_ON_IMAGES, *sorted(group(POOLS, "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV")) * 8)
_IN_NETWORKS = (
    *(blocks.scale_or_shift, blocks.scale_or_shift, blocks.scale_or_shift, blocks.skip_connection),
    *(blocks.divided_by_constant, blocks.padded_layer, blocks.separable_convolution),
    *(blocks.normalization, blocks.self_gated, blocks.parts_joined, blocks.other_rank),
)


def _blocks(g, op, x):
    batch, *sizes, channels = x.shape
    if op == "SPACE_TO_BATCH_ND":
        edges, sizes = [[0, n % 2] for n in sizes], [(n + 1) // 2 for n in sizes]
        batch *= 2 ** len(sizes)
    else:
        x = g.inputs[0] = g.like(x, (batch * 2 ** len(sizes), *x.shape[1:]))
        edges, sizes = [[0, 1]] * len(sizes), [2 * n - 1 for n in sizes]
    return g.op(op, [x, g.ints([2] * len(sizes)), g.ints(edges)], (batch, *sizes, channels))


def _scatter(g, op, x):
    shape = (x.shape[0] + 1, *x.shape[1:])
    rows = g.ints(g.rng.permutation(shape[0])[1:, None])
    return g.op(op, [rows, x, g.ints(shape)], shape, like=x)


def _conv_3d(g, op, x):
    steps = {each: 1 for a in "dhw" for each in (f"stride_{a}", f"dilation_{a}_factor")}
    return g.op(op, [x, g.weights((1, 2, 2, x.shape[-1], 2), x.dtype)], (*x.shape[:-1], 2), **steps)


def _cache_update(g, op, x):
    """As a language model writes its keys."""
    axis = g.pick(1, 1, 2)
    steps = min(g.pick(1, 1, 2), x.shape[axis])
    start = [g.number(0, x.shape[axis] - steps) * (each == axis) for each in range(4)]
    update = g.data((*x.shape[:axis], steps, *x.shape[axis + 1 :]), x.dtype)
    return g.op("DYNAMIC_UPDATE_SLICE", [x, update, g.fed(start)])


# The shared generator lacks these forms, since no GPU delegate has a rule about them.
_MAKERS = MAKERS | {
    "SPACE_TO_BATCH_ND": Maker(_blocks, _TYPES[:3], (3, 4, 4), 0),
    "BATCH_TO_SPACE_ND": Maker(_blocks, _TYPES[:3], (3, 4, 4), 0),
    "SCATTER_ND": Maker(_scatter, ["FLOAT32", "INT32"], (1, 2, 3, 4), 0),
    "CONV_3D": Maker(_conv_3d, ["FLOAT32"], (5,), 0),
    "cache": Maker(_cache_update, ["FLOAT32", "INT8"], (4,), 0),
}


def _typed(op, seed):
    """One op of any type and rank, which the CPU may have no kernel for."""
    for attempt in range(50):
        g, maker = sweep.new_graph(f"{op} {seed} {attempt}", oddness=0), _MAKERS[op]
        g.sizes, g.batches = (1, 2, 3, 4, 4), (1, 1, 2)
        is_free = op in MAKERS and 5 in maker.ranks
        rank, dtype = g.pick(*_RANKS if is_free else maker.ranks), g.pick(*_TYPES, *maker.types)
        with suppress(Unfit, ValueError, TypeError):
            maker.make(g, op, g.data(g.shape(rank), dtype))
            return g.case(*g.ops[-1].outputs, name=f"{op} typed-{seed}")
    return sweep.single_op(op, seed)


def _cast(source, result, shape):
    """Between types with no scale, over the values that both can hold."""
    g = RandomGraph()
    is_signed = not any(dtype.startswith("U") for dtype in (source, result))
    most = 127 if "INT8" in (source, result) else 255 if "UINT8" in (source, result) else 2000
    values = np.linspace(-most if is_signed else 0, most, 100) * (np.arange(100) % 7 > 0)
    x = g.input(shape, source)
    g.given[x.name] = np.resize(values, shape).astype(source.lower())
    return g.case(g.op("CAST", [x], dtype=result))


def _sized(op, seed):
    """The op and up to two more, with a network's sizes and values, and often its scales too."""
    for attempt in range(200):
        g, maker = _network_graph(f"{op} {seed} {attempt}"), _MAKERS[op]
        shape, dtype = g.shape(g.pick(*maker.ranks)), g.pick(*maker.types)
        with suppress(Unfit, ValueError):
            if math.prod(shape) <= _MOST_ELEMENTS:
                case = _chain(g, op, g.data(shape, "FLOAT32" if dtype in LIMITS else dtype))
                return replace(case, name=f"{op} sized-{seed}")
    return sweep.single_op(op, seed)


def _fusable(kind, seed):
    """A few of the ops that networks are made of, since the compiler merges neighbours. A signal is
    an image of one row, as converters write a Conv1D's input."""
    for attempt in count():
        g = _network_graph(f"{kind} {seed} {attempt}")
        g.windows, g.strides = [(n, n) for n in (1, 1, 2, 3, 3, 5)], [(1, 1), (1, 1), (2, 2)]
        side, channels = g.pick(6, 8, 14), g.pick(1, 3, 3, 8, 16, 24, 32, 40, 64)
        shape = g.pick(*[(1, side, side, channels)] * 3, (1, side, channels), (1, channels))
        if kind == "signal":
            shape = 1, 1, g.pick(8, 16, 25, 32, 50, 64, 96, 128, 250, 400), channels
            g.windows = [(1, n) for n in (1, 2, 3, 3, 4, 5, 7, 9, 10, 16, 31)]
            g.strides = [(1, n) for n in (1, 1, 1, 2, 2, 3, 4, 5)]
        x = g.data(shape)
        with suppress(Unfit, ValueError):
            for _ in range(g.number(2, 4)):
                if g.chance(0.5):
                    x = g.pick(*_IN_NETWORKS)(g, x)
                elif MAKERS[op := g.pick(*_ON_SIGNALS if kind == "signal" else _ON_IMAGES)].fits(x):
                    x = add_op(g, op, x)[0]
                if x.elements > _MOST_ELEMENTS:
                    raise Unfit
            if g.ops:
                return replace(_finished(g), name=f"{kind} {seed}")


def _network_graph(seed):
    g = RandomGraph(seed, sizes=_SIZES, batches=(1, 1, 1, 1, 1, 2, 12), quantizes=False)
    g.windows = (*[(n, n) for n in (1, 1, 2, 3, 3, 3, 4, 5, 7, 9, 16)], (1, 3), (1, 7), (10, 1))
    g.strides = (*[(n, n) for n in (1, 1, 1, 2, 2, 2, 3, 4)], (1, 2), (2, 1))
    g.filters = (1, 3, 8, 16, 24, 40)
    return g


def _chain(g, op, source):
    if source.dtype == "FLOAT32":
        spread = g.pick(0.05, 1, 1, 1, 4, 20)
        g.restrict(source, lambda values: g.rng.normal(g.pick(0, 0, spread), spread, values.shape))
    elif source.dtype == "INT32":
        g.restrict(source, lambda values: g.rng.integers(1, g.pick(9, 40_000), values.shape))
    _MAKERS[op].make(g, op, source)
    for follower in (g.pick(*_FOLLOWERS) for _ in range(g.pick(0, 0, 1, 2))):
        if MAKERS[follower].fits(result := g.ops[-1].outputs[0]) and result.dtype == "FLOAT32":
            add_op(g, follower, result)
    return _finished(g)


def _finished(g):
    if max(tensor.elements for op in g.ops for tensor in op.tensors) > 4 * _MOST_ELEMENTS:
        raise Unfit
    read = {tensor for each in g.ops for tensor in each.inputs}
    case = g.case(*(tensor for each in g.ops for tensor in each.outputs if tensor not in read))
    dtype = g.pick(None, None, None, "INT8", *LIMITS)
    if not dtype or g.callees or any(op.type in _NEVER_CALIBRATED for op in g.ops):
        return case
    try:
        return calibrated(case, dtype, differential.on_cpu)
    except compiler.Fails:
        raise Unfit from None


def examples():
    """Each hazard's two, and what `optimize` makes of each harmful or refused one."""
    for name, (_, harmless) in EXAMPLES.items():
        yield replace(harmless, name=f"harmless {name}")
    for name, case in HARMFUL.items():
        yield replace(case, name=f"harmful {name}")
    for name, case in (CURABLE | SHIELDED).items():
        yield optimized(replace(case, name=f"optimized {name}"))
    yield _with_bare_initializer(optimized(SHIELDED["a variable"]))


def _with_bare_initializer(case):
    """Only a model that is shielded gets far enough to lose its CALL_ONCE."""
    subgraphs = case.model.subgraphs

    def bare(op):
        return subgraphs[op.called_subgraphs[0]].ops[0] if op.type == "IF" else op

    changed = tuple(replace(each, ops=tuple(map(bare, each.ops))) for each in subgraphs)
    return replace(case, name="harmful initializer", model=replace(case.model, subgraphs=changed))


def optimized(case, **options):
    """Raises OptimizationError if the model can't be made right."""
    result = tflite_tac.optimize(model_bytes(case.model), devices="NPU,CPU", **options)
    return replace(case, model=read_model(result.to_bytes()).model)


def by_name(name):
    kind, seed = name.split()
    if kind == "whole":
        return whole.whole_graph(seed)
    if kind in ("fusable", "signal"):
        return _fusable(kind, seed)
    if kind == "cast":
        source, result, rank = seed.split("-")
        return replace(_cast(source, result, (1, 2, 4, 5, 25)[-int(rank) :]), name=name)
    if seed.startswith("sized-"):
        return _sized(kind, seed.removeprefix("sized-"))
    is_typed = seed.startswith("typed-")
    return _typed(kind, seed.removeprefix("typed-")) if is_typed else sweep.by_name(name)


def names(seed, each_op, graphs):
    typed = [f"{op} typed-{seed}-{n}" for n in range(each_op) for op in _MAKERS if ":" not in op]
    wholes = [f"whole {seed}-{number}" for number in range(graphs // 4)]
    casts = [f"cast {a}-{b}-{rank}" for a in CASTS for b in sorted(CASTS[a]) for rank in (2, 4, 5)]
    return [*sweep.names(seed, each_op, graphs), *typed, *wholes, *casts]


def sized_names(seed, each_op):
    """These are too large to be recorded."""
    ops = [op for op in _MAKERS if op in KERNELS for _ in range(max(_MAKERS[op].weight, 1))]
    alone = [f"{op} sized-{seed}-{at}-{n}" for n in range(each_op) for at, op in enumerate(ops)]
    joined = (f"{kind} {seed}-{n}" for kind in ("fusable", "signal") for n in range(len(alone)))
    return [*alone, *joined]
