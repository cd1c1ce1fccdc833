"""Wrote tests/connectors/delta/spark_delta.tar.gz: a table as Databricks keeps them, which deltalake cannot write.

It has deletion vectors, mapped columns and partitions. Beside it, versions.json has Spark's own rows at each version.
Run it with PySpark and Delta Lake's jars: python spark_delta.py JARS_FOLDER OUT.tar.gz
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

from pyspark.sql import SparkSession


def made(low, high):
    return f"""SELECT id, timestamp_seconds(1700000000 + 60 * id) ts, concat('m ', id % 2) model,
        named_struct('paid', cast(id * 7 % 23 AS double)) outcome, cast(id * 7 % 23 + id % 5 AS double) guess
        FROM range({low}, {high}, 1, 1)"""


def main(jars, out, folder):
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraClassPath": f"{jars}/*",
        "spark.ui.enabled": False,
        "spark.sql.shuffle.partitions": 1,
        "spark.databricks.delta.snapshotPartitions": 1,
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    }
    spark = SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()
    table, versions = f"delta.`{folder}/table`", []
    features = "'delta.enableDeletionVectors' = true, 'delta.columnMapping.mode' = 'name'"
    for statement in (
        f"CREATE TABLE {table} USING delta PARTITIONED BY (model) TBLPROPERTIES ({features}) AS {made(0, 40)}",
        f"ALTER TABLE {table} RENAME COLUMN guess TO y_pred",
        f"DELETE FROM {table} WHERE id IN (3, 4, 20)",
        f"INSERT INTO {table} {made(40, 60)}",
        f"UPDATE {table} SET outcome.paid = 100 + id WHERE id IN (5, 41)",
        f"""MERGE INTO {table} t USING ({made(58, 70)}) s ON t.id = s.id
            WHEN MATCHED THEN UPDATE SET outcome.paid = 200
            WHEN NOT MATCHED THEN INSERT (id, ts, model, outcome, y_pred) VALUES (id, ts, model, outcome, guess)""",
        f"OPTIMIZE {table}",
        f"DELETE FROM {table} WHERE id = 60",
    ):
        spark.sql(statement)
        rows = spark.sql(f"SELECT * FROM {table} ORDER BY id").collect()
        versions.append([[row.id, row.model, row.outcome.paid, row[-1]] for row in rows])
    (folder / "versions.json").write_text(json.dumps(versions))
    with tarfile.open(out, "w:gz") as archive:
        for path in sorted(folder.rglob("*")):
            if path.is_file() and path.suffix != ".crc":
                archive.add(path, path.relative_to(folder))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(*sys.argv[1:], Path(scratch))
