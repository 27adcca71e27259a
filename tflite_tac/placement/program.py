"""Placement as an integer program, solved by HiGHS.

    x[op, device] in {0, 1}, one device an op
    up[tensor, device]   >= x[reader, device] - x[producer, device]
    down[tensor, device] >= x[producer, device] - x[reader, device]

With two devices this is a minimum cut, so its relaxation is already integral.
"""

from collections.abc import Sequence
from typing import Any

import highspy
import numpy as np
from numpy.typing import NDArray

from tflite_tac.placement.problem import Problem, price

Floats = NDArray[np.float64]

# Added per place in the device list. Above HiGHS's tolerance, below any cost that matters.
_TIE_BREAK = 1e-6
# Effort is bounded by counts and not by the clock, so that equal input gives equal output.
_MAX_NODES = 500
_MAX_OPS_TO_BRANCH_ON = 1000


def solve_program(problem: Problem, choices: Sequence[Sequence[int]]) -> tuple[list[int], float]:
    """The best assignment found, start-up aside, and how much cheaper the best may be."""
    allowed = np.zeros((len(choices) + 1, len(problem.startup)), bool)
    allowed[-1, problem.cpu] = True
    ops = np.repeat(np.arange(len(choices)), [len(row) for row in choices])
    allowed[ops, [device for row in choices for device in row]] = True

    program = _Program(problem, allowed)
    shares, bound = program.run(integer=False)
    undecided = shares.max(axis=1) < 1 - 1e-6
    if not undecided.any():
        return shares[:-1].argmax(axis=1).tolist(), 0.0

    small = np.count_nonzero(allowed.sum(axis=1) > 1) <= _MAX_OPS_TO_BRANCH_ON
    if small:
        shares, bound = program.run(integer=True)
    elif np.count_nonzero(undecided) <= _MAX_OPS_TO_BRANCH_ON:
        # Keep what the relaxation settled, and branch on the rest alone.
        shares, _ = _Program(problem, np.where(undecided[:, None], allowed, shares > 0.5)).run(True)
    assignment = np.where(allowed, shares, -1)[:-1].argmax(axis=1).tolist()
    cost = price(problem, assignment)
    slack = cost.ops + cost.transfers - bound
    return assignment, slack if slack > program.tolerance + 1e-9 * bound else 0.0


class _Program:
    """Only what is still open becomes a column; a settled op enters its rows as a constant."""

    def __init__(self, problem: Problem, allowed: NDArray[np.bool_]) -> None:
        self.open = allowed & (allowed.sum(axis=1) > 1)[:, None]
        self.settled = (allowed & ~self.open).astype(float)
        self.column = np.full(allowed.shape, -1)
        self.column[self.open] = np.arange(np.count_nonzero(self.open))
        costs = np.array([*problem.costs, [0.0] * allowed.shape[1]])
        cheapest = np.where(allowed, costs, np.inf).min(axis=1)
        self.offset = float(cheapest.sum())
        self.objective = [(costs - cheapest[:, None])[self.open]]
        self.rows: list[tuple[NDArray[Any], Floats, Floats, Floats]] = []

        one_each = self.column[self.open.any(axis=1)]
        ones = np.ones(len(one_each))
        self.rows.append((one_each, np.ones(one_each.shape), ones, ones))
        if problem.flows:
            self._add_transfers(problem)

        # A profile may count in seconds, which would drown in the solver's absolute tolerances.
        positive = np.concatenate(self.objective)
        positive = np.sort(positive[positive > 0])
        self.unit = min(1.0, float(positive[len(positive) // 2])) if len(positive) else 1.0
        self.tolerance = _TIE_BREAK * self.unit * allowed.size

    def _add_transfers(self, problem: Problem) -> None:
        producers, readers, uploads, downloads = zip(*problem.flows, strict=True)
        flow = np.repeat(np.arange(len(readers)), [len(ops) for ops in readers])
        reader = np.array([op for ops in readers for op in ops])
        producer = np.array(producers)[flow]
        for costs, there, away in ((uploads, reader, producer), (downloads, producer, reader)):
            for device, cost in enumerate(np.array(costs).T):
                self._add_moves(flow, cost, there, away, device)

    def _add_moves(
        self, flow: NDArray[Any], cost: Floats, there: NDArray[Any], away: NDArray[Any], device: int
    ) -> None:
        """A column per flow that is 1 if some edge has `there` on the device and `away` off it."""
        column, settled = self.column[:, device], self.settled[:, device]
        possible = ((column[there] >= 0) | (settled[there] > 0)) & (settled[away] == 0)
        keep = possible & (cost[flow] > 0) & (there != away)
        there, away = there[keep], away[keep]
        flows, moves = np.unique(flow[keep], return_inverse=True)
        first = sum(map(len, self.objective))
        self.objective.append(cost[flows])
        columns = np.stack([first + moves, column[there], column[away]], axis=1)
        signs = np.broadcast_to([1.0, -1.0, 1.0], columns.shape)
        self.rows.append((columns, signs, settled[there], np.full(len(there), highspy.kHighsInf)))

    def run(self, integer: bool) -> tuple[Floats, float]:
        """Each op's share on each device, and a lower bound on the cost."""
        highs = highspy.Highs()
        for option, value in {
            "output_flag": False,
            "threads": 1,
            "mip_rel_gap": 0.0,
            "mip_abs_gap": 0.0,
            "mip_max_nodes": _MAX_NODES,
        }.items():
            highs.setOptionValue(option, value)
        highs.passModel(self._model(integer))
        highs.run()
        shares = self.settled.copy()
        shares[self.open] = np.array(highs.getSolution().col_value)[: len(self.objective[0])]
        info = highs.getInfo()
        proven = integer or highs.getModelStatus() == highspy.HighsModelStatus.kOptimal
        bound = info.mip_dual_bound if integer else info.objective_function_value
        return shares, self.offset + (self.unit * max(bound, 0.0) if proven else 0.0)

    def _model(self, integer: bool) -> Any:
        objective = np.concatenate(self.objective) / self.unit
        choices = len(self.objective[0])
        objective[:choices] += _TIE_BREAK * np.nonzero(self.open)[1]
        columns, signs, lower, upper = zip(*self.rows, strict=True)
        lengths = np.concatenate([(block >= 0).sum(axis=1) for block in columns])

        model = highspy.HighsLp()
        model.num_col_, model.num_row_ = len(objective), len(lengths)
        # HiGHS takes 1e20 for infinity.
        model.col_cost_ = np.minimum(objective, 1e18)
        model.col_lower_, model.col_upper_ = np.zeros(len(objective)), np.ones(len(objective))
        model.row_lower_, model.row_upper_ = np.concatenate(lower), np.concatenate(upper)
        matrix = model.a_matrix_
        matrix.format_ = highspy.MatrixFormat.kRowwise
        matrix.start_ = np.concatenate([[0], np.cumsum(lengths)])
        matrix.index_ = np.concatenate([block[block >= 0] for block in columns])
        matrix.value_ = np.concatenate([s[c >= 0] for c, s in zip(columns, signs, strict=True)])
        if integer:
            kinds = highspy.HighsVarType
            rest = len(objective) - choices
            model.integrality_ = [kinds.kInteger] * choices + [kinds.kContinuous] * rest
        return model
