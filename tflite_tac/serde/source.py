"""A model's bytes, from a path or from memory, without loading a large file."""

from __future__ import annotations

import mmap
import os
import stat
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tflite_tac.errors import ModelError, UsageError, cannot

PathLike = str | os.PathLike[str]
ModelInput = bytes | bytearray | memoryview | PathLike

# A smaller file is read whole, and is then immune to whatever happens to its path.
MAP_FROM_BYTES = 32 * 2**20
_CHUNK_BYTES = 2**20


class Source:
    """Holds bytes, or a large file's handle. It holds no mapping, so it pins no pages."""

    def __init__(self, model: ModelInput) -> None:
        self.path: Path | None = None
        self._bytes = b""
        self._file: BinaryIO | None = None
        if isinstance(model, bytes | bytearray | memoryview):
            self._bytes = bytes(model)
            self.size = len(self._bytes)
        elif isinstance(model, str | os.PathLike):
            self.path = Path(model)
            self.open()
        else:
            raise UsageError(f"a model is a path or bytes, not {type(model).__name__}")

    @property
    def name(self) -> str:
        return str(self.path) if self.path else "model"

    @property
    def file_name(self) -> str:
        return self.path.name if self.path else ""

    def open(self) -> None:
        assert self.path is not None
        try:
            file = self.path.open("rb")
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode) and status.st_size >= MAP_FROM_BYTES:
                self._file, self.size, self._modified = file, status.st_size, status.st_mtime_ns
                weakref.finalize(self, file.close)
            else:
                with file:
                    self._bytes = file.read()
                self.size = len(self._bytes)
        except (OSError, ValueError) as error:
            cause = ValueError("it is a folder") if os.path.isdir(self.path) else error
            raise ModelError(cannot("read", self.path, cause)) from error

    def close(self) -> None:
        """Let go of a large file, which Windows can't replace while it is open."""
        if self._file:
            self._file.close()

    @property
    def is_closed(self) -> bool:
        return self._file is not None and self._file.closed

    def is_at(self, path: PathLike) -> bool:
        try:
            return self.path is not None and os.path.isfile(path) and self.path.samefile(path)
        except (OSError, TypeError, ValueError):
            return False

    def view(self) -> memoryview:
        """All the bytes. A mapping lasts as long as some view of it does."""
        if self._file is None:
            return memoryview(self._bytes)
        return memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))

    def chunks(self, start: int) -> Iterator[tuple[int, bytes]]:
        """(position, bytes) from `start` to the end, a little at a time."""
        for position in range(start, self.size, _CHUNK_BYTES):
            if self._file is None:
                yield position, self._bytes[position : position + _CHUNK_BYTES]
            else:
                self._file.seek(position)
                yield position, self._file.read(_CHUNK_BYTES)
        if self._file:
            status = os.fstat(self._file.fileno())
            if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
                raise ModelError(f"{self.path}: the file changed after it was read")
