"""The user's limit on each load or call in LiteRT."""

from tflite_tac.errors import UsageError
from tflite_tac.runtime.session import Runtime

TIME_LIMIT_S = 180.0


def limited_runtime(time_limit: float) -> Runtime:
    if not (isinstance(time_limit, int | float) and 0 < time_limit <= 1e6):
        raise UsageError(f"the time limit must be above 0 and at most 1e6 s, not {time_limit!r}")
    return Runtime(time_limit_s=time_limit)
