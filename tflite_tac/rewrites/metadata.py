"""Keep a rewritten model's metadata true."""

import re
from dataclasses import replace

from tflite_tac.graph import Metadata, Model
from tflite_tac.rewrites.releases import Release, first_release

_MIN_RUNTIME_VERSION = "min_runtime_version"
_VERSION_BYTES = 16
_VERSION = re.compile(rb"\d{1,6}(\.\d{1,6})*")

# Entries that describe the old graph's tensors, and what it means to be without each.
_STALE = {
    "OfflineMemoryAllocation": "TFLite Micro will plan memory when it loads the model",
}


def with_true_metadata(model: Model, before: Model) -> tuple[Model, list[str]]:
    """The model with each entry updated or dropped, and a warning for each that was dropped."""
    needed = _release_for_new_ops(model, before)
    kept = tuple(
        _raised(entry, needed) if entry.name == _MIN_RUNTIME_VERSION else entry
        for entry in model.metadata
        if entry.name not in _STALE
    )
    warnings = [
        f"metadata {name!r} was dropped, because it describes the old graph; {effect}"
        for name, effect in _STALE.items()
        if any(entry.name == name for entry in model.metadata)
    ]
    return replace(model, metadata=kept), warnings


def _release_for_new_ops(model: Model, before: Model) -> Release:
    """Only new ops count: many files understate what their own ops need, and that stays theirs."""
    new, old = (
        {(op.type, op.version) for subgraph in each.subgraphs for op in subgraph.ops}
        for each in (model, before)
    )
    return max((first_release(*kind) for kind in new - old), default=())


def _raised(entry: Metadata, needed: Release) -> Metadata:
    """An entry that names no release promises nothing, so it stays."""
    found = _VERSION.match(bytes(entry.data[:_VERSION_BYTES]))
    if found is None or (*map(int, found[0].split(b".")), 0, 0) >= needed:
        return entry
    text = ".".join(map(str, needed))
    return Metadata(entry.name, text.encode().ljust(_VERSION_BYTES, b"\0"))
