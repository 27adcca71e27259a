"""Add to an existing file without repacking it.

Flatbuffer offsets only point forward, so new tables go in front and the old bytes stay as they
are, with whatever this package doesn't understand:

    [ plan head | graph head, after a rewrite | the original bytes ]

The plan head is marked, and the next annotation replaces it. A graph head stays for good.
Where it leaves much dead behind it, `compaction` cuts that out.
"""

from __future__ import annotations

import os
import struct
import zlib
from bisect import bisect_left
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tflite_tac.errors import ModelError, needing_memory
from tflite_tac.graph import Model
from tflite_tac.serde import schema
from tflite_tac.serde.appended_zip import Offset, find_zip
from tflite_tac.serde.reader import ModelFile, blaming
from tflite_tac.serde.root import HEAD_ALIGNMENT, Root
from tflite_tac.serde.source import PathLike, Source
from tflite_tac.serde.spliced import Patches, Pieces
from tflite_tac.serde.tables import MAX_FLATBUFFER_BYTES, Reader, Table, Writer

# Root offset, file identifier, mark, head length, checksum of the rest of the head.
_PREAMBLE = struct.Struct(f"<I4s8sII{HEAD_ALIGNMENT - 24}x")
_MARK = b"TAC head"


@dataclass(frozen=True)
class EditedFile:
    """A recipe for the new file. It holds no view of the old one, which may then be replaced."""

    source: Source
    head: bytes = b""
    start: int = 0
    """Where the kept part of the source begins."""
    patches: list[tuple[int, bytes]] = field(default_factory=list)
    """(position in the source, new bytes), ascending."""
    end: int | None = None
    warnings: Sequence[str] = ()

    @property
    def size(self) -> int:
        return len(self.head) + (self.source.size if self.end is None else self.end) - self.start

    def chunks(self) -> Iterator[bytes | bytearray]:
        yield self.head
        addresses = [address for address, _ in self.patches]
        for position, chunk in self.source.chunks(self.start, self.end):
            end = position + len(chunk)
            # A patch is at most 8 bytes long, and may straddle two chunks.
            inside = self.patches[
                bisect_left(addresses, position - 7) : bisect_left(addresses, end)
            ]
            if not inside:
                yield chunk
                continue
            patched = bytearray(chunk)
            for address, value in inside:
                for at, byte in enumerate(value, address):
                    if position <= at < end:
                        patched[at - position] = byte
            yield patched


@dataclass(frozen=True, kw_only=True)
class _RewrittenFile(EditedFile):
    pieces: Pieces
    changes: Patches

    @property
    def size(self) -> int:
        return self.pieces.size

    def chunks(self) -> Iterator[bytes | bytearray]:
        return self.pieces.chunks(self.source, self.changes)


@needing_memory()
def edit_file(file: ModelFile, model: Model, entries: Mapping[str, bytes]) -> EditedFile:
    """The file with `model` as its graph, and with these metadata entries set."""
    if model is file.model and _already_holds(model, entries):
        return EditedFile(file.source)
    with blaming(file.source.name):
        start = _plan_head_length(file.data)
        if start and not _hides_nothing(file.data, start, entries):
            start = 0
        table = Reader(file.data).root(start)
        _refuse_hidden_offsets(file)
        root = Root.read(table, start)
        free_slots = _free_slots(file, table, root, entries)
        if model is file.model:
            head = _plan_head(root, entries, free_slots)
            return EditedFile(file.source, head, start, _moved_offsets(file, len(head) - start))

        from tflite_tac.serde.rewritten import rewritten_body

        body = rewritten_body(file, model, table, start)
        head = _plan_head(body.root, entries, free_slots)
        _check_reach(body.flatbuffer_end, body.absolute, len(head))
        patches = [
            Patches.of([each.address], [each.target + len(head)], each.width)
            for each in body.absolute
        ]
        return _RewrittenFile(
            file.source,
            warnings=body.warnings,
            pieces=Pieces([head, *body.pieces.items]),
            changes=Patches.joined([*body.patches, *patches], len(head)),
        )


def _already_holds(model: Model, entries: Mapping[str, bytes]) -> bool:
    stored = [(entry.name, bytes(entry.data)) for entry in model.metadata if entry.name in entries]
    return sorted(stored) == sorted(entries.items())


def _plan_head(root: Root, entries: Mapping[str, bytes], free_slots: list[int]) -> bytes:
    writer = Writer()
    for name, data in entries.items():
        root.drop_metadata(name)
        root.add_metadata(writer, name, data, free_slots.pop(0) if free_slots else None)
    return _with_preamble(root.finish(writer))


