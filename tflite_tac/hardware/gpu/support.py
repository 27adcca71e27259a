"""The two GPU delegates, as placement sees them."""

from collections.abc import Collection, Sequence

from tflite_tac.graph import Model, Op, Subgraph
from tflite_tac.hardware.device import ACCEPTED, LoadProblem, Support, Verdict
from tflite_tac.hardware.gpu import (  # noqa: F401 - importing them declares their rules
    channel_hazards,
    classic_hazards,
    elementwise_hazards,
    elementwise_rules,
    fused_rules,
    input_hazards,
    layer_hazards,
    layer_rules,
    layout_hazards,
    layout_rules,
    merge_hazards,
    pattern_hazards,
)
from tflite_tac.hardware.gpu.forms import FORMS, Delegate, key_of
from tflite_tac.hardware.gpu.load_checks import (
    VALIDATION_PREFIX,
    dynamic_tensors,
    fused_composites,
    merged_ops,
    returned_inputs,
    unreadable_ops,
    variable_tensors,
)
from tflite_tac.hardware.gpu.node import Node, is_fp16_weight
from tflite_tac.hardware.gpu.placeholders import placeholder_sizes
from tflite_tac.hardware.gpu.rulebook import HAZARDS, READ, RULES, SEEN
from tflite_tac.hardware.gpu.tensor_rules import rank_and_type_refusals


def highest_version(op_type: str, delegate: Delegate = "litert") -> int | None:
    """The highest version of a builtin op that a delegate takes; None if it takes none."""
    form = FORMS[delegate].get(op_type)
    return form.highest_version if form else None


class _GpuSupport(Support):
    delegate: Delegate
    folds_fp16_weights = True

    def verdict(self, op: Op, subgraph: Subgraph) -> Verdict:
        if subgraph.name.startswith(VALIDATION_PREFIX):
            return Verdict((f"delegates skip a subgraph whose name begins {VALIDATION_PREFIX}",))
        if is_fp16_weight(op):
            return ACCEPTED
        key = key_of(op)
        form = FORMS[self.delegate].get(key)
        if form is None:
            return Verdict((f"the GPU has no kernel for {key.replace(':', ' op ', 1)}",))
        if not form.fits(op):
            names = ", ".join(form.inputs[: form.required_inputs])
            return Verdict((f"it lacks its output or one of its inputs ({names})",))
        node = Node(op, subgraph, form)
        if refusals := self._refusals(node):
            return Verdict(tuple(dict.fromkeys(refusals)), (), node.is_general)
        hazards = [
            rule.hazard(found)
            for rule in HAZARDS[self.delegate, key]
            if (found := rule.check(node))
        ]
        return Verdict((), tuple(hazards), node.is_general)

    def _refusals(self, node: Node) -> list[str]:
        refusals = rank_and_type_refusals(node, self.delegate)
        version, limit = node.op.version, node.form.highest_version
        if version > limit:
            refusals.append(f"it has version {version}; the limit is {limit}")
        for rule in RULES[self.delegate, node.form.key]:
            if found := rule.check(node):
                refusals.append(found)
        return refusals


class LitertGpuSupport(_GpuSupport):
    """ML Drift, the GPU accelerator behind CompiledModel, as of LiteRT 2.4.1."""

    delegate = "litert"
    runs_composites = True

    def load_problems(self, model: Model, taken: Sequence[Collection[int]]) -> list[LoadProblem]:
        return [
            *variable_tensors(model),
            *unreadable_ops(model),
            *dynamic_tensors(model, taken, SEEN),
            *placeholder_sizes(model),
            *fused_composites(model, taken),
            *merged_ops(model, taken),
            *returned_inputs(model),
        ]


class ClassicGpuSupport(_GpuSupport):
    """The Interpreter's GPU delegate, with OpenCL and quantized models enabled."""

    delegate = "classic"

    def load_problems(self, model: Model, taken: Sequence[Collection[int]]) -> list[LoadProblem]:
        return list(dynamic_tensors(model, taken, READ))
