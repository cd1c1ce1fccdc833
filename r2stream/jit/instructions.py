"""Machine instructions that numba has no name for."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from r2stream.jit.compiling import inline

instruction = cast(Callable[[Callable[..., Any]], Callable[..., Any]], intrinsic)


@instruction
def add_any_order(_context: Any, total: Any, term: Any) -> Any:
    """An addition that may be vectorised. `fastmath` would also reorder the centring, and undo it."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.fadd(*arguments, flags=("reassoc",))

    return numba.float64(numba.float64, numba.float64), emit


@instruction
def add_product(_context: Any, total: Any, a: Any, b: Any) -> Any:
    """`add_any_order(total, a * b)`, in one instruction where the processor has it."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        product = builder.fmul(*arguments[1:], flags=("contract",))
        return builder.fadd(arguments[0], product, flags=("reassoc", "contract"))

    return numba.float64(numba.float64, numba.float64, numba.float64), emit


@instruction
def fused_multiply_add(_context: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return numba.float64(numba.float64, numba.float64, numba.float64), emit


@instruction
def floats_of(_context: Any, record: Any) -> Any:
    """A record that holds only floats, as a pointer that can be indexed."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.DoubleType().as_pointer())

    return numba.types.CPointer(numba.float64)(record), emit


@instruction
def floats_in(_context: Any, record: Any) -> Any:
    """How many such a record holds, as a constant."""
    return numba.int64(record), lambda context, *_: context.get_constant(numba.int64, record.size // 8)


def records_in(field: str, dtype: np.dtype[Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """For a record's last field: how many of `dtype` that holds, as a constant; and one of them."""
    kind = numba.from_dtype(dtype)

    @instruction
    def count(_context: Any, record: Any) -> Any:
        records = (record.size - record.offset(field)) // kind.size
        return numba.int64(record), lambda context, *_: context.get_constant(numba.int64, records)

    @instruction
    def one(_context: Any, record: Any, _index: Any) -> Any:
        def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            wanted = context.get_value_type(kind)
            return builder.gep(
                cgutils.pointer_add(builder, arguments[0], record.offset(field), wanted), arguments[1:]
            )

        return kind(record, numba.int64), emit

    return count, one


@inline
def at(array: Any, index: Any) -> Any:
    """`array[index]`, without the test for a negative index."""
    return array[np.uintp(index)]


@instruction
def prefetch(_context: Any, array: Any, index: Any) -> Any:
    """Start loading `array[index]` into the cache. Any index is harmless."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        item = builder.gep(
            context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]]
        )
        address, number = builder.bitcast(item, cgutils.voidptr_t), cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [address.type, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, number(0), number(3), number(1)])

    return numba.void(array, numba.int64), emit
