"""Windowed ops for Qualcomm's NPU. tests/hardware/litert/qualcomm shows that it takes them."""

from tests.rewrites.cases import IMAGE, declines, declines_ops, fires


def windows(g, source, window, gap=1):
    """The height and the width that a drawn stride and padding give, and the options for those."""
    strides, padding = (g.pick(2, 3), g.pick(1, 2, 4)), g.pick(0, 1)
    axes = zip(source.shape[1:3], window, strides, strict=True)
    sizes = [-(-(size - padding * (taps - 1) * gap) // step) for size, taps, step in axes]
    return sizes, {"stride_h": strides[0], "stride_w": strides[1], "padding": padding}


def pool(g, op, dtype):
    source = g.data([1, g.number(7, 12), g.number(7, 12), 3], dtype)
    window = g.number(1, 4), g.number(2, 7)
    sizes, options = windows(g, source, window)
    options |= {"filter_height": window[0], "filter_width": window[1]}
    return g.op(op, [source], [1, *sizes, 3], fused_activation_function=g.pick(0, 1), **options)


@fires("pool-to-depthwise", gpu=False)
def test_an_average(g):
    return pool(g, "AVERAGE_POOL_2D", "FLOAT32")


@fires("stride-by-slice", gpu=False, tolerance=0)
def test_a_strided_maximum(g):
    return pool(g, "MAX_POOL_2D", g.pick("FLOAT32", "INT8"))


@fires("stride-by-slice", gpu=False)
def test_a_strided_depthwise_convolution(g):
    g.dtype, gap = g.pick("FLOAT32", "INT8"), g.pick(1, 2)
    source = g.data([1, g.number(9, 14), g.number(9, 14), 2])
    weights = g.filter([1, g.number(1, 4), g.number(2, 5), 2], 3)
    sizes, options = windows(g, source, weights.shape[1:3], gap)
    options |= {"dilation_h_factor": gap, "dilation_w_factor": gap, "depth_multiplier": 1}
    inputs = [source, weights, g.bias(source, weights, 2)]
    return g.op("DEPTHWISE_CONV_2D", inputs, [1, *sizes, 2], version=3, **options)


@fires("dilate-weights", gpu=False)
def test_a_long_dilated_window(g):
    source, weights = g.data([1, g.number(9, 14), 24, 2]), g.filter([1, g.number(1, 3), 9, 2], 3)
    sizes, options = windows(g, source, weights.shape[1:3], 2)
    options |= {"dilation_h_factor": 2, "dilation_w_factor": 2, "depth_multiplier": 1}
    inputs = [source, weights, g.weights([2])]
    return g.op("DEPTHWISE_CONV_2D", inputs, [1, *sizes, 2], version=2, **options)


@fires("pad-input-channels", gpu=False)
def test_a_large_window_on_few_channels(g):
    channels = g.number(1, 4)
    inputs = [g.data([1, 12, 6, channels]), g.filter([2, 10, 3, channels]), g.weights([2])]
    return g.op("CONV_2D", inputs, [1, 6, 3, 2], stride_h=2, stride_w=2)


@fires("crop-before-pool", gpu=False, tolerance=0)
def test_a_pool_that_leaves_pixels_over(g):
    source = g.data([1, g.number(8, 11), g.number(9, 11), 3], g.pick("FLOAT32", "INT8"))
    options = dict.fromkeys(("filter_height", "filter_width", "stride_h", "stride_w"), 4)
    pool = g.pick("AVERAGE_POOL_2D", "MAX_POOL_2D")
    return g.op(pool, [source], [1, 2, 2, 3], padding=1, **options)


@fires("pad-beforehand", gpu=False)
def test_a_long_window_on_a_short_row(g):
    inputs = [g.data([1, 1, 16, 3]), g.filter([2, 1, g.number(4, 9), 3]), g.weights([2])]
    options = {"stride_h": 1, "stride_w": 1, "dilation_w_factor": g.pick(1, 3)}
    return g.op("CONV_2D", inputs, [1, 1, 16, 2], **options)


@fires("nearest-to-gather", gpu=False, tolerance=0)
def test_sizes_at_which_pixels_tie(g):
    mode, *sizes = g.pick(
        ("align_corners", 49, 97, 64, 23),
        ("align_corners", 5, 9, 13, 25),
        ("half_pixel_centers", 50, 99, 64, 41),
        ("half_pixel_centers", 6, 9, 10, 15),
    )
    inputs = [g.data([1, *sizes[::2], 1], g.pick("FLOAT32", "INT8")), g.ints(sizes[1::2])]
    return g.op("RESIZE_NEAREST_NEIGHBOR", inputs, [1, *sizes[1::2], 1], version=3, **{mode: True})


@declines("pad-input-channels", "channels enough")
def test_eight_channels_need_no_padding(g):
    inputs = [g.data([1, 4, 4, 8]), g.filter([2, 1, 1, 8]), g.weights([2])]
    return g.op("CONV_2D", inputs, [1, 4, 4, 2], stride_h=1, stride_w=1)


@declines("nearest-to-gather", "another scale")
def test_a_resize_that_changes_the_scale(g):
    inputs = [g.data(IMAGE, "INT8", -1, 1), g.ints([7, 7])]
    return g.result("RESIZE_NEAREST_NEIGHBOR", inputs, [1, 7, 7, 2], "INT8", span=(-2, 2))


test_declines = declines_ops(
    ("pool-to-depthwise", "not FLOAT32", "AVERAGE_POOL_2D", [("INT8", *IMAGE)], IMAGE, {}),
    ("pad-beforehand", "does not pad", "CONV_2D", [IMAGE], IMAGE, {"padding": 1}),
    ("crop-before-pool", "every pixel", "MAX_POOL_2D", [IMAGE], IMAGE, {"padding": 0}),
    ("dilate-weights", "no dilation", "DEPTHWISE_CONV_2D", [IMAGE, IMAGE], IMAGE, {}),
    ("stride-by-slice", "no stride", "MAX_POOL_2D", [IMAGE], IMAGE, {"stride_h": 1, "stride_w": 1}),
)
