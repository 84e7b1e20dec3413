"""SIMD vectors for Numba kernels, implemented as LLVM intrinsics.

A `Vector` is a fixed number of *lanes* of one scalar type: eight, unless a function takes a `lane_count`, which must be
a compile-time constant. LLVM compiles it to AVX2, NEON or scalar code. Arithmetic, bitwise and comparison operators
work lane by lane, and a scalar operand is broadcast. A comparison returns a *mask*, which is a vector of booleans.

A function decorated with `@intrinsic` runs at compile time. It receives the typing context and the Numba *types* of
its arguments, and returns a signature and a `generate_code` callback that emits the IR. Kernels call it without
`typing_context`, and its docstring describes that call.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.imputils import lower_builtin
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, models, register_model

from latewood.core.jit import jit_inline
from latewood.trees.intrinsics import emit_address, emit_call

Vector = Any

LANE_COUNT = 8
# Shape (256 * LANE_COUNT,). For each 8-bit mask, the stable permutation that moves the selected lanes to the front.
COMPRESS_PERMUTATIONS = (
    np.argsort(np.arange(256)[:, None] >> np.arange(LANE_COUNT) & 1 ^ 1, kind="stable").astype(np.int32).ravel()
)
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_CACHE_LINE_BYTES = 64


def allocate_aligned_zeros(size: int, dtype: type[np.number]) -> np.ndarray:
    """Return `size` zeros of `dtype` that start on a cache line boundary, so that no aligned vector spans two lines."""
    buffer = np.zeros(size + _CACHE_LINE_BYTES, dtype)
    start_offset = -buffer.ctypes.data % _CACHE_LINE_BYTES // buffer.itemsize
    return buffer[start_offset : start_offset + size]


class _VectorType(types.Type):
    """The Numba type of a vector of `lane_count` scalars of `element_type`."""

    def __init__(self, element_type: Any, lane_count: int = LANE_COUNT) -> None:
        self.element_type = element_type
        self.lane_count = lane_count
        self.is_float = isinstance(element_type, types.Float)
        super().__init__(f"Vector({element_type}, {lane_count})")


_INT32_VECTOR = _VectorType(types.int32)
_FLOAT32_VECTOR = _VectorType(types.float32)


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """Numba data model that represents a `_VectorType` as an LLVM vector."""

    def __init__(self, model_manager: Any, vector_type: _VectorType) -> None:
        llvm_element_type = model_manager.lookup(vector_type.element_type).get_value_type()
        llvm_type = ir.VectorType(llvm_element_type, vector_type.lane_count)
        super().__init__(model_manager, vector_type, llvm_type)


def _emit_shuffle(builder: Any, first: Any, second: Any, lane_indices: Any) -> Any:
    """Emit a selection of constant `lane_indices` from the concatenation of `first` and `second`."""
    return builder.shuffle_vector(
        first, second, ir.Constant(ir.VectorType(_INT32, len(lane_indices)), list(lane_indices))
    )


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector_type: _VectorType) -> Any:
    """Emit a cast and broadcast of a scalar `value` to `vector_type`. A vector is returned unchanged."""
    if isinstance(value_type, _VectorType):
        return value
    undefined = ir.Constant(context.get_value_type(vector_type), ir.Undefined)
    first_lane = builder.insert_element(
        undefined, context.cast(builder, value, value_type, vector_type.element_type), _INT32(0)
    )
    return _emit_shuffle(builder, first_lane, undefined, [0] * vector_type.lane_count)


def _emit_comparison(builder: Any, comparison: str, left: Any, right: Any, vector_type: _VectorType) -> Any:
    if vector_type.is_float:
        return builder.fcmp_ordered(comparison, left, right)
    return (builder.icmp_signed if vector_type.element_type.signed else builder.icmp_unsigned)(comparison, left, right)


def _find_vector_type(argument_types: Any) -> Any:
    """Return the first vector type in `argument_types`, or None."""
    return next((argument_type for argument_type in argument_types if isinstance(argument_type, _VectorType)), None)


def _register_operator(
    function: Any, int_operation: str, float_operation: str = "", is_comparison: bool = False
) -> None:
    """Overload a binary operator for vectors.

    Args:
        function: The operator, such as `operator.add`.
        int_operation: Name of the `IRBuilder` method for integer lanes, or the symbol of a comparison.
        float_operation: Name of the `IRBuilder` method for float lanes. Comparisons do not use it.
        is_comparison: Whether the operator returns a mask.
    """

    @infer_global(function)
    class OperatorTemplate(AbstractTemplate):
        def generic(self, argument_types: Any, keyword_types: Any) -> Any:
            vector_type = _find_vector_type(argument_types)
            if len(argument_types) != 2 or vector_type is None:
                return None
            return_type = _VectorType(types.boolean, vector_type.lane_count) if is_comparison else vector_type
            return return_type(*argument_types)

    @lower_builtin(function, _VectorType, types.Any)
    @lower_builtin(function, types.Number, _VectorType)
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector_type = _find_vector_type(signature.args)
        left = _emit_broadcast(context, builder, values[0], signature.args[0], vector_type)
        right = _emit_broadcast(context, builder, values[1], signature.args[1], vector_type)
        if is_comparison:
            return _emit_comparison(builder, int_operation, left, right, vector_type)
        return getattr(builder, float_operation if vector_type.is_float else int_operation)(left, right)


_register_operator(operator.add, "add", "fadd")
_register_operator(operator.iadd, "add", "fadd")
_register_operator(operator.sub, "sub", "fsub")
_register_operator(operator.mul, "mul", "fmul")
_register_operator(operator.truediv, "sdiv", "fdiv")
_register_operator(operator.and_, "and_")
_register_operator(operator.or_, "or_")
_register_operator(operator.rshift, "lshr")
_register_operator(operator.lshift, "shl")
_register_operator(operator.lt, "<", is_comparison=True)
_register_operator(operator.gt, ">", is_comparison=True)
_register_operator(operator.ge, ">=", is_comparison=True)
_register_operator(operator.eq, "==", is_comparison=True)


def _make_broadcast(vector_type: _VectorType) -> Any:
    """Return an intrinsic that copies a scalar to every lane of `vector_type`."""

    def broadcast_scalar(typing_context: Any, value: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return _emit_broadcast(context, builder, values[0], value, vector_type)

        return vector_type(value), generate_code

    return intrinsic(broadcast_scalar)


def _make_conversion(element_type: Any, instruction: str) -> Any:
    """Return an intrinsic that converts each lane to `element_type` with the LLVM cast `instruction`."""

    def convert_lanes(typing_context: Any, vector: Any) -> Any:
        vector_type = _VectorType(element_type, vector.lane_count)

        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return getattr(builder, instruction)(values[0], context.get_value_type(vector_type))

        return vector_type(vector), generate_code

    return intrinsic(convert_lanes)


def _emit_extremum(builder: Any, comparison: str, left: Any, right: Any, vector_type: _VectorType) -> Any:
    """Emit the lane-wise minimum (`comparison` is "<") or maximum (">")."""
    return builder.select(_emit_comparison(builder, comparison, left, right, vector_type), left, right)


def _make_extremum(comparison: str) -> Any:
    """Return an intrinsic for the lane-wise minimum ("<") or maximum (">") of a vector and a vector or scalar."""

    def select_extremum(typing_context: Any, left: Any, right: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            right_vector = _emit_broadcast(context, builder, values[1], right, left)
            return _emit_extremum(builder, comparison, values[0], right_vector, left)

        return left(left, right), generate_code

    return intrinsic(select_extremum)


def _emit_addition(builder: Any, left: Any, right: Any, vector_type: _VectorType) -> Any:
    return builder.fadd(left, right) if vector_type.is_float else builder.add(left, right)


def _make_reduction(emit_operation: Any) -> Any:
    """Return an intrinsic that reduces a vector to a float64 or int64 with `emit_operation`.

    The reduction is pairwise in a fixed order, so that float sums are identical on every processor.
    """

    def reduce_lanes(typing_context: Any, vector: Any) -> Any:
        return_type = types.float64 if vector.is_float else types.int64

        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            partial_results = values[0]
            for distance in (vector.lane_count >> level for level in range(1, vector.lane_count.bit_length())):
                shuffled = _emit_shuffle(
                    builder, partial_results, partial_results, [index ^ distance for index in range(vector.lane_count)]
                )
                partial_results = emit_operation(builder, partial_results, shuffled, vector)
            return context.cast(
                builder, builder.extract_element(partial_results, _INT32(0)), vector.element_type, return_type
            )

        return return_type(vector), generate_code

    return intrinsic(reduce_lanes)


broadcast_int32 = _make_broadcast(_INT32_VECTOR)
broadcast_float32 = _make_broadcast(_FLOAT32_VECTOR)
to_float32 = _make_conversion(types.float32, "sitofp")
sign_extend_mask = _make_conversion(types.int32, "sext")  # True becomes -1, which is how the hardware stores it.
bitcast_to_int32 = _make_conversion(types.int32, "bitcast")
bitcast_to_float32 = _make_conversion(types.float32, "bitcast")
to_int32 = _make_conversion(types.int32, "fptosi")
select_min = _make_extremum("<")
select_max = _make_extremum(">")
reduce_sum = _make_reduction(_emit_addition)
reduce_max = _make_reduction(lambda builder, *operands: _emit_extremum(builder, ">", *operands))
reduce_min = _make_reduction(lambda builder, *operands: _emit_extremum(builder, "<", *operands))


@intrinsic
def select_lanes(typing_context: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Choose between two values in each lane, like `np.where`.

    Args:
        mask: A vector of booleans.
        if_true: The vector to take from where `mask` is set. It determines the type of the result.
        if_false: A vector of the same type, or a scalar, to take from elsewhere.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(values[0], values[1], _emit_broadcast(context, builder, values[2], if_false, if_true))

    return if_true(mask, if_true, if_false), generate_code


@intrinsic
def get_lane_indices(typing_context: Any) -> Any:
    """Return the int32 vector [0, 1, ..., 7]."""
    return _INT32_VECTOR(), lambda *_: ir.Constant(ir.VectorType(_INT32, LANE_COUNT), list(range(LANE_COUNT)))


@intrinsic
def extract_lane(typing_context: Any, vector: Any, index: Any) -> Any:
    """Return lane `index` of an integer vector as an int64."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.sext(builder.extract_element(*values), _INT64)

    return types.int64(vector, types.int64), generate_code


