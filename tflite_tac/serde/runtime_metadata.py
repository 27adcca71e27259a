"""The stored plan: a RuntimeMetadata flatbuffer, and dataclasses that mirror it."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from tflite_tac.errors import ModelError
from tflite_tac.serde.tables import Field, Reader, Ref, Table, Writer

NAME = "TAC_RUNTIME_METADATA"
REFUSED = -1.0

_FLOAT32_MAX = 3.4e38

# The fields of schema/runtime_metadata.fbs.
_HARDWARES, _SUBGRAPHS = Field(0, "table"), Field(1, "tables")
_NAMES = _OPS = Field(0, "tables")
_INDEX, _HARDWARE, _COSTS = (
    Field(0, "scalar", "i"),
    Field(1, "scalar", "B"),
    Field(2, "numbers", "f"),
)


@dataclass(frozen=True, slots=True)
class OpMetadata:
    index: int
    """The op's position in its subgraph."""
    hardware: int
    """The planned device, as an index into `hardware_name`."""
    op_costs: tuple[float, ...]
    """The cost on each device, or -1 where it is refused."""


@dataclass(frozen=True)
class SubgraphMetadata:
    op_metadata: tuple[OpMetadata, ...]


@dataclass(frozen=True)
class HardwareMetadata:
    hardware_name: tuple[str, ...]


@dataclass(frozen=True)
class RuntimeMetadata:
    hardwares: HardwareMetadata
    subgraph_metadata: tuple[SubgraphMetadata, ...]


def encode(metadata: RuntimeMetadata) -> bytes:
    writer = Writer()
    names = list(map(writer.string, metadata.hardwares.hardware_name))
    hardwares = writer.table({_NAMES: names})
    subgraphs = [
        writer.table({_OPS: _encode_ops(writer, subgraph.op_metadata)})
        for subgraph in metadata.subgraph_metadata
    ]
    return writer.finish(writer.table({_HARDWARES: hardwares, _SUBGRAPHS: subgraphs}), 1, None)


def _encode_ops(writer: Writer, ops: Sequence[OpMetadata]) -> Ref:
    """The vector of ops as one block, many times faster than a call for each field.

        count | an offset for each op | the field list that they share | equal records

    A record is an OpMetadata table followed by its costs.
    """
    count, devices = len(ops), len(ops[0].op_costs) if ops else 0
    record = struct.Struct(f"<iiB3xII{devices}f")
    field_list = struct.pack("<5H2x", 10, 16, 4, 8, 12)
    starts = range(len(field_list), len(field_list) + count * record.size, record.size)
    offsets = [4 * (count - position) + start for position, start in enumerate(starts)]
    capped = cache(lambda costs: [min(cost, _FLOAT32_MAX) for cost in costs])
    records = [
        record.pack(start, op.index, op.hardware, 4, devices, *capped(op.op_costs))
        for start, op in zip(starts, ops, strict=True)
    ]
    block = b"".join([struct.pack(f"<{count + 1}I", count, *offsets), field_list, *records])
    # The block begins after the length that is put in front of it.
    return Ref(writer.vector(block, len(block), 4) - 4)


def decode(data: bytes) -> RuntimeMetadata:
    try:
        root = Reader(memoryview(data)).root()
        hardwares = root.table(_HARDWARES)
        return RuntimeMetadata(
            HardwareMetadata(tuple(hardwares.strings(_NAMES)) if hardwares else ()),
            tuple(
                SubgraphMetadata(tuple(map(_decode_op, subgraph.tables(_OPS))))
                for subgraph in root.tables(_SUBGRAPHS)
            ),
        )
    except struct.error as error:
        raise ModelError(f"its {NAME} entry is corrupt") from error


def _decode_op(table: Table) -> OpMetadata:
    return OpMetadata(table.scalar(_INDEX), table.scalar(_HARDWARE), table.numbers(_COSTS))
