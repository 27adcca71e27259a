"""Make a model right in float16. In float32 it stays the same, but for rounding."""
