"""What stops LiteRT from loading a model, whatever the GPU does."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from tflite_tac.graph import Model, Op, Subgraph, Tensor
from tflite_tac.graph.tensor import BITS
from tflite_tac.hardware.device import Hazard, LoadProblem, Support
from tflite_tac.hardware.gpu.cpu_kernels import CUSTOM_KERNELS, CUSTOM_STUBS, VERSIONS

_EVIDENCE = "reproduced with LiteRT 2.4.1"


class RuntimeCpuSupport(Support):
    """The stock runtime's CPU. It is offered every op, though it lacks a kernel for some."""

    def load_problems(self, model: Model, taken: Sequence[Collection[int]]) -> list[LoadProblem]:
        problems: list[LoadProblem] = []
        for index, subgraph in enumerate(model.subgraphs):
            problems += _missing_kernels(subgraph, index, taken[index])
            problems += _bad_tensors(subgraph, index)
        return problems


def _missing_kernels(subgraph: Subgraph, index: int, on_cpu: Collection[int]) -> list[LoadProblem]:
    found = defaultdict(list)
    for at, op in enumerate(subgraph.ops):
        if op.version in VERSIONS.get(op.type, ()) or op.custom_code in CUSTOM_KERNELS:
            continue
        # Every op is resolved and prepared before a delegate can take it.
        if op.custom_code not in CUSTOM_STUBS or at in on_cpu:
            found[_missing_kernel(op)].append(at)
    return [
        LoadProblem(hazard, index, tuple(ops), certain) for (hazard, certain), ops in found.items()
    ]


def _missing_kernel(op: Op) -> tuple[Hazard, bool]:
    """The problem, and whether it is certain."""
    if op.is_flex:
        message = "Flex ops need TensorFlow's kernels, which a stock runtime lacks"
        way_out = "link the Flex delegate into the app, or convert with builtin ops only"
        return _failure("flex-op", message, way_out), False
    if op.type == "CUSTOM":
        message = f"the model only loads if the app registers the custom op {op.custom_code!r}"
        return _failure("custom-op", message, "register it, or replace it by builtin ops"), False
    if op.type.startswith("BUILTIN_"):
        message = f"op code {op.type.removeprefix('BUILTIN_')} is newer than LiteRT 2.4.1"
        return _failure("unknown-op", message, "ship a runtime that knows the op"), False
    if versions := VERSIONS.get(op.type):
        message = (
            f"{op.type} has version {op.version}; "
            f"LiteRT 2.4.1 has kernels for {versions[0]} to {versions[-1]}"
        )
        return _failure("op-version", message, "convert with the runtime's own release"), True
    message = f"LiteRT 2.4.1 has no kernel for {op.type}"
    return _failure("missing-kernel", message, "convert it to TFLite's own ops"), True


def _bad_tensors(subgraph: Subgraph, index: int) -> Iterator[LoadProblem]:
    for kind, check, way_out in (
        ("bad-quantization", _bad_quantization, "convert it again with a current converter"),
        ("bad-constant", _bad_constant, "the file is damaged; convert it again"),
    ):
        found = [(tensor, fault) for tensor in subgraph.tensors if (fault := check(tensor))]
        if found:
            tensor, fault = found[0]
            more = f" (and {len(found) - 1} more)" if len(found) > 1 else ""
            hazard = _failure(kind, f"tensor {tensor.name!r} {fault}{more}", way_out)
            ops = {at for tensor, _ in found for at in subgraph.readers.get(tensor, ())}
            yield LoadProblem(hazard, index, tuple(sorted(ops)))


def _bad_quantization(tensor: Tensor) -> str | None:
    quantization = tensor.quantization
    if quantization is None or quantization.details:
        return None
    scales, axis = len(quantization.scale), quantization.axis
    if len(quantization.zero_point) not in (1, scales):
        return f"has {scales} scales and {len(quantization.zero_point)} zero points"
    if axis < 0 or (tensor.shape and axis >= tensor.rank):
        return f"has rank {tensor.rank}, and is quantized along axis {axis}"
    if scales > 1 and tensor.shape and scales != tensor.shape[axis]:
        return f"has {scales} scales for an axis of size {tensor.shape[axis]}"
    return None


def _bad_constant(tensor: Tensor) -> str | None:
    if tensor.data is None or tensor.sparsity or tensor.dtype not in BITS:
        return None
    if len(tensor.data) < tensor.nbytes:
        return f"has {len(tensor.data):,} bytes, too few for its shape"
    return None


def _failure(kind: str, message: str, way_out: str) -> Hazard:
    return Hazard(kind, "load-failure", message, way_out, _EVIDENCE)
