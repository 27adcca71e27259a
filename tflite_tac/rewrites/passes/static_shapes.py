"""Fill in shapes that a file lacks, and fix resizable ones at their stored or a given size."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tflite_tac.analysis.dims import dims
from tflite_tac.analysis.placeholders import misfits_of_size, real_shapes
from tflite_tac.analysis.propagation import Shapes, misfits, proven_shapes, steady_shapes
from tflite_tac.analysis.resizing import unmarked_inputs
from tflite_tac.errors import UsageError, suggestion
from tflite_tac.graph import Model, Tensor
from tflite_tac.graph.edit import replace_tensors
from tflite_tac.graph.interface import InterfaceChange, changes_to, declared, named_ends
from tflite_tac.limits import MAX_TENSOR_ELEMENTS
from tflite_tac.rewrites.engine.result import PassResult, Step

REAL_SIZES = "store-real-sizes"
_WORDING = {
    "input": "is now fixed at {new}, and was {old}. Pass that size, and do not resize it.",
    "output": "is now declared as {new}, and was {old}.",
}


def with_inferred_shapes(model: Model, is_compiled: bool = False) -> PassResult:
    """Each inner tensor whose shape does not depend on any resizable input gets that shape. A model
    that is to be compiled is taken at its word about which inputs those are."""
    given = {tensor: tensor.shape for tensor in unmarked_inputs(model)} if is_compiled else {}
    ends = {tensor for *_, tensor in named_ends(model)} | set(model.subgraphs[0].outputs)
    shapes = {t: shape for t, shape in steady_shapes(model, given).items() if t not in ends}
    return _changed(model, _fixed(shapes), "infer-shapes")


def with_static_shapes(model: Model) -> PassResult:
    """Inputs keep their stored sizes. Any other tensor gets the shape that follows from them, and
    stays as it is if that can't be proved. A model that can't run at those sizes stays resizable.
    """
    if not may_be_resized(model):
        return PassResult(model)
    for op, reason in misfits_of_size(model, {}).items():
        warning = (
            f"--static-shapes fixed nothing: at the stored size, {op.label} {op.name[-80:]!r} "
            f"can't run, because {reason}; give the app's size with --input-shape"
        )
        return PassResult(model, warnings=[warning])
    # A fixed shape that the app sees stays as it is, even if it is wrong.
    ends = {tensor for signature in model.signatures for _, tensor in signature.outputs}
    ends.update(model.subgraphs[0].outputs)
    shapes = proven_shapes(model, step_loops=True)
    changes = _fixed(
        {t: s for t, s in shapes.items() if t.is_resizable or not (t in ends and t.rank)}
    )
    # A signature without -1 says that the size is fixed, though the graph still reads it.
    olds = {new: old for old, new in changes.items()}
    for tensor in unmarked_inputs(replace_tensors(model, changes)):
        changes[olds.get(tensor, tensor)] = replace(tensor, shape_signature=tensor.shape)
    result = _changed(model, changes, "static-shapes")
    warnings = [
        f"--static-shapes fixed {what}; give another size with --input-shape"
        for what in _fixed_placeholders(result.interface_changes)
    ]
    return replace(result, warnings=warnings)


def with_given_shapes(model: Model, texts: Sequence[str]) -> PassResult:
    """Each text is NAME=SIZES. Raises UsageError if the model can't run at those sizes."""
    given = _given(model, texts)
    known = misfits(model, {}) if not may_be_resized(model) else {}
    # The other resizable inputs may have any size.
    others = dict.fromkeys(t for _, end, _, t in named_ends(model) if end == "input")
    free = {tensor: None for tensor in others if tensor.is_resizable}
    for op, reason in misfits(model, {**free, **given}).items():
        if op not in known:
            raise UsageError(f"--input-shape: {op.label} {op.name!r} can't run, because {reason}")
    unmarked = {tensor: tensor.shape for tensor in unmarked_inputs(model)}
    steady = steady_shapes(model, unmarked | given)
    stored = proven_shapes(model, given=given, step_loops=True)
    changes = _stored_at(stored) | _fixed(steady)
    # A signature without -1 says that the size is fixed, though the graph may still read it.
    for tensor, shape in given.items():
        if (tensor.shape, tensor.shape_signature) != (shape, shape):
            changes[tensor] = replace(tensor, shape=shape, shape_signature=shape, has_rank=True)
    _require_followed(model, {t for t in given if given[t] != t.shape}, stored)
    result = _changed(model, changes, "input-shape")
    if changes and result.model is model:
        raise UsageError("--input-shape: the model has fields that are unknown to tflite-tac")
    return result


def with_real_sizes_stored(model: Model) -> PassResult:
    """If it can't run at its stored size, it gets one at which it can. It stays as resizable."""
    given = real_shapes(model) if misfits_of_size(model, {}) else {}
    shapes = proven_shapes(model, given=given, step_loops=True) if given else {}
    return replace(_changed(model, _stored_at(shapes), REAL_SIZES), interface_changes=())


