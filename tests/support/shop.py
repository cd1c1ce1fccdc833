"""A small join of files, with an exact check of what its state holds."""

import os
from itertools import count

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from r2stream import Monitor
from r2stream.run.forget import forget_files
from tests.support.oracle import START_S, assert_r2, exact_r2

PREDICTED = {order: order % 89 + order % 5 / 2 for order in range(200)}
RIGHT = {order: float(order % 89) for order in PREDICTED}
WRONG = {order: 100 * RIGHT[order] + 1 for order in range(50, 120)}


class Shop:
    """An order an hour, and folders of its predictions and labels."""

    def __init__(self, folder):
        self.folder, self.state, self._clock = folder, folder / "shop.db", count(START_S)
        self.settings = {"time": "ts", "window": "1d", "id": "id", "max_delay": "30d"}
        for side in "pl":
            (folder / side).mkdir()

    def write(self, name, values, late_s=0):
        path, column = self.folder / name, "y_pred" if name[0] == "p" else "y_true"
        times = [START_S + 3600 * order + late_s for order in values]
        table = pa.table({"id": list(values), "ts": times, column: list(values.values())})
        (pq.write_table if name.endswith("parquet") else pyarrow.csv.write_csv)(table, path)
        os.utime(path, (next(self._clock),) * 2)
        return path

    def run(self):
        with Monitor(state=self.state, **self.settings) as monitor:
            return list(monitor.consume(str(self.folder / "p"), str(self.folder / "l")))

    def forget(self, *names, partly=False, versions=slice(0, 1)):
        return forget_files(self.state, [str(self.folder / name) for name in names], versions, partly=partly)

    def check(self, labels, predicted=PREDICTED):
        with Monitor(state=self.state, **self.settings) as monitor:
            (found,), tally = monitor.query().to_pylist(), monitor.counts
        pairs = [(labels[order], value) for order, value in predicted.items() if order in labels]
        assert (found["n"], found["predictions"]) == (len(pairs), len(predicted))
        assert_r2(found["r2"], exact_r2(pairs))
        for side in ("predictions", "labels"):
            own = [number for name, number in tally.items() if name.startswith(side)]
            assert sum(own) == 2 * tally[f"{side}.read"] and min(own) >= 0


def without(values, orders):
    return {order: value for order, value in values.items() if order not in orders}
