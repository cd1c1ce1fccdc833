"""What the accumulators share: staging single pairs, several outputs, and serialization."""

import math
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, ClassVar, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from r2stream.errors import InputError
from r2stream.jit import Floats
from r2stream.online.clock import time_us, times_us
from r2stream.online.differences import as_baselines, differences, with_comparison
from r2stream.online.inputs import as_array, as_outputs
from r2stream.stats.figures import Report, report_of
from r2stream.stats.state import States
from r2stream.stats.values import MAX_VALUE, Values

# Single pairs wait in a flat array that kernels read in place: this many each of y, ŷ, w and t.
# Indexes up to 256 are objects that Python keeps, so counting them allocates nothing.
STAGE_ROWS = 256
STAGE_FLOATS = 4 * STAGE_ROWS
NO_TIMES: Floats = np.empty(0)

_FORMAT_VERSION = 2
_HEADER = struct.Struct("<4sHI")  # magic, version, checksum
_MAGIC = b"R2S\0"
_UNIT_WEIGHT = 1.0
_AVERAGES = ("uniform_average", "variance_weighted", "raw_values")

Multioutput = str | Sequence[float]


class _Body(msgspec.Struct, array_like=True):
    kind: str
    settings: dict[str, Any]
    # For each output. Format 1 has only the first.
    dumps: list[bytes]
    compared: list[bytes | None] = []


def check_multioutput(multioutput: Any) -> str | list[float]:
    if not isinstance(multioutput, str):
        weights = as_array(multioutput, "multioutput")
        if weights.ndim == 1 and np.isfinite(weights).all() and weights.sum() > 0:
            return list(map(float, weights))
    elif multioutput in _AVERAGES:
        return multioutput
    raise InputError(f"multioutput must be one of {', '.join(_AVERAGES)}, or a weight for each output")


def check_output_count(multioutput: Multioutput, outputs: int) -> None:
    if not isinstance(multioutput, str) and len(multioutput) != outputs:
        raise InputError(f"multioutput has {len(multioutput)} weights, but there are {outputs} outputs")


def average_outputs(
    scores: NDArray[np.float64], ss_tot: NDArray[np.float64], multioutput: Multioutput
) -> Any:
    if multioutput == "raw_values":
        return scores
    if multioutput == "uniform_average" or (multioutput == "variance_weighted" and not ss_tot.any()):
        return float(scores.mean())
    weights = ss_tot if multioutput == "variance_weighted" else np.asarray(multioutput)
    with np.errstate(invalid="ignore"):
        return float((scores * weights).sum() / weights.sum())


