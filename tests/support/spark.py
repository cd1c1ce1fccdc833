"""Spark with separate executor processes, on loopback."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pyspark
from pyspark.sql import SparkSession

from tests.support.broker import free_port, jars
from tests.support.command import eventually


def _set_environment():
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    os.environ.update(SPARK_HOME=pyspark.__path__[0], SPARK_SCALA_VERSION="2.13")


@contextmanager
def remote_session(folder):
    """Through Spark Connect, to a server in another process."""
    from pyspark.sql.connect.session import SparkSession as RemoteSession

    _set_environment()
    settings = {
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": (port := free_port()),
        "spark.driver.host": "127.0.0.1",
        "spark.sql.shuffle.partitions": 3,
        "spark.ui.enabled": "false",
    }
    submit = [Path(pyspark.__path__[0], "bin/spark-submit"), "--master", "local[2]"]
    submit += [word for name, value in settings.items() for word in ("--conf", f"{name}={value}")]
    submit += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer", "spark-internal"]
    log = Path(folder, "server.log")
    with log.open("w") as output:
        server = subprocess.Popen(submit, cwd=folder, stdout=output, stderr=output, start_new_session=True)
    try:
        eventually(lambda: server.poll() is not None or "server started" in log.read_text(), 120)
        assert server.poll() is None, log.read_text()
        # Not `getOrCreate`, which would put the whole process in Spark Connect's mode.
        with RemoteSession(f"sc://127.0.0.1:{port}") as spark:
            yield spark
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def session(master="local-cluster[2,1,1024]", **more):
    _set_environment()
    connector = f"{jars('spark', f'-Dspark.version={pyspark.__version__}')}/*"
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.extraClassPath": connector,
        "spark.executor.extraClassPath": connector,
        "spark.sql.shuffle.partitions": 3,
        "spark.ui.enabled": False,
        "spark.ui.showConsoleProgress": False,
        "spark.log.level": "ERROR",
    }
    return SparkSession.builder.master(master).config(map=settings | more).getOrCreate()
