"""Built cases of what files may hold."""

import io
import mmap
import shutil
import struct
import subprocess
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tflite_tac
from tests.fixtures import litert_schema as litert
from tests.fixtures.intact import assert_extras_survive, assert_intact, outputs_match
from tests.fixtures.models import branching, dense, saved
from tflite_tac.files import write_file
from tflite_tac.graph import Metadata, Tensor
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.serde import source
from tflite_tac.serde.new_model import model_bytes, model_chunks
from tflite_tac.serde.reader import read_model

FILES = {"labels.txt": b"cat\ndog\n", "vocabulary.txt": b"PK\x05\x06" * 9}


def with_zip(data, files=FILES, comment=b""):
    stream = io.BytesIO(data)
    stream.seek(0, io.SEEK_END)
    with zipfile.ZipFile(stream, "w") as archive:
        archive.comment = comment
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return stream.getvalue()


def with_zip_64(data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 10)
        return with_zip(data)


def outside_buffers():
    return b"".join(model_chunks(dense(), outside_buffers=True))


def shared_outside_buffer():
    """Two indices for one Buffer table, whose offset must move once."""
    data = bytearray(outside_buffers())
    table = schema.Model.GetRootAs(data)._tab
    vector = table.Vector(table.Offset(12))
    struct.pack_into("<I", data, vector + 12, struct.unpack_from("<I", data, vector + 4)[0] - 8)
    return bytes(data)


def large_custom_options():
    def change(model, offset):
        op = model.subgraphs[0].operators[2]
        op.largeCustomOptionsOffset, op.largeCustomOptionsSize = offset, 7

    size = len(litert.edited(model_bytes(dense()), lambda model: change(model, 2)))
    return litert.edited(model_bytes(dense()), lambda model: change(model, size)) + b"options"


def control_dependencies():
    model = dense()
    return model_bytes(
        replace(model, subgraphs=(replace(model.subgraphs[0], control_edges=((0, 2),)),))
    )


def no_buffers():
    g = GraphBuilder()
    model = g.model(g.op("TANH", [g.input([4])]))
    return litert.edited(model_bytes(model), lambda unpacked: setattr(unpacked, "buffers", None))


def zip_as_last_buffer():
    model = replace(dense(), metadata=(Metadata("assets", with_zip(b"", {"a": b"1" * 12})),))
    data = model_bytes(model)
    return data[: data.rindex(b"PK\x05\x06") + 22]


CASES = {
    "if": lambda: model_bytes(branching()),
    "zip": lambda: with_zip(model_bytes(dense())),
    "empty zip": lambda: with_zip(model_bytes(dense()), {}),
    "zip with a comment": lambda: with_zip(model_bytes(dense()), comment=b"made by hand"),
    "zip64": lambda: with_zip_64(model_bytes(dense())),
    "concatenated zip": lambda: model_bytes(dense()) + with_zip(b""),
    "zip after outside buffers": lambda: with_zip(outside_buffers()),
    "outside buffers": outside_buffers,
    "shared outside buffer": shared_outside_buffer,
    "large custom options": large_custom_options,
    "control dependencies": control_dependencies,
    "trailing text": lambda: model_bytes(dense()) + b"INFO: done\n",
}


@pytest.mark.parametrize("case", CASES)
def test_nothing_is_lost(case, runtime):
    before = CASES[case]()
    after = tflite_tac.annotate(before).to_bytes()

    assert_intact(before, after)
    assert outputs_match(runtime, before, after)
    other = tflite_tac.annotate(after, profile="tac", devices="nnapi").to_bytes()
    assert_intact(before, other)
    assert tflite_tac.annotate(other).to_bytes() == after


@pytest.mark.parametrize("case", [name for name in CASES if name != "if"])
def test_nothing_is_lost_in_a_rewrite(case, runtime):
    before = CASES[case]()
    result = tflite_tac.annotate(before, rewrite=True)
    after = result.to_bytes()

    assert result.report.rewrites
    assert_extras_survive(before, after, may_change=[b"model_control_dependencies"])
    assert outputs_match(runtime, before, after)
    other = tflite_tac.annotate(after, profile="tac").to_bytes()
    assert outputs_match(runtime, before, other)
    assert tflite_tac.annotate(other, rewrite=True).to_bytes() == after


def test_buffer_zero_stays_empty_in_a_file_without_buffers():
    assert litert.buffers(tflite_tac.annotate(no_buffers()).to_bytes())[0] == (0, b"")


def test_a_zip_inside_a_buffer_is_content():
    before = zip_as_last_buffer()
    assert tflite_tac.annotate(before).to_bytes().endswith(before)


def test_a_damaged_zip_is_refused():
    before = with_zip(model_bytes(dense())).replace(b"PK\x03\x04", b"PK??")
    with pytest.raises(tflite_tac.ModelError, match="zip is damaged"):
        tflite_tac.annotate(before)


@pytest.mark.parametrize("lost", [1, 40, 200])
def test_a_file_that_is_cut_off_in_its_zip_is_refused(lost):
    with pytest.raises(tflite_tac.ModelError, match="truncated or damaged"):
        tflite_tac.annotate(with_zip(model_bytes(dense()))[:-lost])


