"""Bundles for the tests, packed by Python's zipfile and by Google's litert-lm-builder."""

import io
import struct
import zipfile

from litert_lm_builder import litertlm_builder as builder
from litert_lm_builder import litertlm_peek

from tests.fixtures.models import DEMO, chain
from tflite_tac.serde.new_model import model_bytes

BLOCKED = DEMO.read_bytes()
"""It has ops on the CPU, and none after a rewrite."""
CLEAN = model_bytes(chain("gg"))
MEMBERS = {"first.tflite": BLOCKED, "labels.txt": b"cat\ndog\n", "second.tflite": CLEAN}


class Pipe(io.BytesIO):
    def seek(self, *arguments):
        raise OSError("a pipe can't seek")


def task(members=MEMBERS, *, alignment=4, zip64=False, streamed=False, **options):
    """As MediaPipe packs it, with zeros in front of each header."""
    stream = Pipe() if streamed else io.BytesIO()
    with zipfile.ZipFile(stream, "w", **options) as archive:
        archive.comment = b"a comment"
        for name, content in members.items() if isinstance(members, dict) else members:
            if not streamed:
                header = 30 + len(name.encode()) + 20 * zip64
                stream.write(bytes(-(stream.tell() + header) % alignment))
                archive.start_dir = stream.tell()
            with archive.open(name, "w", force_zip64=zip64) as member:
                member.write(content)
    return stream.getvalue()


def unzipped(data):
    """Reading checks each checksum."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def starts(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        headers = [info.header_offset for info in archive.infolist()]
    return [at + 30 + sum(struct.unpack_from("<HH", data, at + 26)) for at in headers]


def litertlm(folder, models=(BLOCKED, CLEAN), **model_options):
    """A model, a tokenizer, and then further models."""
    packer = builder.LitertLmFileBuilder()
    packer.add_system_metadata(builder.Metadata("Authors", "us", builder.DType.STRING))
    (folder / "tokenizer.model").write_bytes(b"pieces" * 100)
    for index, (model, role) in enumerate(zip(models, builder.TfLiteModelType, strict=False)):
        (folder / f"{index}.bin").write_bytes(model)
        packer.add_tflite_model(str(folder / f"{index}.bin"), role, **model_options)
        if not index:
            packer.add_sentencepiece_tokenizer(str(folder / "tokenizer.model"))
    with (folder / "model.litertlm").open("wb") as file:
        packer.build(file)
    return folder / "model.litertlm"


def peeked(path, folder):
    """What the builder's own reader prints, and the files that it extracts."""
    folder.mkdir()
    text = io.StringIO()
    litertlm_peek.peek_litertlm_file(str(path), str(folder), text)
    files = {file.name: file.read_bytes() for file in sorted(folder.iterdir())}
    return text.getvalue().replace(str(folder), ""), files
