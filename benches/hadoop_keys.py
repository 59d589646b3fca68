"""Has Hadoop's own hash, partitioners and comparators judge the parts that `millrun streaming` makes of random keys."""

from dataclasses import replace
from pathlib import Path
from random import Random

from benches.hadoop import HADOOP
from benches.harness import Bench, log
from benches.measure import run_checked

JUDGE = replace(HADOOP, main_class="HadoopKeys")
KEYS = 400
LIBRARY = "org.apache.hadoop.mapred.lib"
LETTERS = [letter.encode() for letter in "aab0Z -\0\1\x7fé日😀"] + [b"\xff"]


def run(bench: Bench) -> None:
    random = Random(bench.options.seed)
    folders = [bench.output / str(number) for number in range(bench.options.queries)]
    for folder in folders:
        run_job(bench, folder, random)
    verdicts = run_checked([*JUDGE.build(bench), *folders]).decode(errors="replace").split("\n")[:-1]
    for folder, verdict in zip(folders, verdicts, strict=True):
        if verdict != str(KEYS):
            bench.fail(f"after {verdict!r}, with {(folder / 'properties').read_text().splitlines()}")
    log(f"Hadoop agrees on {verdicts.count(str(KEYS))} of {len(folders)} jobs of {KEYS} keys")


def run_job(bench: Bench, folder: Path, random: Random) -> None:
    kind = random.choices(["plain", "offsets", "text fields", "number fields"], [2, 1, 5, 4])[0]
    is_numeric = kind == "number fields"
    separator = random.choice(",\t" if is_numeric else [".", "\t", "::", "é"])
    properties = {"mapreduce.job.reduces": str(random.choice([1, 2, 3, 7, 16]))}
    mapper = ["-mapper", "cat", "-io", "keyonlytext"]
    if kind == "offsets":
        properties["mapreduce.map.output.key.class"] = "org.apache.hadoop.io.LongWritable"
        mapper = []
    elif kind != "plain":
        properties |= {
            "mapreduce.map.output.key.field.separator": separator,
            "mapred.partitioner.class": f"{LIBRARY}.KeyFieldBasedPartitioner",
            "mapreduce.partition.keypartitioner.options": text_options(random),
            "mapreduce.job.output.key.comparator.class": f"{LIBRARY}.KeyFieldBasedComparator",
            "mapreduce.partition.keycomparator.options": (number_options if is_numeric else text_options)(random),
        }
        if random.random() < 0.2:
            properties["num.key.fields.for.partition"] = str(random.randint(0, 3))

    field = number if is_numeric else text
    keys = [separator.encode().join(field(random) for _ in range(random.randint(1, 4))) for _ in range(KEYS)]
    folder.mkdir()
    (folder / "in").write_bytes(b"".join(key + b"\n" for key in keys))
    settings = [f"{name}={value}" for name, value in properties.items()]
    (folder / "properties").write_text("\n".join(settings))
    flags = [*(f"-D{setting}" for setting in settings), "-input", "in", "-output", "out", *mapper]
    run_checked([bench.options.millrun, "streaming", *flags], cwd=folder)


def text(random: Random) -> bytes:
    return b"".join(random.choices(LETTERS, k=random.randint(0, 4)))


def number(random: Random) -> bytes:
    """Without leading zeros, which Hadoop lets break a tie."""
    whole = random.randrange(10 ** random.choice([1, 1, 2, 25]))
    fraction = random.choice(["", "", ".0", ".5", ".50", f".{random.randrange(1000):03}"])
    return f"{random.choice(['', '-'])}{whole}{fraction}".encode()


def text_options(random: Random) -> str:
    def position(first_byte: int) -> str:
        byte = random.choice(["", "", f".{random.randint(first_byte, 4)}"])
        return f"{random.randint(1, 4)}{byte}{random.choice(['', '', 'r'])}"

    specs = [f"-k{position(1)}{random.choice(['', ',' + position(0)])}" for _ in range(random.randint(0, 3))]
    return " ".join(specs + random.choice([[], [], ["-r"], ["-rn"]]))


def number_options(random: Random) -> str:
    fields = random.sample([1, 2, 3, 4], random.randint(1, 3))
    specs = [f"-k{field},{field}{random.choice(['', 'n', 'nr', 'r'])}" for field in fields]
    return " ".join(specs + random.choice([[], ["-n"], ["-nr"]]))
