"""A quick sample of what `scripts.sweep_accelerator --classic` tries by the thousand."""

import pytest

from tests.graphs import sweep
from tests.hardware.litert.classic.differential import forecast, observe
from tflite_tac.hardware.litert.classic.book import CLASSIC

_SAMPLE = [f"{op} sample" for op in sorted(CLASSIC.kernels) if ":" not in op]
_SAMPLE += sweep.names("sample", each_op=0, graphs=40)
_BATCHES = 4


@pytest.mark.parametrize("batch", range(_BATCHES))
def test_the_forecast_agrees_with_the_delegate(batch, runtime, classic):
    compared = 0
    for name in _SAMPLE[batch::_BATCHES]:
        case = sweep.by_name(name)
        if observed := observe(case, runtime, classic):
            expected = forecast(case.model)
            assert observed.same_placement(expected), (name, observed, expected)
            compared += 1
    assert compared > len(_SAMPLE) / _BATCHES / 2
