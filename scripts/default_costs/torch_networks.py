"""The networks of the rows of 2026, rebuilt from torchvision's, timm's and their papers' tables."""

from collections.abc import Callable, Sequence
from functools import partial

from scripts.default_costs.architectures import V2_STAGES, inception_v3_maps
from scripts.default_costs.torch_sketch import TorchSketch
from tflite_tac.graph import Model, Tensor

Block = tuple[int, int, int, bool, int]
"""Window, hidden channels, channels, whether it has squeeze-and-excitation, and stride."""

_CLASSES, _SEGMENTS = 1000, 21
_V3_SMALL: list[Block] = [
    *((3, 16, 16, True, 2), (3, 72, 24, False, 2), (3, 88, 24, False, 1), (5, 96, 40, True, 2)),
    *((5, 240, 40, True, 1), (5, 240, 40, True, 1), (5, 120, 48, True, 1), (5, 144, 48, True, 1)),
    *((5, 288, 96, True, 2), (5, 576, 96, True, 1), (5, 576, 96, True, 1)),
]
_V3_LARGE: list[Block] = [
    *((3, 16, 16, False, 1), (3, 64, 24, False, 2), (3, 72, 24, False, 1), (5, 72, 40, True, 2)),
    *((5, 120, 40, True, 1), (5, 120, 40, True, 1), (3, 240, 80, False, 2), (3, 200, 80, False, 1)),
    *((3, 184, 80, False, 1), (3, 184, 80, False, 1), (3, 480, 112, True, 1)),
    *((3, 672, 112, True, 1), (5, 672, 160, True, 2), *[(5, 960, 160, True, 1)] * 2),
]
# Expansion, channels, blocks and first stride. The first three stages are fused.
_EFFICIENTNET_V2_S = [
    *((1, 24, 2, 1), (4, 48, 4, 2), (4, 64, 4, 2)),
    *((4, 128, 6, 2), (6, 160, 9, 1), (6, 256, 15, 2)),
]
# The widths of the four branches, or None where the map is halved.
_GOOGLENET = [
    *((64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64), None, (192, 96, 208, 16, 48, 64)),
    *((160, 112, 224, 24, 64, 64), (128, 128, 256, 24, 64, 64), (112, 144, 288, 32, 64, 64)),
    *((256, 160, 320, 32, 128, 128), None, (256, 160, 320, 32, 128, 128)),
    (384, 192, 384, 48, 128, 128),
]


def build(name: str, size: int, precision: str) -> Model:
    """`size` is an image's side, or a number of samples, frames or tokens."""
    net = TorchSketch(precision)
    return net.model(NETWORKS[name](net, size))


def _residual(net: TorchSketch, x: Tensor, y: Tensor) -> Tensor:
    return net.op("ADD", [x, y]) if x.shape == y.shape else y


def _mobilenet_v2(net: TorchSketch, side: int) -> Tensor:
    x = net.layer(net.image(side), 32, 3, 2)
    for expansion, channels, blocks, stride, window in V2_STAGES:
        for block in range(blocks):
            y = net.conv(x, expansion * x.shape[3]) if expansion > 1 else x
            y = net.spatial(y, window, 1 if block else stride)
            x = _residual(net, x, net.conv(y, channels))
    return net.dense(net.averaged(net.conv(x, 1280)), _CLASSES)


