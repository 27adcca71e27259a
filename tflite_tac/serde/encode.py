"""Write graph objects as flatbuffer tables. Both writers build on this."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from tflite_tac.errors import ModelError
from tflite_tac.graph import Op, Quantization, Signature, Sparsity, Tensor
from tflite_tac.serde import schema
from tflite_tac.serde.tables import Field, Ref, Writer

Indices = Mapping[Tensor, int]
OpCode = tuple[str, str, int]
NumberedSignature = tuple[str, int, list[list[tuple[str, int]]]]
"""The key, the subgraph, and the name and tensor index of each input and each output."""

# The old one-byte field holds this for every op whose code does not fit.
_GREATER_OP_CODE = 127


def tensor_indices(tensors: Iterable[Tensor | None], indices: Indices) -> list[int]:
    return [-1 if tensor is None else indices[tensor] for tensor in tensors]


def numbered(signature: Signature, indices: Sequence[Indices]) -> NumberedSignature:
    own = indices[signature.subgraph]
    ends = (signature.inputs, signature.outputs)
    return signature.key, signature.subgraph, [[(n, own[t]) for n, t in named] for named in ends]


def write_signature(writer: Writer, signature: NumberedSignature) -> Ref:
    key, subgraph, ends = signature
    fields, entry = schema.SignatureDef, schema.TensorMap
    values: dict[Field, Any] = {
        field: [
            writer.table({entry.name: name, entry.tensor_index: index}) for name, index in named
        ]
        for field, named in zip((fields.inputs, fields.outputs), ends, strict=True)
    }
    return writer.table(values | {fields.signature_key: key, fields.subgraph_index: subgraph})


def op_code(op: Op) -> OpCode:
    return op.type, op.custom_code, op.version


def write_op_code(writer: Writer, code: OpCode) -> Ref:
    op_type, custom_code, version = code
    number = schema.op_code(op_type)
    return writer.table(
        {
            schema.OperatorCode.custom_code: custom_code or None,
            schema.OperatorCode.version: version,
            schema.OperatorCode.builtin_code: number,
            schema.OperatorCode.deprecated_builtin_code: max(0, min(number, _GREATER_OP_CODE)),
        }
    )


def write_op(writer: Writer, op: Op, code: int, indices: Indices, rest: Mapping[Field, Any]) -> Ref:
    """`rest` holds the option fields, which a writer may want to point at old tables."""
    if op.has_unknown_fields:
        raise ModelError(f"op {op.label} {op.name!r} has a field that is unknown to tflite-tac")
    fields = schema.Operator
    mutating = op.mutating_inputs if len(op.mutating_inputs) == len(op.inputs) else ()
    return writer.table(
        {
            fields.opcode_index: code,
            fields.inputs: tensor_indices(op.inputs, indices),
            fields.outputs: tensor_indices(op.outputs, indices),
            fields.custom_options: op.custom_options,
            fields.mutating_variable_inputs: mutating or None,
            fields.intermediates: tensor_indices(op.intermediates, indices) or None,
            **rest,
        }
    )


def write_tensor(
    writer: Writer,
    tensor: Tensor,
    name: str,
    indices: Indices,
    buffer_for: Callable[[memoryview], int],
) -> Ref:
    if tensor.has_unknown_fields:
        raise ModelError(f"tensor {tensor.name!r} has a field that is unknown to tflite-tac")
    fields = schema.Tensor
    quantization, sparsity = tensor.quantization, tensor.sparsity
    return writer.table(
        {
            fields.shape: tensor.shape,
            fields.buffer: 0 if tensor.data is None else buffer_for(tensor.data),
            fields.name: name,
            fields.quantization: quantization and _quantization(writer, quantization, indices),
            fields.sparsity: sparsity and _sparsity(writer, sparsity),
            fields.shape_signature: tensor.shape_signature or None,
            fields.external_buffer: tensor.external_buffer,
            fields.type: schema.type_code(tensor.dtype),
            fields.is_variable: tensor.is_variable,
            fields.has_rank: tensor.has_rank,
        }
    )


def _quantization(writer: Writer, quantization: Quantization, indices: Indices) -> Ref:
    fields = schema.Quantization
    values: dict[Field, Any] = {
        fields.min: quantization.min or None,
        fields.max: quantization.max or None,
        fields.scale: quantization.scale or None,
        fields.zero_point: quantization.zero_point or None,
        fields.quantized_dimension: quantization.axis,
    }
    if details := quantization.details:
        inner = schema.QuantizationDetails
        scales, zero_points = tensor_indices((details.scales, details.zero_points), indices)
        values[fields.details] = writer.table(
            {
                inner.scales: scales,
                inner.zero_points: zero_points,
                inner.block_size: details.block_size,
                inner.dimensions: details.dimensions or None,
            }
        )
        blockwise = details.kind == "blockwise"
        values[fields.details_type] = inner.BLOCKWISE if blockwise else inner.MULTI_AXIS
    return writer.table(values)


def _sparsity(writer: Writer, sparsity: Sparsity) -> Ref:
    fields = schema.DimensionMetadata
    tags = {dtype: tag for tag, dtype in schema.SPARSE_INDEX_TYPES.items()}

    def index_vector(tag: Field, field: Field, array: NDArray[Any] | None) -> dict[Field, Any]:
        if array is None:
            return {}
        vector = writer.vector(array.tobytes(), len(array), 4)
        table = writer.table({schema.SPARSE_INDEX_VALUES: vector})
        return {fields.format: 1, tag: tags[array.dtype.str], field: table}

    dimensions = [
        writer.table(
            {fields.dense_size: dimension.size}
            | index_vector(fields.array_segments_type, fields.array_segments, dimension.segments)
            | index_vector(fields.array_indices_type, fields.array_indices, dimension.indices)
        )
        for dimension in sparsity.dimensions
    ]
    return writer.table(
        {
            schema.Sparsity.traversal_order: sparsity.traversal_order,
            schema.Sparsity.block_map: sparsity.block_map or None,
            schema.Sparsity.dim_metadata: dimensions,
        }
    )
