"""The list in which a loop collects its results, as in a Keras RNN that returns sequences."""

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, ints_of, operands
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims, fixed
from tflite_tac.rewrites.idioms.basics import filled
from tflite_tac.rewrites.op_families import RESHAPES
from tflite_tac.rewrites.rule import rule

_UPDATED_TYPES = ("FLOAT32", "INT8", "INT32", "INT64", "BOOL")


@rule("concatenation-to-update-slice", "CONCATENATION", tidy=True)
def concatenation_to_update_slice(op: Op, build: Builder) -> Tensor:
    """Joining x[:i], one entry and x[i + 1:] becomes DYNAMIC_UPDATE_SLICE, whose size is fixed."""
    if len(op.inputs) != 3 or op.options.get("axis") or op.options.get("fused_activation_function"):
        raise Declined("it does not just join three parts along axis 0")
    head, entry, tail = operands(op, 3)
    whole, head_begin, head_size = _slice_operands(build, head)
    same, tail_begin, tail_size = _slice_operands(build, tail)
    (output,) = op.outputs
    # With the length fixed, no other index than that of an entry is valid.
    keeps_length = fixed(dims(whole)[0]) == dims(output)[:1] and dims(entry)[0] == 1
    if whole is not same or not keeps_length:
        raise Declined("it does not replace one entry of a tensor")
    if output.dtype not in _UPDATED_TYPES or entry.quantization != output.quantization:
        raise Declined(f"DYNAMIC_UPDATE_SLICE can't take {output.dtype}, or change a scale")
    index, after = _first_entry(build, head_size, -1), _first_entry(build, tail_begin, 0)
    to_the_ends = set(ints_of(head_begin)) == {0} and set(ints_of(tail_size)) == {-1}
    if not to_the_ends or not _is_one_more(build, after, index):
        raise Declined("its slices do not leave out just one entry")
    parts = [build.reshape(index, [1]), filled(build, 0, index, [whole.rank - 1])]
    start = build.op("CONCATENATION", parts, [whole.rank])
    return build.op("DYNAMIC_UPDATE_SLICE", [whole, entry, start], dims(output))


def _slice_operands(build: Builder, part: Tensor) -> list[Tensor]:
    before = build.former_producer(part)
    if not before or before.type != "SLICE":
        raise Declined("an outer part is no SLICE")
    return operands(before, 3)


def _first_entry(build: Builder, bounds: Tensor, others: int) -> Tensor:
    """The INT32 that is computed for axis 0, where the other axes' bounds are all `others`."""
    before = build.former_producer(bounds)
    if not before or before.type not in ("CONCATENATION", "PACK") or bounds.dtype != "INT32":
        raise Declined("its bounds are not joined from INT32 values at run time")
    first, *rest = operands(before, len(before.inputs))
    if first.elements != 1 or {value for each in rest for value in ints_of(each)} != {others}:
        raise Declined("it cuts other axes too")
    before = build.former_producer(first)
    return operands(before, 1)[0] if before and before.type in RESHAPES else first


def _is_one_more(build: Builder, total: Tensor, index: Tensor) -> bool:
    before = build.former_producer(total)
    if not before or before.type != "ADD" or before.options.get("fused_activation_function"):
        return False
    return [term.ints() for term in operands(before, 2) if term is not index] == [(1,)]
