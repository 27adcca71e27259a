"""The formulas that float16 gets wrong, as converters spell them, and harmless neighbours."""

from dataclasses import dataclass

import numpy as np

from tflite_tac.graph import Activation, Padding, Tensor
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.serde.new_model import model_bytes

TOKENS, IMAGE = (1, 6, 32), (1, 8, 8, 16)


class Formula(GraphBuilder):
    """`g.MUL(x, 2)` adds an elementwise op, and `g.over("MEAN", x, 2)` a reduction."""

    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def __getattr__(self, op_type):
        def elementwise(*operands, **options):
            inputs = [t if isinstance(t, Tensor) else self.constant(t) for t in operands]
            shape = np.broadcast_shapes(*(tensor.shape for tensor in inputs))
            dtype = options.pop("dtype", "FLOAT32")
            return self.op(op_type, inputs, shape, dtype=dtype, **options)

        return elementwise

    def over(self, op_type, x, *axes, keep=True):
        shape = np.zeros(x.shape).sum(axes, keepdims=keep).shape
        return self.op(op_type, [x, self.ints(axes)], shape, keep_dims=keep)

    def view(self, x, *shape):
        return self.op("RESHAPE", [x, self.ints(shape)], shape, new_shape=shape)

    def dense(self, x, size=1.0, **options):
        weights = self.rng.normal(0, size / np.sqrt(x.shape[-1]), (x.shape[-1],) * 2)
        inputs = [x, self.constant(weights), self.constant(np.zeros(x.shape[-1]))]
        return self.op("FULLY_CONNECTED", inputs, keep_num_dims=True, **options)

    def affine(self, *shape):
        return self.rng.uniform(0.5, 1.5, shape)

    def softmax(self, x):
        return self.SOFTMAX(x, beta=1.0)

    def flags(self):
        """An attention mask, as INT32."""
        return self.input((1, 6, 32), "INT32", "mask")


@dataclass(frozen=True)
class Example:
    build: object
    kind: str
    shape: tuple
    size: float
    """Inputs of this size go wrong, or for a harmless example would be expected to."""

    @property
    def model(self):
        g = Formula()
        return model_bytes(g.model(self.build(g, g.input(self.shape, name="x"))))

    def inputs(self, size=None):
        """One row of `x` is zero, and one row of `mask` masks everything."""
        g, rng = Formula(), np.random.default_rng(1)
        self.build(g, g.input(self.shape, name="x"))
        x = rng.uniform(-1, 1, self.shape) * (self.size if size is None else size)
        x[0, 0] = 0
        mask = np.tril(np.ones((1, 6, 32), np.int32), -1)
        return {t.name: {"x": x.astype("f4"), "mask": mask}[t.name] for t in g.inputs}


HARMFUL, HARMLESS, WIDE = {}, {}, {}


def example(kind, size=1.0, shape=TOKENS, table=HARMFUL):
    def declare(build):
        table[build.__name__] = Example(build, kind, shape, size)
        return build

    return declare


def harmless(size, shape=TOKENS):
    return example("", size, shape, HARMLESS)


def squares(size=1000, shape=TOKENS):
    return example("float16-squares", size, shape)


@squares()
def rms_norm(g, x):
    mean = g.over("MEAN", g.MUL(x, x), 2, keep=False)
    return g.MUL(x, g.RSQRT(g.view(g.ADD(mean, 1e-6), 1, 6, 1)))


@squares()
def layer_norm_of_pytorch(g, x):
    mean = g.over("MEAN", x, 0, 2, keep=False)
    variance = g.over("MEAN", g.SQUARED_DIFFERENCE(x, g.view(mean, 1, 6, 1)), 0, 2, keep=False)
    r = g.RSQRT(g.ADD(variance, 1e-12))
    return g.ADD(g.MUL(x, g.view(r, 1, 6, 1)), g.view(g.SUB(0, g.MUL(r, mean)), 1, 6, 1))


@squares(shape=IMAGE)
def instance_norm_of_keras(g, x):
    mean = g.over("MEAN", x, 1, 2)
    variance = g.over("MEAN", g.SQUARED_DIFFERENCE(x, mean), 1, 2)
    scale = g.MUL(g.RSQRT(g.ADD(variance, 1e-3)), g.affine(16))
    shift = g.SUB(g.affine(16), g.MUL(mean, scale))
    return g.ADD(g.MUL(x, scale), shift, fused_activation_function=Activation.RELU)


@squares()
def layer_norm_of_keras_3(g, x):
    mean = g.over("MEAN", x, 2)
    centred = g.SUB(x, mean)
    correction = g.SQUARE(g.over("MEAN", centred, 2))
    variance = g.SUB(g.over("MEAN", g.SQUARED_DIFFERENCE(x, mean), 2), correction)
    return g.MUL(centred, g.MUL(g.RSQRT(g.ADD(variance, 1e-3)), g.affine(32)))


