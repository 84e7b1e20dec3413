"""Raw pointers, bit counts and compiler hints for Numba kernels, implemented as LLVM intrinsics.

A `Pointer` is indexed like a flat array, with no bounds check and no wraparound of negative indices. A kernel converts
its array arguments with `to_pointers` once, and passes the pointers to the functions that it inlines.

A function decorated with `@intrinsic` runs at compile time. It receives the typing context and the Numba *types* of
its arguments, and returns a signature and a callback that emits the IR. Kernels call it without `typing_context`, and
its docstring describes that call.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Pointer = Any


def emit_call(builder: Any, function_name: str, return_type: Any, *arguments: Any) -> Any:
    """Emit a call of an LLVM function, declaring it if necessary, and return the IR value of its result.

    Args:
        builder: The llvmlite `IRBuilder` to emit into.
        function_name: The function's name, such as "llvm.prefetch.p0".
        return_type: Its LLVM return type.
        *arguments: IR values, whose types become those of its parameters.
    """
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, function_name), arguments)


def emit_address(builder: Any, pointer: Any, index: Any, pointee_type: Any) -> Any:
    """Emit the address of `pointer[index]`, and return its IR value.

    Args:
        builder: The llvmlite `IRBuilder` to emit into.
        pointer: The IR value of the base address.
        index: The IR value of the offset, in elements of the type of `pointer`.
        pointee_type: The LLVM type that the result points to.
    """
    return builder.bitcast(builder.gep(pointer, [index]), pointee_type.as_pointer())


@intrinsic
def to_pointers(typing_context: Any, argument: Any) -> Any:
    """Convert `argument`, a contiguous array, to a pointer. In a named tuple, convert each array, recursively."""

    def convert_type(value_type: Any) -> Any:
        if isinstance(value_type, types.BaseNamedTuple):
            return types.BaseTuple.from_types(
                [convert_type(member) for member in value_type], value_type.instance_class
            )
        return types.CPointer(value_type.dtype) if isinstance(value_type, types.Array) else value_type

    def convert_value(context: Any, builder: Any, value_type: Any, value: Any) -> Any:
        if isinstance(value_type, types.BaseNamedTuple):
            members = [
                convert_value(context, builder, member, builder.extract_value(value, index))
                for index, member in enumerate(value_type)
            ]
            return context.make_tuple(builder, convert_type(value_type), members)
        if isinstance(value_type, types.Array):
            return context.make_array(value_type)(context, builder, value).data
        return value

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return convert_value(context, builder, argument, values[0])

    return convert_type(argument)(argument), generate_code


@intrinsic
def cast_pointer(typing_context: Any, pointer: Any, index: Any, dtype: Any) -> Any:
    """Return the address of `pointer[index]` as a pointer to another or the same type.

    Args:
        pointer: The base address.
        index: The offset, in elements of the type of `pointer` and not of `dtype`.
        dtype: The NumPy scalar type that the result points to, such as `np.int32`.
    """
    element_type = dtype.instance_type

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_address(builder, values[0], values[1], context.get_data_type(element_type))

    return types.CPointer(element_type)(pointer, types.int64, dtype), generate_code


@intrinsic
def prefetch(typing_context: Any, pointer: Any, index: Any) -> Any:
    """Prefetch `pointer[index]` into the cache for reading. An out-of-bounds address is harmless."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = emit_address(builder, values[0], values[1], ir.IntType(8))
        options = map(ir.IntType(32), (0, 3, 1))  # For reading, into all cache levels, as data.
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *options)

    return types.void(pointer, types.int64), generate_code


@intrinsic
def disable_unrolling(typing_context: Any) -> Any:
    """Prevent LLVM from unrolling the enclosing loop.

    Most tree nodes have few rows, and the extra branches of an unrolled loop are then often mispredicted.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        empty_assembly = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
        builder.call(empty_assembly, [], attrs=("convergent", "nounwind", "readnone"))

    return types.void(), generate_code


@intrinsic
def select_branchless(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true if condition else if_false` by a conditional move, for an unpredictable `condition`.

    Args:
        condition: A boolean.
        if_true: An integer. Both values are always evaluated, and are converted to int64.
        if_false: An integer.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = builder.select(*values)
        result.set_metadata("unpredictable", builder.module.add_metadata([]))
        return result

    return types.int64(types.boolean, types.int64, types.int64), generate_code


@intrinsic
def count_set_bits(typing_context: Any, word: Any) -> Any:
    """Return the population count of the int64 `word`."""
    return types.int64(types.int64), lambda _, builder, __, values: builder.ctpop(values[0])


@intrinsic
def count_trailing_zeros(typing_context: Any, word: Any) -> Any:
    """Return the index of the lowest set bit of the int64 `word`, or 64 if none is set."""
    return types.int64(types.int64), lambda _, builder, __, values: builder.cttz(values[0], ir.IntType(1)(0))


@intrinsic
def get_bit_length(typing_context: Any, word: Any) -> Any:
    """Return the position of the highest set bit of the int64 `word`, counted from 1, or 0 if none is set."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.sub(values[0].type(64), builder.ctlz(values[0], ir.IntType(1)(0)))

    return types.int64(types.int64), generate_code
