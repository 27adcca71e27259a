"""The folder is written whole or not at all, and its manifest is checked when it is read."""

import json
from pathlib import Path

import pytest

import tflite_tac
from tests.cli import tac
from tests.fixtures.models import chain, saved
from tests.splitting.chaining import manifest_of
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.serde.new_model import model_bytes


def split(pattern):
    return tflite_tac.split(model_bytes(chain(pattern, 8)), pin_type="TANH=GPU")


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def folder(tmp_path):
    split("gcg").save(tmp_path / "out")
    return tmp_path / "out"


def test_a_new_split_replaces_the_old_one_and_nothing_else(folder):
    (folder / "notes.txt").write_text("mine")
    (folder / "piece_2_gpu.tflite").write_text("changed by hand")
    split("g").save(folder)
    found = contents(folder)
    assert sorted(found) == [
        "manifest.json",
        "notes.txt",
        "piece_0_gpu.tflite",
        "piece_2_gpu.tflite",
    ]
    assert found["piece_2_gpu.tflite"] == b"changed by hand"


@pytest.mark.parametrize("name", ["manifest.json", "piece_1_cpu.tflite"])
def test_a_foreign_file_in_the_way_stops_it(folder, name):
    (folder / name).write_text('{"name": "a web app"}')
    before = contents(folder)
    with pytest.raises(tflite_tac.OutputError, match="is not a former split's"):
        split("gcg").save(folder)
    assert contents(folder) == before


def test_the_input_is_never_replaced(folder):
    before = contents(folder)
    done = tac("split", folder / "piece_0_gpu.tflite", "-o", folder, "--strategy", "greedy")
    assert (done.status, contents(folder)) == (2, before)
    assert "is the input" in done.err


@pytest.mark.parametrize("failing", range(7))
@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_at_any_step_leaves_the_old_split(folder, monkeypatch, failing, error):
    before, rename, steps = contents(folder), Path.rename, iter(range(99))

    def unreliable(path, target):
        if next(steps) == failing:
            raise error
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", unreliable)
    with pytest.raises((tflite_tac.OutputError, KeyboardInterrupt)):
        split("cg").save(folder)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("name", "reason"), [("model.tflite", "it is a file"), ("no/such", "parent folder does not")]
)
def test_a_bad_place_leaves_nothing(tmp_path, name, reason):
    done = tac("split", saved(chain("gc"), tmp_path), "-o", tmp_path / name)
    assert done.status == 2
    assert reason in done.err
    assert list(contents(tmp_path)) == ["model.tflite"]


def test_json_output_is_the_manifest(tmp_path):
    done = tac("split", saved(chain("gc"), tmp_path), "-o", tmp_path / "out", "--format", "JSON")
    assert json.loads(done.out) == manifest_of(tmp_path / "out")


def first(manifest):
    return manifest["signatures"][0]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda m: m.update(format=2), "it has format 2"),
        (lambda m: m.pop("kind"), "not the manifest of a split model"),
        (lambda m: m.update(signatures=[]), "lists no signature"),
        (lambda m: first(m).pop("pieces"), r"missing required field `pieces`.*signatures\[0\]"),
        (lambda m: first(m).update(pieces=[]), "'serving_default' lists no pieces"),
        (lambda m: first(m)["pieces"][1].update(ops="3"), r"`int`, got `str`.*pieces\[1\].ops"),
        (lambda m: first(m)["tensors"][0].update(dtype="float32"), "did you mean FLOAT32"),
        (lambda m: first(m)["estimates"].update(plan=float("nan")), "not finite"),
        (lambda m: first(m)["pieces"].reverse(), "which nothing gives before it"),
        (lambda m: first(m)["pieces"][0].update(file="../a.tflite"), "in its folder"),
        (lambda m: first(m)["pieces"][0].update(file="gone.tflite"), "cannot read it"),
        (lambda m: first(m)["pieces"][0].update(sha256="0"), "not the file that was split"),
        (lambda m: first(m)["pieces"][1].update(inputs=[]), "not those in manifest.json"),
        (lambda m: first(m)["tensors"].pop(), "not among its signature's tensors"),
        (lambda m: first(m)["tensors"].append(first(m)["tensors"][0]), "listed twice"),
    ],
)
def test_a_damaged_manifest_is_refused(folder, damage, reason):
    manifest = manifest_of(folder)
    damage(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(tflite_tac.ModelError, match=reason):
        tflite_tac.SplitModel(folder, cpu_only=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_may_be_resaved_and_have_new_keys(folder, encoding):
    expected = tflite_tac.SplitModel(folder, cpu_only=True).manifest
    text = json.dumps(manifest_of(folder) | {"later": 1}, indent=1)
    (folder / "manifest.json").write_text(text, encoding=encoding, newline="\r\n")
    assert tflite_tac.SplitModel(folder, cpu_only=True).manifest == expected


def test_a_model_that_needs_no_piece_is_read_back_with_its_odd_names(tmp_path):
    graph = GraphBuilder()
    result = tflite_tac.split(model_bytes(graph.model(graph.input([1], name="x\udce9"))))
    result.save(tmp_path / "out")
    assert result.manifest.pieces == []
    assert tflite_tac.SplitModel(tmp_path / "out", cpu_only=True).manifest == result.manifest
