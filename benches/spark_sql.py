"""Spark SQL's own way to do the jobs of the `spark` suite. It is run by spark-submit."""

import sys

from pyspark.sql import SparkSession


def main() -> None:
    query, output, output_format = sys.argv[1:]
    session = SparkSession.builder.getOrCreate()
    session.sql(query).write.format(output_format).save(output)
    session.stop()


if __name__ == "__main__":
    main()
