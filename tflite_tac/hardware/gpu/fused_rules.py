"""Rules for the custom ops and composites that run as one kernel."""

import struct
from typing import Any

from tflite_tac.hardware.gpu.forms import CUSTOM_NORMS, ROTARY_EMBEDDINGS
from tflite_tac.hardware.gpu.node import Node, bhwc, is_vector
from tflite_tac.hardware.gpu.rulebook import BOTH, CLASSIC, LITERT, requires
from tflite_tac.serde.attributes import read_attributes


@requires(BOTH, "custom:Convolution2DTransposeBias", count=2)
@requires(BOTH, "custom:MaxPoolingWithArgmax2D custom:MaxUnpooling2D", count=4)
def positive_window(node: Node, count: int) -> str | None:
    """The options are a C struct: the padding, then {count} positive strides and sizes."""
    options = node.op.custom_options or b""
    if len(options) < 4 * (count + 1):
        return f"its options have {len(options)} bytes, too few for its strides"
    values = struct.unpack_from(f"<4x{count}i", options)
    return f"its strides and sizes are {list(values)}" if min(values) < 1 else None


@requires(BOTH, "custom:MaxPoolingWithArgmax2D TOPK_V2")
def two_outputs(node: Node) -> str | None:
    """There are 2 outputs."""
    count = len(node.op.outputs)
    return None if count == 2 else f"it has {count} outputs; it needs 2"


@requires(CLASSIC, "custom:Resampler")
def matching_warp(node: Node) -> str | None:
    """`warp` has the input's batch, and 2 channels or more."""
    warp = bhwc(node["warp"].shape)
    if warp[0] == bhwc(node["input"].shape)[0] and warp[3] >= 2:
        return None
    return f"warp has shape {list(node['warp'].shape)}"


@requires(LITERT, f"{CUSTOM_NORMS} composite:odml.rms_norm composite:odml.group_norm")
def one_value_per_channel(node: Node) -> str | None:
    """Any scale or bias is a vector with one value for each channel."""
    shape = node["input"].shape
    is_group_norm = node.form.key == "composite:odml.group_norm"
    channels = shape[-1:] if is_group_norm else bhwc(shape)[3:]
    for name in ("scale", "bias"):
        tensor = node.get(name)
        if not tensor:
            continue
        found = tensor.shape[-1:] if is_vector(tensor.shape) and not is_group_norm else tensor.shape
        if found != channels:
            return f"{name} has shape {list(tensor.shape)}, and input {list(shape)}"
    return None


@requires(LITERT, "composite:odml.group_norm")
def channels_last_norm(node: Node) -> str | None:
    """`epsilon` is given. A layer norm reduces the last axis. A group norm has `num_groups` and
    its channels last, and with a `sub_type` reduces all axes but the first."""
    attributes = read_attributes(node.options.get("composite_attributes", b""))
    last = node["input"].rank - 1
    axes, sub_type = _reduction_axes(attributes), attributes.get("sub_type")
    is_group_norm = axes is not None if sub_type is None else sub_type == 0
    for name in ("epsilon", "num_groups")[: 1 + is_group_norm]:
        if attributes.get(name) is None:
            return f"attribute {name} is missing"
    if is_group_norm and attributes.get("channel_axis", last) != last:
        return f"channel_axis is {attributes['channel_axis']}; it must be {last}"
    wanted = list(range(1, last + 1)) if sub_type == 0 else [last]
    return None if axes in (None, wanted) else f"it reduces axes {axes}; they must be {wanted}"


def _reduction_axes(attributes: dict[str, Any]) -> Any:
    axes = attributes.get("_TENSOR_V1_reduction_axes")
    return axes.get("TENSOR_DATA", []) if isinstance(axes, dict) else axes


@requires(LITERT, "composite:odml.scaled_dot_product_attention")
def matching_attention_shapes(node: Node) -> str | None:
    """Key and value have one shape and the query's channels; a mask has a channel for each key."""
    query, key, value = (bhwc(node[name].shape) for name in ("query", "key", "value"))
    if key != value or query[3] != key[3]:
        return f"query, key and value have shapes {list(query)}, {list(key)} and {list(value)}"
    mask = node.get("mask")
    if mask and bhwc(mask.shape)[3] != key[1]:
        return f"mask has shape {list(mask.shape)} for {key[1]} keys"
    return f"it has {len(node.inputs)} inputs; the limit is 4" if len(node.inputs) > 4 else None


@requires(LITERT, f"custom:custom_call.absolute_positional_embedding {ROTARY_EMBEDDINGS}")
def one_position_per_column(node: Node) -> str | None:
    """The last input, the positions, has the first one's width; each other has an output."""
    inputs, outputs = node.present_inputs, len(node.op.outputs)
    if len(inputs) > 3 or outputs != len(inputs) - 1:
        return f"it has {len(inputs)} inputs and {outputs} outputs"
    data, positions = inputs[0].shape, inputs[-1].shape
    if bhwc(data)[2] == bhwc(positions)[2]:
        return None
    return f"input has shape {list(data)}, and the positions {list(positions)}"
