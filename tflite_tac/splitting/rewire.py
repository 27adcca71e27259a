"""Point ops at other tensors and subgraphs."""

from collections.abc import Mapping
from dataclasses import replace

from tflite_tac.graph import Op, Subgraph, Tensor
from tflite_tac.graph.op import SUBGRAPH_OPTIONS


def rewired(
    subgraph: Subgraph, tensors: Mapping[Tensor, Tensor], callees: Mapping[int, int] | None = None
) -> Subgraph:
    """A copy with these tensors replaced, and with the subgraphs that it calls renumbered."""
    return replace(
        subgraph,
        inputs=_mapped(subgraph.inputs, tensors),
        outputs=_mapped(subgraph.outputs, tensors),
        ops=tuple(_rewired_op(op, tensors, callees or {}) for op in subgraph.ops),
        unused_tensors=(),
    )


def _mapped(old: tuple[Tensor, ...], tensors: Mapping[Tensor, Tensor]) -> tuple[Tensor, ...]:
    return tuple(tensors.get(tensor, tensor) for tensor in old)


def _rewired_op(op: Op, tensors: Mapping[Tensor, Tensor], callees: Mapping[int, int]) -> Op:
    calls = {
        name: callees[value] if isinstance(value, int) else tuple(map(callees.__getitem__, value))
        for name in SUBGRAPH_OPTIONS.get(op.type, ())
        if callees and (value := op.options.get(name)) is not None
    }
    if not calls and not any(tensor in tensors for tensor in op.tensors):
        return op
    return replace(
        op,
        inputs=tuple(tensor and tensors.get(tensor, tensor) for tensor in op.inputs),
        outputs=_mapped(op.outputs, tensors),
        options=op.options.changed(**calls) if calls else op.options,
    )
