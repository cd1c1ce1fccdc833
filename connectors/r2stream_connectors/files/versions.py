"""What a file is to the one that had its path before: a correction, a rewrite that is refused, or a stranger."""

from collections.abc import Callable, Iterator
from itertools import chain, islice

from r2stream.errors import InputError, log
from r2stream.io import Prepared, Reader, Replaced, Rows
from r2stream_connectors.files.delimited import SETTLE_S
from r2stream_connectors.files.layouts import NotYet
from r2stream_connectors.files.ledger import MARK, Content, Ledger
from r2stream_connectors.files.listing import unrotated
from r2stream_connectors.files.volumes import Found
from r2stream_connectors.files.witnesses import opens_alike, shares_rows

_Unread = Callable[[], Iterator[Rows]]

# A file that takes another's name is judged once it has been still this long, or has kept us waiting for SETTLE_S.
_REPLACED_S = 0.5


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


class Versions:
    def __init__(self, reader: Reader, ledger: Ledger, *, is_continuous: bool) -> None:
        self._reader, self._ledger, self._is_continuous = reader, ledger, is_continuous

    def _is_correctable(self, number: int | None) -> bool:
        """Whether a new version of it may be read, after which the join takes the old one back."""
        if number is None or not self._reader.takes_corrections:
            return False
        return self._ledger.contents[number].can_be_taken_back

    def replaced(self, found: Found) -> Replaced | None:
        ledger = self._ledger
        new = ledger.content_at(found.path)
        if new is None or new.is_forgotten or (number := ledger.version_before(new)) is None:
            return None
        old = ledger.sources_only_in(number, found) if ledger.contents[number].can_be_taken_back else ()
        own = tuple(source for source, _ in new.sources)
        return Replaced(found.origin, old, own, new.is_put_back) if old and own else None

    def rewritten(self, found: Found, number: int) -> Rewritten:
        return Rewritten(found.origin, may_forget=self._ledger.contents[number].can_be_taken_back)

    def _is_rival(self, number: int) -> bool:
        """Whether its rows would count twice, if a new file had them."""
        return not (self._ledger.contents[number].is_forgotten or self._is_correctable(number))

    def held_before(self, path: str) -> int | None:
        place = self._ledger.places.get(path)
        return place.content if place and place.held else None

    def restates(self, found: Found, number: int) -> bool:
        """Labels with no time that were written again, after others, are no mere copy: they undo the others."""
        ledger, place = self._ledger, self._ledger.places.get(found.path)
        if not self._reader.last_row_wins or (place and place.content == number):
            return False
        is_later = (
            0 < ledger.contents[number].written_ns < ledger.last_written_ns <= found.signature.modified_ns
        )
        return is_later and unrotated(found.path) == found.path

    def goes_back_to(self, found: Found, number: int) -> bool:
        """In a join: the file starts as a version of its own that another has replaced."""
        before, contents = self.held_before(found.path), self._ledger.contents
        if before is None or before == number or unrotated(found.path) != found.path:
            return False
        is_own = any(writer == found.path for _, writer in contents[number].sources)
        return is_own and contents[before].can_be_taken_back

    def is_new_version(self, found: Found, number: int, length: int) -> bool:
        """Of labels: the file has so much of this content, where it used to hold more of it, or another."""
        before = self.held_before(found.path)
        if before is None or not self._is_correctable(before) or unrotated(found.path) != found.path:
            return False
        if number == before:
            return length < self._ledger.places[found.path].held
        # A log whose old rows were rotated away, and whose new rows were first met in a copy, is only going on.
        return self._ledger.paths_of(before) == [found.path]

    def refuse_rewrite(
        self, found: Found, marks: bytes, waited_s: float, rows: _Unread, own: int | None
    ) -> None:
        """`rows` are about to be counted, as more of the content `own` or as a new one."""
        first = MARK.unpack_from(marks)[1]
        rivals = {self.held_before(found.path), self._ledger.rewrites.get(first) if own is None else None}
        for rival in [each for each in rivals if each is not None and each != own]:
            # Half written, it might not show its old rows yet.
            if self._is_continuous and found.signature.age_s < _REPLACED_S and waited_s < SETTLE_S:
                raise NotYet(0, holds_back=True)
            if self._is_rival(rival) and self._repeats_rows(
                found, self._ledger.contents[rival].witnesses, rows()
            ):
                self._ledger.set_rewrite(first, rival)  # It stays one when it is renamed.
                raise self.rewritten(found, rival)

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

    def refuse_old_rows(self, found: Found, content: Content, prepared: list[Prepared]) -> None:
        if content.replaces is not None and prepared and self._is_rival(content.replaces):
            witnesses = self._ledger.contents[content.replaces].witnesses
            if shares_rows(witnesses, (each.rows for each in prepared), is_one_of_many=True):
                raise self.rewritten(found, content.replaces)

    def note_emptied(self, found: Found, before: int | None) -> None:
        """It may be an export of a quiet week, or a log whose copy went elsewhere, so nothing is taken back."""
        if before is None or not self._is_correctable(before) or self._ledger.contents[before].is_forgotten:
            return
        if self._ledger.sources_only_in(before, found):
            if self._is_continuous and found.signature.age_s < SETTLE_S:
                raise NotYet(SETTLE_S - found.signature.age_s)
            advice = "If they were wrong, use `r2stream forget`"
            log.warning("%s has no rows now. The labels that it had still count. %s", found.origin, advice)