@squares(shape=IMAGE)
def instance_norm_of_keras_3(g, x):
    centred = g.SUB(x, g.over("MEAN", x, 1, 2))
    correction = g.SQUARE(g.over("MEAN", centred, 1, 2))
    variance = g.SUB(g.over("MEAN", g.SQUARE(centred), 1, 2), correction)
    return g.MUL(centred, g.MUL(g.RSQRT(g.ADD(variance, 1e-3)), g.affine(16)))


@squares()
def layer_norm_of_flax(g, x):
    mean = g.DIV(g.over("SUM", x, 2), 32)
    variance = g.MAXIMUM(g.SUB(g.DIV(g.over("SUM", g.SQUARE(x), 2), 32), g.SQUARE(mean)), 0)
    return g.MUL(g.SUB(x, mean), g.MUL(g.RSQRT(g.ADD(variance, 1e-6)), g.affine(32)))


@squares(shape=IMAGE)
def group_norm_of_pytorch(g, x):
    groups = g.view(x, 1, 2, 4, 128)
    mean = g.over("MEAN", groups, 2, 3)
    variance = g.over("MEAN", g.POW(g.SUB(groups, mean), 2), 2, 3)
    scale = g.MUL(g.RSQRT(g.ADD(variance, 1e-5)), g.affine(1, 2, 4, 1))
    shift = g.ADD(g.MUL(g.MUL(mean, -1), scale), g.affine(1, 2, 4, 1))
    return g.ADD(g.MUL(x, g.view(scale, 1, 8, 1, 1)), g.view(shift, 1, 8, 1, 1))


@squares()
def divided_by_deviation(g, x):
    centred = g.SUB(x, g.over("MEAN", x, 2))
    return g.DIV(centred, g.ADD(g.SQRT(g.MUL(g.over("SUM", g.SQUARE(centred), 2), 1 / 31)), 1e-6))


@squares(1e-4)
def l2_norm_of_pytorch(g, x):
    size = g.ABS(x)
    return g.DIV(x, g.MAXIMUM(g.SQRT(g.over("SUM", g.MUL(size, size), 2)), 1e-12))


@squares(100)
def l2_norm_of_tensorflow(g, x):
    return g.MUL(x, g.RSQRT(g.MAXIMUM(g.over("SUM", g.SQUARE(x), 2), 1e-12)))


@squares()
def length(g, x):
    return g.SQRT(g.over("SUM", g.SQUARE(x), 2, keep=False))


@squares(300)
def variance(g, x):
    return g.over("MEAN", g.SQUARED_DIFFERENCE(x, g.over("MEAN", x, 2)), 2)


@squares(shape=IMAGE)
def l2_pool(g, x):
    window = {"filter_height": 2, "filter_width": 2, "stride_h": 2, "stride_w": 2}
    means = g.op("AVERAGE_POOL_2D", [g.SQUARE(x)], (1, 4, 4, 16), padding=Padding.VALID, **window)
    return g.SQRT(means)


@example("float16-sum", 4000, IMAGE)
def mean_as_sum(g, x):
    return g.MUL(g.over("SUM", g.ABS(x), 1, 2), 1 / 64)


@example("float16-sum", 4000, IMAGE)
def masked_mean(g, x):
    return g.DIV(g.over("SUM", g.ABS(x), 1, 2), g.over("SUM", g.ABS(g.SIGN(x)), 1, 2))


@example("float16-exp", 30)
def softplus(g, x):
    return g.LOG(g.ADD(g.EXP(x), 1))


@example("float16-exp", 30)
def sigmoid_written_out(g, x):
    power = g.EXP(x)
    return g.DIV(power, g.ADD(1, power))


@example("float16-exp", 14)
def softmax_written_out(g, x):
    power = g.EXP(x)
    return g.DIV(power, g.over("SUM", power, 2))


@example("float16-exp", 30)
def log_sum_exp(g, x):
    return g.LOG(g.over("SUM", g.EXP(x), 2, keep=False))


@example("float16-log", 30)
def log_of_sigmoid(g, x):
    return g.LOG(g.ADD(g.LOGISTIC(x), 1e-10))


@example("float16-log", 30)
def log_of_clipped_softmax(g, x):
    return g.LOG(g.MINIMUM(g.MAXIMUM(g.softmax(x), np.full(32, 1e-12)), 0.99))


@example("float16-sum", 8000)
def l1_norm(g, x):
    return g.DIV(x, g.MAXIMUM(g.over("SUM", g.ABS(x), 2), 1e-12))


@squares(1e-4)
def l2_norm_tiled(g, x):
    size = g.MAXIMUM(g.SQRT(g.over("SUM", g.SQUARE(x), 2)), 1e-12)
    return g.DIV(x, g.op("TILE", [size, g.ints([1, 1, 32])], TOKENS))


@example("float16-constant", 1e-3)
def twice_folded_weights(g, x):
    return g.MUL(g.MUL(g.dense(x, 100), 100), 100 * g.affine(32))


@example("float16-log")
def epsilon_before_log(g, x):
    return g.LOG(g.ADD(g.RELU(x), 1e-10))


@example("float16-epsilon")
def epsilon_before_division(g, x):
    return g.DIV(x, g.ADD(g.over("REDUCE_MAX", g.ABS(x), 2), 1e-9))


