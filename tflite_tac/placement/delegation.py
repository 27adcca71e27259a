"""Offer a subgraph to each device in turn, as a stock runtime does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tflite_tac.hardware.device import Device
from tflite_tac.hardware.target import Target
from tflite_tac.placement.partitions import subsets
from tflite_tac.placement.table import CostTable


@dataclass(frozen=True)
class Offer:
    """How one device divided a subgraph."""

    groups: list[list[int]]
    """The ops of each subset, in running order. Wanted and unwanted subsets alternate."""
    wanted: list[int]
    kept: list[int]
    """Indices into `groups`: all that it could run, and those that it keeps, largest first."""


@dataclass(frozen=True)
class Delegation:
    assignment: list[int]
    first_offer: Offer | None
    """None if the CPU is listed first."""


def delegate(
    table: CostTable, target: Target, takes: Sequence[Sequence[bool]], pins: Mapping[int, int]
) -> Delegation:
    """`takes` says, by device and then op, what each would run. Cost plays no part."""
    placed: dict[int, int] = {}
    first_offer = None
    nodes = _Nodes([[op] for op in range(len(table.subgraph.ops))], table.predecessors)
    for index, device in enumerate(target.devices[: target.cpu]):
        wants = [
            takes[index][op] and op not in placed and pins.get(op, index) == index
            for op in range(len(table.subgraph.ops))
        ]
        offer = _offer(nodes, _with_fp16_rule(table, device, wants), device)
        first_offer = first_offer or offer
        placed |= {op: index for group in offer.kept for op in offer.groups[group]}
        if index + 1 < target.cpu:
            nodes = nodes.fused([placed.get(ops[0]) == index for ops in nodes.ops])
    placed |= pins
    return Delegation([placed.get(op, target.cpu) for op in range(len(takes[0]))], first_offer)


def _with_fp16_rule(table: CostTable, device: Device, wants: list[bool]) -> list[bool]:
    """The GPU delegates take the DEQUANTIZEs of float16 weights only with all the rest."""
    if not device.support.folds_fp16_weights or all(wants):
        return wants
    ops = table.subgraph.ops
    fp16 = {op for op in table.problem.idle if ops[op].present_inputs[0].dtype == "FLOAT16"}
    return [wanted and op not in fp16 for op, wanted in enumerate(wants)]


@dataclass(frozen=True)
class _Nodes:
    """The runtime's execution plan, in which a delegated partition is a single node."""

    ops: list[list[int]]
    predecessors: Sequence[Sequence[int]]

    def fused(self, taken: list[bool]) -> "_Nodes":
        members: list[list[int]] = []
        for group in subsets(self.predecessors, taken):
            members += [group] if taken[group[0]] else [[node] for node in group]
        new = {node: index for index, group in enumerate(members) for node in group}
        return _Nodes(
            [[op for node in group for op in self.ops[node]] for group in members],
            [
                sorted({new[p] for node in group for p in self.predecessors[node]} - {index})
                for index, group in enumerate(members)
            ],
        )


def _offer(nodes: _Nodes, wants: list[bool], device: Device) -> Offer:
    kinds = [wants[ops[0]] for ops in nodes.ops]
    groups = [
        [op for node in group for op in nodes.ops[node]]
        for group in subsets(nodes.predecessors, kinds)
    ]
    wanted = [index for index, ops in enumerate(groups) if wants[ops[0]]]
    by_size = sorted(wanted, key=lambda index: -len(groups[index]))
    return Offer(groups, wanted, by_size[: device.max_partitions])
