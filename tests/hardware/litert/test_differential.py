"""A quick sample of what scripts/sweep_accelerator.py tries by the thousand."""

import pytest

from tests.graphs import sweep
from tests.hardware.litert.differential import forecast, observe
from tflite_tac.graph.ops import LLM_KERNELS
from tflite_tac.hardware.litert.classic.book import CLASSIC
from tflite_tac.hardware.litert.ml_drift.book import ML_DRIFT

_SAMPLE = sweep.names("sample", each_op=1, graphs=24)
_BATCHES = 8


def test_the_generator_covers_every_op_of_both_delegates():
    # The kernels for language models need attributes and caches that it does not build.
    assert {*ML_DRIFT.kernels, *CLASSIC.kernels} - set(sweep.OPS) == LLM_KERNELS


@pytest.mark.accelerator
@pytest.mark.parametrize("batch", range(_BATCHES))
def test_the_forecast_agrees_with_the_accelerator(batch, runtime):
    compared = 0
    for name in _SAMPLE[batch::_BATCHES]:
        case = sweep.by_name(name)
        if observed := observe(case, runtime, runtime):
            expected = forecast(case.model)
            assert observed.same_placement(expected), (name, observed, expected)
            assert expected.wrong or not observed.wrong, f"{name}: a wrong output has no hazard"
            compared += 1
    assert compared > len(_SAMPLE) / _BATCHES / 2