@intrinsic
def to_bitmask(typing_context: Any, mask: Any) -> Any:
    """Return an integer whose bit `i` is lane `i` of `mask`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(mask.lane_count)), _INT64)

    return types.int64(mask), generate_code


@intrinsic(prefer_literal=True)
def from_bitmask(typing_context: Any, bits: Any, lane_count: Any) -> Any:
    """Return a mask of `lane_count` lanes whose lane `i` is bit `i` of `bits`."""
    vector_type = _VectorType(types.boolean, lane_count.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(
            builder.trunc(values[0], ir.IntType(vector_type.lane_count)), context.get_value_type(vector_type)
        )

    return vector_type(types.int64, lane_count), generate_code


def _make_load(pointer: Any, lane_count: int) -> tuple[_VectorType, Any]:
    """Return the vector type and the code generator of an unaligned load of `lane_count` elements."""
    vector_type = _VectorType(pointer.dtype, lane_count)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(emit_address(builder, values[0], values[1], context.get_value_type(vector_type)), align=1)

    return vector_type, generate_code


@intrinsic
def load_vector(typing_context: Any, pointer: Any, index: Any) -> Any:
    """Load `pointer[index : index + LANE_COUNT]`."""
    vector_type, generate_code = _make_load(pointer, LANE_COUNT)
    return vector_type(pointer, types.int64), generate_code


@intrinsic(prefer_literal=True)
def load_n_lanes(typing_context: Any, pointer: Any, index: Any, lane_count: Any) -> Any:
    """Load a vector of any width from consecutive elements, which need not be aligned.

    Args:
        pointer: The base address. Its element type is the type of the lanes.
        index: Offset of the first element.
        lane_count: Number of elements, as a compile-time constant.
    """
    vector_type, generate_code = _make_load(pointer, lane_count.literal_value)
    return vector_type(pointer, types.int64, lane_count), generate_code


@intrinsic(prefer_literal=True)
def broadcast_n_lanes(typing_context: Any, value: Any, lane_count: Any) -> Any:
    """Return a vector of `lane_count` copies of `value`, with the type of `value`."""
    vector_type = _VectorType(value, lane_count.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_broadcast(context, builder, values[0], value, vector_type)

    return vector_type(value, lane_count), generate_code


@intrinsic
def store_vector(typing_context: Any, pointer: Any, index: Any, vector: Any) -> Any:
    """Store all lanes of a vector to consecutive elements, which need not be aligned.

    Args:
        pointer: The base address.
        index: Offset of the first element, in elements of the type of `pointer`.
        vector: The lanes to store. Their bits are not converted to that type.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], emit_address(builder, values[0], values[1], values[2].type), align=1)

    return types.void(pointer, types.int64, vector), generate_code


