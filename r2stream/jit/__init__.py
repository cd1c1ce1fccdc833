"""All that a kernel is written with."""

from typing import Annotated, Any

import numba
import numpy as np
from numpy.typing import NDArray

from r2stream.jit.compiling import compile_imported as compile_imported
from r2stream.jit.compiling import helper as helper
from r2stream.jit.compiling import inline as inline
from r2stream.jit.compiling import kernel as kernel
from r2stream.jit.instructions import add_any_order as add_any_order
from r2stream.jit.instructions import add_product as add_product
from r2stream.jit.instructions import at as at
from r2stream.jit.instructions import floats_in as floats_in
from r2stream.jit.instructions import floats_of as floats_of
from r2stream.jit.instructions import fused_multiply_add as fused_multiply_add
from r2stream.jit.instructions import instruction as instruction
from r2stream.jit.instructions import prefetch as prefetch
from r2stream.jit.instructions import records_in as records_in


def array_type(dtype: Any, *, writable: bool = False, dimensions: int = 1) -> Any:
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), dimensions, "C", readonly=not writable)


# A kernel's annotations are its compiled signature. Read-only types accept writable arrays too.
# One that names a second type, of another item size, gives the kernel a second form.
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
