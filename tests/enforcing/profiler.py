"""Ask LiteRT's own profiler what runs where, in the second call of each signature.

    python tests/enforcing/profiler.py    # reads a model's path a line, and answers in JSON

Only the C API has the profiler. This script needs nothing but the wheel, of any release.
"""

import importlib.util
import json
import os
import struct
import sys
from ctypes import CDLL, Structure, byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p, memmove
from ctypes import create_string_buffer as raw

FOLDER = importlib.util.find_spec("ai_edge_litert").submodule_search_locations[0]
CPU_AND_GPU = 3
WRITE = HOST_MEMORY = 1
OP_INVOKED = 2
# By element type. A loop whose step is zero would never end.
ONES = {1: struct.pack("<f", 1), 2: struct.pack("<i", 1), 4: struct.pack("<q", 1)}
# XNNPACK would hide the CPU's ops in a node of its own. It only ever gets what the GPU has left.
SETTINGS = {
    b"runtime_options_string": b"enable_profiling = true",
    # Releases differ in the name.
    **dict.fromkeys((b"xnnpack", b"cpu_options"), b'kernel_mode = "builtin"'),
}
RUNTIME_LIBRARY_DIR, STRING = 22, 8
SIZES_OFFSET, MAX_RANK = 8, 8


class Event(Structure):
    _fields_ = (
        ("tag", c_char_p),
        ("type", c_int),
        ("times_and_memory", c_uint64 * 8),
        ("node", c_uint64),
        ("subgraph", c_uint64),
        ("source", c_int),
    )


class EnvironmentOption(Structure):
    _fields_ = (("tag", c_int), ("padding", c_int), ("type", c_int), ("text", c_char_p))


LIBRARY = CDLL(os.path.join(FOLDER, "libLiteRt.so"))
FREES_NOTHING = CDLL(None).strlen


def call(name, *arguments):
    if status := getattr(LIBRARY, f"LiteRt{name}")(*arguments):
        raise RuntimeError(f"{name} gave status {status}")


def get(name, *arguments, kind=c_void_p):
    call(name, *arguments, byref(result := kind()))
    return result


def buffers(environment, model, compiled, index, end):
    """One for each input or output of a signature. An output has room to grow."""
    signature, found = get("GetModelSignature", model, index), []
    for at in map(c_size_t, range(get(f"GetNumSignature{end}s", signature, kind=c_size_t).value)):
        tensor, kind = get(f"GetSignature{end}TensorByIndex", signature, at), raw(256)
        call("GetRankedTensorType", tensor, kind)
        sizes = (c_int * MAX_RANK).from_buffer(kind, SIZES_OFFSET)
        sizes[:] = [abs(size) for size in sizes]  # A buffer's type can't have a size of -1.
        needs = get(f"GetCompiledModel{end}BufferRequirements", compiled, index, at)
        size = get("GetTensorBufferRequirementsBufferSize", needs, kind=c_size_t).value
        room = c_size_t(size + 2**16 * (end == "Output"))
        found.append(get("CreateManagedTensorBuffer", environment, HOST_MEMORY, kind, room))
        call("LockTensorBuffer", found[-1], byref(memory := c_void_p()), WRITE)
        memmove(memory, ONES.get(kind.raw[0], b"\1") * size, size)
        call("UnlockTensorBuffer", found[-1])
    return c_size_t(len(found)), (c_void_p * len(found))(*found)


def invoked(environment, path):
    """The subgraph, index and name of each node that ran. A delegate's partition is one node."""
    model, options = get("CreateModelFromFile", environment, path.encode()), get("CreateOptions")
    call("SetOptionsHardwareAccelerators", options, CPU_AND_GPU)
    for name, text in SETTINGS.items():
        call("AddOpaqueOptions", options, get("CreateOpaqueOptions", name, text, FREES_NOTHING))
    compiled = get("CreateCompiledModel", environment, model, options)
    profiler, nodes = get("CompiledModelGetProfiler", compiled), set()
    for index in map(c_size_t, range(get("GetNumModelSignatures", model, kind=c_size_t).value)):
        ends = [buffers(environment, model, compiled, index, end) for end in ("Input", "Output")]
        for _ in range(2):
            call("ResetProfiler", profiler)
            call("StartProfiler", profiler)
            call("RunCompiledModel", compiled, index, *ends[0], *ends[1])
        count = get("GetNumProfilerEvents", profiler, kind=c_int)
        call("GetProfilerEvents", profiler, count, events := (Event * count.value)())
        nodes |= {(e.subgraph, e.node, e.tag.decode()) for e in events if e.type == OP_INVOKED}
    LIBRARY.LiteRtDestroyCompiledModel(compiled)
    return sorted(nodes)


if __name__ == "__main__":
    # Older releases log to standard output.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    option = EnvironmentOption(RUNTIME_LIBRARY_DIR, 0, STRING, FOLDER.encode())
    shared = get("CreateEnvironment", 1, byref(option))
    for line in sys.stdin:
        try:
            print(json.dumps(invoked(shared, line.strip())), file=answers)
        except RuntimeError as error:
            print(json.dumps(str(error)), file=answers)
    os._exit(0)