def _make_pair_shuffle(get_lane_order: Callable[[int], list[int]]) -> Any:
    """Return an intrinsic that permutes the lanes of two vectors into two new vectors.

    Args:
        get_lane_order: Maps the total lane count of both vectors to the source index of each output lane.
    """

    def shuffle_pair(typing_context: Any, first: Any, second: Any) -> Any:
        pair_type = types.UniTuple(first, 2)
        lane_order = get_lane_order(2 * first.lane_count)

        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            halves = (lane_order[: first.lane_count], lane_order[first.lane_count :])
            return context.make_tuple(
                builder, pair_type, [_emit_shuffle(builder, values[0], values[1], half) for half in halves]
            )

        return pair_type(first, second), generate_code

    return intrinsic(shuffle_pair)


# Interleaving maps (a0 a1 ...), (b0 b1 ...) to (a0 b0 a1 b1 ...), split in two vectors. Deinterleaving is the inverse.
interleave_lanes = _make_pair_shuffle(
    lambda lane_count: [index // 2 + index % 2 * lane_count // 2 for index in range(lane_count)]
)
deinterleave_lanes = _make_pair_shuffle(lambda lane_count: [*range(0, lane_count, 2), *range(1, lane_count, 2)])


@intrinsic
def concat_vectors(typing_context: Any, first: Any, second: Any) -> Any:
    """Return a vector with the lanes of `first` followed by those of `second`."""
    vector_type = _VectorType(first.element_type, 2 * first.lane_count)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_shuffle(builder, values[0], values[1], range(vector_type.lane_count))

    return vector_type(first, second), generate_code


@jit_inline
def repeat_vector(vector: Vector) -> Vector:
    """Return `vector` concatenated with itself."""
    return concat_vectors(vector, vector)


@intrinsic
def split_halves(typing_context: Any, vector: Any) -> Any:
    """Return the lower and the upper half of `vector`."""
    lane_count = vector.lane_count // 2
    pair_type = types.UniTuple(_VectorType(vector.element_type, lane_count), 2)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        halves = [
            _emit_shuffle(builder, values[0], values[0], range(start, start + lane_count)) for start in (0, lane_count)
        ]
        return context.make_tuple(builder, pair_type, halves)

    return pair_type(vector), generate_code


@intrinsic
def compute_prefix_sum(typing_context: Any, vector: Any) -> Any:
    """Return the inclusive prefix sum of `vector`, which has eight integer lanes."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sums = values[0]
        zeros = ir.Constant(values[0].type, None)
        for step in (1, 2, 4):
            sums = builder.add(
                sums, _emit_shuffle(builder, zeros, sums, range(LANE_COUNT - step, 2 * LANE_COUNT - step))
            )
        return sums

    return vector(vector), generate_code


@intrinsic
def broadcast_last_lane(typing_context: Any, vector: Any) -> Any:
    """Return eight copies of the last of the eight lanes of `vector`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_shuffle(builder, values[0], values[0], [LANE_COUNT - 1] * LANE_COUNT)

    return vector(vector), generate_code


@intrinsic
def permute_lanes(typing_context: Any, vector: Any, lane_indices: Any) -> Any:
    """Return the vector whose lane `i` is `vector[lane_indices[i] & 7]`. Both have eight 32-bit lanes."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if "+avx2" in context.codegen().magic_tuple()[2]:
            int_vector_type = values[1].type
            permuted = emit_call(
                builder, "llvm.x86.avx2.permd", int_vector_type, builder.bitcast(values[0], int_vector_type), values[1]
            )
            return builder.bitcast(permuted, values[0].type)
        result = values[0]
        for index in map(_INT32, range(LANE_COUNT)):
            source_index = builder.and_(builder.extract_element(values[1], index), _INT32(LANE_COUNT - 1))
            result = builder.insert_element(result, builder.extract_element(values[0], source_index), index)
        return result

    return vector(vector, lane_indices), generate_code


def _emit_gather(builder: Any, pointer: Any, offsets: list[Any]) -> Any:
    """Emit eight scalar 32-bit loads into one vector, avoiding the gather instruction, which is slow on AMD CPUs."""
    result = ir.Constant(ir.VectorType(_INT32, LANE_COUNT), ir.Undefined)
    for index, offset in enumerate(offsets):
        loaded = builder.load(emit_address(builder, pointer, offset, _INT32), align=1)
        result = builder.insert_element(result, loaded, _INT32(index))
    return result


@intrinsic
def gather_int32(typing_context: Any, pointer: Any, offsets: Any) -> Any:
    """Load 32 bits from `pointer[offset]` for each lane of `offsets`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lane_offsets = [builder.extract_element(values[1], _INT32(index)) for index in range(LANE_COUNT)]
        return _emit_gather(builder, values[0], [builder.zext(offset, _INT64) for offset in lane_offsets])

    return _INT32_VECTOR(pointer, offsets), generate_code


@intrinsic
def gather_strided_int32(typing_context: Any, pointer: Any, row_indices: Any, row_stride: Any) -> Any:
    """Return the int32 vector whose lane `i` is the 32 bits at `pointer[row_indices[i] * row_stride]`.

    Args:
        pointer: The base address. Four bytes are read even if its elements are smaller.
        row_indices: A pointer to eight nonnegative int32.
        row_stride: Distance between rows, in elements of the type of `pointer`.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        loaded_indices = [builder.load(builder.gep(values[1], [_INT32(index)])) for index in range(LANE_COUNT)]
        return _emit_gather(
            builder, values[0], [builder.mul(builder.zext(row, _INT64), values[2]) for row in loaded_indices]
        )

    return _INT32_VECTOR(pointer, row_indices, types.int64), generate_code
