"""A stand-in for the Schema Registry, and Protobuf classes to use with it."""

import json
import runpy
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer


@cache
def _generated(text):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "row.proto").write_text(text)
        command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--python_out=.", "row.proto"]
        subprocess.run(command, cwd=folder, check=True)
        return runpy.run_path(str(Path(folder, "row_pb2.py")))


def serializer_for(text, name, registry):
    """The class that protoc generates, and Confluent's serializer for it."""
    kind = _generated(text)[name]
    return kind, registry and ProtobufSerializer(kind, registry)


@contextmanager
def registry(proto_text):
    """The part of the Schema Registry's REST API that its own clients use, on loopback."""
    schemas = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_POST(self):
            schemas.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.answer(200, {"id": len(schemas)})

        def do_GET(self):
            if not self.path.startswith("/schemas/ids/"):  # Newer clients first ask for associations.
                self.answer(404, {"error_code": 404, "message": "Not Found"})
                return
            server.asked.append(number := int(urlsplit(self.path).path.split("/")[-1]))
            if server.is_down:
                self.answer(503, {})
            elif number > len(schemas):
                self.answer(404, {"error_code": 40403})
            elif schemas[number - 1].get("schemaType") == "PROTOBUF" and "serialized" not in self.path:
                # Clients register a descriptor, which the registry gives back as text by default.
                self.answer(200, schemas[number - 1] | {"schema": proto_text})
            else:
                self.answer(200, schemas[number - 1])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.is_down, server.asked = f"http://127.0.0.1:{server.server_port}", False, []
        server.client = SchemaRegistryClient({"url": server.url})
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()
