"""The metadata entry that orders ops with side effects.

It is a run of varints: version 1, the subgraph count, then for each subgraph an edge count and
that many (before, after) op positions, zigzag-coded.
"""

from collections.abc import Iterator, Sequence

NAME = "model_control_dependencies"

Edges = tuple[tuple[int, int], ...]


def decode(data: bytes, subgraph_count: int) -> list[Edges] | None:
    """None for an entry that the runtime would silently discard."""
    numbers = _varints(data)
    try:
        if (next(numbers), next(numbers)) != (1, subgraph_count):
            return None
        subgraphs = []
        for _ in range(subgraph_count):
            ends = [next(numbers) for _ in range(2 * next(numbers))]
            signed = [(end >> 1) ^ -(end & 1) for end in ends]
            subgraphs.append(tuple(zip(signed[::2], signed[1::2], strict=True)))
    except StopIteration:
        return None
    return subgraphs if next(numbers, None) is None and data[-1] < 0x80 else None


def encode(subgraphs: Sequence[Edges]) -> bytes:
    numbers = [1, len(subgraphs)]
    for edges in subgraphs:
        numbers += [len(edges), *(2 * end if end >= 0 else ~(2 * end) for e in edges for end in e)]
    data = bytearray()
    for number in numbers:
        while number >= 0x80:
            data.append(number & 0x7F | 0x80)
            number >>= 7
        data.append(number)
    return bytes(data)


def _varints(data: bytes) -> Iterator[int]:
    value = shift = 0
    for byte in data:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield value
            value = shift = 0
        elif shift > 63:
            return
