"""Qualcomm's compiler and x86 simulator as an oracle. `make npu-sweep` installs them.

No test calls this, since CI does without those libraries.
"""

import json
import math
import os
import re
import resource
import subprocess
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from flatbuffers import flexbuffers

from tflite_tac.errors import ModelError
from tflite_tac.graph import Model, Subgraph
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.serde.reader import read_model

SOC, SOC_NUMBER, HEXAGON = "SM8750", "69", "79"
"""The Snapdragon 8 Elite of the Galaxy S25 Ultra."""

CANNOT_RUN = "no app could run the compiled model"
CRASHES = "it crashes"
_EMPTY = Subgraph("", (), (), ())

_COUNTS = re.compile(r"subgraph<(\d+)>, selected (\d+) ops, from a total of (\d+) ops. \D+(\d+)")
_TRAFFIC = re.compile(r"(?:read|write)_total_bytes=(\d+)")
_ERRORS = re.compile(r"(?:\[ ERROR \]|^ERROR:) +(.*)", re.M)
_LIMIT_SECONDS = 900


class Fails(Exception):
    """The compiler or the simulator gave up on the whole model."""


@dataclass(frozen=True)
class Division:
    cpu_ops: int
    partitions: int


def divisions(path: Path, work: Path) -> dict[int, Division]:
    """By subgraph. The body of a composite has none of its own."""
    found = (map(int, each) for each in _COUNTS.findall(_plugin("partition", path, work)))
    return {index: Division(total - taken, count) for index, taken, total, count in found}


def compile_into(path: Path, work: Path, cpu_seconds: int = _LIMIT_SECONDS) -> int:
    """Returns the bytes that one run writes to DRAM and reads from it, by the compiler's count."""
    return sum(map(int, _TRAFFIC.findall(_plugin("apply", path, work, cpu_seconds))))


def isolated(function, *arguments):
    """Call it in a child process, since the simulator and the CPU kernels can crash."""
    try:
        return _child().submit(function, *arguments).result(_LIMIT_SECONDS)
    except BrokenProcessPool:
        _child.cache_clear()
        raise Fails(CRASHES) from None
    except (RuntimeError, ValueError) as error:
        raise Fails(str(error)[:400]) from None


@cache
def _child() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1)


def simulated(work: Path, index: int, inputs: list[np.ndarray]) -> list[np.ndarray]:
    """Run a subgraph of what `compile_into` left in that folder."""
    return _Compiled(work).run(index, inputs)


