"""Find the best replacement for one op, trying rules on what other rules leave."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tflite_tac.analysis.liveness import live_ops
from tflite_tac.graph import Op, Subgraph, Tensor
from tflite_tac.graph.edit import with_tensors
from tflite_tac.graph.facts import is_pure
from tflite_tac.hardware.target import Target
from tflite_tac.rewrites.builder import Declined
from tflite_tac.rewrites.constraints import Constraints
from tflite_tac.rewrites.rule import Proposal, Rule, RuleBug, propose
from tflite_tac.rewrites.selection import Selection

Score = tuple[int, int, int]
"""Counts of hazardous ops, refused ops, and adapter ops that are either. Lower is better."""

LEGAL: Score = (0, 0, 0)

# Rules put these around a replacement, and they cancel against a neighbour's.
ADAPTER_OPS = {"RESHAPE", "CAST", "QUANTIZE", "DEQUANTIZE"}
_MAX_DEPTH = 8
_MAX_PROPOSALS_PER_OP = 2000
# Costs are estimates, so an op that works is replaced only for a clear gain.
_CLEAR_GAIN = 0.5


class Steps(NamedTuple):
    """Which kinds of rule are tried on an op, in this order."""

    force: bool = False
    canonicalize: bool = True
    mend: bool = True


@dataclass
class Outcome:
    """What stands in an op's place."""

    ops: list[Op]
    aliases: dict[Tensor, Tensor] = field(default_factory=dict)
    applied: list[Proposal] = field(default_factory=list)


class OpLegalizer:
    """Serves one subgraph. The producers must be kept up to date as it goes through the ops."""

    def __init__(
        self, name: str, target: Target, rules: Selection, constraints: Constraints
    ) -> None:
        self.name, self.target, self.rules, self.constraints = name, target, rules, constraints
        self.producers: dict[Tensor, Op] = {}
        self.former_producers: dict[Tensor, Op] = {}
        self.scores: dict[tuple[Op, int], Score] = {}
        self.hazard_kinds: dict[Op, set[str]] = {}
        self.declined: dict[str, str] = {}
        """For each forced rule, the first reason that it gave."""
        self._proposals: dict[tuple[Op, str], Proposal] = {}
        self._budget = 0

    def legalize(self, op: Op, steps: Steps) -> Outcome:
        self._budget = _MAX_PROPOSALS_PER_OP
        return self._legalize(op, (), steps)

    def score(self, op: Op, device: int) -> Score:
        """Judged among its producers alone, which is quick. The whole model is judged later."""
        if (op, device) not in self.scores:
            before = dict.fromkeys(filter(None, map(self.producers.get, op.present_inputs)))
            context = Subgraph(self.name, (), op.outputs, (*before, op))
            verdict = self.target.devices[device].verdict(op, context)
            self.hazard_kinds.setdefault(op, set()).update(each.kind for each in verdict.hazards)
            self.scores[op, device] = score_of(op, bool(verdict.refusals), bool(verdict.hazards))
        return self.scores[op, device]

    def _legalize(self, op: Op, path: tuple[Rule, ...], steps: Steps) -> Outcome:
        """`path` holds the rules that have led to this op."""
        if len(path) < _MAX_DEPTH:
            # A forced rule might fit its own output for ever.
            rules = [
                r for r in self.rules.forced.for_type(op.type) if steps.force and r not in path
            ]
            rules += self.rules.canonical.for_type(op.type) if steps.canonicalize else []
            for proposal in self._fitting(rules, op):
                return self._follow(proposal, path, steps.force)
            if steps.mend and (outcome := self._mend(op, path, steps.force)):
                return outcome
        return Outcome([op])

    def _mend(self, op: Op, path: tuple[Rule, ...], force: bool) -> Outcome | None:
        """The replacement that suits the earliest device, or None to keep the op."""
        for device in self.rules.by_device:
            score = self.score(op, device)
            if score == LEGAL:
                return None if path else self._cheaper(op, device, force)
            found = []
            for proposal in self._fitting(self._rules_for(op, device), op):
                outcome = self._follow(proposal, path, force)
                left, lossy = self._total_score(outcome, device), _is_lossy(outcome)
                if left < score:
                    found.append(((left, lossy, len(_live(outcome))), outcome))
                # Comparing every cure at every depth would take too long.
                if path and left == LEGAL and not lossy:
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
            works = self._total_score(outcome, device) == LEGAL
            if works and sum(map(cost, outcome.ops)) < _CLEAR_GAIN * cost(op):
                return outcome
        return None

    def _follow(self, proposal: Proposal, path: tuple[Rule, ...], force: bool) -> Outcome:
        """Legalize each op of a proposal in turn."""
        outcome = Outcome([], {}, [proposal])
        for new in proposal.ops:
            new = with_tensors(new, outcome.aliases)
            inner = self._legalize(new, (*path, proposal.rule), Steps(force=force))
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
                    rule,
                    op,
                    self._producer,
                    self.constraints.must_be_written,
                    self.rules.allow_lossy,
                )
            except Declined as reason:
                self.declined.setdefault(rule.name, str(reason))
                continue
            except RuleBug as bug:
                self.rules.bugs.setdefault(rule.name, str(bug))
                continue
            if not proposal.looked_back:
                # The search makes many passes, and folding weights is slow.
                self._proposals[op, rule.name] = proposal
            self._budget -= 1
            yield proposal

    def _producer(self, tensor: Tensor, former: bool) -> Op | None:
        op = (self.former_producers if former else self.producers).get(tensor)
        return op if op and is_pure(op) else None

    def _total_score(self, outcome: Outcome, device: int) -> Score:
        scores = [self.score(op, device) for op in _live(outcome)]
        hazards, refused, adapters = (sum(counts) for counts in zip(LEGAL, *scores, strict=True))
        return hazards, refused, adapters


def score_of(op: Op, refused: bool, hazardous: bool) -> Score:
    if op.type in ADAPTER_OPS and (refused or hazardous):
        # A conversion outweighs the two RESHAPEs that let it run at a lower rank.
        return (0, 0, 1 if op.type == "RESHAPE" else 3)
    if refused:
        return (0, 1, 0)
    return (1, 0, 0) if hazardous else LEGAL


def _is_lossy(outcome: Outcome) -> bool:
    return any(proposal.lossy for proposal in outcome.applied)


def _live(outcome: Outcome) -> list[Op]:
    """Its ops, less those that later rules have cut off."""
    ops = outcome.applied[0].ops
    results = {t for op in ops for t in op.outputs} - {t for op in ops for t in op.inputs}
    live = live_ops(outcome.ops, [*results, *outcome.aliases.values()])
    return [outcome.ops[position] for position in live]
