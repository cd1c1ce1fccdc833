"""A Kafka source on a thread of this process, with each piece that it gives."""

import threading
from typing import NamedTuple

from kafka import TopicPartition

from r2stream.io import PlainReader, Wanted
from r2stream_connectors.kafka import KafkaOptions
from r2stream_connectors.kafka.source import KafkaSource
from tests.support.command import eventually


class Seen(NamedTuple):
    # How many records have come, with this piece's.
    records: int
    backlog: dict
    troubles: dict


class _Pacing(PlainReader):
    expires_rows = True


class Reader:
    def __init__(self, url, positions=None, **options):
        self._source, self._stop = KafkaSource([url], KafkaOptions(**options)), threading.Event()
        self.seen, self.positions, self.rejected = [], dict(positions or {}), 0
        self.error, self.has_ended = None, False
        self._thread = threading.Thread(target=self._read, args=(positions,))

    def _read(self, positions):
        records = 0
        try:
            for piece in self._source.read(_Pacing(Wanted(("y_true",))), positions, self._stop):
                for batch in piece.decode() if piece.decode else ():
                    records += batch.size
                    self.rejected += sum(map(len, batch.faults.values()))
                self.positions |= piece.positions
                self.seen.append(Seen(records, dict(piece.backlog), dict(piece.troubles)))
        except Exception as error:
            self.error = error
        self.has_ended = True

    def until(self, condition, seconds=30):
        """Waits for the newest piece to meet `condition`, and returns it."""

        def check():
            if self.error:
                raise self.error
            return next(filter(condition, self.seen[-1:]), None)

        return eventually(check, seconds)

    def leader(self, topic, partition):
        """As the source last heard. Another client might ask a frozen broker."""
        return self._source._consumer.leader(TopicPartition(topic, partition))

    def until_read(self, records):
        return self.until(lambda last: last == (records, {}, {}))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, failure, *_):
        self._stop.set()
        self._thread.join()
        self._source.close()
        if failure:
            print(*self.seen[-10:], sep="\n")
