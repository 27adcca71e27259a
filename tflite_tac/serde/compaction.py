"""Cut out of a rewritten file the bytes that the rewrite has made dead.

Nothing is unpacked. The bytes that stay keep their order and alignment, and each offset that
crosses a cut shrinks. That takes knowing every offset, so one unknown field rules it out.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from tflite_tac.graph.builtin import SCHEMA
from tflite_tac.serde import schema
from tflite_tac.serde.columns import Ints
from tflite_tac.serde.options import layout
from tflite_tac.serde.root import HEAD_ALIGNMENT
from tflite_tac.serde.spliced import Patches, Piece, Pieces
from tflite_tac.serde.tables import Field

# The most that anything but a buffer asks for.
_ALIGNMENT = 16
_NONE: Ints = np.zeros(0, np.int64)

_CHILDREN = {
    schema.Model.operator_codes: "OperatorCode",
    schema.Model.subgraphs: "SubGraph",
    schema.Model.buffers: "Buffer",
    schema.Model.metadata: "Metadata",
    schema.Model.signature_defs: "SignatureDef",
    schema.Model.external_buffer_groups: "ExternalBufferGroup",
    schema.Model.external_buffers: "ExternalBuffer",
    schema.SubGraph.tensors: "Tensor",
    schema.SubGraph.operators: "Operator",
    schema.Tensor.quantization: "Quantization",
    schema.Tensor.sparsity: "Sparsity",
    schema.Tensor.variant_tensors: "VariantSubType",
    schema.Sparsity.dim_metadata: "DimensionMetadata",
    schema.SignatureDef.inputs: "TensorMap",
    schema.SignatureDef.outputs: "TensorMap",
}
_VECTORS = {"Int32Vector": "i", "Uint16Vector": "H", "Uint8Vector": "B", "CustomQuantization": "B"}
_INDEX_VECTORS = ["", "Int32Vector", "Uint16Vector", "Uint8Vector"]
# The tables by tag. A union's tag is in the slot before its own.
_UNIONS = {
    schema.Operator.builtin_options: SCHEMA["BuiltinOptions"],
    schema.Operator.builtin_options_2: SCHEMA["BuiltinOptions2"],
    schema.Quantization.details: ["", "CustomQuantization", *["QuantizationDetails"] * 2],
    schema.DimensionMetadata.array_segments: _INDEX_VECTORS,
    schema.DimensionMetadata.array_indices: _INDEX_VECTORS,
}
# Positions in the file. The size of what is there is in the next slot.
_ABSOLUTE = (schema.Buffer.offset, schema.Operator.large_custom_options_offset)


class Uncertain(Exception):
    """The file may hold an offset that is unknown. The message says where."""


@dataclass(frozen=True)
class Compacted:
    pieces: Pieces
    patches: Patches
    """For the offsets within the flatbuffer."""
    starts: Ints
    ends: Ints
    shifts: Ints
    """The stretches that stay, by their old positions, and how far each has moved."""

    def moved(self, positions: Sequence[int] | Ints) -> Ints:
        return _moved(np.asarray(positions, np.int64), self.starts, self.shifts)

    def keeps(self, position: int) -> bool:
        return bool(position < self.ends[self.starts.searchsorted(position, "right") - 1])


def compacted(
    pieces: Pieces, source: memoryview, old: range, absolute: Mapping[int, int]
) -> Compacted:
    """`pieces` begin with the new root. `old` is where the old flatbuffer, with its root, lies.

    `absolute` gives the target of each field that holds a position in the file. Bytes that the
    old root did not reach either, such as an appended zip, stay.
    """
    try:
        live, before = (_Walk(pieces, source, absolute, root) for root in (0, old.start))
    except struct.error as error:
        raise Uncertain("one of its tables points outside the file") from error
    used_starts, used_ends = _merged(*before.spans(), HEAD_ALIGNMENT)
    gaps = used_ends, np.append(used_starts[1:], max(old.stop, used_ends[-1]))
    tail = np.array([old.stop]), np.array([pieces.size])
    starts, ends = map(np.concatenate, zip(live.spans(), gaps, tail, strict=True))
    starts, ends = _merged(starts, ends, 0)
    aligned = np.concatenate([*live.buffers, gaps[0]])
    wide = set((starts.searchsorted(aligned, "right") - 1).tolist())
    items: list[Piece] = []
    shifts, position = np.zeros_like(starts), 0
    for index, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        padding = (start - position) % (HEAD_ALIGNMENT if index in wide else _ALIGNMENT)
        items += [bytes(padding), *pieces.between(start, end)]
        shifts[index] = position + padding - start
        position += padding + end - start
    addresses, targets, signs = map(np.concatenate, zip(*live.offsets, strict=True))
    addresses, targets = _moved(addresses, starts, shifts), _moved(targets, starts, shifts)
    patches = Patches.of(addresses, signs * (targets - addresses), 4)
    return Compacted(Pieces(items), patches, starts, ends, shifts)


def _moved(positions: Ints, starts: Ints, shifts: Ints) -> Ints:
    found: Ints = positions + shifts[starts.searchsorted(positions, "right") - 1]
    return found


def _merged(starts: Ints, ends: Ints, slack: int) -> tuple[Ints, Ints]:
    """The union of some stretches, and of the gaps among them of at most `slack` bytes."""
    starts, ends = starts[starts < ends], ends[starts < ends]
    order = np.argsort(starts)
    starts, ends = starts[order], np.maximum.accumulate(ends[order])
    breaks = np.flatnonzero(starts[1:] > ends[:-1] + slack)
    return starts[np.append(0, breaks + 1)], ends[np.append(breaks, len(ends) - 1)]


class _Walk:
    """Finds all that a root reaches, taking the tables of one type together."""

    def __init__(
        self, pieces: Pieces, source: memoryview, absolute: Mapping[int, int], root: int
    ) -> None:
        self._pieces, self._source, self._absolute = pieces, source, absolute
        self._spans = [(np.array([root]), np.array([root + 8]))]
        self.offsets: list[tuple[Ints, Ints, Ints]] = []
        """Addresses, targets, and -1 where the offset counts backwards."""
        self.buffers = [_NONE]
        self._tables("Model", self._follow(np.array([root])))

    def spans(self) -> tuple[Ints, Ints]:
        starts, ends = map(np.concatenate, zip(*self._spans, strict=True))
        if ends.max() > self._pieces.size:
            raise struct.error("a vector ends past the file")
        return starts, ends

    def _tables(self, name: str, positions: Ints) -> None:
        if not len(positions := np.unique(positions)):
            return
        vtables = positions - self._read("i", positions)
        self.offsets.append((positions, vtables, np.full(len(positions), -1)))
        lengths = self._read("H", vtables)
        self._spans += [(vtables, vtables + np.maximum(lengths, 4))]
        self._spans += [(positions, positions + np.maximum(self._read("H", vtables + 2), 4))]

        def addresses(slot: int) -> Ints:
            """0 where the field is absent."""
            offsets, listed = np.zeros_like(positions), lengths >= 6 + 2 * slot
            offsets[listed] = self._read("H", vtables[listed] + 4 + 2 * slot)
            return np.where(offsets > 0, positions + offsets, 0)

        fields = _fields(name)
        last = max((field.slot for field in fields), default=-1)
        if any(addresses(slot).any() for slot in range(last + 1, int(lengths.max()) // 2 - 2)):
            raise Uncertain(f"a table of type {name} has a field that is unknown to tflite-tac")
        for field in fields:
            present = (found := addresses(field.slot)) > 0
            if not present.any():
                continue
            found = found[present]
            # Some writers state a table's size too small.
            width = struct.calcsize(field.format) if field.kind == "scalar" else 4
            self._spans.append((positions[present], found + width))
            if field in _UNIONS:
                tags = self._scalars("B", addresses(field.slot - 1)[present])
                self._union(_UNIONS[field], tags, self._follow(found))
            elif field in _ABSOLUTE:
                self._outside(found, self._scalars("q", addresses(field.slot + 1)[present]))
            elif field.kind != "scalar":
                self._child(field, self._follow(found))

    def _union(self, names: Sequence[str], tags: Ints, targets: Ints) -> None:
        for tag in np.unique(tags).tolist():
            self._tables(names[tag] if 0 < tag < len(names) else "unknown", targets[tags == tag])

    def _outside(self, addresses: Ints, sizes: Ints) -> None:
        starts = np.array([self._absolute.get(address, -1) for address in addresses.tolist()])
        self._spans.append((starts[starts >= 0], (starts + sizes)[starts >= 0]))
        self.buffers.append(starts[starts >= 0])

    def _child(self, field: Field, targets: Ints) -> None:
        if field.kind == "table":
            return self._tables(_CHILDREN[field], targets)
        targets = np.unique(targets)
        counts = self._read("I", targets)
        width = 4 if field.kind == "tables" else struct.calcsize(field.format or "B")
        ends = targets + 4 + width * counts + (field.kind == "string")
        self._spans.append((targets, ends))
        if field is schema.Buffer.data:
            self.buffers.append(targets)
        elif field.kind == "tables":
            if 4 * counts.sum() > self._pieces.size:
                raise struct.error("vectors overlap")
            firsts = np.repeat(targets + 4 - 4 * (np.cumsum(counts) - counts), counts)
            self._tables(_CHILDREN[field], self._follow(firsts + 4 * np.arange(len(firsts))))
        return None

    def _follow(self, addresses: Ints) -> Ints:
        targets = addresses + self._read("I", addresses)
        self.offsets.append((addresses, targets, np.ones_like(addresses)))
        return targets

    def _scalars(self, format: str, addresses: Ints) -> Ints:
        values = np.zeros_like(addresses)
        values[addresses > 0] = self._read(format, addresses[addresses > 0])
        return values

    def _read(self, format: str, addresses: Ints) -> Ints:
        return self._pieces.gather(self._source, format, addresses)


@cache
def _fields(name: str) -> list[Field]:
    if name in _VECTORS:
        return [Field(0, "numbers", _VECTORS[name])]
    known = vars(getattr(schema, name)) if hasattr(schema, name) else layout(name)
    return list(dict.fromkeys(each for each in known.values() if isinstance(each, Field)))
