"""Bytes to graph and back. The only code that knows flatbuffers."""
