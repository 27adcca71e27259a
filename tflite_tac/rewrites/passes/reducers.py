"""Give the op in the body of a window reduction or a scatter its StableHLO type.

Those kernels only look which op it is. A scatter knows no other type, and no accelerator or rule
takes this one, which would hide it from the kernel or spend a start-up on it.
"""

from dataclasses import replace

from tflite_tac.graph import Model
from tflite_tac.graph.facts import reducer_bodies
from tflite_tac.graph.op import NO_OPTIONS
from tflite_tac.rewrites.engine.commit import commit
from tflite_tac.rewrites.engine.result import PassResult, Step

NAME = "body-to-stablehlo"
_TYPES = {
    "ADD": "STABLEHLO_ADD",
    "MUL": "STABLEHLO_MULTIPLY",
    "MAXIMUM": "STABLEHLO_MAXIMUM",
    "MINIMUM": "STABLEHLO_MINIMUM",
    "LOGICAL_AND": "STABLEHLO_AND",
}


def with_stablehlo_bodies(model: Model) -> PassResult:
    bodies = {index: model.subgraphs[index].ops for index in sorted(reducer_bodies(model))}
    new = {
        index: [(0, replace(op, type=_TYPES[op.type], options=NO_OPTIONS, version=1, origin=None))]
        for index, ops in bodies.items()
        for op in ops
        if len(ops) == 1 and op.type in _TYPES and not op.activation
    }
    return commit(model, new, (Step(index, 0, NAME) for index in new))
