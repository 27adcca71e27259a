"""A file that is put together from stretches of its source and from new bytes."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_tac.graph.storage import will_read
from tflite_tac.serde.columns import Ints, gather
from tflite_tac.serde.source import Source

Piece = bytes | memoryview | range
"""A range stands for those bytes of the source."""

_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class Patches:
    """Bytes that replace those at some addresses."""

    addresses: Ints
    values: NDArray[np.uint8]

    @staticmethod
    def of(addresses: Sequence[int] | Ints, numbers: Sequence[int] | Ints, width: int) -> Patches:
        """Each number takes `width` bytes."""
        places = np.asarray(addresses, np.int64)[:, None] + np.arange(width)
        values = np.asarray(numbers, "<i8").view(np.uint8).reshape(-1, 8)[:, :width]
        return Patches(places.ravel(), values.ravel())

    @staticmethod
    def joined(parts: Sequence[Patches], shift: int) -> Patches:
        """In ascending order, and that much further on."""
        parts = [Patches.of([], [], 1), *parts]
        addresses = np.concatenate([part.addresses for part in parts])
        order = np.argsort(addresses, kind="stable")
        values = np.concatenate([part.values for part in parts])
        return Patches(addresses[order] + shift, values[order])

    def applied(self, chunk: bytearray, position: int) -> bytearray:
        first, last = np.searchsorted(self.addresses, [position, position + len(chunk)])
        if first < last:
            places = self.addresses[first:last] - position
            np.frombuffer(chunk, np.uint8)[places] = self.values[first:last]
        return chunk


@dataclass(frozen=True)
class Pieces:
    items: Sequence[Piece]

    @cached_property
    def starts(self) -> Ints:
        """Of each piece, and then the end of the last."""
        return np.cumsum([0, *map(len, self.items)], dtype=np.int64)

    @property
    def size(self) -> int:
        return int(self.starts[-1])

    def between(self, start: int, end: int) -> Iterator[Piece]:
        index = int(self.starts.searchsorted(start, "right")) - 1
        while index < len(self.items) and (first := int(self.starts[index])) < end:
            yield self.items[index][max(start - first, 0) : end - first]
            index += 1

    def gather(self, source: memoryview, format: str, addresses: Ints) -> Ints:
        """The number at each address. Raises `struct.error` for one outside the pieces."""
        if len(addresses) and not 0 <= addresses.min() <= addresses.max() < self.size:
            raise struct.error("a field lies outside the file")
        owners = self.starts.searchsorted(addresses, "right") - 1
        found: NDArray[Any] = np.zeros(len(addresses), np.int64)
        for index in np.flatnonzero(np.bincount(owners)).tolist():
            piece, own = self.items[index], owners == index
            data = source[piece.start : piece.stop] if isinstance(piece, range) else piece
            found[own] = gather(data, format, addresses[own] - self.starts[index])
        return found

    def chunks(self, source: Source, patches: Patches) -> Iterator[bytearray]:
        chunk, position = bytearray(), 0
        for part in (part for piece in self.items for part in _parts(piece, source)):
            chunk += part
            if len(chunk) >= _CHUNK_BYTES:
                yield patches.applied(chunk, position)
                chunk, position = bytearray(), position + len(chunk)
        yield patches.applied(chunk, position)


def _parts(piece: Piece, source: Source) -> Iterator[bytes | memoryview]:
    if isinstance(piece, range):
        yield from (chunk for _, chunk in source.chunks(piece.start, piece.stop))
        return
    for start in range(0, len(piece), _CHUNK_BYTES):
        part = memoryview(piece)[start : start + _CHUNK_BYTES]
        will_read(part)
        yield part
