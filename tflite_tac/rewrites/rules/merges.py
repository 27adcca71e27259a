"""Ops that the GPU merges into a neighbour, or drops, and gets a wrong result for it."""

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, operands, present, values_of
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims, normal_axis
from tflite_tac.rewrites.idioms.basics import activated, again
from tflite_tac.rewrites.idioms.weights import rearranged, stored
from tflite_tac.rewrites.rule import rule


@rule("prevent-layer-merge", "ADD MUL PAD PADV2", mends="merged-output merged-padding")
def prevent_layer_merge(op: Op, build: Builder) -> Tensor:
    """A float ADD or MUL by a constant, or padding, is put so that no layer can absorb it."""
    if op.outputs[0].dtype != "FLOAT32":
        raise Declined("it is not FLOAT32")
    if op.type in ("PAD", "PADV2"):
        return _negated(build, _negated(build, again(op, build, op.inputs)))
    source, factor = sorted(operands(op, 2), key=lambda tensor: stored(build, tensor).is_constant)
    values = values_of(stored(build, factor))
    if op.type == "ADD":
        inputs = [source, rearranged(build, factor, -values)]
        return build.op("SUB", inputs, dims(op.outputs[0]), **op.options)
    product = again(op, build, [_negated(build, source), factor], fused_activation_function=0)
    return activated(op, build, _negated(build, product))


@rule("drop-empty-inputs", "CONCATENATION", tidy=True)
def drop_empty_inputs(op: Op, build: Builder) -> Tensor:
    """CONCATENATION loses its empty inputs, and is removed if one input is left."""
    inputs = list(map(present, op.inputs))
    axis = normal_axis(op.options.get("axis", 0), inputs[0].rank)
    parts = [tensor for tensor in inputs if dims(tensor)[axis]]
    if len(parts) == 1 and not op.options.get("fused_activation_function"):
        return parts[0]
    if len(parts) in (0, len(inputs)):
        raise Declined("it has no empty input among others")
    return again(op, build, parts)


@rule("drop-idle-resize", "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", tidy=True)
def drop_idle_resize(op: Op, build: Builder) -> Tensor:
    """Resizing an image to the size that it has is removed."""
    source, size = operands(op, 2)
    if size.elements != 2 or size.ints() != dims(source)[1:3]:
        raise Declined("it may change the size")
    return source


def _negated(build: Builder, source: Tensor) -> Tensor:
    return build.op("NEG", [source], dims(source))
