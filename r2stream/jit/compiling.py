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
from typing import Any, cast, get_args, get_type_hints

import numba
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import typeof_impl

log = logging.getLogger("r2stream.compile")

_SCALARS = {int: numba.int64, float: numba.float64, bool: numba.boolean}
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


# A symbol names a record's type by a counter, so cached code of two processes could confuse a helper's two forms.
_Record: Any = numba.types.Record
_Record.mangling_args = property(lambda record: ("Record", (record._code, record.size)))


@cache
def _source(module: str) -> bytes:
    return Path(sys.modules[module].__file__ or "").read_bytes()


@cache
def _imports(module: str) -> set[str]:
    """A constant does not know its module, so `from` imports are read off the source.

    A module that finds others at run time lists them as `FOUND_MODULES`.
    """
    named = {name.decode() for name in re.findall(rb"^from ([\w.]+) import ", _source(module), re.MULTILINE)}
    own = vars(sys.modules[module])
    values = [*own.values(), *own.get("FOUND_MODULES", ())]
    bound = {value.__name__ for value in values if isinstance(value, ModuleType)}
    ours = ("r2stream", module.partition(".")[0])
    # A package binds whichever of its modules happen to be loaded, which differs from run to run.
    is_package = hasattr(sys.modules[module], "__path__")
    return {name for name in (named if is_package else named | bound) if name.partition(".")[0] in ours}


@cache
def _code_checksum(module: str) -> int:
    """Of this module and all of ours that it imports, however indirectly."""
    reached, fresh = set[str](), {module, "r2stream.jit"}  # A connector reaches that lazily, through io.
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


def _type_of(hint: Any, *, is_second: bool = False) -> Any:
    if not hasattr(hint, "_fields"):
        return _SCALARS.get(hint) or get_args(hint)[-1 if is_second else 1]
    members = [_type_of(member) for member in get_type_hints(hint, include_extras=True).values()]
    kind = numba.types.BaseTuple.from_types(members, hint)

    # numba converts a writable array to a read-only one, but not inside a named tuple.
    def type_of_given(given: tuple[Any, ...], _context: Any) -> Any:
        found = [numba.typeof(member) for member in given]
        return kind if found == members or [each.copy(readonly=True) for each in found] == members else None

    typeof_impl.register(hint, type_of_given)
    return kind


def _plain(function: Any) -> Any:
    """So that a helper can be compiled in a second way."""
    return getattr(function, "py_func", function)


_kernels: list[kernel[Any, Any]] = []


class kernel[**P, R]:
    """A function that is compiled on its first call from Python, and runs without the GIL."""

    def __init__(self, function: Callable[P, R]) -> None:
        _kernels.append(self)
        self._function = _plain(function)
        self._compiled: dict[tuple[tuple[Any, ...], bool], Any] = {}
        self._hints = [hint for name, hint in self._function.__annotations__.items() if name != "return"]
        self._signature = tuple(map(_type_of, self._hints))
        # The argument that tells which form is meant, if there are two.
        self._varying = next((at for at, hint in enumerate(self._hints) if len(get_args(hint)) > 2), None)
        self._first_size = self._varying is not None and self._signature[self._varying].dtype.size

    def _compile(self, signature: tuple[Any, ...], *, nogil: bool) -> Any:
        with global_compiler_lock:  # Or threads that come together would each load a copy.
            if (signature, nogil) not in self._compiled:
                self._compiled[signature, nogil] = self._load(signature, nogil=nogil)
            return self._compiled[signature, nogil]

    def _load(self, signature: tuple[Any, ...], *, nogil: bool) -> Any:
        dispatcher = numba.njit(nogil=nogil, **_OPTIONS)(self._function)
        with contextlib.suppress(RuntimeError):  # No folder is writable.
            dispatcher._cache = _Cache(self._function, nogil)
        dispatcher.compile(signature)
        dispatcher.disable_compile()
        return dispatcher

    @cached_property
    def _checked(self) -> Callable[P, R]:
        return cast(Callable[P, R], self._compile(self._signature, nogil=True))

    @cached_property
    def _second(self) -> Callable[P, R]:
        signature = tuple(_type_of(hint, is_second=True) for hint in self._hints)
        return cast(Callable[P, R], self._compile(signature, nogil=True))

    @cached_property
    def unchecked(self) -> Callable[P, R]:
        """The entry point for calls made once a row: it trusts its argument types and keeps the GIL."""
        return cast(Callable[P, R], self._compile(self._signature, nogil=False).get_overload(self._signature))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._varying is not None and cast(Any, args[self._varying]).itemsize != self._first_size:
            return self._second(*args, **kwargs)
        return self._checked(*args, **kwargs)


def compile_imported() -> int:
    """Fill the cache for every kernel whose module has been imported. Returns their count."""
    return len([(each._checked, each._varying is None or each._second) for each in _kernels])


def helper[F: Callable[..., Any]](function: F) -> F:
    """A function that only kernels call."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inline[F: Callable[..., Any]](function: F) -> F:
    """A small helper that sits in a hot loop."""
    return cast(F, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(_plain(function)))
