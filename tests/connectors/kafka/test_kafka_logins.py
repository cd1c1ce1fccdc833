"""MSK IAM against a stand-in, and settings that cannot log in. The cluster's tests have OAUTHBEARER."""

import json
import os
import socket
import ssl
import struct
import sys
import threading
from contextlib import contextmanager, suppress
from importlib.util import find_spec

import pytest

from r2stream.errors import R2StreamError
from r2stream_connectors.kafka import KafkaOptions
from r2stream_connectors.kafka.source import KafkaSource
from tests.support.command import r2stream
from tests.support.needs import need
from tests.support.oracle import stream

KEYS = {
    "AWS_ACCESS_KEY_ID": "AKIDMADEUP",
    "AWS_SECRET_ACCESS_KEY": "made-up/secret",
    "AWS_SESSION_TOKEN": "made-up+token",
}
MSK = {"security_protocol": "SASL_SSL", "sasl_mechanism": "AWS_MSK_IAM"}
OAUTH = {"security_protocol": "SASL_SSL", "sasl_mechanism": "OAUTHBEARER"}
_HANDSHAKE, _AUTHENTICATE = 17, 36


@pytest.fixture(autouse=True)
def no_real_aws(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, os.devnull)


def is_signed(login):
    """By botocore's signer, which kafka-python does not use."""
    from botocore.auth import SigV4QueryAuth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    signer = SigV4QueryAuth(Credentials(*KEYS.values()), "kafka-cluster", "eu-west-1", 900)
    request = AWSRequest("GET", "https://127.0.0.1/", params={"Action": "kafka-cluster:Connect"})
    request.context["timestamp"] = login["x-amz-date"]
    signer._modify_request_before_signing(request)
    text = signer.string_to_sign(request, signer.canonical_request(request))
    return login["x-amz-signature"] == signer.signature(text, request)


def read_frame(file):
    return file.read(int.from_bytes(file.read(4)))


def login_answer(request, logins):
    """To a request of the SASL exchange, after its correlation id."""
    key, version = struct.unpack_from(">hh", request)
    if key == _HANDSHAKE:
        return struct.pack(">hih", 0, 1, 11) + b"AWS_MSK_IAM"
    assert version == 2
    logins.append(is_signed(json.loads(request[request.index(b'{"') : request.rindex(b"}") + 1])))
    # No tags; the error's code and message; a reply; the session's lifetime; no tags.
    return b"\0" + (b"\0\0\0" if logins[-1] else b"\0\x3a\x0eAccess denied") + b"\3{}" + bytes(9)


@contextmanager
def msk(broker):
    """Does TLS and the login itself, and passes the rest to a real broker, under its own port."""
    tls, logins = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    tls.load_cert_chain(broker.folder / "store.pem")

    def serve(plain):
        with (
            suppress(OSError),
            tls.wrap_socket(plain, server_side=True) as client,
            socket.create_connection(("127.0.0.1", broker.port)) as real,
        ):
            requests, answers = client.makefile("rb"), real.makefile("rb")
            while request := read_frame(requests):
                if int.from_bytes(request[:2]) in (_HANDSHAKE, _AUTHENTICATE):
                    answer = request[4:8] + login_answer(request, logins)
                else:
                    real.sendall(len(request).to_bytes(4) + request)
                    answer = read_frame(answers).replace(
                        *(b"127.0.0.1" + each.to_bytes(4) for each in (broker.port, port))
                    )
                client.sendall(len(answer).to_bytes(4) + answer)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=serve, args=door.accept()[:1], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as door:
        port = door.getsockname()[1]
        threading.Thread(target=accept, daemon=True).start()
        yield f"kafka://127.0.0.1:{port}/", logins
        door.shutdown(socket.SHUT_RDWR)


@pytest.mark.slow
def test_msk_iam_from_the_command(topics, broker, state):
    need(find_spec("botocore"), "botocore")
    source, out = topics.filled(stream(50)), topics.create()
    settings = MSK | {"ssl_cafile": broker.certificate, "bootstrap_timeout_ms": 3000}
    flags = ["--drain", "--state", state, *(f"--kafka={name}={value}" for name, value in settings.items())]
    env = KEYS | {"AWS_DEFAULT_REGION": "eu-west-1"}
    with msk(broker) as (base, logins):
        done = r2stream("run", base + source, "--out", base + out, *flags, env=env)
        assert set(logins) == {True}
        refused = r2stream(
            "run", base + source, *flags, env=env | {"AWS_SECRET_ACCESS_KEY": "made-up/2"}, status=1
        )
    assert topics.results(out)[-1]["n"] == 50
    assert "Access denied. Check the login's rights" in refused.stderr
    assert b"made-up" not in state.read_bytes() + (done.stderr + refused.stderr).encode()


def refusal(settings):
    with pytest.raises(R2StreamError) as raised:
        KafkaSource(["kafka://127.0.0.1:1/t"], KafkaOptions(kafka=settings))
    return str(raised.value)


def test_msk_iam_names_what_it_lacks(monkeypatch):
    need(find_spec("botocore"), "botocore")
    assert "security_protocol=SASL_SSL" in refusal(MSK | {"security_protocol": "SSL"})
    assert "Set AWS_DEFAULT_REGION" in refusal(MSK)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    assert "finds no AWS credentials" in refusal(MSK)
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    assert "r2stream[msk]" in refusal(MSK)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs the Kafka settings sasl_oauthbearer_token_endpoint_url"),
        ({"token_file": "s3cret"}, "cannot read sasl_oauthbearer_token_file: No such file"),
        ({"token_file": "f", "extensions": "s3cret"}, "takes NAME=VALUE"),
        (
            {
                "token_endpoint_url": "https://me:s3cret@127.0.0.1/",
                "client_id": "me",
                "client_secret": "s3cret",
            },
            "with no user name in it",
        ),
    ],
)
def test_oauthbearer_names_what_it_lacks(settings, message):
    said = refusal(OAUTH | {f"sasl_oauthbearer_{name}": value for name, value in settings.items()})
    assert message in said
    assert "s3cret" not in said