def _stored_at(shapes: Shapes) -> dict[Tensor, Tensor]:
    return {
        tensor: replace(tensor, shape=shape, shape_signature=_signature(tensor, shape))
        for tensor, shape in shapes.items()
        if shape != tensor.shape and tensor.is_resizable and tensor.rank == len(shape)
    }


def _signature(tensor: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-1 if old < 0 else new for old, new in zip(dims(tensor), shape, strict=True))


def _require_followed(model: Model, resized: set[Tensor], shapes: Shapes) -> None:
    """A tensor that is declared as fixed must not keep a size that is no longer true."""
    resized = {tensor for tensor in resized if not tensor.shape_signature}
    for op in (op for subgraph in model.subgraphs for op in subgraph.ops):
        if not resized.isdisjoint(op.inputs):
            if any(t not in shapes and t.rank and not t.is_resizable for t in op.outputs):
                raise UsageError(
                    f"--input-shape: the shapes after {op.label} {op.name!r} can't be worked out"
                )
            resized.update(t for t in op.outputs if shapes.get(t) != t.shape)


def _given(model: Model, texts: Sequence[str]) -> Shapes:
    """An input goes by its name in a signature, with or without `KEY:`, or by its tensor's."""
    inputs: dict[str, list[Tensor]] = {}
    for key, end, name, tensor in named_ends(model):
        for alias in (name, f"{key}:{name}", tensor.name) if end == "input" else ():
            inputs.setdefault(alias, []).append(tensor)
    given: Shapes = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        words = [word.strip() for word in sizes.strip("[]() ").replace("x", ",").split(",")]
        if not name or not all(w.isdecimal() and len(w) < 10 and int(w) for w in words):
            raise UsageError(
                f"--input-shape takes NAME=1,224,224,3 with sizes from 1, not {text!r}"
            )
        if name not in inputs:
            names = sorted({name for _, end, name, _ in named_ends(model) if end == "input"})
            hint = suggestion(name, inputs) or f"; the inputs are {', '.join(map(repr, names))}"
            raise UsageError(f"--input-shape: there is no input {name!r}{hint}")
        shape = tuple(map(int, words))
        for tensor in inputs[name]:
            _check_size(name, tensor, shape)
            if given.setdefault(tensor, shape) != shape:
                raise UsageError(f"--input-shape: input {name!r} is given two shapes")
    return given


def _check_size(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    """With no signature, the file does not say which sizes may change."""
    pairs = zip(tensor.shape_signature, shape, strict=False)
    is_ranked = tensor.rank or tensor.has_rank
    if (is_ranked and tensor.rank != len(shape)) or any(old not in (-1, n) for old, n in pairs):
        raise UsageError(
            f"--input-shape: input {name!r} is {declared(tensor)}, so it can't be {list(shape)}"
        )
    if replace(tensor, shape=shape).elements > MAX_TENSOR_ELEMENTS:
        raise UsageError(f"--input-shape: {list(shape)} is too large")


def _fixed(shapes: Shapes) -> dict[Tensor, Tensor]:
    return {
        tensor: replace(tensor, shape=shape, shape_signature=(), has_rank=True)
        for tensor, shape in shapes.items()
        if (tensor.is_resizable or tensor.shape != shape) and not tensor.has_unknown_fields
    }


def _changed(model: Model, changes: dict[Tensor, Tensor], step: str) -> PassResult:
    # Such an op can't be written anew, so it must keep its tensors.
    for subgraph in model.subgraphs:
        for op in subgraph.ops:
            if op.has_unknown_fields and not changes.keys().isdisjoint(op.tensors):
                return PassResult(model)
    fixed = replace_tensors(model, changes)
    pairs = enumerate(zip(model.subgraphs, fixed.subgraphs, strict=True))
    return PassResult(
        fixed,
        steps=[Step(index, None, step) for index, (old, new) in pairs if old is not new],
        interface_changes=changes_to(model, "shape", changes, _WORDING),
    )


def may_be_resized(model: Model) -> bool:
    is_marked = any(tensor.is_resizable for each in model.subgraphs for tensor in each.tensors)
    return is_marked or bool(unmarked_inputs(model))


def shape_flags(model: Model, shapes: Mapping[Tensor, Sequence[object]]) -> list[str]:
    """The values of `--input-shape` that give inputs these shapes."""
    has_keys = len(model.signatures) > 1
    return [
        f"{f'{key}:{name}' if has_keys else name}={','.join(map(str, shapes[tensor]))}"
        for key, end, name, tensor in named_ends(model)
        if end == "input" and tensor in shapes
    ]


def _fixed_placeholders(changes: Iterable[InterfaceChange]) -> list[str]:
    """A phrase for each input that lost a resizable size other than the batch, at a size of 1.

    Converters store 1 for a size that they don't know, so an image would be one pixel.
    """
    return [
        f"input {each.name!r} at {each.shape}"
        for each in changes
        if (each.kind, each.end) == ("shape", "input")
        and (-1, 1) in list(zip(each.old_shape or (), each.shape, strict=False))[1:]
    ]
