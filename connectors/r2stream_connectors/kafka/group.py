"""Committing offsets to a consumer group. That is only for lag tools, so it never stops or slows reading."""

import time
from collections.abc import Iterable, Mapping
from concurrent import futures
from typing import Any

from kafka import TopicPartition, errors

from r2stream.errors import log
from r2stream_connectors.kafka.offsets import position_name
from r2stream_connectors.kafka.seam import RawConsumer

_PAUSE_S = 1.0
_REFUSED_PAUSE_S = 60.0
_TIMEOUT_S = 2


class GroupOffsets:
    def __init__(self, consumer: RawConsumer, group: str | None) -> None:
        self._consumer, self._group = consumer, group
        self.partitions: Iterable[TopicPartition] = ()
        # By position's name: the offsets that are in the state file, and those that the group has.
        self._stored: dict[str, int] = {}
        self._accepted: dict[str, int] = {}
        self._open: tuple[dict[str, int], futures.Future[None]] | None = None
        self._due_s = 0.0
        self._is_refused = False

    def note(self, positions: Mapping[str, Any]) -> None:
        """Safe from any thread."""
        if self._group:
            self._stored.update({name: offset for name, (offset, *_) in positions.items() if offset >= 0})

    def send(self) -> None:
        self._settle(0)
        if not self._open and time.monotonic() >= self._due_s:
            self._commit()

    def _commit(self) -> None:
        stored = dict(self._stored)
        self._due_s = time.monotonic() + _PAUSE_S
        if stored != self._accepted:
            named = {position_name(partition): partition for partition in list(self.partitions)}
            offsets = {named[name]: offset for name, offset in stored.items() if name in named}
            self._open = stored, self._consumer.commit_soon(offsets, 1000 * _TIMEOUT_S)

    def _settle(self, timeout_s: float) -> None:
        if not self._open or not futures.wait([self._open[1]], timeout_s).done:
            return
        (stored, commit), self._open = self._open, None
        error = commit.exception()
        if error is None:
            self._accepted, self._is_refused = stored, False
        elif not isinstance(error, errors.RetriableError):
            if not self._is_refused:
                is_denied = isinstance(error, errors.GroupAuthorizationFailedError)
                why = "this user lacks its Read ACL" if is_denied else error
                log.warning("cannot commit offsets to group %s: %s. Reading goes on", self._group, why)
            self._is_refused = True
            self._due_s = time.monotonic() + _REFUSED_PAUSE_S

    def close(self) -> None:
        self._settle(_TIMEOUT_S)
        if not self._open:
            self._commit()
            self._settle(_TIMEOUT_S)
