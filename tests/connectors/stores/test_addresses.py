"""What needs no server: addresses, secrets in errors, and which folders a poll lists. No client is started."""

from collections import Counter
from types import SimpleNamespace

import pytest

from r2stream import InputError
from r2stream_connectors.files.volumes import Unavailable
from r2stream_connectors.stores.clients import azure_place, checked_url, without_secrets
from r2stream_connectors.stores.listing import ObjectListing
from r2stream_connectors.stores.store import Entry
from r2stream_connectors.stores.volume import Objects
from r2stream_connectors.stores.walk import PAGE_OBJECTS, Walk


@pytest.mark.parametrize(
    "url",
    [
        "s3://AKIA:hunter2@bucket/logs",
        "s3://AKIA:hun/ter2@bucket/logs",
        "s3://hunter2@bucket/logs",
        "abfs://box@me.dfs.core.windows.net/logs?sv=1&sig=hunter2",
    ],
)
def test_an_address_with_a_secret_is_refused_and_not_repeated(url):
    with pytest.raises(InputError, match="Put credentials in the environment") as refusal:
        checked_url(url)
    assert "hun" not in str(refusal.value)


def test_a_key_with_a_double_slash_is_a_fault_and_a_folders_mark_is_not(caplog):
    """AWS keeps such keys, and SeaweedFS does not."""
    entries = [Entry(f"s3://b/a/{key}", 9, 0) for key in ("x.csv", "c//y.csv", "c//z.csv", "c_$folder$")]
    store = SimpleNamespace(entry=lambda _: None, entries=lambda *_, **__: entries)
    faults = {}
    assert list(ObjectListing(["s3://b/a"], (), Objects(store)).files(faults.__setitem__)) == [
        "s3://b/a/x.csv"
    ]
    assert list(faults) == ["s3://b/a/c//"] and not caplog.text


def test_addresses(monkeypatch):
    assert checked_url("S3://bucket/day=?/") == "s3://bucket/day=?"
    with pytest.raises(InputError, match="not of the form gs://BUCKET/PATH"):
        checked_url("gs:///logs")
    assert azure_place("box@me.dfs.core.windows.net") == ("box", "me")
    for name in ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(InputError, match="names no storage account"):
        azure_place("box")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "ours")
    assert azure_place("box") == ("box", "ours")


def test_an_error_loses_its_secrets(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "from-the-environment")
    answer = (
        "<?xml?><Error><Code>SignatureDoesNotMatch</Code><CanonicalRequest>token:hunter2</CanonicalRequest>"
    )
    error = OSError(f"GET https://me:hunter2@host/a?sig=hunter2 with from-the-environment:\n403 {answer}")
    assert without_secrets(error) == "GET https://host/a with $AWS_SESSION_TOKEN: 403 SignatureDoesNotMatch"


class _Tree:
    """Hourly folders, which count the pages that are listed of them."""

    def __init__(self, days):
        self.folders, self.pages, self.fails_at = {}, 0, None
        for hour in range(24 * days):
            self.add(hour, 60)

    def add(self, hour, count=1, written_s=None):
        url = f"s3://b/logs/{hour // 720}/{hour // 24}/{hour % 24}"
        own = self.folders.setdefault(url, [])
        own += [Entry(f"{url}/{len(own) + n}.csv", 1, written_s or 3600 * hour + n) for n in range(count)]
        return own[-1]

    def entries(self, url, *, is_deep):
        if self.pages == self.fails_at:
            self.fails_at = None
            raise Unavailable
        below = [name for name in self.folders if f"{name}/".startswith(f"{url}/")]
        if is_deep or url in self.folders:
            found = [entry for name in below for entry in self.folders[name]]
        else:
            found = [
                Entry(each, None, 0)
                for each in {"/".join(name.split("/")[: url.count("/") + 2]) for name in below}
            ]
        self.pages += len(found) // PAGE_OBJECTS + 1
        return found


@pytest.mark.parametrize("days", [10, pytest.param(100, marks=pytest.mark.slow)])
def test_a_poll_costs_the_same_at_any_age_and_a_sweep_finds_a_late_object(days):
    tree = _Tree(days)
    walk = Walk(tree, "s3://b/logs")
    assert len(walk.poll(0)) == 1440 * days and walk.floor_us is None
    late = [tree.add(hour, written_s=86_400 * days) for hour in range(5, 24 * days, 50)]
    seen, polls = Counter(), 0
    while walk.floor_us in (None, 1):  # It stays where the sweep began, until the one after it is done.
        polls, tree.pages = polls + 1, 0
        tree.fails_at = 5 if polls % 3 == 0 else None
        fresh = tree.add(24 * days + polls)
        try:
            seen.update(walk.poll(polls))
        except Unavailable:
            continue
        assert seen[fresh] and tree.pages <= (16 if polls > 3 else 30 + days)
    assert all(seen[each] for each in late) and polls <= 3 * days
