"""A digest of the graph, to tell whether a stored plan still describes it.

It covers what a plan depends on: each op's type, version and options, how the ops are wired, and
each tensor's type, shape and constness. It leaves out names, weights and the numbering of
tensors, so it survives a repack. Stored models hold this digest: its recipe must not change.
"""

import hashlib
import struct
from functools import cache, lru_cache

from tflite_tac.graph import Model, Options, Tensor
from tflite_tac.serde import schema
from tflite_tac.serde.options import stored_fields


def fingerprint(model: Model) -> str:
    digest = hashlib.sha256()
    by_values: dict[frozenset[object], str] = {}

    @cache
    def describe_options(options: Options) -> str:
        # Format 1 gives tables with equal field names and values the description of the first,
        # though their slots may differ, as those of the two resize ops do.
        return by_values.setdefault(frozenset(options.items()), _describe_options(options))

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
            kind = tensor.is_constant, tensor.quantization is not None, tensor.sparsity is not None
            words.append(_spell(tensor.dtype, tensor.shape, tensor.shape_signature, kind))
    return " ".join(words)


@lru_cache(maxsize=4096)
def _spell(
    dtype: str, shape: tuple[int, ...], signature: tuple[int, ...], kind: tuple[bool, ...]
) -> str:
    numbers = schema.type_code(dtype), *shape, "/", *(signature if -1 in signature else ())
    return f"<{','.join(map(str, numbers))}:{''.join(f'{flag:d}' for flag in kind)}>"


def _describe_options(options: Options) -> str:
    """Slots and stored bytes, which no later schema renames. Defaults count as absent."""
    words = []
    for field, value in stored_fields(options).items():
        if field.format:
            items = value if field.kind == "numbers" else [value]
            value = struct.pack(f"<{len(items)}{field.format}", *items)
        words.append(f"{field.slot}={value!a}")
    return ",".join(words)
