"""For each hazard of the NPU, a graph that has it and a like one that does not."""

from dataclasses import replace
from functools import partial

import numpy as np

from tests.graphs import STRIDE_1, Case, RandomGraph, one, several
from tests.graphs.generator import LIMITS, spanning, stepping
from tests.graphs.ops.fused import fused, layer_norm, rms_norm
from tests.graphs.ops.refused import loop
from tflite_tac.graph import Activation, Model, Quantization, Subgraph
from tflite_tac.graph.tensor import QuantizationDetails


def weights(axis, through_dequantize=True):
    def build(g):
        # Large enough not to be folded, and of few values, so that the record stays small.
        scales = g.filter([256, 128], axis, dtype="INT8").quantization
        stored = g.constant(np.resize(np.arange(-120, 121, 7), (256, 128)), "INT8", scales)
        real = g.op("DEQUANTIZE", [stored], dtype="FLOAT32") if through_dequantize else stored
        return [g("FULLY_CONNECTED", ["f 2x128", real, None], "2x256")]

    return several(build)


def with_float16_constant(op_type):
    return one(op_type, ["f 2x4", "cd 2x4"])


def spectrum(g):
    """A complex tensor between two runs of float ops."""
    wave = g.op("RFFT2D", [g("TANH", ["f 2x1x16"]), g.ints([1, 16])], [2, 1, 9], dtype="COMPLEX64")
    return [g("ADD", [g.op("COMPLEX_ABS", [wave], dtype="FLOAT32"), "cf 9"])]


def after_complex(dtype):
    def build(g):
        return [g.op("CAST", [g.op("CAST", [g.data([2, 4])], dtype=dtype)], dtype="FLOAT32")]

    return several(build)


def cache(steps, axis):
    def build(g):
        part, start = [1, 4, 4, 2], [0] * 4
        part[axis], start[axis] = steps, 1
        return [g("DYNAMIC_UPDATE_SLICE", ["f 1x4x4x2", g.data(part), g.fed(start)])]

    return several(build)


def softmax_terms(clamped):
    def build(g):
        x = g.fed([[0.0, -1.0, -100.0, -500.0]], "FLOAT32")
        below = g("SUB", [x, g("REDUCE_MAX", [x, [1]], "1x1", keep_dims=True)])
        return [g("EXP", [g("MAXIMUM", [below, g.constant(-88)]) if clamped else below])]

    return several(build)


def masked_scores(mask):
    def build(g):
        scores = g("ADD", [g("TANH", ["f 2x4"]), g.constant([0, 0, mask, 0])])
        return [g("EXP", [g("MAXIMUM", [g("LOG_SOFTMAX", [scores]), g.constant(-20)])])]

    return several(build)


def to_bool(of_mask):
    def build(g):
        source = g.fed([[0, 1, 1, 0]]) if of_mask else g("NEG", ["f 2x4"])
        return [g("CAST", [source], None, "b")]

    return several(build)


