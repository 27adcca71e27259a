"""What a release offered or wrote keeps working. Add to this folder, and change nothing in it.

format_1 holds `tests.fixtures.models.dense()`, rewritten and pinned under profile.toml.
"""

import json
from pathlib import Path

import jsonschema
import numpy as np

import tflite_tac
from tests.released import interface

FORMAT_1 = Path(__file__).with_name("format_1")
ANNOTATED = FORMAT_1 / "annotated.tflite"


def test_every_promise_is_kept():
    offered = set(interface.offered())
    # An argument that has become optional can still be passed.
    offered |= {f"{line[:-1]} required)" for line in offered if line.startswith("argument ")}
    assert set(interface.promised()) - offered == set()


def test_nothing_becomes_public_by_accident():
    assert set(interface.offered()) - set(interface.promised()) == set(), interface.__doc__


def test_an_annotated_model():
    metadata = tflite_tac.read_metadata(ANNOTATED)
    assert metadata.hardwares.hardware_name == ("DSP", "GPU", "CPU")
    assert [
        (op.index, op.hardware, op.op_costs) for op in metadata.subgraph_metadata[0].op_metadata
    ] == [
        (0, 2, (-1, np.float32(52.8), 264)),
        (1, 2, (1.125, np.float32(1.8), 4.5)),
        (2, 0, (250_000, 0, 1_000_000)),
    ]

    report = tflite_tac.inspect(ANNOTATED)
    assert (report.stored_plan, report.plan.stored, report.profile) == ("current", True, "board")
    assert [op.device for op in report.subgraphs[0].ops] == ["CPU", "CPU", "DSP"]


def test_its_plan_head_is_still_replaced():
    again = tflite_tac.annotate(ANNOTATED, profile="tac").to_bytes()
    assert again.count(b"TAC_PROVENANCE") == 1


def test_a_profile():
    report = tflite_tac.inspect(ANNOTATED, profile=FORMAT_1 / "profile.toml", devices="dsp,npu")
    first, _, last = report.subgraphs[0].ops
    assert (first.costs["DSP"], last.costs["DSP"]) == (None, 250_000)
    assert (first.costs["NPU"] > 0, last.costs["NPU"]) == (True, None)


def test_a_report():
    path = FORMAT_1 / "report.json"
    jsonschema.validate(
        json.loads(path.read_text()), json.loads(interface.REPORT_SCHEMA.read_text())
    )
    options = {"baseline": path, "profile": FORMAT_1 / "profile.toml", "devices": "dsp,gpu"}
    assert tflite_tac.check(ANNOTATED, **options).passed


def test_a_split_model(runtime):
    x = np.linspace(-1, 1, 16, dtype=np.float32).reshape(1, 16)
    with runtime.load_cpu(ANNOTATED) as whole, tflite_tac.SplitModel(FORMAT_1 / "split") as pieces:
        np.testing.assert_allclose(pieces({"x": x})["y"], whole.run({"x": x})["y"], atol=1e-6)
