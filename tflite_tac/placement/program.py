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
_ROUNDS_WELL = 1e8
# A quarter faster here than HiGHS's default.
_DEVEX_PRICING = 1


def solve_program(problem: Problem, choices: Sequence[Sequence[int]]) -> tuple[list[int], float]:
    """The best assignment found, and a cost that none is below; both leave start-up aside."""
    allowed = np.zeros((len(choices) + 1, len(problem.startup)), bool)
    allowed[-1, problem.cpu] = True
    ops = np.repeat(np.arange(len(choices)), [len(row) for row in choices])
    allowed[ops, [device for row in choices for device in row]] = True

    program = _Program(problem, allowed)
    shares, bound = program.run(integer=False)
    undecided = shares.max(axis=1) < 1 - 1e-6
    if undecided.any():
        if np.count_nonzero(allowed.sum(axis=1) > 1) <= _MAX_OPS_TO_BRANCH_ON:
            shares, bound = program.run(integer=True)
        elif np.count_nonzero(undecided) <= _MAX_OPS_TO_BRANCH_ON:
            # Keep what the relaxation settled, and branch on the rest alone.
            rest = _Program(problem, np.where(undecided[:, None], allowed, shares > 0.5))
            shares, _ = rest.run(integer=True)
    assignment = np.where(allowed, shares, -1)[:-1].argmax(axis=1).tolist()
    return assignment, bound * (1 + 1e-9) + program.tolerance


def _ceiling(problem: Problem, allowed: NDArray[np.bool_], costs: Floats) -> float:
    """More than the best assignment costs in all, so that a larger cost can be cut down to it.

    Hardware may say "never" with a cost of 1e20, beside which the others would round to nothing.
    """
    cheapest = np.where(allowed[:-1], costs, np.inf).argmin(axis=1)
    on_cpu = np.where(allowed[:-1, problem.cpu], problem.cpu, cheapest)
    return 2 * min(price(problem, each.tolist()).total for each in (cheapest, on_cpu)) + 1


