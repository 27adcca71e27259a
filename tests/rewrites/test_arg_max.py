"""ARG_MAX along the last axis."""

import numpy as np
import pytest

from tests.rewrites.drawn_ops import Draw
from tests.rewrites.harness import assert_declines, assert_fires

RULE = "arg-max-off-channels"


def arg_max(rng, shape, axis, dtype="FLOAT32"):
    draw = Draw(rng, dtype)
    draw.op("ARG_MAX", [draw.source(shape), [axis]], dtype="INT32", output_type=2)
    return draw.model()


@pytest.mark.parametrize("dtype", ["FLOAT32", "INT8", "INT32"])
@pytest.mark.parametrize("seed", range(5))
def test_the_indices_stay_the_same(runtime, seed, dtype):
    rng = np.random.default_rng(seed)
    shape = [int(rng.choice([-1, 3])), *rng.integers(2, 7, rng.integers(4)).tolist()]
    assert_fires(runtime, arg_max(rng, shape, int(rng.choice([-1, len(shape) - 1])), dtype), RULE)


def test_another_axis_is_left_alone():
    assert_declines(arg_max(None, [2, 3, 5], 1), RULE, "not the last")


@pytest.mark.accelerator
@pytest.mark.parametrize("shape", [[1, 6, 5, 21], [3, 4, 2], [2, 7]])
def test_the_gpu_finds_the_greatest_of_negative_values(runtime, shape):
    rng = np.random.default_rng(0)
    inputs = {"input_1": rng.uniform(-2, -1, shape).astype(np.float32)}
    result = assert_fires(runtime, arg_max(rng, shape, -1), RULE)
    assert result.report.forecast.cpu_ops == 0
    result.verify(runtime, gpu=True, inputs=inputs)
