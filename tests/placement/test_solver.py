"""The solver against brute force, with a price worked out independently of the package's."""

import itertools
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import tflite_tac
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.placement import program
from tflite_tac.placement.problem import HOST, Flow, Problem, price
from tflite_tac.placement.solver import solve
from tflite_tac.serde.new_model import model_bytes


def random_problem(seed, devices, ops, scale=1.0):
    rng = random.Random(seed)

    def numbers(high):
        return tuple(scale * rng.choice([0, rng.uniform(0, high), high]) for _ in range(devices))

    flows = [
        Flow(op, rng.sample(later, min(len(later), rng.randint(1, 3))), numbers(30), numbers(30))
        for op in range(HOST, ops)
        if (later := [*range(op + 1, min(ops, op + 8)), HOST])
    ]
    cpu = rng.randrange(devices)
    choices = [[d for d in range(devices) if d == cpu or rng.random() < 0.8] for _ in range(ops)]
    if seed % 3 == 0:
        choices[rng.randrange(ops)] = [rng.randrange(devices)]
    costs = [tuple(scale * rng.uniform(0, 80) for _ in range(devices)) for _ in range(ops)]
    startup = numbers(60) if seed % 2 else (0,) * devices
    handover = [0 if d == cpu else cost for d, cost in enumerate(numbers(60))] * (seed % 5 < 2)
    return Problem(costs, flows, startup, cpu, handover=handover), choices


def plain_price(problem, assignment):
    where = dict(enumerate(assignment)) | {HOST: problem.cpu}
    total = sum(problem.costs[op][device] for op, device in enumerate(assignment))
    total += sum(problem.startup[device] for device in set(assignment))
    if problem.handover and problem.cpu in assignment:
        total += sum(problem.handover[device] for device in set(assignment))
    for flow in problem.flows:
        others = {where[reader] for reader in flow.readers} - {where[flow.producer]}
        total += sum(flow.upload[device] for device in others)
        total += flow.download[where[flow.producer]] if others else 0
    return total


@pytest.mark.parametrize(("devices", "ops"), [(2, 9), (3, 6), (4, 5)])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e7])
def test_the_cost_equals_brute_force(devices, ops, scale):
    for seed in range(60):
        problem, choices = random_problem(seed, devices, ops, scale)
        best = min(plain_price(problem, each) for each in itertools.product(*choices))

        solution = solve(problem, choices)

        assert solution.slack == 0
        assert all(device in row for device, row in zip(solution.assignment, choices, strict=True))
        assert plain_price(problem, solution.assignment) == pytest.approx(best, rel=1e-9, abs=0)
        assert price(problem, solution.assignment).total == pytest.approx(best, rel=1e-9, abs=0)


def triangle():
    """Three ops that each lack another device. Halves beat every whole assignment."""
    moves = (1.0, 1.0, 1.0), (0.0, 0.0, 0.0)
    flows = [Flow(a, [b], *moves) for a, b in ((0, 1), (0, 2), (1, 2))]
    return Problem([(0, 0, 0)] * 3, flows, (0, 0, 0), 2), [[0, 1], [1, 2], [0, 2]]


def test_a_fractional_relaxation_is_branched_on():
    problem, choices = triangle()
    solution = solve(problem, choices)
    assert (price(problem, solution.assignment).total, solution.slack) == (2, 0)


def test_past_the_effort_bound_the_gap_is_reported(monkeypatch):
    monkeypatch.setattr(program, "_MAX_OPS_TO_BRANCH_ON", 0)
    problem, choices = triangle()
    solution = solve(problem, choices)
    assert price(problem, solution.assignment).total - solution.slack == pytest.approx(1.5, 1e-4)


def test_ties_go_to_the_device_listed_first():
    flows = [Flow(op, [op + 1], (1, 1, 1), (0, 0, 0)) for op in range(4)]
    problem = Problem([(5, 5, 5)] * 5, flows, (0, 0, 0), 2)
    assert solve(problem, [[0, 1, 2]] * 5).assignment == [0] * 5
    assert solve(problem, [[1, 2]] * 5).assignment == [1] * 5


@pytest.mark.parametrize("profile", ["tac", "litert"])
@pytest.mark.parametrize(("devices", "ops"), [("GPU,CPU", 5), ("GPU,NNAPI,CPU", 3)])
def test_no_set_of_pins_beats_the_plan(profile, devices, ops):
    for seed in range(4):
        rng, g = random.Random(seed), GraphBuilder()
        tensors = [g.input([1, rng.choice([10, 2_000_000])])]
        for index in range(ops):
            op_type = rng.choice(["ADD", "MUL", "DIV", "FLOOR_MOD"])
            tensors.append(g.op(op_type, rng.choices(tensors, k=2), name=f"op{index}"))
        model = model_bytes(g.model(tensors[-1]))
        report = tflite_tac.annotate(model, profile=profile, devices=devices).report
        accepted = [
            [f"{op.name}={device}" for device, cost in op.costs.items() if cost is not None]
            for op in report.subgraphs[0].ops
        ]
        costs = []
        for pins in itertools.product(*accepted):
            try:
                pinned = tflite_tac.annotate(model, profile=profile, devices=devices, pin=pins)
            except tflite_tac.UsageError as error:
                assert "would go wrong" in str(error)
            else:
                costs.append(pinned.report.plan.cost)
        assert report.plan.optimal
        assert report.plan.cost == pytest.approx(min(costs), rel=1e-9)


@pytest.mark.parametrize("devices", [2, 3])
def test_a_cost_that_means_never_does_not_swamp_the_others(devices):
    for seed in range(40):
        problem, choices = random_problem(3 * seed + 1, devices, 6)
        never = tuple(0 if device == problem.cpu else 1e25 for device in range(devices))
        flows = [f._replace(download=never) if i % 3 else f for i, f in enumerate(problem.flows)]
        problem = replace(problem, flows=flows)
        best = min(plain_price(problem, each) for each in itertools.product(*choices))
        assert plain_price(problem, solve(problem, choices).assignment) == pytest.approx(best)


def test_a_script_may_use_highs_with_threads_of_its_own():
    code = """
import highspy
from tests.placement.test_solver import *
def own_solve():
    highs = highspy.Highs()
    highs.setOptionValue("threads", 2)
    highs.addVariable(0, 1, 1)
    assert highs.run() == highspy.HighsStatus.kOk
own_solve()
test_a_fractional_relaxation_is_branched_on()
own_solve()
"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)


def test_a_failed_solve_is_not_called_optimal(monkeypatch):
    monkeypatch.setattr("highspy.Highs.run", lambda self: None)
    problem, choices = triangle()
    solution = solve(problem, choices)
    assert solution.slack == pytest.approx(price(problem, solution.assignment).total, abs=1e-3)
