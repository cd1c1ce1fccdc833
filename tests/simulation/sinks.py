"""An output that outlives the job, as a compacted topic does."""

import pyarrow as pa

from r2stream.io import SinkUnavailable


class ScriptedSink:
    """During each of `outages`, a pair of times, only a part of what is written arrives before it fails."""

    remembers = streams = True

    def __init__(self, clock, outages=()):
        self._clock, self._outages = clock, outages
        self._unflushed = []
        # All that has arrived, in order.
        self.tables = []
        self.messages = []

    def start(self, *, continuous):
        self._unflushed = []

    def write(self, results):
        self._clock.fuse.step("sink")
        if results.num_rows:
            self._unflushed.append(results)

    def publish(self, messages):
        self._clock.fuse.step("sink")
        self._fail_if_down()
        self.messages += messages

    def flush(self):
        tables, self._unflushed = self._unflushed, []
        for table in tables:
            half = table.num_rows // 2
            self.tables.append(table.slice(0, half))
            self._clock.fuse.step("sink, half sent")
            self._fail_if_down()
            self.tables[-1] = table
        self._clock.fuse.step("sink, all sent")

    def _fail_if_down(self):
        if any(start <= self._clock.true_us < end for start, end in self._outages):
            raise SinkUnavailable("the scripted sink is down")

    def close(self, *, complete):
        self._unflushed = []

    def upserts(self):
        return rows_of(self.tables)

    def transcript(self):
        return repr(self.upserts()).encode()


def rows_of(tables, names=None):
    """With times as microseconds, which is far quicker."""
    if not tables:
        return []
    table = pa.concat_tables(tables)
    names = [name for name in table.column_names if names is None or name in names]
    columns = (table[name].cast(pa.int64()) if name.startswith("window_") else table[name] for name in names)
    rows = zip(*(column.to_pylist() for column in columns), strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]
