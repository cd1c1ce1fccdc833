"""Alerts on their way out, to servers on loopback."""

import email
import email.policy
import io
import json
import logging
import shutil
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from aiosmtpd.controller import Controller
from apprise.plugins import pagerduty, slack

from r2stream import InputError
from r2stream.alerts import couriers
from tests.support.broker import free_port
from tests.support.command import eventually
from tests.support.needs import need

SECRET = "S3CRET"
LINK = "https://r2.example/?select=a_b&at=(1)"
MARKUP = "<!channel> <at>boss</at> [pay](http://x.example) *b* @everyone\r\nBcc: x@x.example"


def event(state="firing", name="Lisbon", **more):
    title = f"r2<0.8 for {name}"
    own = {"state": state, "rule": "r2<0.8", "segment": {"city": name}, "time": "2026-03-02T08:00:00Z"}
    return own | {"title": title, "detail": "low", "text": f"{state.upper()} {title}: low"} | more


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        status, *location = self.server.answer(self.path, body) or (200,)
        self.server.logins.append(self.headers["Authorization"])
        if status == 200:
            self.server.taken.append(body)
        self.send_response(status)
        for each in location:
            self.send_header("Location", each)
        self.end_headers()
        self.wfile.write(b"ok")

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def stack(monkeypatch, caplog):
    """Nothing can leave this machine, and no secret may reach any log."""
    resolve = socket.getaddrinfo

    def only_loopback(host, *more, **options):
        assert host in ("127.0.0.1", "localhost")
        return resolve(host, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setattr(couriers, "_FIRST_PAUSE_S", 0.01)
    monkeypatch.setattr(couriers, "_MAX_PAUSE_S", 0.02)
    monkeypatch.setenv("no_proxy", "*")
    caplog.set_level(logging.DEBUG)
    # As a program's own logging is set up. caplog also listens to loggers that pass nothing on.
    logging.root.addHandler(handler := logging.StreamHandler(logged := io.StringIO()))
    with ExitStack() as stack:
        yield stack
    logging.root.removeHandler(handler)
    assert SECRET not in logged.getvalue()


@pytest.fixture
def server(stack):
    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
    server.taken, server.logins = [], []
    server.answer = lambda path, body: None
    server.host = f"127.0.0.1:{server.server_port}"
    server.url = f"http://{server.host}/{SECRET}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    stack.callback(server.shutdown)
    return server


@pytest.fixture
def certificate(server, tmp_path):
    """Turns `server` to TLS."""
    path, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    words = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [need(shutil.which("openssl"), "openssl"), *words.split(), "-out", path, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path, key)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    return str(path)


@pytest.fixture
def send(stack):
    def send(url, *events):
        courier = stack.enter_context(couriers.open_courier(url, {}))
        stack.callback(courier.close)
        courier.take(list(events))
        return courier

    return send


def delivered(courier):
    eventually(lambda: not courier.unsent and not courier.trouble, 10)
    assert SECRET not in courier.label + courier.name


def in_trouble(courier):
    why = eventually(lambda: courier.trouble, 10)
    assert SECRET not in why
    return why


def alerts(server):
    return [body["alert"] for body in server.taken]


@pytest.mark.parametrize("status", [301, 307, 308])
def test_a_webhook_that_has_moved_gets_the_whole_alert(server, send, status):
    server.answer = lambda path, _: None if path == "/new" else (status, "/new")
    courier = send(server.url, event(url=LINK))
    delivered(courier)
    assert alerts(server) == [event(url=LINK)]
    assert server.taken[0]["text"] == "FIRING r2&lt;0.8 for Lisbon: low\n" + LINK.replace("&", "&amp;")
    assert courier.label == "http://127.0.0.1"


@pytest.mark.parametrize(
    "answer",
    [
        *((status, "/login") for status in (302, 303)),
        (307, "http://localhost:{}/login"),
        (308, f"/{SECRET}"),
        *((status,) for status in (304, 400, 401, 403, 404, 410, 429, 500)),
    ],
)
def test_an_alert_that_is_not_taken_is_kept_and_shown(server, send, answer):
    answer = (answer[0], *(each.format(server.server_port) for each in answer[1:]))
    server.answer = lambda path, _: None if path == "/login" else answer
    courier = send(server.url, event())
    assert f"status {answer[0]}" in in_trouble(courier)
    assert (courier.unsent, server.taken) == ([event()], [])
    server.answer = lambda *_: None
    delivered(courier)
    assert alerts(server) == [event()]


def test_a_refused_alert_holds_no_other_up_and_never_follows_its_resolution(server, send, caplog):
    server.answer = lambda _, body: (413,) if "explanation" in body["alert"] else None
    large = event(explanation="long")
    courier = send(server.url, large, event(name="Oslo"))
    eventually(lambda: courier.unsent == [large])
    assert "413" in courier.trouble
    courier.take([event("resolved")])
    delivered(courier)
    assert alerts(server) == [event(name="Oslo"), event("resolved")]
    assert "has since taken newer news of it: FIRING" in caplog.text


def test_a_long_outage_accounts_for_every_alert_and_keeps_those_that_fire(server, send):
    server.answer = lambda *_: (503,)
    courier = send(server.url, event(name="first"))
    in_trouble(courier)
    courier.take([event("resolved", "first"), event(name="early")])
    for number in range(1500):
        courier.take([event(state, str(number % 7)) for state in ("firing", "resolved")])
        assert len(courier.unsent) <= 1000
    courier.take([event(name="0")])
    server.answer = lambda *_: None
    eventually(lambda: not courier.unsent)
    fired = [each for each in alerts(server) if each["state"] == "firing"]
    assert sum(each.get("count", 1) for each in fired) == 1503
    last = {each["title"]: each["state"] for each in alerts(server)}
    assert {title for title in last if last[title] == "firing"} == {"r2<0.8 for early", "r2<0.8 for 0"}


def test_closing_tries_once_more_and_says_what_is_left(server, send, monkeypatch, caplog):
    monkeypatch.setattr(couriers, "_FIRST_PAUSE_S", 60)
    monkeypatch.setattr(couriers, "_MAX_PAUSE_S", 60)
    server.answer = lambda *_: (503,)
    back, gone = send(server.url, event()), send(f"http://127.0.0.1:{free_port()}/{SECRET}", event())
    in_trouble(back)
    assert in_trouble(gone) == "Connection refused"
    server.answer = lambda *_: None
    back.close()
    gone.close()
    assert alerts(server) == [event()]
    assert caplog.text.count("1 alerts have not reached http://127.0.0.1") == 1


def test_a_webhook_trusts_the_systems_authorities_and_sends_no_login(
    server, certificate, send, monkeypatch, tmp_path
):
    (tmp_path / "netrc").write_text("default login me password mine")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    courier = send(f"https://{server.host}/{SECRET}", event())
    assert "certificate verify failed" in in_trouble(courier)
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    delivered(courier)
    assert server.logins == [None]


def test_slack_gets_text_as_text_and_a_redirect_is_no_delivery(server, send, monkeypatch):
    monkeypatch.setattr(slack.NotifySlack, "webhook_url", f"http://{server.host}")
    monkeypatch.setattr(slack.NotifySlack, "request_rate_per_sec", 0)
    server.answer = lambda path, _: None if path == "/login" else (302, "/login")
    courier = send(f"slack://{SECRET}/{SECRET}/{SECRET}", event(name=MARKUP, url=LINK))
    assert "status 302" in in_trouble(courier)
    server.answer = lambda *_: None
    delivered(courier)
    (body,) = server.taken
    text = body["attachments"][0]["text"]
    assert (body["mrkdwn"], courier.label) == (False, "slack://")
    assert "&lt;!channel&gt;" in text and "<" not in text and "@everyone" not in text
    assert text.endswith(LINK.replace("&", "&amp;"))


@pytest.mark.parametrize("link", [LINK, None])
def test_teams_gets_no_markup_but_our_link(server, certificate, send, monkeypatch, link):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", certificate)
    delivered(send(f"workflows://{server.host}/{SECRET}/{SECRET}", event(name=MARKUP, url=link)))
    card = server.taken[0]["attachments"][0]["content"]
    (block,) = card["body"]
    assert "entities" not in card["msteams"]
    assert r"\[pay\]" in block["text"] and r"\*b\*" in block["text"]
    assert block["text"].endswith("](https://r2.example/?select=a_b&at=%281%29)" if link else "low")


def test_pagerduty_closes_the_incident_that_the_alert_opened(server, send, monkeypatch):
    monkeypatch.setitem(pagerduty.PAGERDUTY_API_LOOKUP, "us", f"http://{server.host}")
    monkeypatch.setattr(pagerduty.NotifyPagerDuty, "request_rate_per_sec", 0)
    url = f"pagerduty://{SECRET}@{SECRET}"
    others = [event(name="Oslo"), event(monitor="b"), event(title="other"), event(since="earlier")]
    delivered(send(url, event(text="long " * 500, url=LINK), *others))
    delivered(send(url, event("resolved")))
    fired, *_, resolved = server.taken
    assert [body["event_action"] for body in server.taken] == ["trigger"] * 5 + ["resolve"]
    assert fired["dedup_key"] == resolved["dedup_key"]
    assert len({body["dedup_key"] for body in server.taken}) == 5
    assert len(fired["payload"]["summary"]) <= 1024
    assert [body.get("links") for body in server.taken[:2]] == [[{"href": LINK}], None]


def test_email_waits_for_its_server_and_keeps_text_out_of_the_headers(stack, send):
    mails = []

    class Inbox:
        async def handle_DATA(self, _server, _session, envelope):
            mails.append(envelope)
            return "250 OK"

    port = free_port()
    url = f"mailto://127.0.0.1:{port}?from=r2@x.example&to=oncall@x.example"
    courier = send(url, event(name=MARKUP, url=LINK))
    assert "cannot be reached" in in_trouble(courier)
    smtp = Controller(Inbox(), hostname="127.0.0.1", port=port)
    smtp.start()
    stack.callback(smtp.stop)
    delivered(courier)
    (envelope,) = mails
    mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
    assert (envelope.rcpt_tos, mail["Bcc"], courier.label) == (
        ["oncall@x.example"],
        None,
        "mailto://127.0.0.1",
    )
    assert mail["Subject"].startswith("FIRING r2<0.8 for <!channel>")
    assert mail.get_content_type() == "text/plain"
    assert mail.get_content().split() == [*event(name=MARKUP)["text"].split(), LINK]


@pytest.mark.parametrize(
    "url",
    [
        SECRET,
        f"https://me:{SECRET}@127.0.0.1/",
        f"https://me:{SECRET}/x@127.0.0.1",
        f"slack://{SECRET}",
        f"nosuch://{SECRET}",
    ],
)
def test_a_bad_address_is_refused_and_not_repeated(send, url):
    with pytest.raises(InputError, match="--alert-to takes") as refusal:
        send(url)
    assert SECRET not in str(refusal.value)


def test_a_service_names_the_extra_that_it_needs(send, monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(InputError, match=r"r2stream\[notify\]"):
        send(f"slack://{SECRET}/b/c")
