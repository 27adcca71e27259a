"""Bad input gets one line with the cause, exit status 2, and no output file."""

import gzip
import io
import struct

import pytest
from ai_edge_litert import schema_py_generated as schema

import tflite_tac
from tests.cli import tac
from tests.fixtures import litert_schema as litert
from tests.fixtures.models import DEMO, branching, dense, saved
from tflite_tac.serde.new_model import model_bytes, model_chunks

GOOD = model_bytes(dense())


def assert_refused(folder, cause, *arguments):
    before = set(folder.iterdir())
    done = tac("annotate", *arguments, *([] if "-o" in arguments else ["-o", folder / "out"]))
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1), done
    assert cause in done.err
    assert set(folder.iterdir()) == before


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (GOOD[:5], "truncated"),
        (GOOD[:100], "truncated"),
        (GOOD[:-40], "truncated"),
        (b"".join(model_chunks(dense(), outside_buffers=True))[:-100], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS"),
        (b"\x08\x08\x12\x07pytorch\x1a\x052.1.0", "ONNX"),
        (gzip.compress(GOOD), "gzip"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>", "HTML page"),
        (b"just some text", "not a .tflite model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_model(data, cause, tmp_path):
    assert_refused(tmp_path, cause, saved(data, tmp_path))


def test_a_truncation_anywhere_is_refused():
    for size in range(0, len(GOOD), 7):
        with pytest.raises(tflite_tac.ModelError):
            tflite_tac.annotate(GOOD[:size])


def _set(table, **fields):
    def change(model):
        graph = model.subgraphs[0]
        tables = {
            "op": graph.operators[0],
            "options": graph.operators[0].builtinOptions,
            "tensor": graph.tensors[1],
            "graph": graph,
            "signature": model.signatureDefs[0],
            "port": model.signatureDefs[0].inputs[0],
            "model": model,
        }
        vars(tables[table]).update(fields)

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (_set("op", inputs=[0, 99]), "op 0: tensor index 99 is out of range"),
        (_set("op", outputs=[-2]), "tensor index -2 is out of range"),
        (_set("op", opcodeIndex=99), "op code index 99"),
        (_set("tensor", buffer=99), "tensor 1: buffer index 99"),
        (_set("graph", outputs=[99]), "tensor index 99"),
        (_set("signature", subgraphIndex=99), "subgraph index 99"),
        (_set("port", tensorIndex=99), "signature 'serving_default': tensor index 99"),
        (_set("options", elseSubgraphIndex=99), "subgraph index 99"),
        (_set("options", elseSubgraphIndex=0), "call each other in a circle"),
        (_set("model", metadata=[schema.MetadataT("x", 99)]), "metadata 'x': buffer index 99"),
        (_set("model", subgraphs=[]), "no subgraph"),
        (_set("tensor", shape=[1] * 33), "its rank is 33; the limit is 32"),
        (_set("tensor", shape=[2**30] * 2), "more elements than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_model(change, cause, tmp_path):
    data = litert.edited(model_bytes(branching()), change)
    assert_refused(tmp_path, cause, saved(data, tmp_path))


def _repeated(data, table, slot, times):
    """The vector in that slot, replaced by one that lists its first table many times over."""
    field = table.Pos + table.Offset(4 + 2 * slot)
    first = table.Indirect(table.Vector(table.Offset(4 + 2 * slot)))
    # Offsets point forward, so the vector goes between two copies of the file.
    vector = len(data)
    target = vector + 4 + 4 * times + first
    jumps = [target - (vector + 4 + 4 * index) for index in range(times)]
    head = bytearray(data)
    struct.pack_into("<I", head, field, vector - field)
    return bytes(head) + struct.pack(f"<I{times}I", times, *jumps) + data


@pytest.mark.parametrize(
    ("times", "cause"), [(200_000, "subgraphs; the limit is"), (90_000, "shared so often")]
)
def test_one_subgraph_listed_many_times_over(times, cause, tmp_path):
    data = _repeated(GOOD, schema.Model.GetRootAs(GOOD)._tab, 2, times)
    assert_refused(tmp_path, cause, saved(data, tmp_path))


def test_too_many_ops(tmp_path):
    data = _repeated(GOOD, schema.Model.GetRootAs(GOOD).Subgraphs(0)._tab, 3, 1_000_001)
    assert_refused(tmp_path, "1,000,001 ops; the limit is 1,000,000", saved(data, tmp_path))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--devices", "TPU"], "unknown device 'TPU'; known devices: CPU, GPU, NNAPI"),
        (["--devices", ""], "no device is listed"),
        (["--profile", "litret"], "did you mean litert?"),
        (["--profile", "missing.toml"], "missing.toml: cannot read it"),
        (["--strategy", "best"], "choose from optimal, greedy"),
        (["--format", "yaml"], "unknown format"),
        (["--pin", "(=CPU"], "no regular expression"),
        (["--pin", "conv"], "REGEX=DEVICE"),
        (["--pin", "conv=NNAPI"], "not among the listed devices: GPU, CPU"),
        (["--pin-type", "CONV2D=CPU"], "did you mean CONV_2D?"),
        (["--pin-type", "ADD_N=GPU"], "pinned to GPU, which refuses it: it has 3 inputs"),
        (["--skip-subgraph", "["], "no regular expression"),
        (["--rule", "squeeze-to-reshap"], "did you mean squeeze-to-reshape?"),
        (["--no-such-flag"], "--no-such-flag"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_option(flags, cause, tmp_path):
    assert_refused(tmp_path, cause, DEMO, *flags)


def test_bad_paths(tmp_path):
    assert_refused(tmp_path, "no such file", tmp_path / "missing\n.tflite")
    assert_refused(tmp_path, "it is a folder", tmp_path)
    assert_refused(tmp_path, "it is a folder", DEMO, "-o", tmp_path)
    assert_refused(tmp_path, "folder does not exist", DEMO, "-o", tmp_path / "a" / "out")
    assert_refused(tmp_path, "no file name", DEMO, "-o", "")
    assert_refused(tmp_path, "/dev/stdout", DEMO, "-o", "-")
    (tmp_path / "out.rtmeta").mkdir()
    flags = ["-o", tmp_path / "out.tflite", "--export-runtime-metadata"]
    assert_refused(tmp_path, "out.rtmeta: cannot write it", DEMO, *flags)


def test_library_misuse():
    with pytest.raises(tflite_tac.UsageError, match="a path or bytes, not NoneType"):
        tflite_tac.annotate(None)
    with pytest.raises(tflite_tac.UsageError, match="a name or a path, not 5"):
        tflite_tac.annotate(DEMO, profile=5)
    with pytest.raises(tflite_tac.UsageError, match="a path, not BytesIO"):
        tflite_tac.annotate(DEMO).save(io.BytesIO())
    with pytest.raises(TypeError, match="did you mean devices"):
        tflite_tac.annotate(DEMO, device="GPU")
