"""The forecast against what the accelerator was recorded doing with public models."""

import json

import pytest

import tflite_tac
from tests import corpus

# The recording measures against the CPU, so it can't show these.
WRONG_ON_THE_CPU_TOO = {
    "attn_einsum_int16": {"per-channel-matmul"},
    "passthrough_no_ops": {"returned-input"},
}


def report_on(path):
    return tflite_tac.inspect(path, profile="litert").to_dict()


def wrong_outputs(path):
    return {h["kind"] for h in report_on(path)["hazards"] if h["effect"] == "wrong-output"}


@corpus.each_model("models", "cases")
def test_the_forecast_matches_the_recording(path):
    rows = map(json.loads, (path.parent / "accelerator.jsonl").read_text().splitlines())
    (recorded,) = [row for row in rows if row["model"] == path.name]
    report = report_on(path)
    if recorded["status"] != "loads":
        assert report["forecast"]["loads"] is not True
        return
    assert report["forecast"]["loads"] is True
    devices = [op["forecast"] for subgraph in report["subgraphs"] for op in subgraph["ops"]]
    assert devices.count("CPU") == recorded["cpu_ops"]
    if recorded.get("gpu_error", 0) < 0.05:
        kinds = {hazard["kind"] for hazard in report["hazards"] if hazard["strikes"]}
        assert kinds == WRONG_ON_THE_CPU_TOO.get(path.stem, set())


@pytest.mark.corpus
@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("pad_rank3", {"pad-rank-3"}),
        ("fc_flatten", {"fully-connected-flatten"}),
        ("add_i32_const_1d", {"low-rank-integer-constant"}),
        ("blazeface_full_sparse", {"sparse-float16-weights"}),
        ("ok_pad_rank4", set()),
        ("ok_fc_reshape_first", set()),
        ("ok_add_i32_const_4d", set()),
    ],
)
def test_reported_wrong_outputs_are_hazards_and_their_ways_out_are_not(name, kinds):
    assert wrong_outputs(corpus.model(name)) == kinds
