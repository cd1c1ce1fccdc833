"""One table: its snapshots, through `deltalake`; its commits, straight from the log; and its files' rows."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from r2stream.errors import InputError
from r2stream.io import BATCH_ROWS, Batch, Ints, Numbered, Spelling, Wanted, batch_of
from r2stream.text.buffers import Mask, to_arrow, true_of, valid_of
from r2stream_connectors.delta.columns import Columns
from r2stream_connectors.delta.intent import inserted_by, is_retention, merge_key
from r2stream_connectors.delta.storage import WHOLE_BYTES, Folder
from r2stream_connectors.files.listing import DELTA_LOG

# Each holds a row group in memory.
_AHEAD = 4
_KNOWN_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
    "variantShredding",
    "variantShredding-preview",
}


class DataFile(NamedTuple):
    place: str
    size: int
    partition: Mapping[str, Any]
    # The version whose deletion vector applies, if it has one.
    masked_at: int | None


class Commit(NamedTuple):
    digest: int
    # By its writer's clock, if it said.
    written_s: float
    # Without the files whose rows only moved, as in a compaction.
    added: list[DataFile]
    removed: list[DataFile]
    # The most rows that it can have inserted, if the writer said.
    inserted: int | None
    only_deletes: bool
    # Its writer named no rows to remove, and did not go back to an earlier version.
    overwrites: bool
    # The columns by which a MERGE matched rows, as far as its log tells.
    key: tuple[str, ...]
    restores: bool
    is_retention: bool


class Step(NamedTuple):
    """Rows to hand over, in turn."""

    file: DataFile
    # Their numbers in the file; None for all.
    chosen: Ints | None = None
    are_changes: bool = False
    are_deleted: bool = False
    # Those before this number have been read.
    start: int = 0


class Slice(NamedTuple):
    """Some rows of a file, and their numbers in it."""

    records: pa.RecordBatch
    numbers: Ints
    # The number of the next row to read, and the file's count of rows.
    end: int
    total: int


class _FileAction(msgspec.Struct, rename="camel"):
    path: str
    data_change: bool = True
    size: int | None = None
    partition_values: dict[str, str | None] | None = None
    deletion_vector: Any = None


class _Action(msgspec.Struct, rename="camel"):
    add: _FileAction | None = None
    remove: _FileAction | None = None
    meta_data: dict[str, Any] | None = None
    protocol: dict[str, Any] | None = None
    commit_info: dict[str, Any] | None = None


class Table:
    def __init__(self, storage: Folder, wanted: Wanted) -> None:
        self.storage, self.name, self._wanted = storage, storage.name, wanted
        self.id, self.version = "", -1
        self._columns: Columns
        self._newest: Any = None
        self._masks: dict[int, dict[str, pa.Array]] = {}

    def _at(self, version: int | None, ask: Any) -> Any:
        from deltalake import DeltaTable

        def request(uri: str, options: dict[str, str]) -> Any:
            is_at_hand = version == self.version
            return ask(self._newest if is_at_hand else DeltaTable(uri, version, options))

        return self.storage.library(request)

    def of_columns(self, names: tuple[str, ...]) -> Table:
        view = copy.copy(self)
        view._wanted = Wanted(names)
        return view

    def _check_features(self, features: Sequence[str] | None) -> None:
        if unknown := sorted(set(features or ()) - _KNOWN_FEATURES):
            raise InputError(f"{self.name} uses the Delta feature {unknown[0]}, which r2stream cannot read")

    def refresh(self) -> None:
        """Learn its newest version. Older rows too are read under that version's names."""

        def ask(table: Any) -> None:
            self._check_features(table.protocol().reader_features)
            self._newest, about = table, table.metadata()
            self._columns = Columns(table.schema().to_json(), about.configuration)
            self.id, self.version, self._masks = str(about.id), table.version(), {}

        self._at(None, ask)

    def files_at(self, version: int) -> list[DataFile]:
        """In the order in which they were written."""
        actions = self._at(version, lambda table: _whole(table.get_add_actions()))
        if not actions.num_rows:
            return []
        columns = {name: actions[name].combine_chunks() for name in actions.column_names}
        vectors, partitions = columns.get("deletion_vector"), columns.get("partition")
        are_masked = [False] * len(actions) if vectors is None else valid_of(vectors).tolist()
        listed = (columns[name].to_pylist() for name in ("modification_time", "path", "size_bytes"))
        each = sorted(zip(*listed, are_masked, range(len(actions)), strict=True))
        return [
            DataFile(
                self.storage.place_of(path),
                size,
                {} if partitions is None else partitions[row],
                version if is_masked else None,
            )
            for _, path, size, is_masked, row in each
        ]

    def log_place(self, version: int) -> str:
        return f"{self.storage.root}/{DELTA_LOG}/{version:020}.json"

    def digest_of(self, version: int) -> int | None:
        text = self.storage.read(self.log_place(version))
        return None if text is None else xxhash.xxh3_64_intdigest(text)

    def commit(self, version: int) -> Commit | None:
        """`deltalake` gives only whole snapshots, which grow with the table and do not tell a compaction."""
        place = self.log_place(version)
        if (text := self.storage.read(place)) is None:
            return None
        try:
            actions = msgspec.json.Decoder(_Action).decode_lines(text)
        except msgspec.DecodeError as error:
            raise InputError(f"{place} is no Delta commit: {error}") from None
        if not actions:
            raise InputError(f"{place} is empty")
        if version > self.version and any(each.meta_data or each.protocol for each in actions):
            self.refresh()
        adds = [each.add for each in actions if each.add and each.add.data_change]
        removes = [each.remove for each in actions if each.remove and each.remove.data_change]
        removed = [self._file(each, version - 1) for each in removes]
        if any(each.size is None or each.partition_values is None for each in removes):
            places = {each.place for each in removed}
            removed = [each for each in self.files_at(version - 1) if each.place in places]
        info = next((each.commit_info for each in actions if each.commit_info), {})
        added = [self._file(each, version) for each in adds]
        only_deletes = not added or info.get("operation") == "DELETE"
        inserted, restores = inserted_by(info), info.get("operation") == "RESTORE"
        overwrites = bool(added) and inserted is None and not restores
        key = merge_key(info, self._columns.names)
        digest, written_s = xxhash.xxh3_64_intdigest(text), (info.get("timestamp") or math.inf) / 1000
        return Commit(
            digest,
            written_s,
            added,
            removed,
            inserted,
            only_deletes,
            overwrites,
            key,
            restores,
            is_retention(info),
        )

    def _file(self, action: _FileAction, version: int) -> DataFile:
        place, masked_at = self.storage.place_of(action.path), version if action.deletion_vector else None
        return DataFile(place, action.size or 0, action.partition_values or {}, masked_at)

    def _live_rows(self, file: DataFile, total: int) -> Mask:
        live = np.ones(total, np.bool_)
        if (version := file.masked_at) is not None:
            if version not in self._masks:
                found = self._at(version, lambda table: _whole(table.deletion_vectors()))
                each = zip(found["filepath"].to_pylist(), found["selection_vector"], strict=True)
                self._masks = {at: masks for at, masks in self._masks.items() if abs(at - version) == 1}
                self._masks[version] = {_last_names(unquote(uri)): mask.values for uri, mask in each}
            mask = true_of(self._masks[version][_last_names(file.place)])
            live[: len(mask)] = mask
        return live

    @contextmanager
    def reading(self, steps: Sequence[Step]) -> Iterator[Iterator[tuple[int, Slice]]]:
        """Their rows, each slice with its step's index. Large files are begun ahead of their turn."""
        due = [(index, step) for index, step in enumerate(steps) if step.chosen is None or len(step.chosen)]
        # Small files and deletion vectors pass through caches that only one thread may use.
        large = (step for _, step in due if step.file.size > WHOLE_BYTES and step.file.masked_at is None)
        begun: dict[int, Future[Iterator[Slice]]] = {}

        def begin(step: Step) -> Iterator[Slice]:
            slices = self._slices(step)
            return chain(list(islice(slices, 1)), slices)

        def in_turn() -> Iterator[tuple[int, Slice]]:
            for index, step in due:
                begun.update(
                    (id(each), pool.submit(begin, each)) for each in islice(large, _AHEAD - len(begun))
                )
                for rows in begun.pop(id(step)).result() if id(step) in begun else self._slices(step):
                    yield index, rows

        files = [(step.file.place, step.file.size) for _, step in due]
        with self.storage.reading(files), ThreadPoolExecutor(_AHEAD, "r2stream-delta") as pool:
            yield in_turn()

    def _slices(self, step: Step) -> Iterator[Slice]:
        """Without the rows that a deletion vector hides."""
        import pyarrow.parquet as pq

        file, chosen, start = step.file, step.chosen, step.start
        parse = partial(self.storage.parse, file.place, file.size)
        with closing(self.storage.open(file.place, file.size)) as raw:
            opened = partial(pq.ParquetFile, raw, pre_buffer=True, coerce_int96_timestamp_unit="us")
            whole = parse(opened)
            total, stored = whole.metadata.num_rows, set(whole.schema_arrow.names)
            names = [name for name in self._columns.picked(self._wanted).values() if name in stored]
            repetitive = stored & self._columns.repetitive(self._wanted)
            parquet = opened(metadata=whole.metadata, read_dictionary=repetitive)
            keep = self._live_rows(file, total)
            if chosen is not None:
                keep &= np.bincount(chosen, minlength=total) > 0
            keep[:start], end = False, 0
            for group in range(parquet.num_row_groups):
                count = parquet.metadata.row_group(group).num_rows
                if not keep[end : end + count].any():
                    end += count
                    continue
                for records in parse(partial(parquet.read_row_group, group, names)).to_batches(BATCH_ROWS):
                    first, end = end, end + len(records)
                    rows = keep[first:end].nonzero()[0]
                    records = self._columns.records(records, file.partition, self._wanted)
                    if len(rows):
                        kept = records if len(rows) == len(records) else records.take(to_arrow(rows))
                        yield Slice(kept, rows + first, end, total)

    def batch(self, file: DataFile, rows: Slice, spelling: Spelling) -> Batch:
        batch = batch_of(rows.records, self._wanted, self.name, 0, spelling, self._columns.names)
        name = file.place.replace(self.storage.root, self.name.rstrip("/"), 1)
        batch.place = Numbered([f"{name} row "], lambda records: (0, rows.numbers[records] + 1))
        return batch


def _whole(stream: Any) -> pa.Table:
    """`pa.table` would import pandas."""
    return pa.RecordBatchReader.from_stream(stream).read_all()


def _last_names(place: str) -> str:
    """A file's name and its partition's, which are the same however the table's own address is spelt."""
    *folders, name = place.split("/")
    return "/".join([*(each for each in folders if "=" in each), name])
