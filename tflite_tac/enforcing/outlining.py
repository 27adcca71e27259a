"""Move partitions into subgraphs of their own, and put them back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tflite_tac.analysis.propagation import Shapes, proven_shapes
from tflite_tac.enforcing.arrangement import Arrangement
from tflite_tac.graph import Model, Op, Subgraph, Tensor
from tflite_tac.graph.edit import renumbered, rewired, with_ops, with_tensors
from tflite_tac.placement.calls import (
    CPU_ONLY,
    TOKEN,
    arguments,
    call,
    cpu_call,
    is_cpu_only,
    partition_calls,
    partition_name,
)
from tflite_tac.placement.cut import Group
from tflite_tac.rewrites.engine.result import PassResult, Site

# A converter's names run to hundreds of characters, and each tensor at an edge gets another.
_NAME_END = slice(-32, None)


def with_partitions_raised(
    model: Model,
    layouts: Mapping[int, Arrangement],
    cpu_only: Sequence[int] = (),
    *,
    shields: bool = False,
) -> PassResult:
    """Lay these subgraphs out, and shut delegates out of those in `cpu_only` as they are.

    New subgraphs come last, and share the weights. A call descends from its group's first op. With
    `shields`, the calls hide their groups from a compiler plugin, and not from delegates.
    """
    if not layouts and not cpu_only:
        return PassResult(model)
    subgraphs = list(model.subgraphs)
    sources = [[(index, op) for op in range(len(each.ops))] for index, each in enumerate(subgraphs)]
    # Nothing prepares a CPU-only caller before the GPU is set up, so stored shapes must be true.
    shapes = proven_shapes(model) if any(each.is_cpu_only for each in layouts.values()) else {}
    for index, layout in sorted(layouts.items()):
        caller, name = model.subgraphs[index], model.subgraph_names[index]
        results = {t: _result(t, caller) for group in layout.called for t in _ends(group, caller)}
        calls, accelerated = {}, set(layout.accelerated)
        for number, group in enumerate(layout.called):
            title = partition_name(name, number, cpu_only=not shields and group not in accelerated)
            callee = _callee(caller, group, title, shapes, "" if shields else "/computed")
            operands = len(subgraphs), group.inputs, _ends(group, caller)
            calls[group], callee = (
                cpu_call(*operands, callee) if shields else (call(*operands), callee)
            )
            subgraphs.append(callee)
            sources.append([(index, op) for op in group.positions])
        ops = [
            with_tensors(caller.ops[node] if isinstance(node, int) else calls[node], results)
            for node in layout.order
        ]
        members = [[node] if isinstance(node, int) else node.ops for node in layout.order]
        edges = _carried(caller.control_edges, members)
        subgraphs[index] = replace(caller, ops=tuple(ops), control_edges=edges)
        sources[index] = [(index, each[0]) for each in members]
    for index in {*cpu_only, *(index for index, each in layouts.items() if each.is_cpu_only)}:
        subgraphs[index] = replace(subgraphs[index], name=CPU_ONLY + subgraphs[index].name)
    return PassResult(replace(model, subgraphs=tuple(subgraphs)), sources)


def _ends(group: Group, caller: Subgraph) -> list[Tensor]:
    """The GPU can't build a partition without outputs, so one of dead ops returns its last."""
    return group.outputs or list(caller.ops[group.ops[-1]].outputs)


def _result(tensor: Tensor, caller: Subgraph) -> Tensor:
    """An op goes by its output's name, so that name moves with the op, unless the app needs it."""
    if tensor in caller.outputs:
        return tensor
    return replace(tensor, name=f"{tensor.name[_NAME_END]}/returned")


