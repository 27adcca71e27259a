"""Read a subgraph's Tensor tables."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_tac import limits
from tflite_tac.errors import ModelError
from tflite_tac.graph import Quantization, QuantizationDetails, SparseDimension, Sparsity, Tensor
from tflite_tac.serde import schema
from tflite_tac.serde.tables import Field, Table


def read_tensors(subgraph: Table, index: int, buffers: list[memoryview | None]) -> list[Tensor]:
    tensors: list[Tensor] = []
    with_details: list[tuple[int, Table]] = []
    position = 0
    try:
        for position, table in enumerate(subgraph.tables(schema.SubGraph.tensors)):
            quantization = table.table(schema.Tensor.quantization)
            if quantization and not quantization.offsets:
                quantization = None
            tensors.append(_read_tensor(table, quantization, position, buffers))
            if quantization and quantization.scalar(schema.Quantization.details_type):
                with_details.append((position, quantization))
        # Details name other tensors, which may come later in the list.
        owners = {position for position, _ in with_details}
        for position, quantization in with_details:
            tensors[position] = _with_details(tensors[position], quantization, tensors, owners)
    except ModelError as error:
        raise ModelError(f"subgraph {index}, tensor {position}: {error}") from None
    return tensors


def _read_tensor(
    table: Table, quantization: Table | None, position: int, buffers: list[memoryview | None]
) -> Tensor:
    fields = schema.Tensor
    buffer = table.scalar(fields.buffer)
    # Index 0 means no data, even in a file that has no buffers.
    if buffer and buffer >= len(buffers):
        raise ModelError(f"buffer index {buffer} is out of range; there are {len(buffers)}")
    code = table.scalar(fields.type)
    sparsity = table.table(fields.sparsity)
    return Tensor(
        table.string(fields.name),
        schema.TYPE_NAMES.get(code) or f"TYPE_{code}",
        _checked(table.numbers(fields.shape)),
        _checked(table.numbers(fields.shape_signature)),
        _read_quantization(quantization) if quantization else None,
        buffers[buffer] if buffer else None,
        _read_sparsity(sparsity) if sparsity else None,
        table.scalar(fields.is_variable),
        table.scalar(fields.has_rank),
        table.scalar(fields.external_buffer),
        table.has_slot_past(fields.last)
        or table.span(fields.variant_tensors)[1] > 0
        or bool(quantization and quantization.has_slot_past(schema.Quantization.last)),
        position,
    )


def _checked(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) > limits.MAX_RANK:
        raise ModelError(f"its rank is {len(shape):,}; the limit is {limits.MAX_RANK}")
    if abs(math.prod(filter(None, shape))) > limits.MAX_TENSOR_ELEMENTS:
        raise ModelError(f"shape {list(shape)} has more elements than the limit of 2**48")
    return shape


def _read_quantization(table: Table) -> Quantization | None:
    fields = schema.Quantization
    scale = table.numbers(fields.scale)
    if not scale:
        return None
    return Quantization(
        scale,
        table.numbers(fields.zero_point),
        table.scalar(fields.quantized_dimension),
        None,
        table.numbers(fields.min),
        table.numbers(fields.max),
    )


def _with_details(
    tensor: Tensor, quantization: Table, tensors: list[Tensor], owners: set[int]
) -> Tensor:
    fields = schema.QuantizationDetails
    kind = quantization.scalar(schema.Quantization.details_type)
    table = quantization.table(schema.Quantization.details)

    def operand(index: int) -> Tensor | None:
        if not -1 <= index < len(tensors):
            raise ModelError(f"tensor index {index} is out of range; there are {len(tensors)}")
        return None if index == -1 or index in owners else tensors[index]

    if table is None or kind not in (fields.BLOCKWISE, fields.MULTI_AXIS):
        details, unknown = QuantizationDetails("other"), True
    else:
        indices = table.scalar(fields.scales), table.scalar(fields.zero_points)
        details = QuantizationDetails(
            "blockwise" if kind == fields.BLOCKWISE else "multi-axis",
            operand(indices[0]),
            operand(indices[1]),
            table.scalar(fields.block_size),
            table.numbers(fields.dimensions),
        )
        unknown = table.has_slot_past(fields.last) or not owners.isdisjoint(indices)
    axis = quantization.scalar(schema.Quantization.quantized_dimension)
    return replace(
        tensor,
        quantization=replace(tensor.quantization or Quantization(axis=axis), details=details),
        has_unknown_fields=tensor.has_unknown_fields or unknown,
    )


def _read_sparsity(table: Table) -> Sparsity:
    fields = schema.DimensionMetadata
    dimensions = [
        SparseDimension(
            dimension.scalar(fields.dense_size),
            _read_indices(dimension, fields.array_segments_type, fields.array_segments),
            _read_indices(dimension, fields.array_indices_type, fields.array_indices),
        )
        for dimension in table.tables(schema.Sparsity.dim_metadata)
    ]
    return Sparsity(
        table.numbers(schema.Sparsity.traversal_order),
        table.numbers(schema.Sparsity.block_map),
        tuple(dimensions),
    )


def _read_indices(dimension: Table, tag: Field, field: Field) -> NDArray[Any] | None:
    dtype = schema.SPARSE_INDEX_TYPES.get(dimension.scalar(tag))
    if not dimension.scalar(schema.DimensionMetadata.format) or dtype is None:
        return None
    table = dimension.table(field)
    if table is None:
        return None
    return np.frombuffer(table.view(schema.SPARSE_INDEX_VALUES, np.dtype(dtype).itemsize), dtype)
