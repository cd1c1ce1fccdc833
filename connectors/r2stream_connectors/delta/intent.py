"""What a commit's writer says that it did."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

# As deltalake logs a column, t.id, and as Spark does, id#12L.
_COLUMN = r"(?:\w+\.)?[`\"]?([^\W\d]\w*)[`\"]?(?:#\d+L?)?"
_SAME_COLUMN = re.compile(rf"(?<![\w.#]){_COLUMN} (?:=|<=>) {_COLUMN}(?=\)|$| AND )")
# Of quoted text, only dates are kept.
_QUOTED = re.compile(r"('\d{4}-?\d\d[^']*')|'[^']*'")
# Before a date, an epoch time, or one that is worked out from today's.
_CUT_OFF = re.compile(
    r"<=? ?(?:\w*\(|\w+ )*'?(?:(?:19|20)\d\d-?\d\d-?\d\d|1\d{9}|current_(?:date|timestamp)|now\(\))",
    re.IGNORECASE,
)
_MORE_THAN_A_CUT_OFF = re.compile(r"(?<![<=])>|\b(?:OR|BETWEEN|NOT)\b", re.IGNORECASE)


def inserted_by(info: Mapping[str, Any]) -> int | None:
    if info.get("operation") in ("UPDATE", "DELETE"):
        return 0
    metrics = info.get("operationMetrics") or {}
    count = metrics.get("numTargetRowsInserted", metrics.get("num_target_rows_inserted"))
    return None if count is None else int(count)


def merge_key(info: Mapping[str, Any], columns: Sequence[str]) -> tuple[str, ...]:
    given = (info.get("operationParameters") or {}) if info.get("operation") == "MERGE" else {}
    predicate = str(given.get("mergePredicate") or given.get("predicate"))
    if " OR " in predicate:
        return ()
    named = ({one, other} & set(columns) for one, other in _SAME_COLUMN.findall(predicate))
    return tuple(sorted({names.pop() for names in named if len(names) == 1}))


def is_retention(info: Mapping[str, Any]) -> bool:
    """A DELETE of what lies before some time, in all of the table or in some part of it."""
    given = (info.get("operationParameters") or {}) if info.get("operation") == "DELETE" else {}
    predicate = _QUOTED.sub(r"\1", str(given.get("predicate")))
    return bool(_CUT_OFF.search(predicate)) and not _MORE_THAN_A_CUT_OFF.search(predicate)
