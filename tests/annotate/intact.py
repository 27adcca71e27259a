"""Checks that annotating lost nothing, made without the package's reader."""

import io
import struct
import zipfile

from tests.fixtures import litert_schema as litert
from tflite_tac.runtime import RuntimeFailure
from tflite_tac.serde.reader import read_model
from tflite_tac.verification.calls import choose_calls


def assert_intact(before, after):
    old, new = litert.unpack(before), litert.unpack(after)
    for op in (op for model in (old, new) for s in model.subgraphs for op in s.operators or ()):
        if start := op.largeCustomOptionsOffset:
            data = before if any(op in (s.operators or ()) for s in old.subgraphs) else after
            op.largeCustomOptionsOffset = data[start : start + op.largeCustomOptionsSize]
    for field in vars(old).keys() - {"buffers", "metadata"}:
        assert litert.plain(getattr(new, field)) == litert.plain(getattr(old, field)), field
    assert_extras_survive(before, after)
    kept = litert.buffers(after)
    for index, (start, content) in enumerate(litert.buffers(before)):
        assert kept[index][1] == content
        assert (kept[index][0] - start) % 64 == 0


def assert_extras_survive(before, after, may_change=()):
    """Other tools' metadata, and the zip."""
    ignored = (*litert.OURS, *may_change)
    old, new = ([e for e in litert.metadata(d) if e[0] not in ignored] for d in (before, after))
    assert new == old
    assert [name for name, _ in litert.metadata(after) if name in litert.OURS] == list(litert.OURS)
    if zipfile.is_zipfile(io.BytesIO(before)):
        with zipfile.ZipFile(io.BytesIO(before)) as archive:
            expected = {name: archive.read(name) for name in archive.namelist()}
        assert zip_by_absolute_offsets(after) == expected


def zip_by_absolute_offsets(data):
    """`zipfile` forgives a shifted archive, so first check that it has nothing to forgive."""
    end = data.rindex(b"PK\x05\x06")
    size, directory = struct.unpack_from("<II", data, end + 12)
    if data[end - 20 : end - 16] == b"PK\x06\x07":
        (end,) = struct.unpack_from("<Q", data, end - 12)
        assert data[end : end + 4] == b"PK\x06\x06"
        size, directory = struct.unpack_from("<QQ", data, end + 40)
    assert directory + size == end
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def outputs_match(runtime, before, after):
    """Assert bit-identical outputs in LiteRT. False if it can't run the original."""
    try:
        trial = choose_calls(read_model(before).model, lambda: runtime.load_cpu(before), {})
        expected = trial.outputs(runtime.load_cpu(before))
    except RuntimeFailure:
        return False
    found = trial.outputs(runtime.load_cpu(after))
    assert _bits(found) == _bits(expected)
    return True


def _bits(calls):
    return [
        {name: (a.shape, a.tolist() if a.dtype == object else a.tobytes()) for name, a in c.items()}
        for c in calls
    ]
