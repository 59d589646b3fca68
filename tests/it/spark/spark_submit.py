#!/usr/bin/env python3
"""Stands in for spark-submit: it runs the real driver on a few lines of RDD, in this process.

It takes the liberties that Spark may: a task is run twice, and a shuffle's blocks come in any order. The setting
`before` is a shell command to run ahead of the first task.
"""

import os
import random
import runpy
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Self
from urllib.parse import unquote, urlparse

Step = Callable[[int, Iterable[Any]], Iterable[Any]]
files: dict[str, str] = {}


@dataclass
class RDD:
    tasks: int
    compute: Callable[[int], list[Any]]

    def mapPartitionsWithIndex(self, step: Step) -> "RDD":  # noqa: N802
        def compute(task: int) -> list[Any]:
            attempts = [list(step(task, self.compute(task))) for _ in range(2 if task == 0 else 1)]
            return attempts[0]

        return RDD(self.tasks, compute)

    def partitionBy(self, tasks: int, _: object) -> "RDD":  # noqa: N802
        @cache
        def shuffled() -> list[Any]:
            frames = [frame for task in range(self.tasks) for frame in self.compute(task)]
            return random.Random(1).sample(frames, len(frames))

        return RDD(tasks, lambda task: [frame for frame in shuffled() if frame[0] == task])

    def persist(self, _: object) -> None:
        self.compute = cache(self.compute)

    def unpersist(self) -> None:
        pass


class Context:
    defaultParallelism = 3  # noqa: N815

    def __init__(self, conf: object) -> None:
        self.parallelize = lambda _, tasks: RDD(tasks, lambda _: [])
        self.emptyRDD = self.cancelAllJobs = lambda: None
        self.accumulator = lambda value: SimpleNamespace(value=value, add=lambda _: None)
        self.addFile = lambda url: files.update({Path(unquote(url)).name: unquote(urlparse(url).path)})
        self.runJob = lambda rdd, step, tasks: [result for task in tasks for result in step(rdd.compute(task))]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def main() -> None:
    settings = dict(argument.split("=", 1) for argument in sys.argv[:-2] if "=" in argument)
    subprocess.run(settings.get("before", ""), shell=True, check=True)
    # Executors have an environment of their own. Wrong keys, unlike none, keep a client from looking for others.
    for name in {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"} & os.environ.keys():
        os.environ[name] = "not-passed-on"
    conf = SimpleNamespace(get=settings.get, contains=settings.get, setIfMissing=settings.setdefault, setAppName=str)
    sys.modules["pyspark"] = ModuleType("pyspark")
    vars(sys.modules["pyspark"]).update(
        RDD=RDD,
        Accumulator=object,
        SparkConf=lambda: conf,
        SparkContext=Context,
        SparkFiles=SimpleNamespace(get=files.get),
        StorageLevel=SimpleNamespace(DISK_ONLY=None),
        TaskContext=SimpleNamespace(get=lambda: None),
    )
    sys.argv = sys.argv[-2:]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
