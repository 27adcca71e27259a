"""The child process that hosts LiteRT, as its parent sees it."""

import importlib.util
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Literal

from tflite_tac.errors import TacError, UsageError

Status = Literal["fails", "crashes", "hangs"]

_NEEDS_EXTRA = (
    "this needs LiteRT; install the extra `runtime`, as with pip install '.[runtime]' in a clone"
)
_START_LIMIT_S = 120.0
# LiteRT's own "ERROR: " lines, and abseil's at the levels E and F.
_COMPLAINT = re.compile(r"^(?:ERROR: |[EF]\d{4} \S+ +\d+ \S+\] )(.*)", re.MULTILINE)
_SOURCE_PLACE = re.compile(r"(?:ERROR: )?\[[^\]\s]+:\d+\]|└")


class RuntimeFailure(TacError):
    """LiteRT reported an error, died, or ran out of time. `log` is all that it printed."""

    def __init__(self, message: str, status: Status = "fails", log: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.log = log


class Child:
    """One process running `worker.py`. After a crash or a hang it is no longer `alive`."""

    def __init__(self) -> None:
        _require_litert()
        descriptor, log_path = tempfile.mkstemp(prefix="tflite-tac-", suffix=".log")
        # A script, not a fork or a module: nothing of the caller's is run again.
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
        search_path = os.pathsep.join(filter(None, sys.path))
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=descriptor,
            env={**os.environ, "PYTHONPATH": search_path},
        )
        os.close(descriptor)
        self._log = open(log_path, "rb")  # noqa: SIM115 - closed with the process
        self._stop = weakref.finalize(self, _stop, self._process, self._log)
        try:
            self.call("start", (), _START_LIMIT_S)
        except RuntimeFailure as error:
            self.close()
            raise UsageError(f"{_NEEDS_EXTRA} ({error})") from error

    @property
    def alive(self) -> bool:
        return self._stop.alive

    def close(self) -> None:
        self._stop()

    def call(self, method: str, arguments: tuple[Any, ...], limit_s: float) -> tuple[Any, str]:
        """The result of a method of the worker, and what LiteRT printed meanwhile."""
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self._process.kill()

        timer = threading.Timer(limit_s, expire)
        timer.daemon = True
        timer.start()
        try:
            error, result = self._exchange((method, arguments))
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._death(limit_s, expired) from None
        except BaseException:
            # An interrupted call would leave its answer for the next one to read.
            self.close()
            raise
        finally:
            timer.cancel()
        log = self._new_log()
        if error is not None:
            raise RuntimeFailure(_cause(error, log) or "LiteRT gave no reason", "fails", log)
        return result, log

    def _exchange(self, request: object) -> Any:
        assert self._process.stdin and self._process.stdout
        pickle.dump(request, self._process.stdin, pickle.HIGHEST_PROTOCOL)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def _new_log(self) -> str:
        return self._log.read().decode(errors="replace").replace("\r\n", "\n")

    def _death(self, limit_s: float, expired: threading.Event) -> RuntimeFailure:
        code, log = self._process.wait(), self._new_log()
        self.close()
        if expired.is_set():
            return RuntimeFailure(f"LiteRT did not finish within {limit_s:g} s", "hangs", log)
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        cause = _cause("", log)
        return RuntimeFailure(f"LiteRT crashed ({how}){cause and ': '}{cause}", "crashes", log)


def _require_litert() -> None:
    with suppress(ImportError):
        if importlib.util.find_spec("ai_edge_litert"):
            return
    raise UsageError(_NEEDS_EXTRA)


def _stop(process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    process.kill()
    process.wait()
    for stream in (process.stdin, process.stdout, log):
        with suppress(OSError):
            assert stream
            stream.close()
    with suppress(OSError):
        os.unlink(log.name)


def _cause(error: str, log: str) -> str:
    """One line. CompiledModel's exceptions hold little but source positions; its log says more."""
    logged = [line for line in _COMPLAINT.findall(log) if "Following operations" not in line]
    parts = [" ".join(_SOURCE_PLACE.sub("", text).split()) for text in (*logged[:1], error)]
    return "; ".join(dict.fromkeys(part.rstrip(".") for part in parts if part))[:400]
