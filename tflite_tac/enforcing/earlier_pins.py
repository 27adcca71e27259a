"""Notice when a run hands an accelerator an op that an earlier `--enforce-plan` kept off it."""

from contextlib import suppress

from tflite_tac.errors import TacError
from tflite_tac.graph import Model, Op
from tflite_tac.graph.facts import shielded_subgraphs
from tflite_tac.hardware.target import Target
from tflite_tac.placement.calls import is_cpu_only
from tflite_tac.placement.cut import unpackers
from tflite_tac.placement.pins import Filters, resolve_pins
from tflite_tac.report.wording import counted
from tflite_tac.rewrites.candidate import Candidate
from tflite_tac.serde.provenance import history


def freed_ops_warnings(stored: Model, start: Model, after: Candidate) -> list[str]:
    """`stored` is the file's model. `after` descends from `start`, which may have no calls."""
    target, filters = after.forecast.target, _enforced_filters(stored)
    held = {op.origin for each in stored.subgraphs if is_cpu_only(each) for op in each.ops}
    if target.npu is not None:
        hidden = (op for index in shielded_subgraphs(stored) for op in stored.subgraphs[index].ops)
        held |= {op.origin for op in hidden}
    held |= {op.origin for op in _pinned_to_cpu(start, target, filters)}
    weights = [unpackers(each) for each in start.subgraphs] if held else []
    freed = {
        (index, op): (start.subgraphs[index].ops[op], target.names[device])
        for sites, devices in zip(after.sources, after.forecast.assignments, strict=True)
        for (index, op), device in zip(sites, devices, strict=True)
        if device != target.cpu
        and start.subgraphs[index].ops[op].origin in held
        and op not in weights[index]
        and after.first_pins[index].get(op) != device
    }
    if not freed:
        return []
    first, name = next(iter(freed.values()))
    pins = " ".join(filters.flags) or "that run's pins and --inputs"
    return [
        f"the {name} now gets {counted(len(freed), 'op')} that the file's enforced plan kept on "
        f"the CPU, beginning with {first.label} {first.name[-80:]!r}; to keep that plan, give "
        f"--enforce-plan with {pins}"
    ]


def _enforced_filters(model: Model) -> Filters:
    options = history(model).options
    found = {name: options.get(name) for name in vars(Filters()) if options.get("enforce_plan")}
    return Filters(**{k: list(map(str, v)) for k, v in found.items() if isinstance(v, list)})


def _pinned_to_cpu(model: Model, target: Target, filters: Filters) -> list[Op]:
    # They may name a device that this run lacks.
    with suppress(TacError):
        pins = zip(model.subgraphs, resolve_pins(model, target, filters).pins, strict=True)
        return [each.ops[op] for each, own in pins for op, to in own.items() if to == target.cpu]
    return []
