"""Call one function on many jobs, in several processes. Each of those runs this file."""

import gc
import operator
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from queue import SimpleQueue
from typing import TypeVar

from tflite_tac.process import ChildDied, ChildProcess, serve

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")


def in_workers(
    function: Callable[[Job], Outcome], jobs: Sequence[Job], count: int
) -> Iterator[tuple[int, Outcome | None]]:
    """Each job's index and outcome, as they finish. The outcome is None if its process died."""
    children: dict[int, ChildProcess] = {}
    idle: SimpleQueue[int] = SimpleQueue()
    for slot in range(count):
        idle.put(slot)

    def run(index: int) -> tuple[int, Outcome | None]:
        slot = idle.get()
        try:
            if slot not in children or not children[slot].alive:
                children[slot] = ChildProcess(__file__)
            return index, children[slot].call(function, jobs[index])
        except (ChildDied, OSError):
            return index, None
        finally:
            idle.put(slot)

    threads = ThreadPoolExecutor(count)
    try:
        for future in as_completed([threads.submit(run, index) for index in range(len(jobs))]):
            yield future.result()
    finally:
        # After Ctrl-C, the kills wake the threads that wait for an answer.
        threads.shutdown(wait=False, cancel_futures=True)
        for child in list(children.values()):
            child.kill()
        threads.shutdown()
        for child in children.values():
            child.close()


if __name__ == "__main__":
    gc.set_threshold(1_000_000)
    serve(operator.call)
