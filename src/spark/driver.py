"""The Spark driver of a millrun job. It starts tasks as millrun orders, and moves their blocks without reading them.

`wire.rs` describes the frames.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import json
import os
import queue
import re
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, TypedDict

from pyspark import RDD, Accumulator, SparkConf, SparkContext, SparkFiles, StorageLevel, TaskContext

DONE, FAULT, FAILED, READY, PROGRESS, START, SHUFFLE, PULL = range(-1, -9, -1)
HEAD = "<iQ"
FAULT_MARK = "millrun-fault:"
PIPE_BYTES = 1 << 20
PULL_BYTES = 32 << 20
"""The most that the driver fetches at once."""
JVM_OVERHEAD_MIB = 384

Frame = tuple[int, bytes]


class Launch(TypedDict):
    """How to start a task. Texts are lists of bytes, since they need not be UTF-8."""

    program: list[int]
    arguments: list[list[int]]
    folder: list[int]
    variables: list[list[list[int]]]
    memory: int


def write_frame(file: IO[bytes], key: int, payload: bytes = b"") -> None:
    file.write(struct.pack(HEAD, key, len(payload)))
    file.write(payload)
    file.flush()


def read_frames(file: IO[bytes]) -> Iterator[Frame]:
    while len(head := file.read(struct.calcsize(HEAD))) == struct.calcsize(HEAD):
        key, length = struct.unpack(HEAD, head)
        if len(payload := file.read(length)) < length:
            return
        yield key, payload


@contextlib.contextmanager
def start_task(launch: Launch, index: int) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes], IO[bytes], Path]]:
    """A task's process, the pipes to and from it, and its messages. The program keeps standard output to itself."""
    (its_input, to_task), (from_task, its_output) = os.pipe(), os.pipe()
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, to_task)
        reader = stack.enter_context(os.fdopen(from_task, "rb"))
        with contextlib.suppress(AttributeError, OSError):
            for pipe in (to_task, from_task):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        disks = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=disks[index % len(disks)] or None)))
        context, folder = TaskContext.get(), Path(os.fsdecode(bytes(launch["folder"])))
        variables = {os.fsdecode(bytes(name)): os.fsdecode(bytes(value)) for name, value in launch["variables"]}
        variables["MILLRUN_TASK"] = f"{index},{context.cpus() if context else 1},{its_input},{its_output}"
        program = Path(SparkFiles.get(Path(os.fsdecode(bytes(launch["program"]))).name)).absolute()
        try:
            process = subprocess.Popen(
                [program, *map(bytes, launch["arguments"])],
                cwd=folder if folder.is_dir() else scratch,
                env={**os.environ, **variables, "TMPDIR": str(scratch.absolute())},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stack.enter_context((scratch / "messages").open("wb")),
                pass_fds=(its_input, its_output),
            )
        except OSError as error:
            raise fault(
                f"an executor can't start {program.name} ({error.strerror}); build it for that machine"
            ) from None
        finally:
            os.close(its_input)
            os.close(its_output)
        stack.callback(process.wait)
        stack.callback(process.kill)
        yield process, os.fdopen(to_task, "wb", closefd=False), reader, scratch / "messages"


def fault(cause: str | bytes) -> RuntimeError:
    """An error in which millrun's message can be found again, within any stack trace."""
    payload = json.dumps({"Other": cause}).encode() if isinstance(cause, str) else cause
    return RuntimeError(f"{FAULT_MARK}{payload.hex()} {payload.decode(errors='replace')!a}")


def run_task(
    launch: Launch, order: bytes, tally: Accumulator[int] | None, index: int, blocks: Iterable[Frame]
) -> Iterator[Frame]:
    with start_task(launch, index) as (process, to_task, from_task, messages):
        # A task reads all its input before it gives a block; if it stops reading, it has a fault to give.
        with contextlib.suppress(BrokenPipeError), to_task:
            for frame in itertools.chain([(START, order)], blocks, [(DONE, b"")]):
                write_frame(to_task, *frame)
        for key, payload in read_frames(from_task):
            if key == FAULT:
                raise fault(payload)
            if key == DONE:
                sys.stderr.write(messages.read_text(errors="replace"))
                if tally:
                    tally.add(1)
                return
            yield key, payload
        status, said = process.wait(), messages.read_text(errors="replace").strip()[-2000:]
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        raise fault(f"on an executor, the program {how} before its task was done" + (f":\n{said}" if said else ""))


