"""Read the FlexBuffer in which a composite keeps its attributes."""

from typing import Any

from flatbuffers import flexbuffers

# Offsets in a FlexBuffer can form a circle or fan out, so only this much of one is followed.
_MAX_DEPTH = 3
_MAX_ITEMS = 32


def read_attributes(data: bytes) -> dict[str, Any]:
    """Numbers and small maps and lists of them, by name. Empty if `data` is no readable map."""
    try:
        found = _value(flexbuffers.GetRoot(data), _MAX_DEPTH)
    except Exception:  # The library lets through whatever its slicing and unpacking raise.
        return {}
    return found if isinstance(found, dict) else {}


def _value(reference: Any, depth: int) -> Any:
    if reference.IsNumeric or reference.IsBool:
        return reference.Value
    if depth and reference.IsMap:
        keys, values = reference.AsMap.Keys, reference.AsMap.Values
        count = min(len(keys), _MAX_ITEMS)
        return {keys[at].AsKey: _value(values[at], depth - 1) for at in range(count)}
    if depth and (reference.IsVector or reference.IsTypedVector):
        items = reference.AsVector if reference.IsVector else reference.AsTypedVector
        return [_value(items[at], depth - 1) for at in range(min(len(items), _MAX_ITEMS))]
    return None