class Accumulator(ABC):
    """Subclasses keep one output's rows. Several outputs are one child accumulator each.

    An accumulator belongs to one thread at a time. Give each thread its own and merge them.
    """

    __slots__ = (
        *("_settings", "_timed", "_outputs", "_memory", "_staged", "_y", "_p", "_w", "_t"),
        *("_fold", "_window", "_is_plain", "_usual_weight", "_compared", "__weakref__"),
    )
    _KIND: ClassVar[str]

    def __init__(
        self,
        settings: dict[str, Any],
        n_features: int | None,
        multioutput: Multioutput,
        fold: Callable[[Any, Any, int], float],
        window: NDArray[Any],
        own_floats: int = 0,
        timed: bool = False,
    ) -> None:
        """`fold(memory, window, staged)` takes in the staged pairs, resets their weights and returns R²."""
        if n_features is not None and not (isinstance(n_features, Integral) and 0 <= n_features < 2**53):
            raise InputError(f"n_features must be a whole number from 0 up, not {n_features!r}")
        self._settings: dict[str, Any] = settings | {
            "n_features": None if n_features is None else int(n_features),
            "multioutput": check_multioutput(multioutput),
        }
        self._timed, self._fold, self._window = timed, fold, window
        # One identity test then tells `update` that there is neither a weight nor a time to store.
        self._usual_weight = object() if timed else _UNIT_WEIGHT
        self._outputs: list[Self] = []
        # From the first baseline on, it takes every row's differences from that.
        self._compared: Self | None = None
        self._is_plain = self._settings["multioutput"] != "raw_values"
        self._memory = np.zeros(STAGE_FLOATS + own_floats)
        self._staged = 0
        stage = self._memory[:STAGE_FLOATS].reshape(4, STAGE_ROWS)
        stage[2] = _UNIT_WEIGHT
        views: list[Any] = [row.data for row in stage]
        self._y, self._p, self._w, self._t = views

    @abstractmethod
    def _add(self, columns: Values, t_us: Floats) -> None: ...

    @abstractmethod
    def _state(self) -> States: ...

    @abstractmethod
    def _absorb(self, other: Self) -> None: ...

    @abstractmethod
    def _dump(self) -> Floats: ...

    @abstractmethod
    def _load(self, dumped: Floats) -> None: ...

    @abstractmethod
    def _blank(self, dumped: Floats) -> None:
        """Change it so that no row counts, and all keep their places in time."""

    def update(
        self, y_true: Any, y_pred: Any, w: float = _UNIT_WEIGHT, t: Any = None, baseline: Any = None
    ) -> None:
        """Add one pair: two numbers, or two sequences with a number for each output."""
        row = self._staged
        try:
            # A memoryview checks the type and widens to float64 in one step.
            self._y[row] = y_true
            self._p[row] = y_pred
            if w is not self._usual_weight or baseline is not None:
                if self._timed:
                    self._t[row] = time_us(t)
                if baseline is not None or self._compared:
                    self._compare_pair(self._y[row], self._p[row], w, t, baseline)
                self._w[row] = w
        except IndexError:
            if not self._outputs:
                self._flush()
                return self.update(y_true, y_pred, w, t, baseline)
        except TypeError, ValueError, OverflowError:
            pass
        else:
            self._staged = row + 1
            return None
        y, p = as_array(y_true, "y_true"), as_array(y_pred, "y_pred")
        b = None if baseline is None else as_array(baseline, "baseline")[np.newaxis]
        return self.update_many(y[np.newaxis], p[np.newaxis], w, None if t is None else [t], b)

    def _compare_pair(self, y: float, p: float, w: float, t: Any, baseline: Any) -> None:
        """It raises `TypeError` for anything but one number, before it changes anything."""
        if self._compared is None:
            raise TypeError("the first baseline takes the general path")
        b, w = math.nan if baseline is None else math.ldexp(baseline, 0), math.ldexp(w, 0)
        is_compared = abs(y) <= MAX_VALUE and abs(p) <= MAX_VALUE and abs(b) <= MAX_VALUE
        self._compared.update(y - b if is_compared else math.nan, p - b, w, t)

    def update_many(
        self, y_true: Any, y_pred: Any, w: Any = None, t: Any = None, baseline: Any = None
    ) -> None:
        """Add rows from lists, numpy, Arrow, pandas or polars. Shape (n, k) has k outputs."""
        outputs = as_outputs(y_true, y_pred, w)
        rows = len(outputs[0].y)
        times = times_us(t, rows) if self._timed else NO_TIMES
        is_simple = self._is_plain and baseline is None and self._compared is None
        if is_simple and len(outputs) == 1 and self._settings["multioutput"] in _AVERAGES and rows:
            self._flush()
            self._add(outputs[0], times)
        elif rows:
            baselines = as_baselines(baseline, rows, len(outputs))
            for part, columns, own in zip(self._parts_for(len(outputs)), outputs, baselines, strict=True):
                if baseline is not None or part._compared:
                    (compared := part._start_comparing())._flush()
                    compared._add(differences(columns, own), times)
                part._flush()
                part._add(columns, times)

    def _blank_twin(self) -> Self:
        self._flush()
        self._blank(dumped := self._dump().copy())
        twin = self._of_one_output()
        twin._load(dumped)
        return twin

    def _start_comparing(self) -> Self:
        if self._compared is None:
            self._compared, self._usual_weight = self._blank_twin(), object()
        return self._compared

    def get(self) -> float | Any:
        """R², or NaN while it is undefined. With `multioutput="raw_values"`, an array."""
        if self._is_plain:
            r2 = self._fold(self._memory, self._window, self._staged)
            self._staged = 0
            return r2
        reports = [part._report() for part in self._parts()]
        scores, ss_tot = np.array([(report.r2, report.ss_tot) for report in reports]).T
        multioutput = self._settings["multioutput"]
        if multioutput == "variance_weighted" and ss_tot.any():
            scores = np.where(ss_tot > 0, scores, 0.0)  # A constant output has no weight in this average.
        return average_outputs(scores, ss_tot, multioutput)

    def report(self) -> Report | Any:
        """Every figure. With several outputs, a list with a report for each."""
        return [part._report() for part in self._outputs] if self._outputs else self._report()

    def merge(self, other: Self) -> Self:
        """A new accumulator with the rows of both. Where order matters, those of `other` come last."""
        if type(other) is not type(self) or other._settings != self._settings:
            raise InputError(f"cannot merge {self!r} with {other!r:.200}: their settings differ")
        merged = self.from_bytes(self.to_bytes())
        if not other._is_unused():
            for mine, theirs in zip(merged._parts_for(len(other._parts())), other._parts(), strict=True):
                if mine._compared or theirs._compared:
                    (compared := theirs._compared or theirs._blank_twin())._flush()
                    mine._start_comparing()._absorb(compared)
                theirs._flush()
                mine._absorb(theirs)
        return merged

    def to_bytes(self) -> bytes:
        """A versioned, checksummed form that every later release reads."""
        parts = self._parts()
        compared = [part._compared._dumped() if part._compared else None for part in parts]
        dumps = [part._dumped() for part in parts]
        body = msgspec.msgpack.encode(_Body(self._KIND, self._settings, dumps, compared))
        return _HEADER.pack(_MAGIC, _FORMAT_VERSION, zlib.crc32(body)) + body

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        if len(data) < _HEADER.size or data[: len(_MAGIC)] != _MAGIC:
            raise InputError("these bytes are not a serialized r2stream accumulator")
        _, version, checksum = _HEADER.unpack_from(data)
        body = data[_HEADER.size :]
        if not 1 <= version <= _FORMAT_VERSION:
            raise InputError(
                f"these bytes have format {version}; this release reads up to {_FORMAT_VERSION}. Upgrade"
            )
        try:
            if zlib.crc32(body) != checksum:
                raise ValueError("the checksum is wrong")
            found = msgspec.msgpack.decode(body, type=_Body)
            if found.kind != cls._KIND:
                raise ValueError(f"they hold a {found.kind}")
            loaded = cls(**found.settings)
            parts = loaded._parts_for(len(found.dumps), check=False)
            for part, dumped, compared in zip(
                parts, found.dumps, found.compared or [None] * len(parts), strict=True
            ):
                part._load(np.frombuffer(dumped, "<f8").astype(np.float64))
                if compared is not None:
                    part._start_comparing()._load(np.frombuffer(compared, "<f8").astype(np.float64))
        except (ValueError, TypeError, IndexError, OverflowError, RecursionError) as error:
            raise InputError(f"these bytes are not a whole {cls._KIND}: {error}") from None
        return loaded

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_bytes, (self.to_bytes(),)

    def __repr__(self) -> str:
        given = {name: value for name, value in self._settings.items() if value not in (None, _AVERAGES[0])}
        made = f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in given.items())})"
        scores = (
            f"R² {report.r2:.4g} over {report.n:,} rows" for report in map(Accumulator._report, self._parts())
        )
        return f"<{made}: {'; '.join(scores)}>"

    def _flush(self) -> None:
        if self._staged and not self._outputs:
            self._fold(self._memory, self._window, self._staged)
            self._staged = 0

    def _dumped(self) -> bytes:
        self._flush()
        return self._dump().astype("<f8").tobytes()

    def _report(self) -> Report:
        self._flush()
        state = self._state()
        if self._compared:
            self._compared._flush()
            state = with_comparison(state, self._compared._state())
        return report_of(state, self._settings["n_features"])

    def _of_one_output(self) -> Self:
        settings: dict[str, Any] = self._settings | {"multioutput": _AVERAGES[0]}
        return type(self)(**settings)

    def _is_unused(self) -> bool:
        report = self._report()
        return not (self._outputs or report.n or report.skipped)

    def _parts(self) -> list[Self]:
        return self._outputs or [self]

    def _parts_for(self, outputs: int, *, check: bool = True) -> list[Self]:
        if check:
            check_output_count(self._settings["multioutput"], outputs)
        if outputs != len(self._parts()):
            if not self._is_unused():
                raise InputError(f"earlier rows had {len(self._parts())} outputs, but these have {outputs}")
            self._outputs = [self._of_one_output() for _ in range(outputs)]
            # A stage that looks full sends every `update` down the general path.
            self._staged, self._is_plain = STAGE_ROWS, False
        return self._parts()
