"""Find the state that ops share. Each piece is a model of its own, so state can't leave one."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import cache

from tflite_tac.analysis.liveness import live_ops
from tflite_tac.graph import Model, Op, Subgraph, Tensor

Keys = frozenset[Hashable]
"""Each stands for one variable or table."""

NO_STATE: Keys = frozenset()
_WRITERS = ("ASSIGN_VARIABLE", "HASHTABLE_IMPORT")


class State:
    def __init__(self, model: Model) -> None:
        self.model = model
        self._inside = cache(self._find_inside)

    def of_ops(self, subgraph: Subgraph) -> list[Keys]:
        """What each op touches: itself, through a handle, or in a subgraph that it calls."""
        handles: dict[Tensor, Keys] = {}
        found = []
        for op in subgraph.ops:
            keys = _own_keys(op).union(*(self._inside(callee)[0] for callee in op.called_subgraphs))
            if held := [tensor for tensor in op.tensors if tensor.dtype == "RESOURCE"]:
                keys = keys.union(*(handles.get(tensor, ()) for tensor in held)) or frozenset(held)
                handles.update(dict.fromkeys(held, keys))
            found.append(keys or NO_STATE)
        return found

    def writes(self, op: Op) -> bool:
        return _writes(op) or any(self._inside(callee)[1] for callee in op.called_subgraphs)

    def initializer(self, index: int, keys: Keys) -> Subgraph:
        """The part of a CALL_ONCE's subgraph that sets up these variables and tables."""
        subgraph = self.model.subgraphs[index]
        wanted, touched = set(keys), self.of_ops(subgraph)

        def reads(position: int) -> tuple[Tensor | None, ...]:
            # An op that is needed needs its state set up too.
            wanted.update(touched[position])
            return subgraph.ops[position].inputs

        live = live_ops(subgraph.ops, (), lambda at: not wanted.isdisjoint(touched[at]), reads)
        return replace(subgraph, ops=tuple(subgraph.ops[at] for at in live), control_edges=None)

    def _find_inside(self, index: int) -> tuple[Keys, bool]:
        ops = [op for i in self.model.reachable([index]) for op in self.model.subgraphs[i].ops]
        return NO_STATE.union(*map(_own_keys, ops)), any(map(_writes, ops))


def describe(keys: Iterable[Hashable]) -> str:
    """One of them, for a message."""
    return min(f"variable {k.name!r}" if isinstance(k, Tensor) else str(k) for k in keys)


def _own_keys(op: Op) -> Keys:
    keys: list[Hashable] = [tensor for tensor in op.tensors if tensor.is_variable]
    if op.type == "VAR_HANDLE":
        container, name = (op.options.get(field) or "" for field in ("container", "shared_name"))
        keys.append(f"variable {name!r}" + (f" of {container!r}" if container else ""))
    elif op.type == "HASHTABLE":
        keys.append(f"hash table {op.options.get('table_id', 0)}")
    elif _is_opaque(op):
        keys.append("the resources of custom ops")
    return frozenset(keys)


def _writes(op: Op) -> bool:
    return op.type in _WRITERS or _is_opaque(op) or any(t.is_variable for t in op.tensors)


def _is_opaque(op: Op) -> bool:
    """A custom op names its resource in options that only it can read."""
    return op.type == "CUSTOM" and any(tensor.dtype == "RESOURCE" for tensor in op.tensors)
