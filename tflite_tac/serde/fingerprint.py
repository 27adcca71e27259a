"""A digest of the graph, to tell whether a stored plan still describes it.

It covers what a plan depends on: each op's type, version and options, how the ops are wired, and
each tensor's type, shape and constness. It leaves out names, weights and the numbering of
tensors, so it survives a repack. Stored models hold this digest: its recipe must not change.
"""

import hashlib
import struct
from functools import cache

from tflite_tac.graph import Model, Options, Tensor
from tflite_tac.serde import schema
from tflite_tac.serde.options import stored_fields


def fingerprint(model: Model) -> str:
    digest = hashlib.sha256()
    describe_options = cache(_describe_options)
    for subgraph in model.subgraphs:
        numbers: dict[Tensor | None, int] = {None: -1}
        lines = [_describe_tensors(subgraph.inputs, numbers)]
        for op in subgraph.ops:
            lines.append(
                f"{schema.op_code(op.type)} {op.custom_code!a} {op.version} "
                f"{describe_options(op.options)} {_describe_tensors(op.inputs, numbers)} "
                f"> {_describe_tensors(op.outputs, numbers)}"
            )
        lines.append(_describe_tensors(subgraph.outputs, numbers))
        digest.update("\n".join([*lines, "end\n"]).encode())
    return f"sha256:{digest.hexdigest()}"


def _describe_tensors(tensors: tuple[Tensor | None, ...], numbers: dict[Tensor | None, int]) -> str:
    """A tensor is spelled out where it first appears, and is a number from then on."""
    words = []
    for tensor in tensors:
        if tensor is None or tensor in numbers:
            words.append(str(numbers[tensor]))
        else:
            numbers[tensor] = len(numbers)
            signature = tensor.shape_signature if -1 in tensor.shape_signature else ""
            words.append(
                f"{schema.type_code(tensor.dtype)}{tensor.shape}{signature}"
                f"{tensor.is_constant:d}{tensor.is_quantized:d}{tensor.sparsity is not None:d}"
            )
    return " ".join(words)


def _describe_options(options: Options) -> str:
    """Slots and stored bytes, which no later schema renames. Defaults count as absent."""
    words = []
    for field, value in stored_fields(options).items():
        if field.format:
            items = value if field.kind == "numbers" else [value]
            value = struct.pack(f"<{len(items)}{field.format}", *items)
        words.append(f"{field.slot}={value!a}")
    return ",".join(words)
