"""Bounds well above real models, so that a broken or hostile file is refused quickly."""

MAX_OPS = 1_000_000
MAX_TENSORS = 3_000_000
MAX_SUBGRAPHS = 100_000
MAX_RANK = 32
MAX_TENSOR_ELEMENTS = 2**48
MAX_SUBGRAPH_NESTING = 64
MAX_BUNDLE_NESTING = 4
MAX_FOLDED_BYTES = 256 * 2**20
MAX_OPS_PER_REWRITE = 1024
MAX_UNROLLED_STEPS = 512
MAX_UNROLLED_OPS = 16_384


def read_budget(file_bytes: int) -> int:
    """How many bytes of tables, names and shapes one file may make the reader visit.

    Flatbuffers may point at one table many times over, so a small file can describe a vast
    model. A file that shares nothing is visited once.
    """
    return min(4 * file_bytes + 2**20, 2**30)
