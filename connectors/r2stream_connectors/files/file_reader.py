"""Reading what is new in one file, so that no row counts twice."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from r2stream.errors import log
from r2stream.io import Batch, Prepared, Reader, Replaced, Rows, Spelling
from r2stream_connectors.files.bundles import Bundle, Member
from r2stream_connectors.files.delimited import DOUBT_S, SETTLE_S, Delimited
from r2stream_connectors.files.detect import read_layout
from r2stream_connectors.files.layouts import NEVER, Block, Blocks, Decode, Layout, NotYet, Part
from r2stream_connectors.files.ledger import MARK, NOTHING, Content, Ledger, Place, Trail, new_hasher
from r2stream_connectors.files.listing import unrotated
from r2stream_connectors.files.matching import Continues, Within, match, table_end, trail_of
from r2stream_connectors.files.opened import HEAD_BYTES, OpenFile, map_after_first, with_partition
from r2stream_connectors.files.versions import Versions
from r2stream_connectors.files.volumes import Found, Signature
from r2stream_connectors.files.witnesses import samples_between, with_sample_of

# A buffered writer can pause mid-line for long, but only at a multiple of this.
_WRITE_BUFFER_BYTES = 4096
# Times on disk are coarse, so a file this fresh may change again without showing it.
_TICK_NS = 50_000_000
_MAX_CURSORS = 4096


class Counted(NamedTuple):
    path: str
    prepared: list[Prepared]
    line: int
    done: float
    replaced: Replaced | None = None


class Attempt(NamedTuple):
    """What the source knows about this attempt at a file."""

    # How long the file has kept the run waiting.
    waited_s: float
    # Reads the files that rotation may have moved the file's rows to.
    read_rotated: Callable[[], Iterator[Counted]]
    # Set for such a file, which the user did not name: it must go on from something that was counted.
    must_continue: bool
    # What is known of the file's spelling from elsewhere.
    settled: Mapping[str, str]


class _Cursor:
    """Where a file of records has been read to."""

    def __init__(
        self, file: OpenFile, layout: Layout, trail: Trail, number: int | None, base: Content
    ) -> None:
        """Without a `number`, its first rows start a new content from `base`."""
        self.layout, self.trail, self.number, self.content = layout, trail, number, base
        self.signature, self.head = file.found.signature, file.bytes_at(0, HEAD_BYTES)

    def is_at_the_end(self, ledger: Ledger) -> bool:
        """False once another copy has been read further."""
        return self.number is not None and ledger.contents[self.number].end == self.trail.end

    def has_only_grown(self, file: OpenFile) -> bool:
        """A quick check, for a file that this run has already hashed."""
        then, now, tail = self.signature, file.found.signature, self.trail.tail
        is_same_file = file.is_plain and then.inode == now.inode
        if not (is_same_file and (then.size < now.size or then[:3] == now[:3])):
            return False
        has_head = file.bytes_at(0, len(self.head)) == self.head
        return has_head and file.bytes_at(self.trail.end.length - len(tail), len(tail)) == tail


def _is_all_of(file: OpenFile, content: Content) -> bool:
    return table_end(file)[:2] == content.end[:2]


def _as_read(signature: Signature) -> Signature:
    is_fresh = time.time_ns() - signature.changed_ns in range(_TICK_NS)
    return signature._replace(changed_ns=0) if is_fresh else signature


class FileReader:
    def __init__(self, reader: Reader, ledger: Ledger, *, is_continuous: bool) -> None:
        self._reader, self._ledger, self._is_continuous = reader, ledger, is_continuous
        self._versions = Versions(reader, ledger, is_continuous=is_continuous)
        self._cursors: dict[str, _Cursor] = {}

    def is_following(self, path: str) -> bool:
        return path in self._cursors

    def unread_bytes(self, found: Found) -> int:
        cursor = self._cursors.get(found.path)
        grown = found.signature.size - (cursor.signature.size if cursor else 0)
        return grown if grown >= 0 else found.signature.size

    def read(self, file: OpenFile, attempt: Attempt) -> Iterator[Counted]:
        """The ledger has each part by the time it is yielded."""
        cursor = self._cursors.pop(file.found.path, None)
        if file.is_table:
            yield from self._read_table(file, attempt)
        elif cursor and cursor.is_at_the_end(self._ledger) and cursor.has_only_grown(file):
            yield from self._read_on(file, cursor, attempt)
        else:
            yield from self._read_anew(file, attempt)
        if replaced := self._versions.replaced(file.found):
            yield Counted(file.found.path, [], 2**62, 1.0, replaced)
        self._ledger.update_place(file.found.path, signature=_as_read(file.found.signature))

    def member(self, file: OpenFile) -> Member | None:
        """For a bundle, if it is whole and is like nothing that was counted."""
        found, ledger = file.found, self._ledger
        ledger.recall(found.path)
        if found.path in ledger.places:
            return None
        if file.is_table:
            end, parts = table_end(file), list(islice(file.table_parts(self._reader.wanted, Spelling()), 2))
            marks, decodes = MARK.pack(end.length, end.digest), [part.decode for part in parts]
            end = end._replace(lines=parts[-1].line if parts else 0)
            content = Content(end, marks, is_finished=True, written_ns=found.signature.modified_ns)
        elif layout := self.layout(file):
            trail, decodes = Trail(new_hasher(found.origin)), []
            for block in islice(blocks := self._blocks(file, layout, trail), 3):
                trail.add(block, layout)
                decodes += [block.decode] if block.decode else []
            content = NOTHING if blocks.rest else trail.extend(NOTHING, found, layout)
        else:
            return None
        if not content.marks or ledger.like(content.marks) or next(content.digests()) in ledger.rewrites:
            return None
        batches = [batch for decode in decodes for batch in self._batches(found, decode)]
        return Member(found, batches[0], content) if len(batches) == 1 else None

    def note_bundle(self, bundle: Bundle) -> None:
        samples = samples_between(bundle.prepared.rows, bundle.edges)
        for (found, _, content), witnesses in zip(bundle.members, samples, strict=True):
            assert content
            number = self._ledger.set_content(
                None, replace(content, witnesses=witnesses, settled=bundle.settled)
            )
            self._ledger.set_place(found.path, Place(_as_read(found.signature), number, content.end.length))

    def _batches(self, found: Found, decode: Decode | None) -> list[Batch]:
        return with_partition(decode, found.origin, self._reader.wanted) if decode else []

    def _prepared[T: (Block, Part)](
        self, found: Found, parts: Iterable[T], content: Content, source: int
    ) -> Iterator[tuple[T, list[Prepared]]]:
        def prepare(part: T) -> tuple[T, list[Prepared]]:
            batches = self._batches(found, part.decode)
            for batch in batches:
                batch.source, batch.is_new_version = source, content.replaces is not None
            return part, list(map(self._reader.prepare, batches))

        return map_after_first(prepare, parts)

    def _written_by(self, found: Found, content: Content) -> tuple[Content, int]:
        return content.written_by(found.path) if self._reader.keeps_rows else (content, 0)

    def rows[T: (Block, Part)](self, found: Found, parts: Iterable[T]) -> Iterator[Rows]:
        return (self._reader.rows(batch) for part in parts for batch in self._batches(found, part.decode))

    def _read_table(self, file: OpenFile, attempt: Attempt) -> Iterator[Counted]:
        found, ledger, end = file.found, self._ledger, table_end(file)
        wanted = self._reader.wanted
        marks = MARK.pack(end.length, end.digest)
        same = [each for each in ledger.like(marks) if ledger.contents[each].marks == marks]
        number = max(same, key=lambda each: ledger.contents[each].written_ns, default=None)
        before, is_put_back = (
            self._versions.held_before(found.path),
            any(self._versions.goes_back_to(found, each) for each in same),
        )
        if before is not None and ledger.contents[before].marks == marks:
            number = before
        elif number is not None and (
            is_put_back
            or self._versions.restates(found, number)
            or self._versions.is_new_version(found, number, 0)
        ):
            number = None
        if before not in (None, number):
            yield from attempt.read_rotated()
        if number is None:
            if attempt.must_continue:
                return
            self._versions.refuse_rewrite(
                found, marks, attempt.waited_s, lambda: self.rows(found, file.parts(wanted)), None
            )
        fresh = Content(
            end, marks, replaces=before, is_put_back=is_put_back, written_ns=found.signature.modified_ns
        )
        content = fresh if number is None else ledger.contents[number]
        is_done = content.is_finished or content.is_forgotten
        content, source = (content, 0) if is_done else self._written_by(found, content)
        spelling = Spelling(settled=dict(content.settled))
        parts = () if is_done else file.table_parts(wanted, spelling, content.end.lines)
        for part, prepared in self._prepared(found, parts, content, source):
            content = replace(self._with_rows(content, prepared, spelling), end=end._replace(lines=part.line))
            number = ledger.set_content(number, content)
            ledger.note_holder(found.path, number, found.signature.modified_ns)
            yield Counted(found.path, prepared, part.line, part.done)
        if number is None:
            self._versions.note_emptied(found, before)
        else:
            ledger.set_content(number, replace(content, is_finished=True))
            ledger.note_holder(found.path, number, found.signature.modified_ns)

    def _with_rows(self, content: Content, prepared: list[Prepared], spelling: Spelling) -> Content:
        witnesses = content.witnesses
        for each in prepared:
            if self._is_continuous and not witnesses:
                self._reader.check_fields(each)
            witnesses = with_sample_of(witnesses, each.rows)
        return replace(content, witnesses=witnesses, settled=dict(spelling.settled))

    def layout(self, file: OpenFile) -> Layout | None:
        origin, path, age_s = file.found.origin, file.found.path, file.found.signature.age_s
        before = self._ledger.content_at(path) or self._ledger.content_at(unrotated(path))
        columns = before.columns if before else None
        may_grow = self._is_continuous and age_s < SETTLE_S
        wanted = self._reader.wanted
        layout, head = read_layout(file.reader(), origin, wanted, may_grow=may_grow, before=columns)
        if layout is None and may_grow and head:
            raise NotYet(SETTLE_S - age_s)
        if layout and before and isinstance(layout, Delimited) and not layout.header_bytes:
            layout.spelling.settled.update(before.settled)
        return layout

    def _blocks(self, file: OpenFile, layout: Layout, trail: Trail) -> Blocks:
        end = trail.end
        return Blocks(file.reader(end.length), layout, line=end.lines if end.length else None)

    def _layout_at(self, file: OpenFile, content: Content, layout: Layout | None = None) -> Layout:
        """Ready for the block after `content`."""
        layout = layout or self.layout(file)
        assert layout
        layout.spelling.settled.update(content.settled)
        for _ in Blocks(file.reader(0, content.end.length), layout) if layout.has_memory else ():
            pass
        return layout

    def _read_anew(self, file: OpenFile, attempt: Attempt) -> Iterator[Counted]:
        found, ledger = file.found, self._ledger
        before, layout = self._versions.held_before(found.path), self.layout(file)
        marks = trail_of(file, layout, ledger.is_told_by).marks if layout else b""

        def find() -> Continues | Within | None:
            newest_first = sorted(ledger.like(marks), key=lambda each: -ledger.contents[each].written_ns)
            likely = [*([] if before is None else [before]), *newest_first]
            return match(file, layout, ledger, likely) if layout and marks and likely else None

        known = find()
        if before is not None and not (isinstance(known, Continues) and known.number == before):
            yield from attempt.read_rotated()
            known = find()
        if not (marks or attempt.must_continue):
            self._versions.note_emptied(found, before)
        if layout is None or (known is None and attempt.must_continue):
            return
        is_put_back = False
        if known and not attempt.must_continue and self._versions.goes_back_to(found, known.number):
            is_put_back, known = _is_all_of(file, ledger.contents[known.number]), None
        if known and ledger.contents[known.number].is_forgotten:
            if attempt.must_continue or _is_all_of(file, ledger.contents[known.number]):
                ledger.note_holder(found.path, known.number, found.signature.modified_ns)
                return
            known = None
        if known and not attempt.must_continue:
            length = known.length if isinstance(known, Within) else known.stop.length
            if self._versions.restates(found, known.number) or self._versions.is_new_version(
                found, known.number, length
            ):
                known = None
        if isinstance(known, Within):
            self._note_copy(found, known, before)
            return
        hasher, number = new_hasher(found.origin), None
        base = replace(NOTHING, settled=dict(attempt.settled), replaces=before, is_put_back=is_put_back)
        if known:
            hasher, base = known.hasher, ledger.contents[known.number]
            number = known.number if known.stop == base.end else None
            base = base.up_to(known.stop, known.tail) if number is None else base.shared_with(found.path)
        trail = Trail(hasher, base)
        trail.tail = known.tail if known else b""

        def unread() -> Iterator[Rows]:
            blocks = self._blocks(file, self._layout_at(file, base), trail)
            yield from self.rows(found, blocks)
            if blocks.rest and layout.patience_s(blocks.rest) < NEVER:
                yield from self.rows(found, blocks.take_rest())

        if marks:
            self._versions.refuse_rewrite(found, marks, attempt.waited_s, unread, number)
        if number is not None:
            ledger.set_content(number, base)
            ledger.note_holder(found.path, number, found.signature.modified_ns)
        if before is not None and isinstance(layout, Delimited) and not layout.header_bytes:
            layout.starts_mid_row = ledger.contents[before].has_half_row
        cursor = _Cursor(file, self._layout_at(file, base, layout), trail, number, base)
        yield from self._read_on(file, cursor, attempt)

    def _note_copy(self, found: Found, known: Within, before: int | None) -> None:
        writer = self._ledger.contents[known.number].writer
        held = self._ledger.places[found.path].held if known.number == before else 0
        if not known.is_proven and known.length < held:
            raise self._versions.rewritten(found, known.number)
        is_news = self._ledger.content_at(found.path) is not self._ledger.contents[known.number]
        if is_news and not known.is_proven and unrotated(found.path) != unrotated(writer):
            log.warning("%s is taken for a copy of the start of %s, which was counted", found.origin, writer)
        self._ledger.update_place(found.path, content=known.number, held=held)

    def _read_on(self, file: OpenFile, cursor: _Cursor, attempt: Attempt) -> Iterator[Counted]:
        found, layout, trail = file.found, cursor.layout, cursor.trail
        if isinstance(layout, Delimited) and trail.end.length and trail.tail[-1:] != bytes([layout.newline]):
            self._finish_line(file, cursor)
        blocks = self._blocks(file, layout, trail)
        yield from self._count(file, cursor, blocks)
        patience_s = layout.patience_s(blocks.rest) if blocks.rest else NEVER
        if patience_s and file.is_plain and found.signature.size % _WRITE_BUFFER_BYTES == 0:
            # Nobody will finish a rotated copy.
            patience_s = max(patience_s, DOUBT_S if unrotated(found.path) == found.path else NEVER)
        # One that looks cut may be half a copy, so the other files go first.
        has_waited = found.signature.age_s >= patience_s and (patience_s < DOUBT_S or attempt.waited_s > 0)
        is_due = not patience_s or (has_waited and found.now() == found.signature)
        if is_due:
            yield from self._count(file, cursor, blocks.take_rest())
        if cursor.number is not None:
            if cursor.content.has_half_row != bool(blocks.rest):
                self._save(found, cursor, replace(cursor.content, has_half_row=bool(blocks.rest)))
            cursor.signature, self._cursors[found.path] = found.signature, cursor
            for path in list(islice(self._cursors, max(len(self._cursors) - _MAX_CURSORS, 0))):
                del self._cursors[path]
        what = layout.describe_rest(blocks.rest)
        if not is_due and patience_s < NEVER:
            raise NotYet(patience_s - found.signature.age_s, what)
        if what and not (self._is_continuous and found.signature.age_s < SETTLE_S):
            log.warning("%s: %s. That is left until the file changes", found.origin, what)

    def _finish_line(self, file: OpenFile, cursor: _Cursor) -> None:
        """The last line was counted before it had a line break. What it has gained since is no row."""
        layout, trail = cursor.layout, cursor.trail
        gained, newline, _ = file.reader(trail.end.length)(1 << 20).partition(bytes([layout.newline]))
        if gained.strip():
            if not newline:
                raise NotYet(NEVER, "its last line is unfinished")
            place = f"{file.found.origin} line {trail.end.lines + 1}"
            log.warning("%s grew after it had been taken for finished, and stays as it was counted", place)
            trail.add(Block(None, np.frombuffer(gained + newline, np.uint8), trail.end.lines + 1), layout)
            self._save(file.found, cursor, cursor.content)

    def _count(self, file: OpenFile, cursor: _Cursor, blocks: Iterable[Block]) -> Iterator[Counted]:
        written, source = self._written_by(file.found, cursor.content)
        for block, prepared in self._prepared(file.found, blocks, written, source):
            self._versions.refuse_old_rows(file.found, cursor.content, prepared)
            content = self._with_rows(
                replace(cursor.content, sources=written.sources), prepared, cursor.layout.spelling
            )
            cursor.trail.add(block, cursor.layout)
            if block.decode:
                self._save(file.found, cursor, content)
                yield Counted(file.found.path, prepared, block.line, file.done)

    def _save(self, found: Found, cursor: _Cursor, content: Content) -> None:
        trail, layout = cursor.trail, cursor.layout
        if cursor.number is not None:  # Another file may have added a stop.
            content = replace(content, stops=self._ledger.contents[cursor.number].stops)
        cursor.content = trail.extend(content, found, layout)
        cursor.number = self._ledger.set_content(cursor.number, cursor.content)
        self._ledger.note_holder(found.path, cursor.number, found.signature.modified_ns)
