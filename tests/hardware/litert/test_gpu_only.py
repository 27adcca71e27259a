"""The verdict on loading, for an app that allows the GPU alone."""

import pytest

import tflite_tac
from tests.graphs import one, several
from tests.hardware.litert.hazard_examples import matrix_product
from tflite_tac.runtime import RuntimeFailure
from tflite_tac.serde.new_model import model_bytes

CASES = {
    "all on the GPU": (one("ADD", ["f 2x4", "cd 4"]), True, True, "The model loads."),
    "one op on the CPU": (
        several(lambda g: [g("SQUEEZE", [g("SIN", ["f 1x2x4"])], "2x4")]),
        True,
        False,
        "The model loads only if the app also allows the CPU.",
    ),
    "dynamic-range int8": (matrix_product("32x3", "f 1x32x4"), False, False, "will not load"),
}


@pytest.mark.parametrize(("case", "loads", "alone", "words"), CASES.values(), ids=CASES)
def test_the_report_says_whether_the_cpu_is_needed(case, loads, alone, words):
    report = tflite_tac.inspect(model_bytes(case.model))
    assert (report.forecast.loads, report.to_dict()["forecast"]["loads_gpu_only"]) == (loads, alone)
    assert words in " ".join(report.render().split())


def test_the_interpreter_has_no_such_choice():
    data = model_bytes(CASES["one op on the CPU"][0].model)
    assert tflite_tac.inspect(data, profile="tflite-classic").forecast.loads_gpu_only is None


def loads_on(runtime, data, **options):
    try:
        runtime.load_gpu(data, **options).close()
    except RuntimeFailure:
        return False
    return True


@pytest.mark.accelerator
@pytest.mark.parametrize("name", CASES)
def test_the_accelerator_agrees(runtime, name):
    case, loads, alone, _ = CASES[name]
    found = [loads_on(runtime, model_bytes(case.model), cpu_fallback=cpu) for cpu in (True, False)]
    assert found == [loads, alone]


@pytest.mark.accelerator
@pytest.mark.parametrize("precision", ["float16", "float32"])
@pytest.mark.parametrize("rows", [8, 9, 16, 17])
def test_merged_rows_stop_the_load_from_a_number_on(runtime, rows, precision):
    data = model_bytes(matrix_product(f"{rows}x3", f"f 1x{rows}x4").model)
    expected = tflite_tac.inspect(data, precision=precision).forecast.loads
    assert loads_on(runtime, data, enforce_f32=precision == "float32") == expected
