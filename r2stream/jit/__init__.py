"""How kernels are compiled and cached.

Kernels allocate nothing: their callers hand them every array. That lets them run without numba's
reference counting, and load from the cache without its compiler.
"""

import contextlib
import logging
import re
import sys
import zlib
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, cast, get_args

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.extending import intrinsic
from numpy.typing import NDArray

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

log = logging.getLogger("r2stream.compile")


def array_type(dtype: Any, *, writable: bool = False, dimensions: int = 1) -> Any:
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), dimensions, "C", readonly=not writable)


# A kernel's annotations are its compiled signature. Read-only types accept writable arrays too.
Floats = Annotated[NDArray[np.float64], array_type("f8")]
Ints = Annotated[NDArray[np.int64], array_type("i8")]
Codes = Annotated[NDArray[np.int32], array_type("i4")]
Bytes = Annotated[NDArray[np.uint8], array_type("u1")]
FloatsOut = Annotated[NDArray[np.float64], array_type("f8", writable=True)]
IntsOut = Annotated[NDArray[np.int64], array_type("i8", writable=True)]
CodesOut = Annotated[NDArray[np.int32], array_type("i4", writable=True)]
BytesOut = Annotated[NDArray[np.uint8], array_type("u1", writable=True)]
FloatGrid = Annotated[NDArray[np.float64], array_type("f8", writable=True, dimensions=2)]
IntGrid = Annotated[NDArray[np.int64], array_type("i8", writable=True, dimensions=2)]

_SCALARS = {int: numba.int64, float: numba.float64, bool: numba.boolean}
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


@cache
def _source(module: str) -> bytes:
    return Path(sys.modules[module].__file__ or "").read_bytes()


@cache
def _imports(module: str) -> set[str]:
    """A constant does not know its module, so `from` imports are read off the source."""
    named = {name.decode() for name in re.findall(rb"^from ([\w.]+) import ", _source(module), re.MULTILINE)}
    bound = {value.__name__ for value in vars(sys.modules[module]).values() if isinstance(value, ModuleType)}
    ours = ("r2stream", module.partition(".")[0])
    # A package binds whichever of its modules happen to be loaded, which differs from run to run.
    is_package = hasattr(sys.modules[module], "__path__")
    return {name for name in (named if is_package else named | bound) if name.partition(".")[0] in ours}


@cache
def _code_checksum(module: str) -> int:
    """Of this module and all of ours that it imports, however indirectly."""
    reached, fresh = set[str](), {module, __name__}  # A connector reaches this one lazily, through io.
    while fresh:
        reached |= fresh
        fresh = set[str]().union(*map(_imports, fresh)) - reached
    return zlib.crc32(b"".join(map(_source, sorted(reached))))


class _Cache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any], nogil: bool) -> None:
        super().__init__(function)
        self._nogil = nogil

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        # numba watches only the kernel's own file, not the files of the helpers compiled into it.
        return (
            *super()._index_key(signature, codegen),
            _code_checksum(self._py_func.__module__),
            numba.config.BOUNDSCHECK,
            self._nogil,
        )

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        # The stock method first imports the whole compiler, which cached code does not need.
        loaded = self._load_overload(signature, target_context)
        if loaded is None:
            log.info("compiling kernels; this happens once")
        return loaded

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # A full disk only costs the next start a compile.
            super().save_overload(signature, compiled)


_kernels: list["kernel[Any, Any]"] = []


class kernel(Generic[P, R]):
    """A function that is compiled on its first call from Python, and runs without the GIL."""

    def __init__(self, function: Callable[P, R]) -> None:
        _kernels.append(self)
        self._function = function
        self._signature = tuple(
            _SCALARS.get(hint) or get_args(hint)[1]
            for name, hint in function.__annotations__.items()
            if name != "return"
        )

    def _compile(self, *, nogil: bool) -> Any:
        dispatcher = numba.njit(nogil=nogil, **_OPTIONS)(self._function)
        with contextlib.suppress(RuntimeError):  # No folder is writable.
            dispatcher._cache = _Cache(self._function, nogil)
        dispatcher.compile(self._signature)
        dispatcher.disable_compile()
        return dispatcher

    @cached_property
    def _checked(self) -> Callable[P, R]:
        return cast(Callable[P, R], self._compile(nogil=True))

    @cached_property
    def unchecked(self) -> Callable[P, R]:
        """The entry point for calls made once a row: it trusts its argument types and keeps the GIL."""
        return cast(Callable[P, R], self._compile(nogil=False).get_overload(self._signature))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._checked(*args, **kwargs)


def compile_imported() -> int:
    """Fill the cache for every kernel whose module has been imported. Returns their count."""
    return len([each._checked for each in _kernels])


def helper(function: F) -> F:
    """A function that only kernels call."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inline(function: F) -> F:
    """A small helper that sits in a hot loop."""
    return cast(F, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))


def instruction(function: Callable[..., Any]) -> Callable[..., Any]:
    """A machine instruction that numba has no name for."""
    return cast(Callable[..., Any], intrinsic(function))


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
