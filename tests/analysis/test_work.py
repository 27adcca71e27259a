"""FLOPs and bytes of single ops, against figures worked out on paper."""

import math
import random
from dataclasses import replace

import pytest

from tflite_tac.analysis.work import _COUNTERS, work
from tflite_tac.calibration.network import Network
from tflite_tac.calibration.suite import suite
from tflite_tac.graph import Op, Sparsity, Tensor
from tflite_tac.graph.builtin import OP_CODES, options_for
from tflite_tac.hardware.profile import load_profile


def last_op(build, *shape, precision="float"):
    net = Network(precision)
    build(net, net.source(*shape))
    return net.ops[-1]


def test_every_builtin_op_has_a_class():
    assert set(OP_CODES) - set(_COUNTERS) == set()


@pytest.mark.parametrize(
    ("build", "op_class", "amount"),
    [
        (lambda n, x: n.conv(x, 16, 3, 2), "conv", 2 * 5 * 5 * 16 * 9 * 8),
        (lambda n, x: n.conv(x, 16), "matmul", 2 * 100 * 16 * 8),
        (lambda n, x: n.depthwise(x, 5), "depthwise", 2 * 800 * 25),
        (lambda n, x: n.dense(x, 3), "matmul", 2 * 100 * 8 * 3),
        (lambda n, x: n.matmul(x, n.transpose(x, 0, 1, 3, 2)), "matmul", 2 * 1000 * 8),
        (lambda n, x: n.pool(x, "MAX", 3, 1), "max_pool", 800 * 9),
        (lambda n, x: n.mean(x, 1, 2), "reduce", 800 + 2),
        (lambda n, x: n.resize(x, 20), "resize", 3200),
        (lambda n, x: n.concat(x, x), "copy", 1600),
        (lambda n, x: n.op("GATHER", [x, n.ints([0])], [1, 1, 10, 8]), "copy", 80),
        (lambda n, x: n.op("WHILE", [x]), "generic", 0),
    ],
)
def test_amounts(build, op_class, amount):
    found = work(last_op(build, 1, 10, 10, 8))
    assert (found.op_class, found.amount) == (op_class, amount)


@pytest.mark.parametrize(
    ("case", "flops"),
    [
        ("lstm_40x64_float", 2 * 40 * 8 * 64 * 64),
        ("upsample_24x24x32_float", 2 * 24 * 24 * 4 * 32 * 32),
    ],
)
def test_amounts_of_ops_with_unusual_inputs(case, flops):
    assert work(suite()[case].model().subgraphs[0].ops[0]).amount == flops


@pytest.mark.parametrize("precision", ["float", "int8", "uint8", "int16", "hybrid"])
def test_precision_and_weight_bytes(precision):
    found = work(last_op(lambda n, x: n.dense(x, 10), 1, 20, precision=precision))
    assert (found.precision, found.weight_bytes) == (
        precision,
        800 if precision == "float" else 200,
    )


def test_packed_half_and_sparse_weights_count_as_stored():
    op = last_op(lambda n, x: n.dense(x, 10), 1, 20)

    def with_weights(**fields):
        return work(replace(op, inputs=(op.inputs[0], replace(op.inputs[1], **fields))))

    packed, half = with_weights(dtype="INT4"), with_weights(dtype="FLOAT16")
    assert (packed.precision, packed.weight_bytes) == ("hybrid", 100)
    assert (half.precision, half.weight_bytes) == ("float", 400)
    sparse = with_weights(sparsity=Sparsity((), (), ()), data=memoryview(bytes(4 * 50)))
    assert sparse.amount == 2 * 50


def test_a_custom_op_is_not_taken_for_the_builtin_of_its_name():
    op = replace(last_op(lambda n, x: n.op("ABS", [x]), 1, 20), type="CUSTOM", custom_code="WHILE")
    assert work(op)[:3] == ("generic", "float", 20)


def test_any_malformed_op_gets_a_finite_cost():
    rng = random.Random(0)
    devices = load_profile("litert").devices.values()
    types = ["FLOAT32", "INT8", "UINT8", "INT16", "INT4", "STRING", "TYPE_99"]

    def tensor():
        sizes = rng.choices([0, 1, -1, 7, 2**31 - 1, -(2**31)], k=rng.choice([0, 1, 2, 4, 60]))
        return Tensor("", rng.choice(types), tuple(sizes))

    for op_type in [*OP_CODES, "BUILTIN_999"] * 30:
        inputs = [rng.choice([None, tensor(), tensor()]) for _ in range(rng.randrange(5))]
        outputs = [tensor() for _ in range(rng.randrange(3))]
        op = Op(op_type, tuple(inputs), tuple(outputs), options_for(op_type))
        for device in devices:
            assert 0 < device.cost(op) < 1e30 and math.isfinite(device.cost(op)), op
