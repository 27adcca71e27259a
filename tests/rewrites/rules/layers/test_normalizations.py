"""Softmaxes, normalizations and L2 pooling, from ops that the GPU has."""

from tests.graphs.parts import (
    any_activation,
    any_image,
)
from tests.rewrites.cases import (
    IMAGE,
    MATRIX,
    declines_ops,
    fires,
)


@fires("softmax-at-rank-2")
def test_softmax_of_vector(g):
    return g.op("SOFTMAX", [g.data([g.pick(-1, 5, 9)])], beta=1.0)


def any_rows(g):
    return g.data([*g.pick([], [-1]), *g.shape(1, 3)])


@fires("scale-before-softmax")
def test_softmax_with_beta(g):
    return g.op("SOFTMAX", [any_rows(g)], beta=g.pick(0.125, 3.0))


@fires("expand-log-softmax")
def test_log_softmax(g):
    source = any_rows(g)
    # Far enough apart that a SOFTMAX underflows.
    spread = g.op("MUL", [source, g.constant(g.pick(1, 200))])
    return g.op("LOG_SOFTMAX", [spread])


@fires("expand-l2-normalization")
def test_l2_normalization(g):
    scaled = g.op("MUL", [any_rows(g), g.constant(g.pick(1, 1e-7))])
    return g.op("L2_NORMALIZATION", [scaled])


@fires("expand-l2-pool")
def test_l2_pool(g):
    source = any_image(g, 3)
    batch, height, width, _ = source.shape_signature or source.shape
    window = {"filter_height": g.number(1, 3), "filter_width": 2, "stride_h": 2, "stride_w": 1}
    shape = [batch, (height + 1) // 2, width, 3]
    return g.op("L2_POOL_2D", [source], shape, **window, **any_activation(g))


@fires("expand-response-normalization")
def test_response_normalization(g):
    options = {"radius": g.number(0, 5), "bias": g.pick(1.0, 2.0), "alpha": 0.5}
    source = any_image(g, g.number(2, 9))
    return g.op("LOCAL_RESPONSE_NORMALIZATION", [source], beta=g.pick(0.5, 0.75), **options)


test_the_rule_declines = declines_ops(
    ("softmax-at-rank-2", "rank is 2", "SOFTMAX", [MATRIX], MATRIX, {"beta": 1.0}),
    ("scale-before-softmax", "beta is -1", "SOFTMAX", [MATRIX], MATRIX, {"beta": -1.0}),
    ("expand-log-softmax", "not FLOAT32", "LOG_SOFTMAX", [("INT8", 2)], [2], {}),
    ("expand-l2-normalization", "not FLOAT32", "L2_NORMALIZATION", [("INT8", 2)], [2], {}),
    ("expand-l2-pool", "TANH", "L2_POOL_2D", [IMAGE], IMAGE, {"fused_activation_function": 4}),
    ("expand-response-normalization", "positive", "LOCAL_RESPONSE_NORMALIZATION",
     [IMAGE], IMAGE, {}),
)  # fmt: skip
