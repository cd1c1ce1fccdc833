"""Reading what is new in one file, so that no row counts twice."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from r2stream.errors import InputError, log
from r2stream.io import Batch, Prepared, Reader, Replaced, Rows, Spelling
from r2stream_connectors.files.delimited import DOUBT_S, SETTLE_S, Delimited
from r2stream_connectors.files.detect import read_layout
from r2stream_connectors.files.layouts import NEVER, Block, Blocks, Decode, Layout, Part
from r2stream_connectors.files.ledger import MARK, NOTHING, Content, Ledger, Trail, new_hasher
from r2stream_connectors.files.listing import Found, unrotated
from r2stream_connectors.files.matching import Continues, Within, match, table_end, trail_of
from r2stream_connectors.files.opened import HEAD_BYTES, OpenFile, map_after_first, with_partition
from r2stream_connectors.files.witnesses import opens_alike, shares_rows, with_sample_of

_Unread = Callable[[], Iterator[Rows]]

# A file that takes another's name is judged once it has been still this long, or has kept us waiting for SETTLE_S.
_REPLACED_S = 0.5
# A buffered writer can pause mid-line for long, but only at a multiple of this.
_WRITE_BUFFER_BYTES = 4096
# Times on disk are coarse, so a file this fresh may change again without showing it.
_TICK_NS = 50_000_000
_MAX_CURSORS = 4096


class NotYet(Exception):
    """It takes time to tell what the rest of the file is."""

    def __init__(self, seconds: float, what: str | None = None, *, holds_back: bool = False) -> None:
        self.seconds, self.what, self.holds_back = seconds, what, holds_back


class Rewritten(InputError):
    def __init__(self, origin: str, *, may_forget: bool = False) -> None:
        advice = (
            ". If it corrects them, stop the run and take them back with `r2stream forget STATE FILE`. "
            "If it is an export that has moved on, give each one a name of its own: rows that repeat count once"
            if may_forget
            else ", and they cannot be taken back. "
            "Put only the new rows in a file of another name, or start a new state file"
        )
        super().__init__(f"{origin} was rewritten after its rows were counted{advice}")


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


class FileReader:
    def __init__(self, reader: Reader, ledger: Ledger, *, is_continuous: bool) -> None:
        self._reader, self._ledger, self._is_continuous = reader, ledger, is_continuous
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
        if replaced := self._replaced(file.found):
            yield Counted(file.found.path, [], 2**62, 1.0, replaced)
        signature = file.found.signature
        if time.time_ns() - signature.changed_ns in range(_TICK_NS):
            signature = signature._replace(changed_ns=0)
        self._ledger.update_place(file.found.path, signature=signature)

    def _is_correctable(self, number: int | None) -> bool:
        """Whether a new version of it may be read, after which the join takes the old one back."""
        if number is None or not self._reader.takes_corrections:
            return False
        return self._ledger.contents[number].can_be_taken_back

    def _replaced(self, found: Found) -> Replaced | None:
        ledger = self._ledger
        new = ledger.content_at(found.path)
        if new is None or new.is_forgotten or (number := ledger.version_before(new)) is None:
            return None
        old = ledger.sources_only_in(number, found.path) if ledger.contents[number].can_be_taken_back else ()
        own = tuple(source for source, _ in new.sources)
        return Replaced(found.origin, old, own, new.is_put_back) if old and own else None

    def _rewritten(self, found: Found, number: int) -> Rewritten:
        return Rewritten(found.origin, may_forget=self._ledger.contents[number].can_be_taken_back)

    def _is_rival(self, number: int) -> bool:
        """Whether its rows would count twice, if a new file had them."""
        return not (self._ledger.contents[number].is_forgotten or self._is_correctable(number))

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

    def _held_before(self, path: str) -> int | None:
        place = self._ledger.places.get(path)
        return place.content if place and place.held else None

    def _restates(self, found: Found, number: int) -> bool:
        """Labels with no time that were written again, after others, are no mere copy: they undo the others."""
        ledger, place = self._ledger, self._ledger.places.get(found.path)
        if not self._reader.last_row_wins or (place and place.content == number):
            return False
        is_later = (
            0 < ledger.contents[number].written_ns < ledger.last_written_ns <= found.signature.modified_ns
        )
        return is_later and unrotated(found.path) == found.path

    def _goes_back_to(self, found: Found, number: int) -> bool:
        """In a join: the file starts as a version of its own that another has replaced."""
        before, contents = self._held_before(found.path), self._ledger.contents
        if before is None or before == number or unrotated(found.path) != found.path:
            return False
        is_own = any(writer == found.path for _, writer in contents[number].sources)
        return is_own and contents[before].can_be_taken_back

    def _is_new_version(self, found: Found, number: int, length: int) -> bool:
        """Of labels: the file has so much of this content, where it used to hold more of it, or another."""
        before = self._held_before(found.path)
        if before is None or not self._is_correctable(before) or unrotated(found.path) != found.path:
            return False
        if number == before:
            return length < self._ledger.places[found.path].held
        # A log whose old rows were rotated away, and whose new rows were first met in a copy, is only going on.
        return self._ledger.paths_of(before) == [found.path]

    def _refuse_rewrite(
        self, found: Found, marks: bytes, attempt: Attempt, rows: _Unread, own: int | None
    ) -> None:
        """`rows` are about to be counted, as more of the content `own` or as a new one."""
        first = MARK.unpack_from(marks)[1]
        rivals = {self._held_before(found.path), self._ledger.rewrites.get(first) if own is None else None}
        for rival in [each for each in rivals if each is not None and each != own]:
            # Half written, it might not show its old rows yet.
            if self._is_continuous and found.signature.age_s < _REPLACED_S and attempt.waited_s < SETTLE_S:
                raise NotYet(0, holds_back=True)
            if self._is_rival(rival) and self._repeats_rows(
                found, self._ledger.contents[rival].witnesses, rows()
            ):
                self._ledger.set_rewrite(first, rival)  # It stays one when it is renamed.
                raise self._rewritten(found, rival)

    def _repeats_rows(self, found: Found, witnesses: bytes, batches: Iterator[Rows]) -> bool:
        """Or has them with new predictions, or new true values. With segments, those may be another model's."""
        first = list(islice(batches, 1))
        is_alike = bool(first) and opens_alike(witnesses, first[0])
        if shares_rows(witnesses, chain(first, batches)) or (is_alike and not self._reader.wanted.repetitive):
            return True
        if is_alike:
            log.warning(
                "%s has the times of the file that it replaced, and its true values or predictions. It may be of other "
                "segments, so both count. If it corrects that file, start a new state file",
                found.origin,
            )
        return False

    def _refuse_old_rows(self, found: Found, content: Content, prepared: list[Prepared]) -> None:
        if content.replaces is not None and prepared and self._is_rival(content.replaces):
            witnesses = self._ledger.contents[content.replaces].witnesses
            if shares_rows(witnesses, (each.rows for each in prepared), is_one_of_many=True):
                raise self._rewritten(found, content.replaces)

    def _read_table(self, file: OpenFile, attempt: Attempt) -> Iterator[Counted]:
        found, ledger, end = file.found, self._ledger, table_end(file)
        wanted = self._reader.wanted
        marks = MARK.pack(end.length, end.digest)
        same = [each for each in ledger.like(marks) if ledger.contents[each].marks == marks]
        number = max(same, key=lambda each: ledger.contents[each].written_ns, default=None)
        before, is_put_back = (
            self._held_before(found.path),
            any(self._goes_back_to(found, each) for each in same),
        )
        if before is not None and ledger.contents[before].marks == marks:
            number = before
        elif number is not None and (
            is_put_back or self._restates(found, number) or self._is_new_version(found, number, 0)
        ):
            number = None
        if before not in (None, number):
            yield from attempt.read_rotated()
        if number is None:
            if attempt.must_continue:
                return
            self._refuse_rewrite(found, marks, attempt, lambda: self.rows(found, file.parts(wanted)), None)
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
            self._note_emptied(found, before)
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
        before, layout = self._held_before(found.path), self.layout(file)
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
            self._note_emptied(found, before)
        if layout is None or (known is None and attempt.must_continue):
            return
        is_put_back = False
        if known and not attempt.must_continue and self._goes_back_to(found, known.number):
            is_put_back, known = _is_all_of(file, ledger.contents[known.number]), None
        if known and ledger.contents[known.number].is_forgotten:
            if attempt.must_continue or _is_all_of(file, ledger.contents[known.number]):
                ledger.note_holder(found.path, known.number, found.signature.modified_ns)
                return
            known = None
        if known and not attempt.must_continue:
            length = known.length if isinstance(known, Within) else known.stop.length
            if self._restates(found, known.number) or self._is_new_version(found, known.number, length):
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

        def unread() -> Iterator[Rows]:
            blocks = self._blocks(file, self._layout_at(file, base), trail)
            yield from self.rows(found, blocks)
            if blocks.rest and layout.patience_s(blocks.rest) < NEVER:
                yield from self.rows(found, blocks.take_rest())

        if marks:
            self._refuse_rewrite(found, marks, attempt, unread, number)
        if number is not None:
            ledger.set_content(number, base)
            ledger.note_holder(found.path, number, found.signature.modified_ns)
        if before is not None and isinstance(layout, Delimited) and not layout.header_bytes:
            layout.starts_mid_row = ledger.contents[before].has_half_row
        cursor = _Cursor(file, self._layout_at(file, base, layout), trail, number, base)
        yield from self._read_on(file, cursor, attempt)

    def _note_emptied(self, found: Found, before: int | None) -> None:
        """It may be an export of a quiet week, or a log whose copy went elsewhere, so nothing is taken back."""
        if before is None or not self._is_correctable(before) or self._ledger.contents[before].is_forgotten:
            return
        if self._ledger.sources_only_in(before, found.path):
            if self._is_continuous and found.signature.age_s < SETTLE_S:
                raise NotYet(SETTLE_S - found.signature.age_s)
            advice = "If they were wrong, use `r2stream forget`"
            log.warning("%s has no rows now. The labels that it had still count. %s", found.origin, advice)

    def _note_copy(self, found: Found, known: Within, before: int | None) -> None:
        writer = self._ledger.contents[known.number].writer
        held = self._ledger.places[found.path].held if known.number == before else 0
        if not known.is_proven and known.length < held:
            raise self._rewritten(found, known.number)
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
            self._refuse_old_rows(file.found, cursor.content, prepared)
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
