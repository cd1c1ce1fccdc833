"""Conditions on fields, FIELD=VALUE or FIELD!=VALUE, and the records that meet them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from r2stream.errors import InputError
from r2stream.text.buffers import Mask, is_text, text_array
from r2stream.text.fingerprints import PrintIndex, as_text, fingerprints
from r2stream.text.frame_types import with_names
from r2stream.text.objects import is_missing

Conditions = Mapping[str, Any] | Sequence[str] | str | None

_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]*))(?:\.0+)?")


def _text(value: Any) -> str:
    if is_missing(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, timedelta | np.timedelta64):
        return str(with_names(pa.array([value]))[0])
    return str(value)


def _whole_spellings(value: str) -> list[str]:
    whole = _WHOLE_NUMBER.fullmatch(value)
    return [whole[1], f"{whole[1]}.0"] if whole else []


def read_conditions(conditions: Conditions, setting: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """As FIELD=VALUE; and further ones, since a whole number of Python's matches text with or without ".0".

    In a mapping, a list holds alternatives.
    """
    texts = [conditions] if isinstance(conditions, str) else []
    further = []
    if isinstance(conditions, Mapping):
        for name, given in conditions.items():
            is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes)
            values = list(given) if is_list else [given]
            if not values:
                raise InputError(f'{setting} has no value for "{name}", so no row would be read')
            texts += [f"{name}={_text(value)}" for value in values]
            numbers = [str(value) for value in values if isinstance(value, Number)]
            further += [f"{name}={text}" for number in numbers for text in _whole_spellings(number)]
    elif not texts:
        texts = list(conditions or ())
    for text in texts:
        if not isinstance(text, str) or "=" not in text or not text.partition("=")[0].removesuffix("!"):
            raise InputError(f'{setting} takes FIELD=VALUE or FIELD!=VALUE, not "{text}"')
    return tuple(sorted(set(texts))), tuple(further)


class Condition(NamedTuple):
    """On one field: it has one of the `accepted` values, if there are any, and none of the `refused`."""

    accepted: tuple[str, ...] = ()
    refused: tuple[str, ...] = ()

    def is_met(self, has_one_of: Callable[[tuple[str, ...]], Mask]) -> Mask:
        if not self.refused:
            return has_one_of(self.accepted)
        return ~has_one_of(self.refused) & (has_one_of(self.accepted) if self.accepted else True)


def by_field(conditions: Iterable[str]) -> dict[str, Condition]:
    fields: dict[str, Condition] = {}
    for condition in conditions:
        name, _, value = condition.partition("=")
        accepted, refused = fields.get(path := name.removesuffix("!"), Condition())
        fields[path] = (
            Condition((*accepted, value), refused) if name == path else Condition(accepted, (*refused, value))
        )
    return fields


def spellings(value: str) -> list[str | None]:
    """An empty value is also an absent one."""
    return [value] if value else [value, None]


@lru_cache(64)
def _accepted(values: tuple[str, ...], kind: pa.DataType) -> PrintIndex:
    texts = [text for value in values for text in spellings(value)]
    if not is_text(kind):
        texts += [text for value in values for text in _whole_spellings(value)]
    prints = [fingerprints(text_array(texts))]
    for text in () if is_text(kind) or pa.types.is_integer(kind) else texts:
        # As the column would spell it: 1.50 for a decimal, or a date's midnight.
        with suppress(pa.ArrowException):
            prints.append(fingerprints(as_text(text_array([text]).cast(kind), "the value")))
    accepted, every = PrintIndex(), np.concatenate(prints)
    accepted.add(every, np.zeros(len(every), np.int32))
    return accepted


def matches(column: pa.Array, path: str, condition: Condition) -> Mask:
    column = with_names(column)
    text = as_text(column, f'"{path}"')
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    is_plain = pa.types.is_primitive(kind) or pa.types.is_decimal(kind)
    prints, kind = fingerprints(text), kind if is_plain else pa.string()
    return condition.is_met(lambda values: _accepted(values, kind).look_up(prints)[0] == 0)
