"""The text of a Protobuf schema as descriptors, through protoc."""

import errno
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import google.type
import grpc_tools  # noqa: F401 - run below as a program; this fails early if it is missing
from google.protobuf import descriptor_pb2, descriptor_pool

from r2stream_connectors.formats.compiled import BadSchema

_MAIN = "r2stream_value.proto"
# A registry lists no reference for these. protoc brings google/protobuf itself.
_BUILT_IN = [
    f"-I{Path(__file__).with_name('built_in')}",
    *(f"-Igoogle/type={folder}" for folder in google.type.__path__),
]
_BAD_NAME = (errno.ENAMETOOLONG, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.EINVAL)


def _write_sources(work: Path, sources: dict[str, str]) -> None:
    for file, source in sources.items():
        try:
            path = work / (work / file).resolve().relative_to(work)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source, "utf-8", errors="replace")
        except (ValueError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in _BAD_NAME:
                raise
            raise BadSchema(
                f"the Protobuf schema imports {file!r:.200}, which is not a relative path"
            ) from None


def run_protoc(text: str, imports: dict[str, str], folder: Path | None) -> Any:
    """The descriptor of the file. Raises OSError where the fault is this machine's."""
    with tempfile.TemporaryDirectory() as name:
        work = Path(name).resolve()
        _write_sources(work, imports | {_MAIN: text})
        search = [*(f"-I{each.resolve()}" for each in (work, folder) if each), *_BUILT_IN]
        protoc = [sys.executable, "-m", "grpc_tools.protoc"]
        command = [*protoc, *search, "--include_imports", f"-o{work / 'out'}", _MAIN]
        done = subprocess.run(command, capture_output=True, errors="replace", check=False)
        if done.returncode:
            faults = re.findall(r"^\S+\.proto:.*", done.stderr.replace(f"{work}/", ""), re.MULTILINE)
            if not faults:
                raise OSError(f"protoc ended with status {done.returncode}: {done.stderr.strip()[-200:]}")
            raise BadSchema(f"the Protobuf schema is not valid: {' '.join(faults).replace(_MAIN, 'line')}")
        pool = descriptor_pool.DescriptorPool()
        for file in descriptor_pb2.FileDescriptorSet.FromString((work / "out").read_bytes()).file:
            try:
                pool.Add(file)
            except TypeError as error:
                raise BadSchema(f"the Protobuf schema is not valid: {error}") from None
        return pool.FindFileByName(_MAIN)
