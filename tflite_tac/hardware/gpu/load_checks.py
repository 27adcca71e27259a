"""Problems that only show in a whole model, or in the part of it that the GPU takes."""

from collections.abc import Collection, Iterator, Sequence

from tflite_tac.graph import Model, Op, Subgraph, Tensor
from tflite_tac.hardware.device import Hazard, LoadProblem
from tflite_tac.hardware.gpu.partition import Partition
from tflite_tac.hardware.gpu.preparation import prepared
from tflite_tac.hardware.gpu.rulebook import NEIGHBOUR_HAZARDS, SEEN

VALIDATION_PREFIX = "VALIDATION:"
_UNREADABLE = ("STABLEHLO_SHIFT_LEFT", "STABLEHLO_CASE")


def dynamic_tensors(
    model: Model, taken: Sequence[Collection[int]], evidence: str
) -> Iterator[LoadProblem]:
    """One problem for each subgraph with a tensor whose size depends on the data."""
    kernels = {
        body
        for subgraph, ops in zip(model.subgraphs, taken, strict=True)
        for at in ops
        for body in subgraph.ops[at].called_subgraphs
    }
    for index, subgraph in enumerate(model.subgraphs):
        if subgraph.name.startswith(VALIDATION_PREFIX) or index in kernels:
            continue
        if not (causes := _causes(model, subgraph)):
            continue
        first = min(causes)
        hazard = Hazard(
            "dynamic-tensor",
            "load-failure",
            f"the GPU takes no model with a dynamic tensor, and {subgraph.ops[first].label} "
            f"makes one: {causes[first]}",
            "make the size constant: convert with fixed shapes, or fold the shape arithmetic",
            evidence,
        )
        barred = _touching_dynamic(subgraph, causes)
        yield LoadProblem(hazard, index, tuple(sorted(causes)), barred_ops=barred)


def _causes(model: Model, subgraph: Subgraph) -> dict[int, str]:
    causes = dict(prepared(subgraph).causes)
    for index, op in enumerate(subgraph.ops):
        if op.type in ("IF", "WHILE") and (cause := _varying_result(model, op)):
            causes.setdefault(index, cause)
    return causes


def _varying_result(model: Model, op: Op) -> str | None:
    bodies = [model.subgraphs[index] for index in op.called_subgraphs]
    if len(bodies) != 2:
        return None
    if any(prepared(body).causes for body in bodies[op.type == "WHILE" :]):
        return "its body has a dynamic tensor"
    ends = bodies[0].outputs if op.type == "IF" else op.present_inputs, bodies[1].outputs
    for first, second in zip(*ends, strict=False):
        # The stored shape of a resizable tensor says nothing about the real one.
        if first.shape != second.shape and not (first.is_resizable or second.is_resizable):
            return f"a result has shape {list(first.shape)} or {list(second.shape)}"
    return None


def _touching_dynamic(subgraph: Subgraph, causes: Collection[int]) -> frozenset[int]:
    """The causes, and every op whose shapes can only be worked out after theirs."""
    touching: set[int] = set()
    dynamic: set[Tensor] = set()
    for index, op in enumerate(subgraph.ops):
        if index in causes or any(tensor in dynamic for tensor in op.inputs):
            touching.add(index)
            if op.type not in ("SHAPE", "RANK"):
                dynamic.update(op.outputs)
    return frozenset(touching)


def variable_tensors(model: Model) -> Iterator[LoadProblem]:
    """CompiledModel refuses these while it reads the file, whatever the accelerator."""
    for index, subgraph in enumerate(model.subgraphs):
        variables = [tensor for tensor in subgraph.tensors if tensor.is_variable]
        if not variables:
            continue
        first = variables[0]
        example = repr(first.name) if first.name else f"{first.dtype}{list(first.shape)}"
        hazard = Hazard(
            "variable-tensor",
            "load-failure",
            f"CompiledModel loads no model with a variable tensor, such as {example}; "
            "the Interpreter does",
            "pass the state as inputs and outputs, or run it with the Interpreter",
            SEEN,
        )
        ops = frozenset(at for tensor in variables for at in subgraph.readers.get(tensor, ()))
        yield LoadProblem(hazard, index, tuple(sorted(ops)), barred_ops=ops)


def unreadable_ops(model: Model) -> Iterator[LoadProblem]:
    """Ops with a CPU kernel that CompiledModel's own reader does not know."""
    for index, subgraph in enumerate(model.subgraphs):
        if ops := [at for at, op in enumerate(subgraph.ops) if op.type in _UNREADABLE]:
            hazard = Hazard(
                "unreadable-op",
                "load-failure",
                f"CompiledModel can't read {subgraph.ops[ops[0]].type}; the Interpreter can",
                "convert it to TFLite's own ops, or run it with the Interpreter",
                SEEN,
            )
            yield LoadProblem(hazard, index, tuple(ops), barred_ops=frozenset(ops))


def entry_subgraphs(model: Model) -> list[tuple[int, Subgraph]]:
    """Those that the app feeds, with their indices."""
    indices = sorted({0, *(signature.subgraph for signature in model.signatures)})
    return [(index, model.subgraphs[index]) for index in indices]


def returned_inputs(model: Model) -> Iterator[LoadProblem]:
    """CompiledModel binds such a tensor to the output's buffer, on the CPU too."""
    for index, subgraph in entry_subgraphs(model):
        outputs = set(subgraph.outputs)
        for tensor in subgraph.inputs:
            if tensor in outputs and (ops := subgraph.readers.get(tensor)):
                hazard = Hazard(
                    "returned-input",
                    "wrong-output",
                    f"input {tensor.name!r} is also an output, so CompiledModel reads it as zeros",
                    "return a RESHAPE of it instead",
                    SEEN,
                )
                yield LoadProblem(hazard, index, tuple(ops))


def fused_composites(model: Model, taken: Sequence[Collection[int]]) -> Iterator[LoadProblem]:
    """Whether these load depends on how the app's copy of LiteRT was built, not on the model."""
    for index, subgraph in enumerate(model.subgraphs):
        ops = [at for at in sorted(taken[index]) if subgraph.ops[at].type == "STABLEHLO_COMPOSITE"]
        if ops:
            hazard = Hazard(
                "composite-crash",
                "load-failure",
                "whether a composite loads on the GPU depends on the runtime's build: LiteRT "
                "2.4.1's Linux wheel crashes, and no other build was tried",
                "try it on the device, or convert without composites",
                SEEN,
            )
            yield LoadProblem(hazard, index, tuple(ops), certain=False)


def merged_ops(model: Model, taken: Sequence[Collection[int]]) -> Iterator[LoadProblem]:
    """Most of these load, and give a wrong output. Keeping the one op off the GPU mends each."""
    for index, subgraph in enumerate(model.subgraphs):
        partition = Partition(subgraph, taken[index])
        for at, op in enumerate(subgraph.ops):
            if op.type in NEIGHBOUR_HAZARDS and (node := partition.node(at)):
                for rule in NEIGHBOUR_HAZARDS[op.type]:
                    if found := rule.check(node, partition):
                        yield LoadProblem(rule.hazard(found), index, (at,), True, frozenset({at}))
