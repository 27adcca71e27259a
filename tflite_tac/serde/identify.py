"""Say what a file is when it is not a model, because people mix these up."""

import os
from contextlib import suppress

from tflite_tac.serde.schema import IDENTIFIER

_BY_PREFIX = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    b"/annex/objects/": "a git-annex pointer; fetch the model with `git annex get`",
    b"LITERTLM": "a .litertlm bundle; extract the .tflite models from it first",
    b"\x1f\x8b": "gzip-compressed; decompress it first",
    b"\x89HDF": "a Keras HDF5 file; convert it to .tflite first",
    b"GGUF": "a GGUF file; convert the original model to .tflite first",
}
_ZIP = b"PK\x03\x04"


def is_model_file(path: str | os.PathLike[str]) -> bool:
    """Whether it is a regular file that can be read, and begins as a model does."""
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return file.read(8)[4:] == IDENTIFIER
    return False


def why_not_a_model(data: memoryview) -> str | None:
    """None if the bytes begin as a .tflite file does."""
    start = bytes(data[:1024])
    if start[4:8] == IDENTIFIER:
        return None
    if not start:
        return "the file is empty"
    if kind := _recognise(start):
        return f"not a .tflite model: it is {kind}"
    if len(start) < 8:
        return f"the file is truncated: it has only {len(start)} bytes"
    return "not a .tflite model: bytes 4 to 7 are not 'TFL3'"


def _recognise(start: bytes) -> str | None:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    for prefix, kind in _BY_PREFIX.items():
        if text.startswith(prefix):
            return kind
    # MediaPipe pads the front of a bundle so that the models inside are aligned.
    if _ZIP in start[:8] or start.startswith(b"PK\x05\x06"):
        return "a zip archive or .task bundle; unzip it and use the .tflite file inside"
    if text.startswith(b"<") and any(tag in text.lower() for tag in (b"<html", b"<!doctype html")):
        return "an HTML page; download the raw file, not the page that shows it"
    if text.startswith(b"{"):
        return "JSON text"
    # A protobuf that opens with a small field 1 and goes on to one of ModelProto's others.
    if len(start) > 2 and start[0] == 0x08 and start[1] < 32 and start[2] in b"\x12\x1a\x22\x28:B":
        return "an ONNX model or another protobuf; convert it to .tflite first"
    return None
