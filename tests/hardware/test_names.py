"""Every flag reads the name of a device, or of an op, in the same way."""

from dataclasses import replace

import pytest

import tflite_tac
from tests.fixtures.models import chain
from tflite_tac.serde.new_model import model_bytes


def test_a_device_with_a_dash_can_be_listed_pinned_and_calibrated(tmp_path):
    profile = tmp_path / "npu.toml"
    profile.write_text("[hardware.my_npu]\nadvantage = 2\n")
    options = {"profile": profile, "devices": "my-npu"}
    report = tflite_tac.inspect(model_bytes(chain("gg")), pin=".*=my-npu", **options)
    assert report.plan.by_device["MY_NPU"].ops == 2
    tflite_tac.calibrate(write_suite=tmp_path / "suite", **options)
    assert ",MY_NPU," in (tmp_path / "suite" / "timings.csv").read_text()


@pytest.mark.parametrize("name", ["CUSTOM:Mystery", "custom:mystery", "Mystery", "CUSTOM"])
def test_a_custom_op_has_the_same_names_for_every_flag(name):
    model = chain("g")
    (main,) = model.subgraphs
    ops = (replace(main.ops[0], type="CUSTOM", custom_code="Mystery"),)
    data = model_bytes(replace(model, subgraphs=(replace(main, ops=ops),)))
    result = tflite_tac.check(data, allow_fallback=name, pin_type=f"{name}=CPU")
    assert result.passed and not result.warnings
    assert not tflite_tac.check(data, allow_fallback="CUSTOM:Other").passed
