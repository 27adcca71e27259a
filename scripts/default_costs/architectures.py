"""The networks of the published rows, rebuilt from their papers' layer tables."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tflite_tac.calibration.network import Network, Window
from tflite_tac.graph import Model, Tensor
from tflite_tac.graph.tensor import NUMPY_TYPES

Layer = tuple[int, Window]
Stage = tuple[int, int, int, int, int]
"""Expansion, channels, blocks, first stride and window."""

_CLASSES = 1001
V2_STAGES: list[Stage] = [
    *((1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 32, 3, 2, 3), (6, 64, 4, 2, 3)),
    *((6, 96, 3, 1, 3), (6, 160, 3, 2, 3), (6, 320, 1, 1, 3)),
]
_MNAS_STAGES: list[Stage] = [
    *((1, 16, 1, 1, 3), (3, 24, 3, 2, 3), (3, 40, 3, 2, 5), (6, 80, 3, 2, 5)),
    *((6, 96, 2, 1, 3), (6, 192, 4, 2, 5), (6, 320, 1, 1, 3)),
]
_WIDE, _TALL = (1, 7), (7, 1)


class Sketch(Network):
    """Only to be priced. Its weights are zeros that the system never has to allocate."""

    def weights(self, x: Tensor, shape: Sequence[int], axis: int) -> tuple[Tensor, Tensor]:
        data = np.zeros(shape, NUMPY_TYPES[x.dtype]).data.cast("B")
        weights = Tensor("", x.dtype, tuple(shape), quantization=x.quantization, data=data)
        return weights, self.constant([0] * shape[axis], "INT32" if x.quantization else "FLOAT32")

    def chain(self, x: Tensor, *layers: Layer) -> Tensor:
        for channels, window in layers:
            x = self.conv(x, channels, window)
        return x

    def shrink(self, x: Tensor, channels: int | None = None) -> Tensor:
        """Halve a map without padding: by a convolution, or without `channels` by pooling."""
        if channels is None:
            return self.pool(x, "MAX", 3, 2, valid=True)
        return self.conv(x, channels, 3, 2, valid=True)

    def pooled(self, x: Tensor, channels: int) -> Tensor:
        return self.conv(self.pool(x, "AVERAGE", 3, 1), channels)

    def forked(self, x: Tensor, channels: int) -> list[Tensor]:
        return [self.conv(x, channels, (1, 3)), self.conv(x, channels, (3, 1))]

    def squeeze(self, x: Tensor) -> Tensor:
        return self.pool(x, "AVERAGE", x.shape[1], 1, valid=True)

    def classify(self, x: Tensor) -> Tensor:
        logits = self.conv(self.squeeze(x), _CLASSES)
        return self.squash("SOFTMAX", self.reshape(logits, 1, _CLASSES))


def build(name: str, size: int, precision: str) -> Model:
    net = Sketch(precision)
    x = net.source(1, size, 384) if name == "MobileBERT" else net.source(1, size, size, 3)
    outputs = _NETWORKS[name](net, x)
    return net.model(*outputs) if isinstance(outputs, list) else net.model(outputs)


def _v1_maps(net: Sketch, x: Tensor, width: float) -> list[Tensor]:
    maps = [net.conv(x, int(32 * width), 3, 2)]
    for at, channels in enumerate((64, 128, 128, 256, 256, *[512] * 6, 1024, 1024)):
        stride = 2 if at in (1, 3, 5, 11) else 1
        maps.append(net.conv(net.depthwise(maps[-1], 3, stride), int(channels * width)))
    return maps


def _mobilenet_v1(net: Sketch, x: Tensor, width: float) -> Tensor:
    return net.classify(_v1_maps(net, x, width)[-1])


def _ssd(net: Sketch, x: Tensor) -> list[Tensor]:
    """Without the final non-max suppression."""
    maps = _v1_maps(net, x, 1.0)[11::2]
    for channels in (512, 256, 256, 128):
        maps.append(net.conv(net.conv(maps[-1], channels // 2), channels, 3, 2))
    heads = []
    for values in (4, 91):
        found = [net.conv(m, values * (6 if at else 3)) for at, m in enumerate(maps)]
        heads.append(net.concat(*(net.reshape(each, 1, each.elements) for each in found)))
    return [heads[0], net.squash("LOGISTIC", heads[1])]


def _inverted(net: Sketch, x: Tensor, stages: Sequence[Stage]) -> Tensor:
    for expansion, channels, blocks, stride, window in stages:
        for block in range(blocks):
            y = net.conv(x, expansion * x.shape[3]) if expansion > 1 else x
            y = net.conv(net.depthwise(y, window, 1 if block else stride), channels)
            x = net.op("ADD", [x, y]) if block else y
    return x


def _inverted_classifier(net: Sketch, x: Tensor, stages: Sequence[Stage]) -> Tensor:
    return net.classify(net.conv(_inverted(net, net.conv(x, 32, 3, 2), stages), 1280))


def _deeplab(net: Sketch, x: Tensor) -> Tensor:
    """On MobileNet v2 at half width, which gives the file's 2.7 MB. Output stride 8 is assumed."""
    stages = [
        (expansion, -(-channels // 16) * 8, blocks, stride if at < 3 else 1, window)
        for at, (expansion, channels, blocks, stride, window) in enumerate(V2_STAGES)
    ]
    y = _inverted(net, net.conv(x, 16, 3, 2), stages)
    y = net.concat(net.resize(net.conv(net.squeeze(y), 256), y.shape[1]), net.conv(y, 256))
    return net.resize(net.chain(y, (256, 1), (21, 1)), x.shape[1])


def _squeezenet(net: Sketch, x: Tensor) -> Tensor:
    """Version 1.0."""
    x = net.conv(x, 96, 7, 2)
    for at, channels in enumerate((16, 16, 32, 32, 48, 48, 64, 64)):
        x = net.conv(net.shrink(x) if at in (0, 3, 7) else x, channels)
        x = net.concat(net.conv(x, 4 * channels), net.conv(x, 4 * channels, 3))
    return net.squash("SOFTMAX", net.reshape(net.squeeze(net.conv(x, _CLASSES)), 1, _CLASSES))


def _inception_stem(net: Sketch, x: Tensor) -> Tensor:
    return net.conv(net.conv(net.shrink(x, 32), 32, 3, valid=True), 64, 3)


def _v3_stem(net: Sketch, x: Tensor) -> Tensor:
    x = net.conv(net.shrink(_inception_stem(net, x)), 80)
    return net.shrink(net.conv(x, 192, 3, valid=True))


def _mixed_35(net: Sketch, x: Tensor, first: int, second: Sequence[Layer], pooled: int) -> Tensor:
    third = net.chain(x, (64, 1), (96, 3), (96, 3))
    return net.concat(net.conv(x, first), net.chain(x, *second), third, net.pooled(x, pooled))


def _reduce_35(net: Sketch, x: Tensor, widths: tuple[int, int, int]) -> Tensor:
    deep = net.shrink(net.chain(x, (widths[0], 1), (widths[1], 3)), widths[2])
    return net.concat(net.shrink(x, 384), deep, net.shrink(x))


def _inception_v3(net: Sketch, x: Tensor) -> Tensor:
    return net.classify(inception_v3_maps(net, x))


def inception_v3_maps(net: Sketch, x: Tensor) -> Tensor:
    x = _v3_stem(net, x)
    for pooled in (32, 64, 64):
        x = _mixed_35(net, x, 64, [(48, 1), (64, 5)], pooled)
    x = _reduce_35(net, x, (64, 96, 96))
    for c in (128, 160, 160, 192):
        short = net.chain(x, (c, 1), (c, _WIDE), (192, _TALL))
        long = net.chain(x, (c, 1), (c, _TALL), (c, _WIDE), (c, _TALL), (192, _WIDE))
        x = net.concat(net.conv(x, 192), short, long, net.pooled(x, 192))
    deep = net.shrink(net.chain(x, (192, 1), (192, _WIDE), (192, _TALL)), 192)
    x = net.concat(net.shrink(net.conv(x, 192), 320), deep, net.shrink(x))
    for _ in range(2):
        short = net.concat(*net.forked(net.conv(x, 384), 384))
        long = net.concat(*net.forked(net.chain(x, (448, 1), (384, 3)), 384))
        x = net.concat(net.conv(x, 320), short, long, net.pooled(x, 192))
    return x


def _inception_v4(net: Sketch, x: Tensor) -> Tensor:
    x = _inception_stem(net, x)
    x = net.concat(net.shrink(x), net.shrink(x, 96))
    branches = (net.conv(x, 64), net.chain(x, (64, 1), (64, _WIDE), (64, _TALL)))
    x = net.concat(*(net.conv(branch, 96, 3, valid=True) for branch in branches))
    x = net.concat(net.shrink(x, 192), net.shrink(x))
    for _ in range(4):
        x = _mixed_35(net, x, 96, [(64, 1), (96, 3)], 96)
    x = _reduce_35(net, x, (192, 224, 256))
    for _ in range(7):
        short = net.chain(x, (192, 1), (224, _WIDE), (256, _TALL))
        long = net.chain(x, (192, 1), (192, _TALL), (224, _WIDE), (224, _TALL), (256, _WIDE))
        x = net.concat(net.conv(x, 384), short, long, net.pooled(x, 128))
    deep = net.shrink(net.chain(x, (256, 1), (256, _WIDE), (320, _TALL)), 320)
    x = net.concat(net.shrink(net.conv(x, 192), 192), deep, net.shrink(x))
    for _ in range(3):
        short = net.concat(*net.forked(net.conv(x, 384), 256))
        long = net.concat(*net.forked(net.chain(x, (384, 1), (448, (3, 1)), (512, (1, 3))), 256))
        x = net.concat(net.conv(x, 256), short, long, net.pooled(x, 256))
    return net.classify(x)


def _residuals(net: Sketch, x: Tensor, blocks: int, *branches: Sequence[Layer]) -> Tensor:
    """The converter folds each block's scale factor into the convolution before it."""
    for _ in range(blocks):
        mixed = net.concat(*(net.chain(x, *branch) for branch in branches))
        x = net.op("ADD", [x, net.conv(mixed, x.shape[3])])
    return x


def _inception_resnet_v2(net: Sketch, x: Tensor) -> Tensor:
    x = _mixed_35(net, _v3_stem(net, x), 96, [(48, 1), (64, 5)], 64)
    x = _residuals(net, x, 10, [(32, 1)], [(32, 1), (32, 3)], [(32, 1), (48, 3), (64, 3)])
    x = _reduce_35(net, x, (256, 256, 384))
    x = _residuals(net, x, 20, [(192, 1)], [(128, 1), (160, _WIDE), (192, _TALL)])
    shallow = [net.shrink(net.conv(x, 256), channels) for channels in (384, 288)]
    x = net.concat(*shallow, net.shrink(net.chain(x, (256, 1), (288, 3)), 320), net.shrink(x))
    x = _residuals(net, x, 10, [(192, 1)], [(192, 1), (224, (1, 3)), (256, (3, 1))])
    return net.classify(net.conv(x, 1536))


def _mobilebert(net: Sketch, x: Tensor) -> Tensor:
    """From the embeddings on. Its normalisation is a scale and a shift."""

    def norm(y: Tensor) -> Tensor:
        return net.per_channel("ADD", net.per_channel("MUL", y))

    def heads(y: Tensor, *order: int) -> Tensor:
        return net.transpose(net.reshape(net.dense(y, 128), 1, tokens, 4, 32), *order)

    tokens = x.shape[1]
    x = norm(net.dense(x, 512))
    for _ in range(24):
        y, shared = norm(net.dense(x, 128)), norm(net.dense(x, 128))
        scores = net.matmul(heads(shared, 0, 2, 1, 3), heads(shared, 0, 2, 3, 1))
        mixed = net.matmul(net.squash("SOFTMAX", norm(scores)), heads(x, 0, 2, 1, 3))
        mixed = net.reshape(net.transpose(mixed, 0, 2, 1, 3), 1, tokens, 128)
        y = norm(net.op("ADD", [y, net.dense(mixed, 128)]))
        for _ in range(4):
            y = norm(net.op("ADD", [y, net.dense(net.dense(y, 512), 128)]))
        x = norm(net.op("ADD", [x, net.dense(y, 512)]))
    return net.dense(x, 2)


_NETWORKS: dict[str, Callable[[Sketch, Tensor], Tensor | list[Tensor]]] = {
    **{f"MobileNet v1 {width}": partial(_mobilenet_v1, width=width) for width in (0.25, 0.5, 1.0)},
    "MobileNet v2 1.0": partial(_inverted_classifier, stages=V2_STAGES),
    "MnasNet 1.0": partial(_inverted_classifier, stages=_MNAS_STAGES),
    "SqueezeNet": _squeezenet,
    "Inception v3": _inception_v3,
    "Inception v4": _inception_v4,
    "Inception-ResNet v2": _inception_resnet_v2,
    "DeepLab v3": _deeplab,
    "SSD MobileNet v1": _ssd,
    "MobileBERT": _mobilebert,
}
