"""Each cloud's client, set up from the environment, and its errors without their secrets."""

import os
import re
from typing import Any, NamedTuple

import pyarrow as pa

from r2stream.errors import InputError

CONNECTIONS = 128
_CONNECT_S, _SILENCE_S = 5, 20
_SECRET_NAME = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|KEY_ID|SECRET|TOKEN|PASSWORD|CONNECTION_STRING)$")
_AZURE_HOST = re.compile(r"([^@]+)@([^.]+)\.(?:dfs|blob)\.core\.windows\.net")


class Client(NamedTuple):
    files: Any
    # The bucket or container.
    root: str
    # What tells `deltalake` the same.
    delta_options: dict[str, str]


def split_url(url: str) -> tuple[str, str]:
    """The scheme with the bucket, and the key."""
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{scheme}://{bucket}", key


def checked_url(url: str) -> str:
    """In one spelling. One that may hold a secret is refused, and not repeated."""
    scheme, _, rest = url.partition("://")
    scheme, (bucket, _, key) = scheme.lower(), rest.partition("/")
    has_login = ":" in bucket or ("@" in bucket and not _AZURE_HOST.fullmatch(bucket))
    if has_login or re.search(r"\?\w+=", rest):
        advice = "Put credentials in the environment, and a server's address in AWS_ENDPOINT_URL"
        raise InputError(f"an address in {scheme}:// takes only a bucket and a path. {advice}")
    if not re.fullmatch(r"[\w.@-]+", bucket) or "//" in key.rstrip("/"):
        raise InputError(f"{url} is not of the form {scheme}://BUCKET/PATH")
    return f"{scheme}://{bucket}/{key}".rstrip("/")


def without_secrets(error: BaseException) -> str:
    """A store's answer can repeat the request, with its signature and token."""
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
    code = re.search(r"<Code>(\w+)</Code>", text)
    text = re.split(r"<\?xml|<Error|<html", text, flags=re.IGNORECASE)[0] + (code[1] if code else "")
    text = re.sub(r"(?<=://)[^/\s]*:[^/\s]*@|(?<=\S)\?\S*=\S*", "", text)
    for name, value in os.environ.items():
        if _SECRET_NAME.match(name) and len(value) >= 8:
            text = text.replace(value, f"${name}")
    return " ".join(text.split())[:400].rstrip(".")


def _first_of(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _s3(bucket: str) -> Client:
    from pyarrow import fs

    endpoint = _first_of("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
    region = _first_of("AWS_REGION", "AWS_DEFAULT_REGION")
    if endpoint and not re.fullmatch(r"https?://[^@?\s]+", endpoint):
        raise InputError("AWS_ENDPOINT_URL must be of the form https://HOST[:PORT]")
    if not endpoint:
        try:  # The bucket need not be in the caller's region. But some networks reach only that one.
            region = fs.resolve_s3_region(bucket)
        except OSError:
            if not region:
                raise
    # The client takes the size of its pool of connections from this.
    threads = pa.io_thread_count()
    pa.set_io_thread_count(max(threads, CONNECTIONS))
    try:
        files = fs.S3FileSystem(
            endpoint_override=endpoint and endpoint.rstrip("/"),
            region=region,
            connect_timeout=_CONNECT_S,
            request_timeout=_SILENCE_S,
            allow_delayed_open=True,
        )
    finally:
        pa.set_io_thread_count(threads)
    options = {"aws_region": files.region}
    if endpoint:
        options |= {"aws_endpoint_url": endpoint, "aws_allow_http": str(endpoint.startswith("http:")).lower()}
    return Client(files, bucket, options)


def _google(bucket: str) -> Client:
    from datetime import timedelta

    from pyarrow import fs

    return Client(fs.GcsFileSystem(retry_time_limit=timedelta(seconds=_SILENCE_S)), bucket, {})


def azure_place(bucket: str) -> tuple[str, str]:
    """The container, and the account."""
    if named := _AZURE_HOST.fullmatch(bucket):
        return named[1], named[2]
    if account := _first_of("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"):
        return bucket, account
    advice = f"Write abfs://{bucket}@ACCOUNT.dfs.core.windows.net/PATH, or set AZURE_STORAGE_ACCOUNT_NAME"
    raise InputError(f"abfs://{bucket} names no storage account. {advice}")


def _azure(bucket: str) -> Client:
    from pyarrow import fs

    container, account = azure_place(bucket)
    key = _first_of("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY")
    token = None if key else _first_of("AZURE_STORAGE_SAS_TOKEN")
    files = fs.AzureFileSystem(account, account_key=key, sas_token=token and "?" + token.lstrip("?"))
    options = {"azure_storage_account_name": account} | ({"azure_storage_account_key": key} if key else {})
    return Client(files, container, options)


_CLOUDS = {"s3": _s3, "gs": _google, "abfs": _azure, "abfss": _azure}


def connect(bucket_url: str) -> Client:
    scheme, _, bucket = bucket_url.partition("://")
    try:
        return _CLOUDS[scheme](bucket)
    except ImportError:
        raise InputError(
            f"this build of pyarrow cannot read {scheme}://. Install the one from PyPI"
        ) from None