class _Program:
    """Each x[op, device] is `constant + sign * column`, so that the program stays small.

    An op with one device left needs no column, and an op with two needs only one.
    """

    def __init__(self, problem: Problem, allowed: NDArray[np.bool_]) -> None:
        count = allowed.sum(axis=1, keepdims=True)
        implied = allowed & (allowed.cumsum(axis=1) == 1) & (count <= 2)
        own = allowed & ~implied
        self.choices = int(np.count_nonzero(own))
        self.column = np.full(allowed.shape, -1)
        self.column[own] = np.arange(self.choices)
        self.column = np.where(implied, self.column.max(axis=1, keepdims=True), self.column)
        self.constant = implied.astype(float)
        self.sign = np.where(self.column >= 0, 1 - 2 * self.constant, 0.0)

        self.offset, self.objective = 0.0, [np.zeros(self.choices)]
        costs = np.array(problem.costs, float)
        moves = np.array([[f.upload, f.download] for f in problem.flows], float)
        if max(costs.max(), moves.max(initial=0)) > _ROUNDS_WELL:
            ceiling = _ceiling(problem, allowed, costs)
            costs, moves = np.minimum(costs, ceiling), np.minimum(moves, ceiling)
        self._add_costs(np.arange(len(costs)), costs)
        self.lateness = (np.arange(allowed.shape[1]) - allowed.argmax(axis=1, keepdims=True))[own]

        one_each = self.column[count[:, 0] > 2]
        ones = np.ones(len(one_each))
        self.rows = [(one_each, np.ones(one_each.shape), ones, ones)]
        if problem.flows:
            self._add_transfers(problem, moves[:, 0], moves[:, 1])

        # A profile may count in seconds, which would drown in the solver's absolute tolerances.
        sizes = np.abs(np.concatenate(self.objective))
        sizes = np.sort(sizes[sizes > 0])
        self.unit = min(1.0, float(sizes[len(sizes) // 2])) if len(sizes) else 1.0
        self.tolerance = _TIE_BREAK * self.unit * allowed.size

    def _add_transfers(self, problem: Problem, upload: Floats, download: Floats) -> None:
        producers, readers, _, _ = zip(*problem.flows, strict=True)
        flow = np.repeat(np.arange(len(readers)), [len(ops) for ops in readers])
        reader = np.array([op for ops in readers for op in ops])
        producer = np.array(producers)[flow]
        # With one reader, down = up + x[producer] - x[reader], which needs no column or row.
        alone = np.bincount(flow)[flow] == 1
        for ops, direction in ((producer[alone], 1), (reader[alone], -1)):
            self._add_costs(ops, direction * download[flow[alone]])
        upload[flow[alone]] += download[flow[alone]]
        download[flow[alone]] = 0
        for costs, there, away in ((upload, reader, producer), (download, producer, reader)):
            for device, cost in enumerate(costs.T):
                self._add_moves(flow, cost, there, away, device)

    def _add_costs(self, ops: NDArray[Any], costs: Floats) -> None:
        """Charge each of these ops a cost by device."""
        self.offset += float((costs * self.constant[ops]).sum())
        is_open = self.column[ops] >= 0
        np.add.at(self.objective[0], self.column[ops][is_open], (costs * self.sign[ops])[is_open])

    def _add_moves(
        self, flow: NDArray[Any], cost: Floats, there: NDArray[Any], away: NDArray[Any], device: int
    ) -> None:
        """A column per flow that is 1 if some edge has `there` on the device and `away` off it."""
        column, sign, constant = (x[:, device] for x in (self.column, self.sign, self.constant))
        can_be_on, can_be_off = (sign != 0) | (constant == 1), (sign != 0) | (constant == 0)
        keep = can_be_on[there] & can_be_off[away] & (cost[flow] > 0) & (there != away)
        there, away = there[keep], away[keep]
        flows, moves = np.unique(flow[keep], return_inverse=True)
        first = sum(map(len, self.objective))
        self.objective.append(cost[flows])
        ones = np.ones(len(there))
        self.rows.append(
            (
                np.stack([first + moves, column[there], column[away]], axis=1),
                np.stack([ones, -sign[there], sign[away]], axis=1),
                constant[there] - constant[away],
                ones * highspy.kHighsInf,
            )
        )

    def run(self, integer: bool) -> tuple[Floats, float]:
        """Each op's share on each device, and a lower bound on the cost."""
        highs = highspy.Highs()
        for option, value in {
            "output_flag": False,
            # The relaxation is small already, and presolving it costs more than it saves.
            "presolve": "on" if integer else "off",
            # Every coefficient is 1 or -1.
            "simplex_scale_strategy": 0,
            "simplex_dual_edge_weight_strategy": _DEVEX_PRICING,
            "mip_rel_gap": 0.0,
            "mip_abs_gap": 0.0,
            "mip_max_nodes": _MAX_NODES,
        }.items():
            highs.setOptionValue(option, value)
        highs.passModel(self._model(integer))
        highs.run()
        # A failed run leaves no values, and then each op gets its first device, unproven.
        values = np.array(highs.getSolution().col_value or [0.0] * self.choices)
        shares = self.constant + self.sign * values[self.column]
        info = highs.getInfo()
        ended = highspy.HighsModelStatus
        proven = highs.getModelStatus() in (ended.kOptimal, ended.kSolutionLimit)
        bound = info.mip_dual_bound if integer else info.objective_function_value
        return shares, max(self.offset + self.unit * bound, 0.0) if proven else 0.0

    def _model(self, integer: bool) -> Any:
        objective = np.concatenate(self.objective) / self.unit
        choices = self.choices
        objective[:choices] += _TIE_BREAK * self.lateness
        columns, signs, lower, upper = zip(*self.rows, strict=True)
        lengths = np.concatenate([(block >= 0).sum(axis=1) for block in columns])

        model = highspy.HighsLp()
        model.num_col_, model.num_row_ = len(objective), len(lengths)
        # HiGHS takes 1e20 for infinity.
        model.col_cost_ = np.clip(objective, -1e18, 1e18)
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
