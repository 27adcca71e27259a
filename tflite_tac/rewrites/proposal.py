"""Run one rule on one op, and check and wire up what it proposes."""

from collections.abc import Container
from dataclasses import dataclass, replace

from tflite_tac.graph import Op, Tensor
from tflite_tac.graph.facts import dequantizes_constant
from tflite_tac.rewrites.builder import Builder, Producer
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims
from tflite_tac.rewrites.rule import Rule


@dataclass(frozen=True)
class Proposal:
    rule: Rule
    ops: tuple[Op, ...]
    """They write the old op's own output tensors, but for those in `aliases`."""
    aliases: dict[Tensor, Tensor]
    """Old outputs whose readers are to read a constant or an earlier tensor instead."""
    lossy: bool
    looked_back: bool
    """Whether it depends on the op's producers, and not on the op alone."""


def propose(
    rule: Rule,
    op: Op,
    producer: Producer,
    must_be_written: Container[Tensor],
    allow_lossy: bool,
) -> Proposal:
    """Raises Declined with the reason if the rule does not fit."""
    build = Builder(f"{op.name[-200:]}/{rule.name}", producer, allow_lossy)
    try:
        if rule.lossy:
            build.lossy("it changes results")
        found = rule.propose(op, build)
        results = [found] if isinstance(found, Tensor) else list(found)
        renames, aliases = _wire(op, results, build, must_be_written)
    except (ArithmeticError, LookupError, ValueError) as error:
        # Rules take a well-formed op for granted. One that isn't is left for the runtime to judge.
        raise Declined(f"the op is malformed ({error})") from error
    ops = tuple(with_tensors(new, renames) for new in build.ops)
    if len(ops) == 1 and _is_same_reshape(ops[0], op):
        raise Declined("nothing would change")
    return Proposal(rule, ops, aliases, build.is_lossy, build.looked_back)


def with_tensors(op: Op, changes: dict[Tensor, Tensor]) -> Op:
    """The same op object if none of its tensors is among the changes."""
    if not changes or not any(tensor in changes for tensor in op.inputs + op.outputs):
        return op
    return replace(
        op,
        inputs=tuple(tensor and changes.get(tensor, tensor) for tensor in op.inputs),
        outputs=tuple(changes.get(tensor, tensor) for tensor in op.outputs),
    )


def _wire(
    op: Op, results: list[Tensor], build: Builder, must_be_written: Container[Tensor]
) -> tuple[dict[Tensor, Tensor], dict[Tensor, Tensor]]:
    """New ops take over the old outputs, so names, indices and signatures stay as they are."""
    new = {tensor for each in build.ops for tensor in each.outputs}
    if any(tensor in must_be_written for tensor in op.outputs):
        # Delegates fold these at load time, and then nothing would write the model's output.
        new -= {t for each in build.ops if dequantizes_constant(each) for t in each.outputs}
    renames: dict[Tensor, Tensor] = {}
    aliases: dict[Tensor, Tensor] = {}
    for old, result in zip(op.outputs, results, strict=True):
        _check_alike(old, result)
        if result in new and result not in renames:
            renames[result] = old
        elif old in must_be_written or result.is_variable:
            renames[build.copy(result, dims(old))] = old
        else:
            aliases[old] = renames.get(result, result)
    return renames, aliases


def _check_alike(old: Tensor, new: Tensor) -> None:
    same_shape = old.rank == new.rank and all(
        a == b or min(a, b) < 0 for a, b in zip(dims(old), dims(new), strict=True)
    )
    if old.dtype != new.dtype or not same_shape or _scales(old) != _scales(new):
        raise Declined(f"its result {new!r} differs from the stored {old!r}")


def _scales(tensor: Tensor) -> object:
    found = tensor.quantization
    if found is None or tensor.dtype.startswith("FLOAT"):
        return None
    return found.scale, found.zero_point, found.per_channel and found.axis


def _is_same_reshape(new: Op, old: Op) -> bool:
    """Writing a model's output takes an op, so folding that op away ends where it began."""
    if not (new.type == old.type == "RESHAPE" and new.outputs == old.outputs):
        return False
    source, shape = old.input(0), old.input(1)
    if source is None or not (shape is None or (shape.is_constant and shape.dtype == "INT32")):
        return False
    both_constant = source.is_constant and new.present_inputs[0].is_constant
    return new.version == old.version and (both_constant or new.inputs[0] is source)