def window(skip: int, most_bytes: int, least: int, frames: Iterable[Frame]) -> Iterator[tuple[list[bytes], bool]]:
    """Some of a task's blocks, and whether it has more."""
    blocks: list[bytes] = []
    for _, block in itertools.islice(frames, skip, None):
        most_bytes -= len(block)
        if most_bytes < 0 and len(blocks) >= least:
            yield blocks, True
            return
        blocks.append(block)
    yield blocks, False


def pull(spark: SparkContext, stage: RDD[Frame], tasks: int) -> Iterator[bytes]:
    """The blocks of the first `tasks` tasks, which wait on the executors' disks until their turn."""
    stage.persist(StorageLevel.DISK_ONLY)
    firsts = spark.runJob(stage, partial(window, 0, PULL_BYTES // tasks, 0), range(tasks))
    for task, (blocks, has_more) in enumerate(firsts):
        yield from blocks
        taken = len(blocks)
        while has_more:
            [(more, has_more)] = spark.runJob(stage, partial(window, taken, PULL_BYTES, 1), [task])
            yield from more
            taken += len(more)
    stage.unpersist()


def start_spark(launch: Launch) -> SparkContext:
    conf = SparkConf()
    if conf.get("spark.app.name", "millrun.py") == "millrun.py":
        conf.setAppName("millrun")
    conf.setIfMissing("spark.shuffle.compress", "false")  # The blocks are compressed already.
    conf.setIfMissing("spark.executor.defaultJavaOptions", "-XX:TieredStopAtLevel=1")  # As for the driver.
    if not conf.contains("spark.executor.memoryOverheadFactor"):
        tasks = max(1, int(conf.get("spark.executor.cores", "1")) // int(conf.get("spark.task.cpus", "1")))
        conf.setIfMissing("spark.executor.memoryOverhead", f"{JVM_OVERHEAD_MIB + tasks * (launch['memory'] >> 20)}m")
    spark = SparkContext(conf=conf)
    spark.addFile(Path(os.fsdecode(bytes(launch["program"]))).as_uri())
    return spark


class Driver:
    def __init__(self, client: IO[bytes]) -> None:
        self.client = client
        self.sending = threading.Lock()

    def send(self, key: int, payload: bytes = b"") -> None:
        with self.sending:
            write_frame(self.client, key, payload)

    def show_progress(self, tally: Accumulator[int]) -> None:
        with contextlib.suppress(OSError):
            while True:
                time.sleep(0.5)
                self.send(PROGRESS, b"%d" % tally.value)

    def serve(self, spark: SparkContext, launch: Launch, commands: Iterable[Frame]) -> None:
        tally = spark.accumulator(0)
        self.send(READY, b"%d" % spark.defaultParallelism)
        threading.Thread(target=self.show_progress, args=(tally,), daemon=True).start()
        first: RDD[Frame] = spark.emptyRDD()
        inputs = first
        for key, payload in commands:
            count, order = int.from_bytes(payload[:4], "little"), payload[4:]
            if key == START:
                inputs = first = spark.parallelize([], count)
                continue
            if inputs is first:
                tally.value = 0
            stage = inputs.mapPartitionsWithIndex(partial(run_task, launch, order, tally if inputs is first else None))
            if key == SHUFFLE:
                inputs = stage.partitionBy(count, int)
                continue
            try:
                for block in pull(spark, stage, count):
                    self.send(0, block)
                self.send(DONE)
            except Exception as error:
                if not (found := re.search(f"{FAULT_MARK}([0-9a-f]+) ", str(error))):
                    raise
                self.send(FAULT, bytes.fromhex(found[1]))


def listen(spark: SparkContext, frames: Iterable[Frame], commands: queue.Queue[Frame | None]) -> None:
    """Passes on the client's commands. Once it has gone, however it went, no task is of use."""
    with contextlib.suppress(OSError):
        for frame in frames:
            commands.put(frame)
    with contextlib.suppress(Exception):
        spark.cancelAllJobs()
    commands.put(None)


def main() -> None:
    client = socket.socket(socket.AF_UNIX)
    client.connect(sys.argv[1])
    frames, driver = read_frames(client.makefile("rb")), Driver(client.makefile("wb"))
    launch: Launch = json.loads(next(frames)[1])
    commands: queue.Queue[Frame | None] = queue.Queue()
    try:
        with start_spark(launch) as spark:
            threading.Thread(target=listen, args=(spark, frames, commands), daemon=True).start()
            driver.serve(spark, launch, iter(commands.get, None))
    except Exception as error:
        with contextlib.suppress(OSError):
            driver.send(FAILED, str(error).encode(errors="replace"))
        raise


if __name__ == "__main__":
    main()