@lru_cache(maxsize=1)
class _Compiled:
    def __init__(self, work: Path) -> None:
        try:
            self.work, self.file = work, read_model((work / "compiled.tflite").read_bytes())
        except ModelError as error:
            raise Fails(f"{CANNOT_RUN}: {error}") from None

    def run(self, index: int, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """One subgraph: its partitions in the simulator, and its other ops on the CPU."""
        subgraph = self.file.model.subgraphs[index]
        values, earlier = dict(zip(subgraph.inputs, inputs, strict=True)), []
        for op in subgraph.ops:
            if op.custom_code == "DISPATCH_OP":
                given = self._worked_out(op.present_inputs, earlier, values)
                values |= zip(op.outputs, self._simulated(op, given), strict=True)
            elif not self._reaches_the_npu(op):
                earlier.append(op)
            elif op.type == "IF":
                is_true, *given = self._worked_out(op.present_inputs, earlier, values)
                results = self.run(op.called_subgraphs[not is_true], given)
                values |= zip(op.outputs, results, strict=True)
            elif op.type == "WHILE":
                state = self._worked_out(op.present_inputs, earlier, values)
                while self.run(op.called_subgraphs[0], state)[0]:
                    state = self.run(op.called_subgraphs[1], state)
                values |= zip(op.outputs, state, strict=True)
            else:
                raise Fails(f"{CANNOT_RUN}: {op.type} calls a partition")
        return self._worked_out(subgraph.outputs, earlier, values)

    def _reaches_the_npu(self, call) -> bool:
        model = self.file.model
        called = (model.subgraphs[index] for index in model.reachable(call.called_subgraphs))
        return any(op.custom_code == "DISPATCH_OP" for each in called for op in each.ops)

    def _worked_out(self, wanted, ops, values) -> list[np.ndarray]:
        """The CPU's ops so far all run anew, so that they share their state."""
        missing = tuple({t: None for t in wanted if t not in values and not t.is_constant})
        if missing:
            fed = tuple({t: None for op in ops for t in op.present_inputs if t in values})
            graph = Subgraph("", fed, missing, tuple(ops))
            model = self.file.model
            called = model.reachable(index for op in ops for index in op.called_subgraphs)
            callees = [each if at in called else _EMPTY for at, each in enumerate(model.subgraphs)]
            data = model_bytes(Model((graph, *(callees[1:] if called else ()))))
            try:
                found = on_cpu(data, [values[tensor] for tensor in fed])
            except (RuntimeError, ValueError) as error:
                raise Fails(f"{CANNOT_RUN}: {error}") from None
            values = values | dict(zip(missing, found, strict=True))
        return [values[t] if t in values else t.values() for t in wanted]

    def _simulated(self, op, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """ONNX Runtime loads compiled code from a model that is one EPContext node."""
        from onnx import helper

        options = flexbuffers.Loads(bytes(op.custom_options))
        name, code = options["name"], self.file.data[options["bytecode_offset"] :]
        described = json.loads((self.work / f"{name}.json").read_text())["graph"]["tensors"]
        in_order = sorted(described, key=lambda key: described[key]["id"])
        reads, writes = ([k for k in in_order if described[k]["type"] == end] for end in (0, 1))

        if len(writes) != len(op.outputs):
            raise Fails(f"{CANNOT_RUN}: a graph has an output that its op lacks")
        if any(
            v.size != math.prod(described[k]["dims"]) for k, v in zip(reads, inputs, strict=True)
        ):
            raise Fails(f"{CANNOT_RUN}: a graph was compiled for another shape")

        def declared(keys, tensors):
            types = (helper.np_dtype_to_tensor_dtype(np.dtype(t.dtype.lower())) for t in tensors)
            pairs = zip(keys, types, strict=True)
            return [helper.make_tensor_value_info(k, t, described[k]["dims"]) for k, t in pairs]

        binary = bytes(code[: options["bytecode_size"]])
        context = {"embed_mode": 1, "source": "QNN", "ep_cache_context": binary}
        node = helper.make_node("EPContext", reads, writes, name, domain="com.microsoft", **context)
        graph = helper.make_graph(
            [node], name, declared(reads, op.present_inputs), declared(writes, op.outputs)
        )
        sets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
        wrapper = self.work / "partition.onnx"
        model = helper.make_model(graph, opset_imports=sets, ir_version=10)
        wrapper.write_bytes(model.SerializeToString())
        feeds = {k: v.reshape(described[k]["dims"]) for k, v in zip(reads, inputs, strict=True)}
        try:
            results = _session(wrapper).run(writes, feeds)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            cause = f"{CANNOT_RUN}: " if "graph execute error" in str(error) else ""
            raise Fails(cause + str(error)[:400]) from None
        return [each.reshape(t.shape) for each, t in zip(results, op.outputs, strict=True)]


def on_cpu(data: bytes, inputs: list[np.ndarray]) -> list[np.ndarray]:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    cpu = Interpreter(model_content=data, experimental_op_resolver_type=kernels)
    cpu.allocate_tensors()
    for end, values in zip(cpu.get_input_details(), inputs, strict=True):
        cpu.set_tensor(end["index"], values.reshape(end["shape"]))
    cpu.invoke()
    return [cpu.get_tensor(end["index"]) for end in cpu.get_output_details()]


def _plugin(command: str, path: Path, work: Path, cpu_seconds: int = _LIMIT_SECONDS) -> str:
    """Its log. Some graphs keep the compiler busy for ever."""
    litert, libraries = (
        Path(find_spec(name).origin).parent for name in ("ai_edge_litert", "onnxruntime_qnn")
    )
    flags = {
        "cmd": command,
        "model": path,
        "o": work / "compiled.tflite",
        "libs": litert / "vendors/qualcomm/compiler",
        "soc_manufacturer": "Qualcomm",
        "soc_model": SOC,
        "qualcomm_ir_json_dir": work,
        "qualcomm_graph_io_tensor_mem_type": "raw",
    }
    done = subprocess.run(
        [litert / "tools/apply_plugin_main", *(f"--{k}={v}" for k, v in flags.items())],
        env=os.environ | {"LD_LIBRARY_PATH": str(libraries)},
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds,) * 2),
    )
    log = (done.stdout + done.stderr).decode(errors="replace")
    if done.returncode:
        errors = _ERRORS.findall(log.rpartition("QnnGraph_create started")[2])
        raise Fails(
            " | ".join(e for e in errors if "option 66" not in e)[:400] or "it crashes or hangs"
        )
    return log


def _session(path: Path):
    ort, qnn = _simulator()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_provider_for_devices(
        [each for each in ort.get_ep_devices() if each.ep_name == qnn.EP_NAME],
        {"backend_path": qnn.get_qnn_htp_path(), "soc_model": SOC_NUMBER, "htp_arch": HEXAGON},
    )
    return ort.InferenceSession(path, options, enable_fallback=0)


@cache
def _simulator():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    import onnxruntime_qnn

    library = onnxruntime_qnn.EP_NAME, onnxruntime_qnn.get_library_path()
    onnxruntime.register_execution_provider_library(*library)
    return onnxruntime, onnxruntime_qnn
