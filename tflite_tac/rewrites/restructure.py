"""Choose among the passes that clear the way for rules.

Some only pay together, as when a loop's trip count follows from a size. So make all that fit, and
then take back each that the model is no worse without.
"""

from collections.abc import Callable, Container

from tflite_tac.graph import Model
from tflite_tac.rewrites.candidate import Candidate
from tflite_tac.rewrites.options import RewriteOptions
from tflite_tac.rewrites.passes.indices import with_int32_indices
from tflite_tac.rewrites.passes.result import PassResult


def restructured(
    start: Candidate,
    options: RewriteOptions,
    allowed: Container[str],
    legalize: Callable[[Candidate], Candidate],
) -> Candidate:
    """The best model after passes and rules; `start` itself if no pass fits."""
    passes: dict[str, Callable[[Model], PassResult]] = {"int32-indices": with_int32_indices}
    changed = start
    for name, run in passes.items():
        if name in allowed and any(start.faults):
            changed = changed.after(run(changed.forecast.model))
    if changed is start:
        return start
    with_passes, without = legalize(changed), legalize(start)
    return with_passes if with_passes.beats(without) else without
