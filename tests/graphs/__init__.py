"""The graph generator that all tests share, and the families of models that it builds."""

from tests.graphs.generator import STRIDE_1, Case, RandomGraph, one, several

__all__ = ["STRIDE_1", "Case", "RandomGraph", "one", "several"]