def test_a_zip_is_found_behind_any_amount_of_padding():
    before = with_zip(model_bytes(dense()))
    after = tflite_tac.annotate(before + bytes(100_000)).to_bytes()
    assert_extras_survive(before, after[:-100_000])


def test_an_offset_may_straddle_two_chunks(monkeypatch):
    before = with_zip(outside_buffers())
    expected = tflite_tac.annotate(before).to_bytes()
    monkeypatch.setattr(source, "_CHUNK_BYTES", 3)
    assert tflite_tac.annotate(before).to_bytes() == expected


def with_external_weights(name):
    def change(model):
        weights = next(t for t in model.subgraphs[0].tensors if list(t.shape) == [8, 16])
        weights.buffer, weights.externalBuffer = 0, 5
        model.externalBufferGroups = [schema.ExternalBufferGroupT(name=name)]
        model.externalBuffers = [schema.ExternalBufferT(id=5, length=512)]

    return litert.edited(model_bytes(dense()), change)


@pytest.mark.parametrize("absolute", [False, True])
def test_external_weights_are_never_overwritten_or_moved(absolute, tmp_path):
    holder = tmp_path / "weights.bin"
    data = with_external_weights(str(holder) if absolute else holder.name)
    for model in (data, saved(data, tmp_path)):
        with pytest.raises(tflite_tac.UsageError, match="external weights are in that file"):
            tflite_tac.annotate(model).save(holder)
    holder.write_bytes(data)
    with pytest.raises(tflite_tac.ModelError, match="in the model file itself"):
        tflite_tac.annotate(holder)


def test_external_buffers_are_kept_and_mentioned():
    before = with_external_weights("weights.bin")
    result = tflite_tac.annotate(before)

    assert_intact(before, result.to_bytes())
    assert "other files" in result.report.warnings[0]


def test_newer_ops_and_types_are_carried_through_on_the_cpu():
    def change(model):
        graph = model.subgraphs[0]
        model.operatorCodes[graph.operators[0].opcodeIndex].builtinCode = 999
        graph.tensors[graph.outputs[0]].type = 99

    before = litert.edited(model_bytes(dense()), change)
    result = tflite_tac.annotate(before, profile="tac", devices="nnapi")

    assert_intact(before, result.to_bytes())
    ops = result.report.subgraphs[0].ops
    assert [(op.op, op.device, op.unknown) for op in ops] == [
        ("BUILTIN_999", "CPU", True),
        ("SQUEEZE", "NNAPI", False),
        ("TANH", "CPU", True),
    ]


def test_an_unknown_model_field_is_refused_but_can_be_inspected(monkeypatch):
    def end_with_extra_field(builder):
        builder.PrependInt32Slot(10, 7, 0)
        return builder.EndObject()

    monkeypatch.setattr(schema, "ModelStart", lambda builder: builder.StartObject(11))
    monkeypatch.setattr(schema, "ModelEnd", end_with_extra_field)
    before = litert.pack(litert.unpack(model_bytes(dense())))

    assert len(tflite_tac.inspect(before).subgraphs[0].ops) == 3
    with pytest.raises(tflite_tac.ModelError, match="Model table has a field that is unknown"):
        tflite_tac.annotate(before)


def test_weights_stay_views_of_the_file():
    data = model_bytes(dense())
    weights = read_model(data).model.subgraphs[0].ops[0].inputs[1].values()
    assert np.shares_memory(weights, np.frombuffer(data, np.uint8))


@pytest.mark.huge
def test_a_file_over_2_gb(tmp_path, runtime):
    rows, width = 36_000, 16_384
    table = np.zeros((rows, width), np.float32)
    table[-1] = np.arange(width)
    g = GraphBuilder()
    weights = Tensor("table", "FLOAT32", table.shape, data=memoryview(table).cast("B"))
    found = g.op("GATHER", [weights, g.input([1], "INT32", "row")], [1, width])
    model = g.model(g.op("ADD", [found, g.constant(np.full(width, 0.5))], name="out"))
    path = tmp_path / "huge.tflite"
    write_file(path, model_chunks(model))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", "cat")
    assert path.stat().st_size > 2**31

    def run():
        with runtime.load_cpu(path) as loaded:
            return loaded.run({"row": np.int32([rows - 1])})["out"]

    try:
        before = run()
        tflite_tac.annotate(path).save(path)
        size = path.stat().st_size
        assert run().tobytes() == before.tobytes() == (table[-1] + 0.5).tobytes()
        assert subprocess.run([shutil.which("unzip"), "-tq", path]).returncode == 0
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            root = schema.Model.GetRootAs(data)
            assert [root.Buffers(i).Offset() % 16 for i in (1, 2)] == [0, 0]
            assert root.Buffers(2).Offset() > 2**31
        tflite_tac.annotate(path).save(path)
        assert path.stat().st_size == size
        assert len(tflite_tac.read_metadata(path).subgraph_metadata[0].op_metadata) == 2
    finally:
        path.unlink()


def test_a_flatbuffer_that_would_pass_2_gb_is_refused(monkeypatch, tmp_path):
    path = saved(dense(), tmp_path)
    monkeypatch.setattr("tflite_tac.serde.edit.MAX_FLATBUFFER_BYTES", path.stat().st_size + 10)
    with pytest.raises(tflite_tac.ModelError, match="past the format's 2 GB"):
        tflite_tac.annotate(path)