def _callee(caller: Subgraph, group: Group, name: str, shapes: Shapes, suffix: str) -> Subgraph:
    """`suffix` marks the caller's outputs. Where LiteRT inlines the callee, they keep that name."""

    def own(tensor: Tensor, name: str) -> Tensor:
        shape = shapes.get(tensor, tensor.shape) if tensor.is_resizable else tensor.shape
        return replace(tensor, name=name, shape=shape, origin=None)

    outputs = _ends(group, caller)
    new = {t: own(t, f"{t.name[_NAME_END]}/passed") for t in group.inputs}
    new |= {t: own(t, t.name + suffix) for t in outputs if t in caller.outputs}
    ops = tuple(caller.ops[position] for position in group.positions)
    edges = _carried(caller.control_edges, [[position] for position in group.positions])
    return rewired(Subgraph(name, tuple(group.inputs), tuple(outputs), ops, edges), new)


def _carried(
    edges: Sequence[tuple[int, int]] | None, members: list[list[int]]
) -> tuple[tuple[int, int], ...] | None:
    """Control edges between the nodes that now hold their ops."""
    if edges is None:
        return None
    node_of = {op: node for node, ops in enumerate(members) for op in ops}
    pairs = ((node_of[a], node_of[b]) for a, b in edges if a in node_of and b in node_of)
    return tuple(dict.fromkeys(pair for pair in pairs if pair[0] < pair[1]))


def with_partitions_inlined(model: Model) -> PassResult:
    """Undo `with_partitions_raised`. The ops keep the order in which they ran."""
    calls = partition_calls(model)
    if not calls and not any(map(is_cpu_only, model.subgraphs)):
        return PassResult(model)
    inlined = {
        index: {at: callee for at, callee in found.items() if _fits(model, index, at, callee)}
        for index, found in calls.items()
    }
    # Only a hand-made file has a call inside a called partition. The inner one stays.
    gone = {callee for found in inlined.values() for callee in found.values()}
    gone = {callee for index in inlined.keys() - gone for callee in inlined[index].values()}
    numbers = {old: new for new, old in enumerate(sorted(set(range(len(model.subgraphs))) - gone))}
    subgraphs, sources = [], []
    for index in numbers:
        own = {at: callee for at, callee in inlined.get(index, {}).items() if callee in gone}
        subgraph, sites = _inlined(model, index, own)
        subgraph = replace(subgraph, name=subgraph.name.removeprefix(CPU_ONLY))
        subgraphs.append(renumbered(subgraph, numbers))
        sources.append(sites)
    signatures = tuple(replace(each, subgraph=numbers[each.subgraph]) for each in model.signatures)
    return PassResult(replace(model, subgraphs=tuple(subgraphs), signatures=signatures), sources)


def _fits(model: Model, index: int, position: int, called: int) -> bool:
    """Whether the callee computes each of its results, which a later rewrite may have changed."""
    op, callee = model.subgraphs[index].ops[position], model.subgraphs[called]
    computed = {t for t in callee.outputs if t in callee.producers or t.name.startswith(TOKEN)}
    has_all = None not in op.inputs and len(arguments(op)) == len(callee.inputs)
    return has_all and len(computed) == len(callee.outputs) == len(op.outputs)


def _inlined(model: Model, index: int, calls: Mapping[int, int]) -> tuple[Subgraph, list[Site]]:
    caller = model.subgraphs[index]
    new: dict[Tensor, Tensor] = {}
    ops: list[tuple[int, Op]] = []
    sites: list[Site] = []
    for position, op in enumerate(caller.ops):
        if position not in calls:
            ops.append((position, with_tensors(op, new)))
            sites.append((index, position))
            continue
        callee = model.subgraphs[calls[position]]
        for inner, outer in zip(callee.inputs, filter(None, arguments(op)), strict=True):
            new[inner] = new.get(outer, outer)
        for inner, outer in zip(callee.outputs, op.outputs, strict=True):
            new |= {inner: outer} if outer in caller.outputs else {outer: inner}
        ops += [(position, with_tensors(each, new)) for each in callee.ops]
        sites += [(calls[position], at) for at in range(len(callee.ops))]
    return with_ops(caller, ops) if calls else caller, sites