def _with_preamble(body: bytes) -> bytes:
    root = _PREAMBLE.size + int.from_bytes(body[:4], "little")
    length = _PREAMBLE.size + len(body)
    return _PREAMBLE.pack(root, schema.IDENTIFIER, _MARK, length, zlib.crc32(body)) + body


def _plan_head_length(data: memoryview) -> int:
    """0 unless the file opens with a plan head that no other tool has touched."""
    if len(data) < _PREAMBLE.size:
        return 0
    _, _, mark, length, _ = _PREAMBLE.unpack_from(data)
    if mark != _MARK or data[length + 4 : length + 8] != schema.IDENTIFIER:
        return 0
    return (
        int(length) if _with_preamble(bytes(data[_PREAMBLE.size : length])) == data[:length] else 0
    )


def _hides_nothing(data: memoryview, start: int, ours: Container[str]) -> bool:
    """Whether the Model table behind the plan head, which nobody reads, is still sound."""
    try:
        outer, inner = (Root.read(Reader(data).root(at), start) for at in (0, start))
    except (struct.error, ModelError):
        return False
    slots = {entry.buffer for entry in outer.metadata if entry.name in ours}
    contents = [
        (
            root.version,
            root.pointers,
            # The head gives a file that had no buffers its empty first one.
            [(i, ref) for i, ref in enumerate(root.buffers) if i not in slots and inner.buffers],
            [entry for entry in root.metadata if entry.name not in ours],
        )
        for root in (outer, inner)
    ]
    return contents[0] == contents[1]


def _free_slots(file: ModelFile, table: Table, root: Root, names: Mapping[str, bytes]) -> list[int]:
    """Buffers that hold nothing but old entries, as they do after another tool's repack."""
    old = {entry.buffer for entry in root.metadata if entry.name in names}
    old -= {entry.buffer for entry in root.metadata if entry.name not in names}
    old -= {0, *table.numbers(schema.Model.metadata_buffer)}
    if not old:
        return []
    in_use = {id(tensor.data) for tensors in file.tensors for tensor in tensors}
    count = min(len(file.buffers), len(root.buffers))
    return [
        i
        for i in sorted(old)
        if i < count and file.buffers[i] and id(file.buffers[i]) not in in_use
    ]


def _refuse_hidden_offsets(file: ModelFile) -> None:
    dispatches = any(op.custom_code == "DISPATCH_OP" for s in file.model.subgraphs for op in s.ops)
    if dispatches or file.model.find_metadata("NPU_BYTE_CODE") is not None:
        raise ModelError(
            "it holds precompiled NPU bytecode (DISPATCH_OP), which is found by a file offset "
            "that can't be moved safely; annotate the model before compiling it for the NPU"
        )
    if file.source.path and is_external_file(file.source.path, file.external_files, file.source):
        raise ModelError("its external buffers lie in the model file itself, at fixed offsets")


def is_external_file(path: PathLike, names: Iterable[str], source: Source) -> bool:
    """Whether `path` holds weights of the model, as it lies at its source or would lie there."""
    places = [path, *filter(None, [source.path])]
    folders = {os.path.dirname(f(p)) for p in places for f in (os.path.abspath, os.path.realpath)}
    return any(
        os.path.realpath(os.path.join(folder, name)) == os.path.realpath(path)
        for name in names
        if "\0" not in name
        for folder in folders
    )


def _moved_offsets(file: ModelFile, shift: int) -> list[tuple[int, bytes]]:
    offsets = [Offset(address, 8, target) for address, target in file.payloads.outside.items()]
    flatbuffer_end = min(file.payloads.outside.values(), default=len(file.data))
    # A zip inside the file's last buffer is that buffer's content, and must not change.
    if archive := find_zip(file.data, after=file.payloads.end):
        offsets += archive.offsets
        flatbuffer_end = min(flatbuffer_end, archive.start)
    _check_reach(flatbuffer_end, offsets, shift)
    return sorted((o.address, (o.target + shift).to_bytes(o.width, "little")) for o in offsets)


def _check_reach(flatbuffer_end: int, offsets: Iterable[Offset], shift: int) -> None:
    if flatbuffer_end + shift > MAX_FLATBUFFER_BYTES:
        raise ModelError(
            "the additions would take its flatbuffer past the format's 2 GB; "
            "convert it with the weights outside the flatbuffer"
        )
    if any(offset.target + shift >= 256**offset.width - 1 for offset in offsets):
        raise ModelError("its appended zip would move past 4 GB, and it is no zip64")
