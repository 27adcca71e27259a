"""The bodies of scatters and window reductions."""

from dataclasses import replace

import numpy as np
import pytest

import tflite_tac
from tests.graphs import RandomGraph, several
from tests.hardware.litert.qualcomm.examples import pooled_volume
from tflite_tac.runtime import RuntimeFailure
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.serde.reader import read_model


def index_add(g):
    own = RandomGraph(prefix="body/")
    g.callees.append(replace(own.subgraph(own.op("ADD", [own.data([]), own.data([])])), name="sum"))
    rows = g.fed([[1, 2], [3, 4], [5, 6]], "FLOAT32")
    options = {"update_window_dims": (1,), "index_vector_dim": 1}
    options |= dict.fromkeys(("inserted_window_dims", "scatter_dims_to_operand_dims"), (0,))
    inputs = [g.constant(np.zeros((2, 2))), g.ints([[1], [0], [1]]), rows]
    return [g.op("STABLEHLO_SCATTER", inputs, update_computation_subgraph_index=1, **options)]


def test_a_scatter_that_adds_fails_check_and_loads_after_optimize(runtime):
    case = several(index_add)
    with pytest.raises(RuntimeFailure, match="Only update, Add"):
        runtime.load_cpu(data := model_bytes(case.model)).run(case.inputs)
    assert "scatter-body" in str(tflite_tac.check(data).models[0].failures)
    with runtime.load_cpu(result := tflite_tac.optimize(data).to_bytes()) as loaded:
        (sums,) = loaded.run(case.inputs).values()
    assert sums.tolist() == [[3, 4], [6, 8]]
    assert tflite_tac.check(result).passed


@pytest.mark.parametrize("devices", ["GPU,CPU", "NPU,CPU"])
def test_no_rule_touches_the_body_of_a_window(devices):
    data = model_bytes(pooled_volume("MAXIMUM").model)
    result = tflite_tac.optimize(data, devices=devices).to_bytes()
    assert [op.type for op in read_model(result).model.subgraphs[1].ops] == ["STABLEHLO_MAXIMUM"]
    assert tflite_tac.verify(data, result).passed
