"""Call one function on many jobs, in several processes.

`multiprocessing` would run the user's script again in each child on Windows and macOS, unless
the script guards against that. These children run this module and nothing of the user's.
"""

import gc
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")


def in_workers(
    function: Callable[[Job], Outcome], jobs: Sequence[Job], count: int
) -> Iterator[tuple[int, Outcome | None]]:
    """Each job's index and outcome, as they finish. The outcome is None if its process died."""
    workers = [_Worker() for _ in range(count)]
    idle: SimpleQueue[_Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(index: int) -> tuple[int, Outcome | None]:
        worker = idle.get()
        try:
            return index, worker.call(function, jobs[index])
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(count)
    try:
        for future in as_completed([threads.submit(run, index) for index in range(len(jobs))]):
            yield future.result()
    finally:
        # After Ctrl-C, the kills wake the threads that wait for an answer.
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.kill()
        threads.shutdown()
        for worker in workers:
            worker.close()


class _Worker:
    """A process that starts when it is first needed, and again after it has died."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[[Any], Any], job: object) -> Any:
        try:
            self._process = process = self._process or _start()
            assert process.stdin and process.stdout
            pickle.dump((function, job), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.close()
            return None

    def kill(self) -> None:
        if process := self._process:
            process.kill()

    def close(self) -> None:
        self.kill()
        if process := self._process:
            self._process = None
            with suppress(OSError), process:
                pass


def _start() -> subprocess.Popen[bytes]:
    # The child looks for modules exactly where this process does.
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={"OPENBLAS_NUM_THREADS": "1", **os.environ, "PYTHONPATH": paths},
    )


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.set_threshold(1_000_000)
    # Whatever users' hardware prints must stay out of the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, job = pickle.load(sys.stdin.buffer)
            pickle.dump(function(job), answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
