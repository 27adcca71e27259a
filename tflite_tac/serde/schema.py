"""The tables and enums of the .tflite format."""

from tflite_tac.graph.builtin import OP_CODES, TYPE_CODES
from tflite_tac.serde.tables import Field

IDENTIFIER = b"TFL3"
SCHEMA_VERSION = 3


def op_code(name: str) -> int:
    return OP_CODES[name] if name in OP_CODES else int(name.removeprefix("BUILTIN_"))


def type_code(name: str) -> int:
    return TYPE_CODES[name] if name in TYPE_CODES else int(name.removeprefix("TYPE_"))


class Model:
    version = Field(0, "scalar", "I")
    operator_codes = Field(1, "tables")
    subgraphs = Field(2, "tables")
    description = Field(3, "string")
    buffers = Field(4, "tables")
    metadata_buffer = Field(5, "numbers", "i")
    metadata = Field(6, "tables")
    signature_defs = Field(7, "tables")
    external_buffer_groups = Field(8, "tables")
    external_buffers = last = Field(9, "tables")


class OperatorCode:
    deprecated_builtin_code = Field(0, "scalar", "b")
    custom_code = Field(1, "string")
    version = Field(2, "scalar", "i", 1)
    builtin_code = Field(3, "scalar", "i")


class SubGraph:
    tensors = Field(0, "tables")
    inputs = Field(1, "numbers", "i")
    outputs = Field(2, "numbers", "i")
    operators = Field(3, "tables")
    name = Field(4, "string")
    debug_metadata_index = last = Field(5, "scalar", "i", -1)


class Operator:
    opcode_index = Field(0, "scalar", "I")
    inputs = Field(1, "numbers", "i")
    outputs = Field(2, "numbers", "i")
    builtin_options_type = Field(3, "scalar", "B")
    builtin_options = Field(4, "table")
    custom_options = Field(5, "bytes")
    custom_options_format = Field(6, "scalar", "b")
    mutating_variable_inputs = Field(7, "numbers", "?")
    intermediates = Field(8, "numbers", "i")
    large_custom_options_offset = Field(9, "scalar", "Q")
    large_custom_options_size = Field(10, "scalar", "Q")
    builtin_options_2_type = Field(11, "scalar", "B")
    builtin_options_2 = Field(12, "table")
    debug_metadata_index = last = Field(13, "scalar", "i", -1)


class Tensor:
    shape = Field(0, "numbers", "i")
    type = Field(1, "scalar", "b")
    buffer = Field(2, "scalar", "I")
    name = Field(3, "string")
    quantization = Field(4, "table")
    is_variable = Field(5, "scalar", "?", False)
    sparsity = Field(6, "table")
    shape_signature = Field(7, "numbers", "i")
    has_rank = Field(8, "scalar", "?", False)
    variant_tensors = Field(9, "tables")
    external_buffer = last = Field(10, "scalar", "I")


class Quantization:
    min = Field(0, "numbers", "f")
    max = Field(1, "numbers", "f")
    scale = Field(2, "numbers", "f")
    zero_point = Field(3, "numbers", "q")
    details_type = Field(4, "scalar", "B")
    details = Field(5, "table")
    quantized_dimension = last = Field(6, "scalar", "i")


class QuantizationDetails:
    """BlockwiseQuantization and MultiAxisQuantization, which have one layout."""

    BLOCKWISE, MULTI_AXIS = 2, 3
    scales = Field(0, "scalar", "i")
    zero_points = Field(1, "scalar", "i")
    block_size = Field(2, "scalar", "i")
    dimensions = last = Field(3, "numbers", "i")


class Sparsity:
    traversal_order = Field(0, "numbers", "i")
    block_map = Field(1, "numbers", "i")
    dim_metadata = Field(2, "tables")


class DimensionMetadata:
    format = Field(0, "scalar", "b")
    dense_size = Field(1, "scalar", "i")
    array_segments_type = Field(2, "scalar", "B")
    array_segments = Field(3, "table")
    array_indices_type = Field(4, "scalar", "B")
    array_indices = Field(5, "table")


# The union SparseIndexVector: tables of one vector, by element type.
SPARSE_INDEX_TYPES = {1: "<i4", 2: "<u2", 3: "|u1"}
SPARSE_INDEX_VALUES = Field(0, "bytes")


class VariantSubType:
    shape = Field(0, "numbers", "i")
    type = Field(1, "scalar", "b")
    has_rank = Field(2, "scalar", "?", False)


class ExternalBufferGroup:
    name = Field(0, "string")


class ExternalBuffer:
    id = Field(0, "scalar", "I")
    group = Field(1, "scalar", "I")
    offset = Field(2, "scalar", "Q")
    length = Field(3, "scalar", "Q")
    packing = Field(4, "string")


class Buffer:
    data = Field(0, "bytes")
    offset = Field(1, "scalar", "Q")
    size = Field(2, "scalar", "Q")


class Metadata:
    name = Field(0, "string")
    buffer = Field(1, "scalar", "I")


class SignatureDef:
    inputs = Field(0, "tables")
    outputs = Field(1, "tables")
    signature_key = Field(2, "string")
    deprecated_tag = Field(3, "string")
    subgraph_index = Field(4, "scalar", "I")


class TensorMap:
    name = Field(0, "string")
    tensor_index = Field(1, "scalar", "I")
