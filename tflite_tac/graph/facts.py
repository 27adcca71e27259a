"""What can be said of an op whatever the hardware."""

from collections.abc import Collection
from itertools import pairwise

from tflite_tac.graph.builtin import table_for
from tflite_tac.graph.model import Model, Subgraph
from tflite_tac.graph.op import Op
from tflite_tac.graph.ops import CPU_CALL, MOVERS, RANDOM
from tflite_tac.graph.tensor import Tensor

_REDUCERS = frozenset({"STABLEHLO_REDUCE_WINDOW", "STABLEHLO_SCATTER"})
_CALLS = ("IF", "WHILE", "CALL_ONCE")


def inference_type(op: Op) -> str:
    """Upstream's label for the arithmetic of an op, from its inputs, constants included."""
    inputs = op.present_inputs
    quantized = {tensor.dtype for tensor in inputs if tensor.quantization} & {"INT8", "UINT8"}
    if not quantized:
        return "FLOAT"
    if len(quantized) == 2:
        return "UNKNOWN"
    if any(tensor.dtype == "FLOAT32" for tensor in inputs):
        return "HYBRID"
    return f"QUANTIZED_{quantized.pop()}"


def dequantizes_constant(op: Op) -> bool:
    """Such an op runs once, at load time, so its output is as good as a constant."""
    if op.type != "DEQUANTIZE":
        return False
    source = op.input(0)
    return source is not None and source.is_constant


def has_side_effects(op: Op) -> bool:
    """Whether the runtime keeps this op in order with its like, when no metadata says how."""
    for tensor in op.inputs + op.outputs:
        if tensor is not None and tensor.dtype == "RESOURCE":
            return True
    return op.type in _CALLS


def unknown_parts(op: Op) -> list[str]:
    """What this op uses that is newer than the package. Such an op stays on the CPU."""
    found = []
    if op.type.startswith("BUILTIN_"):
        found.append(f"op code {op.type.removeprefix('BUILTIN_')} is unknown to tflite-tac")
    if op.has_unknown_fields or op.options.has_unknown_fields:
        found.append("it has an option that is unknown to tflite-tac")
    for tensor in op.inputs + op.outputs:
        if tensor is not None and tensor.dtype.startswith("TYPE_"):
            found.append(f"tensor type {tensor.dtype[5:]} is unknown to tflite-tac")
            break
    return found


def control_edges(subgraph: Subgraph) -> list[tuple[int, int]]:
    """(before, after) op positions that must keep their order though no tensor joins them."""
    if subgraph.control_edges is not None:
        return list(subgraph.control_edges)
    if all(tensor.dtype != "RESOURCE" for tensor in subgraph.tensors):
        return list(pairwise(subgraph.positions_of(_CALLS)))
    return list(pairwise(at for at, op in enumerate(subgraph.ops) if has_side_effects(op)))


def predecessors(subgraph: Subgraph) -> list[list[int]]:
    """For each op, the earlier ops that must run before it, by data or by control.

    File order is execution order, so an edge that points backwards can only come from a broken
    file. Leaving it out keeps the graph acyclic.
    """
    producers: dict[Tensor | None, int] = subgraph.producers  # type: ignore[assignment]
    before: list[list[int]] = [[] for _ in subgraph.ops]
    for index, op in enumerate(subgraph.ops):
        for tensor in op.inputs:
            if (source := producers.get(tensor, index)) < index:
                before[index].append(source)
    for first, second in control_edges(subgraph):
        if 0 <= first < second < len(before):
            before[second].append(first)
    return before


def moved(op: Op) -> list[Tensor]:
    return [tensor for tensor in op.inputs[MOVERS[op.type]] if tensor is not None]


def is_pure(op: Op) -> bool:
    """Whether its outputs depend on its inputs alone, and it does nothing else."""
    return not (
        op.type == "CUSTOM"
        or op.type in RANDOM
        or not op.outputs
        or op.called_subgraphs
        or has_side_effects(op)
        or unknown_parts(op)
        # The runtime ignores another op's table, but a rule would read it.
        or (op.options and op.options.table != table_for(op.type))
        or any(tensor.is_variable or tensor.has_unknown_fields for tensor in op.tensors)
    )


def callers(model: Model) -> list[Subgraph]:
    """The subgraphs that call any."""
    return [subgraph for index, subgraph in enumerate(model.subgraphs) if model.callees[index]]


def reducer_bodies(model: Model, types: Collection[str] = _REDUCERS) -> set[int]:
    """The bodies of window reductions and scatters. Their kernels only look which op is in one."""
    return {i for each in callers(model) for op in each.ops_of(types) for i in op.called_subgraphs}


def is_cpu_call(op: Op) -> bool:
    return op.key == f"composite:{CPU_CALL}"


def shielded_subgraphs(model: Model) -> set[int]:
    """Those that a compiler plugin is never shown: the bodies of CPU calls, whoever wrote them,
    and of the composites in those."""
    found = set[int]()
    waiting = [op for subgraph in callers(model) for op in subgraph.ops if is_cpu_call(op)]
    for op in waiting:
        for body in set(op.called_subgraphs) - found:
            found.add(body)
            waiting += model.subgraphs[body].ops_of({"STABLEHLO_COMPOSITE"})
    return found
