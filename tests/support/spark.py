"""Spark with separate executor processes, on loopback."""

import os
import sys

import pyspark
from pyspark.sql import SparkSession

from tests.support.broker import jars


def session(master="local-cluster[2,1,1024]", **more):
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    os.environ.update(SPARK_HOME=pyspark.__path__[0], SPARK_SCALA_VERSION="2.13")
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