def windowed(op, source, window, stride, padding=0, **options):
    """With SAME padding by default. `window` is that of a pool, or the weights."""
    shape = [int(size) for size in source[2:].split("x")]
    is_pool = "POOL" in op
    taps = window if is_pool else window[1:3]
    sizes = [-(-(n - padding * (k - 1)) // stride) for n, k in zip(shape[1:3], taps, strict=True)]
    channels = shape[3] if is_pool else window[0 if op == "CONV_2D" else 3]
    g = RandomGraph(0, {"q": "INT8", "u": "UINT8", "f": "FLOAT32"}[source[0]], scales=stepping)
    inputs = [g.operand(source)]
    if is_pool:
        options |= {"filter_height": window[0], "filter_width": window[1]}
    else:
        inputs.append(g.filter(window, 0 if op == "CONV_2D" else 3))
        inputs.append(g.bias(*inputs, channels))
    if op == "DEPTHWISE_CONV_2D":
        options["depth_multiplier"] = channels // shape[3]
    options |= {"stride_h": stride, "stride_w": stride, "padding": padding}
    return g.case(g.op(op, inputs, [1, *sizes, channels], **options))


def resized(op, source, height, width, **options):
    channels = source.rpartition("x")[2]
    return one(op, [source, [height, width]], f"1x{height}x{width}x{channels}", **options)


def pixels(dtype):
    g = RandomGraph(scales=lambda _: None)
    return g.case(g.op("CAST", [g.fed([[0, 1, 2, 100, 200, 255]], "UINT8")], dtype=dtype))


def halves(count):
    def build(g):
        parts = g.writing(
            "SPLIT", [g.ints(1), g.data([1, 8])], [g.typed([1, 4]) for _ in "ab"], num_splits=2
        )
        return [g("TANH", [part]) for part in parts[:count]]

    return several(build)


def best_classes(g):
    scores = g.fed([[0.1, 0.7, 0.3, -2, 1.5, 0, -1, 0.5]], "FLOAT32")
    results = [g.typed([1, 2]), g.typed([1, 2], "INT32")]
    return g.writing("TOPK_V2", [g("TANH", [scores]), g.ints(2)], results)[1:]


def composite(name, body, **attributes):
    def build(g):
        operands = [g.data([1, 4, 4, 8]), g.weights([8]), g.weights([8])]
        given = {"epsilon": 1e-3, "num_groups": 1, **attributes}
        return fused(g, f"composite:{name}", operands, g.like(operands[0]), given, body)

    return several(build)


def one_group(graph, x, scale, bias):
    centred = graph.op(
        "SUB", [x, graph.op("MEAN", [x, graph.ints([1, 2, 3])], [1] * 4, keep_dims=True)]
    )
    squares = graph.op("SQUARE", [centred])
    variance = graph.op("MEAN", [squares, graph.ints([1, 2, 3])], [1] * 4, keep_dims=True)
    factor = graph.op("RSQRT", [graph.op("ADD", [variance, graph.constant(1e-3)])])
    return graph.op("ADD", [graph.op("MUL", [graph.op("MUL", [centred, factor]), scale]), bias])


def with_idle_op(graph, x, scale, bias):
    graph.op("ATAN2", [x, x])
    return graph.op("ADD", [graph.op("MUL", [x, scale]), bias])


def pooled_rows(axes):
    def build(g):
        rows = g("TRANSPOSE", ["s 1x1x64x16", [0, 3, 1, 2]], "1x16x1x64")
        return [g("MEAN", [rows, axes], "1x16x1x1", keep_dims=True)]

    return several(build)


def shifted_state(has_masks):
    def build(g):
        joined = g("CONCATENATION", ["q 1x4x1x32", "q 1x1x1x32"], "1x5x1x32", axis=1)
        bounds = [0, 1, 0, 0], [0, 0, 0, 32] if has_masks else [1, 5, 1, 32], [1] * 4
        masks = {"begin_mask": 13, "end_mask": 15} if has_masks else {}
        return [g("STRIDED_SLICE", [joined, *bounds], "1x4x1x32", **masks)]

    return several(build)


def product(depth):
    g = RandomGraph(0, "INT8", scales=stepping)
    x, matrix = g.data([1, depth]), g.filter([16, depth], 0)
    return g.case(g.op("FULLY_CONNECTED", [x, matrix, g.bias(x, matrix, 16)], [1, 16]))


def slopes(dtype):
    g = RandomGraph(0, dtype)
    slope = g.constant([LIMITS[dtype][1]], dtype, spanning(dtype, 0, 1.5))
    return g.case(g.result("PRELU", [g.data([1, 9, 2, 64]), slope], [1, 9, 2, 64], span=(-3, 3)))


def with_unknown_shapes(is_known):
    def build(g):
        sums = [g.typed([2, 4]) if is_known else replace(g.typed([]), has_rank=False) for _ in "ab"]
        g.add("ADD_N", [g.data([2, 4]), g.data([2, 4])], sums[:1])
        g.add("TANH", sums[:1], sums[1:])
        return [g("ADD_N", [sums[1], sums[1]], "2x4")]

    return several(build)


def padded_for(reader, amounts):
    def build(g):
        shape = np.add((1, 6, 6, 6), np.sum(amounts, 1))
        x, options = g.op("PAD", [g.data([1, 6, 6, 6]), g.ints(amounts)], shape), {"padding": 1}
        if reader == "CONV_2D":
            inputs = [x, g.filter([shape[3], 3, 3, shape[3]]), g.weights(shape[3:])]
        else:
            inputs, options = [x], options | {"filter_height": 3, "filter_width": 3}
        return [g.op(reader, inputs, shape - (0, 2, 2, 0), **STRIDE_1, **options)]

    return several(build)


def power(exponent):
    def build(g):
        return [g("POW", [g("TANH", [g.fed([[0, 0.5, 1]], "FLOAT32")]), g.constant(exponent)])]

    return several(build)


def tokens(shape):
    g = RandomGraph(0, "INT8")
    x, matrix = g.data([1, 16, 24]), g.filter([48, 24], 0)
    inputs = [x, matrix, g.bias(x, matrix, 48)]
    rows = g.result("FULLY_CONNECTED", inputs, [1, 16, 48], span=(-5, 5), keep_num_dims=True)
    return g.case(g.reshape(rows, shape))


def norm_and_branch(is_norm_first):
    def build(g):
        def norm(x):
            return fused(
                g,
                "composite:odml.rms_norm",
                [x, g.weights([4])],
                g.like(x),
                {"epsilon": 1e-3},
                rms_norm,
            )

        repeat = partial(loop, g, "WHILE")
        first, second = (norm, repeat) if is_norm_first else (repeat, norm)
        return second(*first(g.data([1, 4])))

    return several(build)


def any_true(g):
    flags = np.zeros((4, 6, 1), bool)
    flags[1, 3] = flags[2, 5] = True
    return [g("REDUCE_ANY", [g.fed(flags, "BOOL"), [1, -1]], "4")]


def padded_mean(g):
    sums = g("ADD", ["f 1x6x6x3", "f 1x6x6x3"])
    padded = g("PAD", [sums, [[0, 0], [1, 1], [1, 1], [0, 0]]], "1x8x8x3")
    return [g("MEAN", [padded, [1, 2]], "1x3")]


def dilated_stem(g):
    x = g(
        "CONV_2D",
        ["f 1x16x16x3", "cf 8x3x3x3", "cf 8"],
        "1x16x16x8",
        dilation_h_factor=2,
        dilation_w_factor=2,
        **STRIDE_1,
    )
    return [g("CONV_2D", [x, "cf 8x1x1x8", "cf 8"], **STRIDE_1)]


def padded_twice(g):
    x = g("ADD", ["f 1x8x8x8", "f 1x8x8x8"])
    x = g("PAD", [x, [[0, 0], [2, 0], [0, 2], [0, 0]]], "1x10x10x8")
    return [g("DEPTHWISE_CONV_2D", [x, "cf 1x3x3x8", "cf 8"], depth_multiplier=1, **STRIDE_1)]


def widened_row(g):
    x = g("DIV", ["f 1x1x8x40", g.constant(np.linspace(1, 2, 40))], fused_activation_function=3)
    x = g("PAD", [x, [[0, 0]] * 3 + [[0, 4]]], "1x1x8x44")
    return [g("ADD", [x, "f 1x1x8x44"])]


def dilated_row(g):
    """As PyTorch's Conv1d with padding is converted."""
    x = g("PAD", [g("TANH", ["f 1x1x32x16"]), [[0, 0], [0, 0], [8, 8], [0, 0]]], "1x1x48x16")
    options = {"padding": 1, "dilation_w_factor": 8, **STRIDE_1}
    return [g("CONV_2D", [x, "cf 8x1x3x16", "cf 8"], "1x1x32x8", **options)]


def normalized_image(channels):
    operands = [f"f 1x8x8x{channels}", f"cf {channels}"]
    return several(lambda g: [g("MUL", [g("ADD", operands), g.constant(0.5)])])


def spread(extra):
    shape = [1, 4 + extra, 14 + extra, 2]
    operands = [shape, "cf 2x4x4x4", "f 1x1x6x4", "cf 2"]
    sizes = "x".join(map(str, shape))
    return one("TRANSPOSE_CONV", operands, sizes, padding=1, stride_h=2, stride_w=2)


def two_pads(g):
    x = g("ADD", ["f 6x1x1x8", "cf 8"])
    x = g("PADV2", [x, [[0, 0], [0, 0], [2, 0], [0, 0]], g.constant(1.5)], "6x1x3x8")
    x = g("PAD", [x, [[0, 0], [0, 0], [1, 0], [0, 0]]], "6x1x4x8")
    return [g("MUL", [x, "cf 1x2x4x8"], "6x2x4x8")]


def blockwise(g):
    scales = g.constant(g.rng.uniform(0.01, 0.03, (4, 2)), "FLOAT16")
    blocks = Quantization((), (), details=QuantizationDetails("blockwise", scales, None, 32))
    packed = g.constant(g.rng.integers(-127, 128, (4, 32)), "INT8", blocks)
    return replace(packed, dtype="INT4", shape=(4, 64))


def in_blocks(g):
    return [g("FULLY_CONNECTED", ["f 2x64", blockwise(g), None], "2x4", version=13)]


def table_in_blocks(g):
    return [g.op("EMBEDDING_LOOKUP", [g.fed([3, 0, 1]), blockwise(g)], [3, 64], dtype="FLOAT32")]


def elu_in_int16():
    """As the quantizer writes it."""
    g = RandomGraph(0, "INT16")
    terms = [g.data([1, 16, 96], "INT16") for _ in range(2)]
    x = g.result("ADD", terms, [1, 16, 96], span=(-4, 4), pot_scale_int16=False)
    real = g.op("DEQUANTIZE", [x], dtype="FLOAT32")
    powers = g.op("QUANTIZE", [g.op("EXP", [real])], like=x)
    below = g.op("SUB", [powers, g.constant(8192, "INT16", x.quantization)], pot_scale_int16=False)
    is_above = g.op("GREATER_EQUAL", [real, g.constant(0, "FLOAT32")], dtype="BOOL")
    return g.case(g.op("SELECT", [is_above, x, below], like=x))


def clamped(low, high, clamp="RELU6", is_fused=True):
    g = RandomGraph(0, "INT8", scales=lambda dtype: spanning(dtype, low, high))
    x, window = g.fed(np.resize(np.arange(-128, 128, 5), (1, 4, 4, 8)), "INT8"), [8, 1, 1, 8]
    window = g.filter(window, 0, largest=1)
    fused = {"fused_activation_function": Activation[clamp]} if is_fused else {}
    y = g.op("CONV_2D", [x, window, g.bias(x, window, 8)], stride_h=1, stride_w=1, **fused)
    return g.case(y if is_fused else g.op(clamp, [y]))


def clamped_layer():
    g = RandomGraph(0, "INT8", scales=lambda dtype: spanning(dtype, -4, 4))
    x, matrix = g.data([36, 16]), g.filter([16, 16], largest=0.5)
    inputs = [x, matrix, g.bias(x, matrix, 16)]
    return g.case(g.op("FULLY_CONNECTED", inputs, fused_activation_function=Activation.RELU6))


def scatter(letter):
    def build(g):
        data = g.operand(f"{letter} 2x2")
        return [g.op("SCATTER_ND", [g.ints([[1], [0]]), data, g.ints([3, 2])], [3, 2], like=data)]

    return several(build)


def running_total(g, shape=(2, 4)):
    """A variable that is read before the NPU's ops and written after them."""
    handle, start = g.tensor([], "RESOURCE"), g.tensor([], "RESOURCE")
    g.add("VAR_HANDLE", [], [start], shared_name="total")
    g.add("ASSIGN_VARIABLE", [start, g.constant(np.full(shape, 0.5))], [])
    g.callees.append(replace(g.subgraph(), name="init"))
    g.ops = []
    g.add("CALL_ONCE", [], [], init_subgraph_index=1)
    g.add("VAR_HANDLE", [], [handle], shared_name="total")
    before = g.op("READ_VARIABLE", [handle], shape, dtype="FLOAT32")
    total = g("TANH", [g("ADD", [before, g.data(shape)])])
    g.add("ASSIGN_VARIABLE", [handle, total], [])
    return [g("NEG", [total])]


def pooled_volume(body):
    def build(g):
        own = RandomGraph(prefix="body/")
        largest = own.op(body, [own.data([]), own.data([])])
        g.callees.append(replace(own.subgraph(largest), name="body"))
        options = dict.fromkeys(("window_dimensions", "window_strides"), (1, 2, 2, 2))
        options |= dict.fromkeys(("base_dilations", "window_dilations"), (1,) * 4)
        options |= {"padding": (0,) * 8, "body_subgraph_index": 1}
        inputs = [g("TANH", ["f 1x4x4x4"]), g.constant(-np.inf)]
        return [g.op("STABLEHLO_REDUCE_WINDOW", inputs, [1, 2, 2, 2], **options)]

    return several(build)


def pair(make, harmful, harmless):
    return make(harmful), make(harmless)


EXAMPLES = {
    "npu-unknown-tensor": pair(after_complex, "COMPLEX64", "FLOAT16"),
    "npu-constant-partition": pair(with_float16_constant, "ATAN2", "ADD"),
    "npu-stored-shape": pair(with_unknown_shapes, False, True),
    "npu-unread-result": pair(halves, 1, 2),
    "npu-inlined-result": (composite("other", with_idle_op), composite("other", layer_norm)),
    "npu-renumbered-subgraph": pair(norm_and_branch, True, False),
    "npu-compiled-body": pair(pooled_volume, "MAXIMUM", "STABLEHLO_MAXIMUM"),
    "npu-norm-axes": pair(partial(composite, "odml.group_norm"), one_group, layer_norm),
    "npu-partition-input": pair(
        lambda x: one("RESHAPE", [f"{x} 1x4x3x2x8", [24, 8]], "24x8"), "q", "u"
    ),
    "npu-channel-scales": pair(weights, 0, None),
    "npu-update-slice": (cache(1, 2), cache(1, 1)),
    "npu-exp-range": pair(softmax_terms, False, True),
    "npu-log-softmax": pair(masked_scores, -1000, -100),
    "npu-cast-to-bool": pair(to_bool, False, True),
    "npu-cast-bytes": pair(pixels, "FLOAT32", "INT32"),
    "npu-rank-5": pair(lambda s: one("CAST", [s], None, "f"), "b 1x4x3x3x2", "b 4x3x3x2"),
    "npu-broadcast-rank-5": (
        one("BROADCAST_TO", ["f 1x2x1x4x4", [1, 2, 3, 4, 4]], "1x2x3x4x4"),
        one("BROADCAST_TO", ["f 2x1x4x4", [2, 3, 4, 4]], "2x3x4x4"),
    ),
    "npu-broadcast-select": pair(
        lambda x: one("SELECT_V2", ["b 5x4", f"q {x}", "q 5x4"], "5x4", "q"), "1x4", "5x4"
    ),
    "npu-cumsum-options": pair(lambda r: one("CUMSUM", ["f 5x5", 1], reverse=r), True, False),
    "npu-reduced-axes": pair(lambda axes: one("SUM", ["f 2x4x3", axes], "4"), [2, 0], [0, 2]),
    "npu-gather-rows": pair(lambda s: one("GATHER_ND", [s, [[0], [0]]], "2x4"), "f 1x4", "f 2x4"),
    "npu-both-transposed": (
        one("BATCH_MATMUL", ["f 9x6x8", "cf 9x5x6"], "9x8x5", adj_x=True, adj_y=True),
        one("BATCH_MATMUL", ["f 9x8x6", "cf 9x5x6"], "9x8x5", adj_y=True),
    ),
    "npu-shift-and-scale": pair(normalized_image, 3, 32),
    "npu-scatter-zero": pair(scatter, "q", "f"),
    "npu-padded-channels": (
        one("PAD", ["q 1x48", [[0, 5], [0, 2]]], "6x50"),
        one("PAD", ["q 1x48", [[0, 5], [1, 1]]], "6x50"),
    ),
    "npu-power-of-zero": pair(power, 2, 3),
    "npu-reshaped-rows": pair(tokens, (1, 4, 4, 48), (1, 16, 4, 12)),
    "npu-masked-slice": pair(shifted_state, True, False),
    "npu-single-product": pair(product, 1, 2),
    "npu-int16-slopes": pair(slopes, "INT16", "INT8"),
    "npu-average-pool": pair(
        lambda padding: windowed("AVERAGE_POOL_2D", "f 1x16x16x11", (3, 3), 1, padding), 0, 1
    ),
    "npu-merged-padding": pair(
        lambda n: padded_for("CONV_2D", [[0, 0], [n, n], [n, n], [0, 0]]), 3, 2
    ),
    "npu-max-pool": pair(lambda n: windowed("MAX_POOL_2D", "f 1x14x14x64", (n, n), 2), 7, 3),
    "npu-pool-remainder": pair(
        lambda n: windowed("MAX_POOL_2D", f"q 1x{n}x{n}x8", (8, 8), 8, 1), 34, 32
    ),
    "npu-narrow-convolution": pair(
        lambda n: windowed("CONV_2D", "f 1x16x10x1", (4, n, 4, 1), 2), 10, 8
    ),
    "npu-padded-row": pair(lambda n: windowed("CONV_2D", "f 1x1x32x8", (8, 1, n, 8), 1), 11, 9),
    "npu-depth-multiplier": pair(
        lambda stride: windowed("DEPTHWISE_CONV_2D", "q 1x7x7x16", (1, 3, 3, 64), stride, 1), 3, 2
    ),
    "npu-strided-depthwise": pair(
        lambda n: windowed("DEPTHWISE_CONV_2D", f"q 1x8x8x{n}", (1, 2, 2, n), 2), 4, 8
    ),
    "npu-long-depthwise": pair(
        lambda n: windowed("DEPTHWISE_CONV_2D", "f 1x1x64x8", (1, 1, n, 8), 1, dilation_w_factor=2),
        *(9, 7),
    ),
    "npu-output-padding": pair(spread, 1, 0),
    "npu-nearest-tie": pair(
        lambda n: resized(
            "RESIZE_NEAREST_NEIGHBOR", "q 1x49x10x3", 2 * 49 - n, 2 * 10 - n, align_corners=True
        ),
        *(1, 0),
    ),
    "npu-resized-column": pair(
        lambda n: resized("RESIZE_BILINEAR", f"f 1x49x{n}x64", 196, 4 * n), 1, 2
    ),
    "npu-lost-clamp": (clamped(-4, 4), clamped(-4, 8)),
    "npu-constant-bound": pair(lambda c: one("MAXIMUM", ["q 2x4", c]), "cq 2x4", "cq 4"),
    "npu-int16": pair(
        lambda t: one("DYNAMIC_UPDATE_SLICE", [f"{t} 2x4x2x2", f"{t} 2x1x2x2", [0, 1, 0, 0]]),
        "s",
        "q",
    ),
}

VARIANTS = {
    "a clamp in a dense layer": clamped_layer(),
    "a clamp from above": clamped(0, 10),
    "a clamp from below": clamped(-4, 0.8, "RELU_N1_TO_1"),
    "a clamp of its own": clamped(-4, 4, is_fused=False),
    "a clamp of its own from above": clamped(0, 10, is_fused=False),
    "added channels": padded_for("MAX_POOL_2D", [[0, 0], [0, 0], [0, 0], [0, 4]]),
    "a root of zero": power(0.5),
    "the mean of a padded map": several(padded_mean),
    "an idle axis of flags": several(any_true),
    "the maximum of one value": one("REDUCE_MAX", ["q 1x1x128x8", [0, 1]], "128x8"),
    "two pads": several(two_pads),
    "a remainder at rank 5": one("FLOOR_MOD", ["i 2x2x2x2x3", [3, 5, 7]]),
    "an op that nothing reads": several(lambda g: [g("TANH", ["f 2x4"]), g("ABS", ["f 2x4"])][:1]),
    "65 classes": one("LOG_SOFTMAX", ["f 4x65"]),
    "an idle axis in INT16": pooled_rows([2, 3]),
    "repeated edges": one(
        "GATHER_ND", ["f 12x12x16", [[n] for n in (0, 0, *range(12), 11)]], "15x12x16"
    ),
    "a long row": windowed("CONV_2D", "f 1x40x64x1", (8, 1, 9, 1), 1),
    "a signal of three channels": windowed("CONV_2D", "f 1x1x64x3", (16, 1, 9, 3), 1, padding=1),
    "173 taps": windowed("DEPTHWISE_CONV_2D", "f 1x1x100x64", (1, 1, 173, 64), 1),
    "padding twice": several(padded_twice),
    "a row with added channels": several(widened_row),
    "a dilated row": several(dilated_row),
    "a long filter": windowed("CONV_2D", "f 1x1x64x1", (16, 1, 33, 1), 1),
    "a long depthwise window": windowed("DEPTHWISE_CONV_2D", "f 1x16x16x64", (1, 9, 9, 64), 2),
    "overlapping averages": windowed("AVERAGE_POOL_2D", "f 1x384x7x1", (5, 5), 1, padding=1),
    "weights in blocks": several(in_blocks),
    "a table in blocks": several(table_in_blocks),
    "unread values": several(best_classes),
    "an ELU in INT16": elu_in_int16(),
}
"""Further graphs that go wrong, each for the same reason as some example."""

REFUSED = {
    "dynamic-range weights": weights(0, through_dequantize=False),
    "several steps of a cache": cache(2, 1),
    "FLOOR_DIV of integers": one("FLOOR_DIV", ["i 4x8", "ci 4x8"]),
    "a quantized table": several(
        lambda g: [
            g.result("EMBEDDING_LOOKUP", [g.fed([3, 0]), g.filter([5, 4], 0, dtype="INT8")], [2, 4])
        ]
    ),
}
"""Each has an op that only the NPU's own rules bring there."""

WITHOUT_RULE = {
    *("npu-unknown-tensor", "npu-constant-partition", "npu-scatter-zero", "npu-single-product"),
    *("npu-constant-bound", "npu-int16-slopes", "npu-int16", "npu-resized-column"),
    *("npu-output-padding", "an op that nothing reads", "an ELU in INT16", "173 taps"),
}
HARMFUL = {kind: harmful for kind, (harmful, _) in EXAMPLES.items()} | VARIANTS
CURABLE = {name: case for name, case in HARMFUL.items() if name not in WITHOUT_RULE}
del CURABLE["npu-compiled-body"]
CURABLE |= REFUSED | {"a dilated first layer": several(dilated_stem)}
CURABLE["negative flags"] = several(lambda g: [g("CAST", [g.fed([[0, 1, -1, -7]])], None, "b")])


def with_a_layer(case):
    """So that something is left for the NPU."""
    (graph,), g = case.model.subgraphs, RandomGraph(prefix="layer/")
    more = g.case(g("FULLY_CONNECTED", ["f 2x8", "cf 4x8", None], "2x4"))
    (added,) = more.model.subgraphs
    ends = (graph.inputs + added.inputs), (graph.outputs + added.outputs)
    whole = Subgraph("main", *ends, graph.ops + added.ops)
    return Case("", Model((whole,)), case.inputs | more.inputs)


SHIELDED = {name: with_a_layer(HARMFUL[name]) for name in sorted(WITHOUT_RULE)}
SHIELDED |= {"a spectrum": several(spectrum)}
SHIELDED |= {"a variable": several(running_total), "a window": HARMFUL["npu-compiled-body"]}
"""No rule mends these, so some of their ops must stay on the CPU."""