def selected(g, x, value):
    return g.ADD(x, g.SELECT_V2(g.CAST(g.flags(), dtype="BOOL"), 0, value))


def attention(g, x, **options):
    """Each row of `x` weighs the same positive values, almost evenly."""
    values = g.LOGISTIC(g.ADD(x, g.rng.normal(size=x.shape[2])))
    rows = x.shape[1]
    if not options.get("adj_y"):
        values = g.view(values, 1, x.shape[2], rows)
    return g.op("BATCH_MATMUL", [g.softmax(g.TANH(x)), values], (1, rows, rows), **options)


@example("float16-accumulation", shape=(1, 4, 10_007))
def long_attention(g, x):
    return attention(g, x)


@example("float16-accumulation", shape=(1, 20, 8192))
def long_attention_with_transposed_values(g, x):
    return attention(g, x, adj_y=True)


@harmless(1, (1, 4, 8192))
def long_attention_of_few_rows(g, x):
    return attention(g, x, adj_y=True)


@example("float16-mask")
def mask_selected(g, x):
    return g.softmax(selected(g, x, -3.4e38))


@example("float16-mask")
def mask_of_middling_size(g, x):
    return g.softmax(selected(g, g.MUL(x, 1e-3), -1e6))


@example("float16-mask")
def mask_multiplied(g, x):
    return g.softmax(g.ADD(x, g.MUL(g.SUB(1, g.CAST(g.flags())), -1e9)))


@example("float16-mask")
def mask_before_a_softmax_written_out(g, x):
    logits = selected(g, x, -1e30)
    power = g.EXP(g.SUB(logits, g.over("REDUCE_MAX", logits, 2)))
    return g.DIV(power, g.over("SUM", power, 2))


@example("infinite-mask")
def mask_of_infinity(g, x):
    return g.softmax(selected(g, x, -np.inf))


@example("float16-constant", 1e-3)
def huge_factor(g, x):
    return g.MUL(x, 1e6)


@example("float16-constant", 1000)
def huge_divisor(g, x):
    return g.DIV(x, 1e6)


@example("float16-constant", 1e-3)
def huge_weights(g, x):
    return g.dense(x, 1e6)


@example("float16-constant", 1e-3)
def folded_weights(g, x):
    return g.MUL(g.dense(x, 1000), 1000)


@harmless(1000)
def fused_layer_norm(g, x):
    centred = g.SUB(x, g.over("MEAN", x, 2))
    return g.MUL(centred, g.RSQRT(g.ADD(g.over("MEAN", g.MUL(centred, centred), 2), 1e-5)))


@harmless(1000)
def rms_norm_of_bounded_values(g, x):
    return rms_norm(g, g.TANH(x))


@harmless(100)
def gelu_by_tanh(g, x):
    return g.MUL(x, g.TANH(g.ADD(x, g.MUL(g.MUL(g.MUL(x, x), x), 0.04))))


@harmless(100)
def mish(g, x):
    return g.MUL(x, g.TANH(softplus(g, x)))


@harmless(100)
def swish_written_out(g, x):
    return g.DIV(x, g.ADD(1, g.EXP(g.NEG(x))))


@harmless(4000, IMAGE)
def mean_pool(g, x):
    return g.over("MEAN", g.ABS(x), 1, 2)


@harmless(1)
def causal_mask(g, x):
    return g.softmax(g.ADD(x, np.triu(np.full((1, 6, 32), -1e9), 1)))


@harmless(1)
def layer_scale(g, x):
    return g.ADD(x, g.MUL(g.dense(x), np.full(32, 1e-6)))


@harmless(1000)
def wide_clamp(g, x):
    return g.MINIMUM(g.MAXIMUM(x, -3e38), 3e38)


@example("float16-range", table=WIDE)
def hidden_layer(g, x):
    return g.dense(g.dense(x, 6e4, fused_activation_function=Activation.RELU), 1e-2)


@example("float16-range", table=WIDE)
def gated_hidden_layer(g, x):
    return g.dense(g.MUL(g.GELU(g.dense(x, 400)), g.dense(x, 400)), 1e-2)


@example("float16-range", table=WIDE)
def residual_stream(g, x):
    for norm in (rms_norm, layer_norm_of_pytorch, fused_layer_norm):
        x = g.ADD(x, g.dense(g.GELU(g.dense(norm(g, x), 4)), 3e4))
    return rms_norm(g, x)


@example("float16-range", shape=(1, 6, 256), table=WIDE)
def massive_activation(g, x):
    """As in Flan-T5: ordinary weights, which one direction of the input lines up with."""
    weights = g.constant(np.full((256, 256), 0.1))
    normalized = g.ABS(rms_norm(g, x))
    gate, up = (
        g.op("FULLY_CONNECTED", [normalized, weights, None], keep_num_dims=True) for _ in "ab"
    )
    inputs = [g.MUL(gate, up), g.constant(np.full((256, 256), 2)), None]
    return g.dense(g.op("FULLY_CONNECTED", inputs, keep_num_dims=True), 1e-2)