def _v3_maps(net: TorchSketch, side: int, blocks: Sequence[Block], relus: int) -> list[Tensor]:
    """The first `relus` blocks use RELU, and the others HARD_SWISH."""
    maps = [net.unary("HARD_SWISH", net.layer(net.image(side), 16, 3, 2))]
    for at, (window, hidden, channels, excites, stride) in enumerate(blocks):
        x, activation = maps[-1], "" if at < relus else "HARD_SWISH"
        y = x if hidden == x.shape[3] else net.unary(activation, net.conv(x, hidden))
        y = net.unary(activation, net.spatial(y, window, stride))
        if excites:
            gate = net.chain(net.mean(y, 1, 2), (-(-hidden // 32) * 8, 1), (hidden, 1))
            y = net.op("MUL", [y, net.with_table("MUL", gate, 1)])
        maps.append(_residual(net, x, net.conv(y, channels)))
    return [*maps, net.unary("HARD_SWISH", net.conv(maps[-1], 6 * maps[-1].shape[3]))]


def _mobilenet_v3(
    net: TorchSketch, side: int, blocks: Sequence[Block], relus: int, hidden: int
) -> Tensor:
    x = net.averaged(_v3_maps(net, side, blocks, relus)[-1])
    return net.dense(net.unary("HARD_SWISH", net.dense(x, hidden)), _CLASSES)


def _segments(net: TorchSketch, x: Tensor, side: int) -> Tensor:
    return net.transpose(net.resize(x, side), 0, 3, 1, 2)


def _lraspp(net: TorchSketch, side: int) -> Tensor:
    """Its last stage is dilated, in place of a stride."""
    maps = _v3_maps(net, side, [*_V3_LARGE[:12], (5, 672, 160, True, 1), *_V3_LARGE[13:]], 6)
    low, high = maps[4], maps[-1]
    gate = net.squash("LOGISTIC", net.conv(net.mean(high, 1, 2), 128))
    y = net.resize(net.op("MUL", [net.conv(high, 128), gate]), low.shape[1])
    return _segments(net, net.op("ADD", [net.conv(low, _SEGMENTS), net.conv(y, _SEGMENTS)]), side)


def _efficientnet_v2_s(net: TorchSketch, side: int) -> Tensor:
    silu = partial(net.unary, "SILU")
    x = silu(net.layer(net.image(side), 24, 3, 2))
    for stage, (expansion, channels, blocks, first_stride) in enumerate(_EFFICIENTNET_V2_S):
        for block in range(blocks):
            hidden, stride = expansion * x.shape[3], 1 if block else first_stride
            if stage < 3:
                y = silu(net.layer(x, hidden, 3, stride))
            else:
                y = silu(net.spatial(silu(net.conv(x, hidden)), 3, stride))
                gate = net.conv(silu(net.conv(net.mean(y, 1, 2), x.shape[3] // 4)), hidden)
                y = net.op("MUL", [y, net.squash("LOGISTIC", gate)])
            x = _residual(net, x, net.conv(y, channels) if expansion > 1 else y)
    return net.dense(net.averaged(silu(net.conv(x, 1280))), _CLASSES)


def _shortcut(net: TorchSketch, x: Tensor, y: Tensor, stride: int) -> Tensor:
    return net.op("ADD", [x if x.shape == y.shape else net.conv(x, y.shape[3], 1, stride), y])


def _resnet_18(net: TorchSketch, side: int) -> Tensor:
    x = net.halved(net.layer(net.image(side), 64, 7, 2))
    for channels in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = channels // x.shape[3]
        x = _shortcut(net, x, net.conv(net.layer(x, channels, 3, stride), channels, 3), stride)
    return net.dense(net.averaged(x), _CLASSES)


def _deeplab(net: TorchSketch, side: int) -> Tensor:
    """On ResNet-50, whose last two stages are dilated. Dilation changes no amount of work."""
    x = net.halved(net.layer(net.image(side), 64, 7, 2))
    for at, channels in enumerate([64] * 3 + [128] * 4 + [256] * 6 + [512] * 3):
        stride = 2 if at == 3 else 1
        y = net.conv(net.layer(net.conv(x, channels), channels, 3, stride), 4 * channels)
        x = _shortcut(net, x, y, stride)
    pooled = net.resize(net.conv(net.mean(x, 1, 2), 256), x.shape[1])
    x = net.concat(*(net.conv(x, 256, window) for window in (1, 3, 3, 3)), pooled)
    return _segments(net, net.chain(x, (256, 1), (256, 3), (_SEGMENTS, 1)), side)


def _squeezenet(net: TorchSketch, side: int) -> Tensor:
    x = net.shrink(net.image(side), 64)
    for at, channels in enumerate((16, 16, 32, 32, 48, 48, 64, 64)):
        x = net.conv(net.shrink(x) if at in (0, 2, 4) else x, channels)
        x = net.concat(net.conv(x, 4 * channels), net.conv(x, 4 * channels, 3))
    return net.averaged(net.conv(x, _CLASSES))


def _shufflenet(net: TorchSketch, side: int) -> Tensor:
    """Each shuffle of channels goes through rank 5, which the GPU refuses."""

    def branch(y: Tensor, stride: int) -> Tensor:
        return net.conv(net.spatial(y, 3, stride), half)

    x = net.halved(net.layer(net.image(side), 24, 3, 2))
    for half, blocks in ((24, 4), (48, 8), (96, 4)):
        for block in range(blocks):
            if block:
                kept, y = (net.part(x, 3, start, half) for start in (0, half))
            else:
                kept, y = branch(x, 2), x
            x = net.concat(kept, branch(net.conv(y, half), 1 if block else 2))
            _, height, width, _ = x.shape
            groups = net.reshape(net.transpose(x, 0, 3, 1, 2), 1, 2, half, height, width)
            x = net.reshape(net.transpose(groups, 0, 2, 1, 3, 4), 1, 2 * half, height, width)
            x = net.transpose(x, 0, 2, 3, 1)
    return net.dense(net.averaged(net.conv(x, 1024)), _CLASSES)


def _rescaled_image(net: TorchSketch, side: int) -> Tensor:
    """torchvision's `transform_input` treats each colour by itself."""
    x = net.image(side)
    colours = (net.with_table("MUL", net.part(x, 3, at, 1), 1) for at in range(3))
    return net.concat(*(net.with_table("ADD", colour, 1) for colour in colours))


def _googlenet(net: TorchSketch, side: int) -> Tensor:
    x = net.pool(net.layer(_rescaled_image(net, side), 64, 7, 2), "MAX", 3, 2)
    x = net.pool(net.chain(x, (64, 1), (192, 3)), "MAX", 3, 2)
    for widths in _GOOGLENET:
        if widths is None:
            x = net.pool(x, "MAX", 3, 2)
            continue
        wide = [net.chain(x, (widths[at], 1), (widths[at + 1], 3)) for at in (1, 3)]
        x = net.concat(net.conv(x, widths[0]), *wide, net.conv(net.pool(x, "MAX", 3, 1), widths[5]))
    return net.dense(net.averaged(x), _CLASSES)


def _inception_v3(net: TorchSketch, side: int) -> Tensor:
    return net.dense(net.averaged(inception_v3_maps(net, _rescaled_image(net, side))), _CLASSES)


def _vit_base(net: TorchSketch, side: int) -> Tensor:
    """timm splits one projection in three through rank 5, which the GPU refuses."""
    tokens = (side // 16) ** 2 + 1
    x = net.reshape(net.conv(net.image(side), 768, 16, 16, valid=True), 1, tokens - 1, 768)
    label = net.constant([[[0.0] * 768]])
    x = net.op("CONCATENATION", [label, x], (1, tokens, 768), like=x, axis=1)
    x = net.with_table("ADD", x, 1, tokens, 768)
    for _ in range(12):
        packed = net.reshape(net.dense(net.layer_norm(x), 3 * 768), 1, tokens, 3, 12, 64)
        packed = net.transpose(packed, 2, 0, 3, 1, 4)
        parts = [net.reshape(net.part(packed, 0, at, 1), 1, 12, tokens, 64) for at in range(3)]
        x = net.feed_forward(net.op("ADD", [x, net.attention(*parts)]))
    return net.dense(net.reshape(net.part(net.layer_norm(x), 1, 0, 1), 1, 768), _CLASSES)


def _encoder(
    net: TorchSketch, x: Tensor, layers: int, heads: int, rotary: int = 0, masked: bool = False
) -> Tensor:
    """`rotary` is how many of each head's channels are turned by their position."""

    def turned(y: Tensor) -> Tensor:
        head, rest = net.part(y, 3, 0, rotary), net.part(y, 3, rotary, y.shape[3] - rotary)
        swapped = net.concat(*(net.part(head, 3, at, rotary // 2) for at in (rotary // 2, 0)))
        terms = [net.with_table("MUL", each, 1, 1, tokens, rotary) for each in (head, swapped)]
        return net.concat(net.op("ADD", terms), rest)

    _, tokens, width = x.shape
    for _ in range(layers):
        y = net.layer_norm(x)
        query, key, value = (net.heads(net.dense(y, width), heads) for _ in range(3))
        if rotary:
            query, key = turned(query), turned(key)
        x = net.feed_forward(net.op("ADD", [x, net.attention(query, key, value, masked)]))
    return net.layer_norm(x)


def _whisper(net: TorchSketch, frames: int, width: int, layers: int) -> Tensor:
    x = net.reshape(net.transpose(net.source(1, 80, frames), 0, 2, 1), 1, 1, frames, 80)
    for stride in (1, 2):
        x = net.unary("GELU", net.line(x, width, 3, stride))
    x = net.with_table("ADD", net.reshape(x, 1, frames // 2, width), 1, frames // 2, width)
    return _encoder(net, x, layers, width // 64)


def _moonshine(net: TorchSketch, samples: int) -> Tensor:
    x = net.line(net.reshape(net.source(1, samples), 1, 1, samples, 1), 288, 127, 64, valid=True)
    x = net.layer_norm(net.squash("TANH", x))
    for channels, window, stride in ((576, 7, 3), (288, 3, 2)):
        x = net.unary("GELU", net.line(x, channels, window, stride, valid=True))
    return _encoder(net, net.reshape(x, 1, x.shape[2], 288), 6, 8, rotary=32)


def _gecko(net: TorchSketch, tokens: int) -> Tensor:
    """From the embeddings on. Its size is BERT base's, and that shape is assumed."""
    x = _encoder(net, net.source(1, tokens, 768), 12, 12, masked=True)
    return net.dense(net.reshape(net.mean(x, 1), 1, 768), 768)


NETWORKS: dict[str, Callable[[TorchSketch, int], Tensor]] = {
    "MobileNet v2": _mobilenet_v2,
    "MobileNet v3 small": partial(_mobilenet_v3, blocks=_V3_SMALL, relus=3, hidden=1024),
    "MobileNet v3 large": partial(_mobilenet_v3, blocks=_V3_LARGE, relus=6, hidden=1280),
    "EfficientNet v2 S": _efficientnet_v2_s,
    "ResNet-18": _resnet_18,
    "SqueezeNet 1.1": _squeezenet,
    "ShuffleNet v2 0.5": _shufflenet,
    "GoogLeNet": _googlenet,
    "Inception v3": _inception_v3,
    "ViT base": _vit_base,
    "LR-ASPP": _lraspp,
    "DeepLab v3 ResNet-50": _deeplab,
    "Whisper tiny encoder": partial(_whisper, width=384, layers=4),
    "Whisper base encoder": partial(_whisper, width=512, layers=6),
    "Moonshine tiny encoder": _moonshine,
    "Gecko 110M": _gecko,
}
