"""Find the best replacement for one op, trying rules on what other rules leave."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from tflite_tac.graph import Op, Subgraph, Tensor
from tflite_tac.hardware.target import Target
from tflite_tac.rewrites.constraints import Constraints, is_pure
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.proposal import Proposal, propose, with_tensors
from tflite_tac.rewrites.rule import Rule
from tflite_tac.rewrites.selection import Selection

Trouble = tuple[int, int, int]
"""Counts of hazardous ops, refused ops and troubled glue. Less is better, in that order."""

NO_TROUBLE: Trouble = (0, 0, 0)

# Rules put these around a replacement, and they cancel against a neighbour's.
GLUE = {"RESHAPE", "CAST", "QUANTIZE", "DEQUANTIZE"}
_MAX_DEPTH = 8
_MAX_PROPOSALS_PER_OP = 2000
# Costs are estimates, so an op that works is replaced only for a clear gain.
_CLEAR_GAIN = 0.5


@dataclass
class Outcome:
    """What stands in an op's place."""

    ops: list[Op]
    aliases: dict[Tensor, Tensor] = field(default_factory=dict)
    applied: list[Proposal] = field(default_factory=list)


class Mender:
    """Serves one subgraph. The producers must be kept up to date as its ops are settled."""

    def __init__(self, name: str, target: Target, rules: Selection, limits: Constraints) -> None:
        self.name, self.target, self.rules, self.limits = name, target, rules, limits
        self.producers: dict[Tensor, Op] = {}
        self.former_producers: dict[Tensor, Op] = {}
        self.troubles: dict[tuple[Op, int], Trouble] = {}
        self.hazard_kinds: dict[Op, set[str]] = {}
        """For the ops that the forecast blames along with their neighbours."""
        self.declined: dict[str, str] = {}
        """For each forced rule, the first reason that it gave."""
        self._proposals: dict[tuple[Op, str], Proposal] = {}
        self._budget = 0

    def settle(self, op: Op, *, force: bool, tidy: bool, mend: bool) -> Outcome:
        self._budget = _MAX_PROPOSALS_PER_OP
        return self._settle(op, (), force, tidy, mend)

    def trouble(self, op: Op, device: int) -> Trouble:
        """Judged among its producers alone, which is quick. The whole model is judged later."""
        if (op, device) not in self.troubles:
            before = dict.fromkeys(filter(None, map(self.producers.get, op.present_inputs)))
            context = Subgraph(self.name, (), op.outputs, (*before, op))
            verdict = self.target.devices[device].verdict(op, context)
            self.troubles[op, device] = trouble_of(
                op, bool(verdict.refusals), bool(verdict.hazards)
            )
        return self.troubles[op, device]

    def _settle(
        self, op: Op, path: tuple[Rule, ...], force: bool, tidy: bool, mend: bool
    ) -> Outcome:
        if len(path) < _MAX_DEPTH:
            # A forced rule might fit its own output for ever.
            rules = [r for r in self.rules.forced.for_type(op.type) if force and r not in path]
            rules += self.rules.tidy.for_type(op.type) if tidy else []
            for proposal in self._fitting(rules, op):
                return self._follow(proposal, path, force)
            if mend and (outcome := self._mend(op, path, force)):
                return outcome
        return Outcome([op])

    def _mend(self, op: Op, path: tuple[Rule, ...], force: bool) -> Outcome | None:
        """The replacement that suits the earliest device, or None to keep the op."""
        for device in self.rules.by_device:
            trouble = self.trouble(op, device)
            if trouble == NO_TROUBLE:
                return None if path else self._cheaper(op, device, force)
            found = []
            for proposal in self._fitting(self._rules_for(op, device), op):
                outcome = self._follow(proposal, path, force)
                left, lossy = self._total_trouble(outcome, device), _is_lossy(outcome)
                if left < trouble:
                    found.append(((left, lossy, len(list(_read(outcome)))), outcome))
                # Comparing every cure at every depth would take too long.
                if path and left == NO_TROUBLE and not lossy:
                    break
            if found:
                return min(found, key=lambda pair: pair[0])[1]
        return None

    def _rules_for(self, op: Op, device: int) -> list[Rule]:
        rules, kinds = self.rules.by_device[device].for_type(op.type), self.hazard_kinds.get(op, ())
        specific = [rule for rule in rules if not rule.mends.isdisjoint(kinds)]
        return specific or [rule for rule in rules if not rule.mends]

    def _cheaper(self, op: Op, device: int, force: bool) -> Outcome | None:
        cost = self.target.devices[device].cost
        for proposal in self._fitting(self._rules_for(op, device), op):
            outcome = self._follow(proposal, (), force)
            works = self._total_trouble(outcome, device) == NO_TROUBLE
            if works and sum(map(cost, outcome.ops)) < _CLEAR_GAIN * cost(op):
                return outcome
        return None

    def _follow(self, proposal: Proposal, path: tuple[Rule, ...], force: bool) -> Outcome:
        """Settle each op of a proposal in turn."""
        outcome = Outcome([], {}, [proposal])
        for new in proposal.ops:
            new = with_tensors(new, outcome.aliases)
            inner = self._settle(new, (*path, proposal.rule), force, True, True)
            self.producers.update({tensor: op for op in inner.ops for tensor in op.outputs})
            outcome.ops += inner.ops
            outcome.aliases |= inner.aliases
            outcome.applied += inner.applied
        outcome.aliases |= {
            old: outcome.aliases.get(new, new) for old, new in proposal.aliases.items()
        }
        return outcome

    def _fitting(self, rules: list[Rule], op: Op) -> Iterator[Proposal]:
        for rule in rules:
            if self._budget <= 0:
                return
            proposal = self._proposals.get((op, rule.name))
            try:
                proposal = proposal or propose(
                    rule, op, self._producer, self.limits.must_be_written, self.rules.allow_lossy
                )
            except Declined as reason:
                self.declined.setdefault(rule.name, str(reason))
                continue
            if not proposal.looked_back:
                # The search sweeps many times, and folding weights is slow.
                self._proposals[op, rule.name] = proposal
            self._budget -= 1
            yield proposal

    def _producer(self, tensor: Tensor, former: bool) -> Op | None:
        op = (self.former_producers if former else self.producers).get(tensor)
        return op if op and is_pure(op) else None

    def _total_trouble(self, outcome: Outcome, device: int) -> Trouble:
        troubles = [self.trouble(op, device) for op in _read(outcome)]
        hazards, refused, glue = (sum(counts) for counts in zip(NO_TROUBLE, *troubles, strict=True))
        return hazards, refused, glue


def trouble_of(op: Op, refused: bool, hazardous: bool) -> Trouble:
    if op.type in GLUE and (refused or hazardous):
        # A conversion outweighs the two RESHAPEs that let it run at a lower rank.
        return (0, 0, 1 if op.type == "RESHAPE" else 3)
    if refused:
        return (0, 1, 0)
    return (1, 0, 0) if hazardous else NO_TROUBLE


def _is_lossy(outcome: Outcome) -> bool:
    return any(proposal.lossy for proposal in outcome.applied)


def _read(outcome: Outcome) -> Iterator[Op]:
    """Its ops, less those that tidying has cut off."""
    first = outcome.applied[0]
    results = {t for op in first.ops for t in op.outputs} - {
        t for op in first.ops for t in op.inputs
    }
    needed: set[Tensor | None] = {*results, *outcome.aliases.values()}
    for op in reversed(outcome.ops):
        if not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            yield op
