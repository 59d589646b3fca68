"""The tables of the wide suite: a web shop's orders, products, reviews, logs and sensors, in every format."""

import bz2
import gzip
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from benches import corpus, live
from benches.harness import Bench, Dataset

PRODUCTS = 200_000
SPAN_MS = 30 * 86_400_000
LATIN = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in ("a", "e", "i", "o", "u", "an", "or")]
HAN = [chr(code) for code in range(0x4E00, 0x5600)]
LOG_LINE = '{} - u{} [{}] "GET {} HTTP/1.1" {} {}'
LOG_PATTERN = r'^(?P<ip>\S+) - (?P<who>\S+) \[(?P<at>[^\]]+)\] "GET (?P<url>\S+) [^"]*" (?P<code>\d+) (?P<size>\d+)$'


class Draw:
    """Makes random columns of one length."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.random = np.random.default_rng(rows)

    def below(self, count: int, skew: float = 1) -> pl.Series:
        """The greater the skew, the commoner the small numbers."""
        return pl.Series((self.random.random(self.rows) ** skew * count).astype(np.int64))

    def among(self, values: pl.Series, skew: float = 1) -> pl.Series:
        return values.gather(self.below(len(values), skew))

    def names(self, count: int, syllables: list[str] = LATIN) -> pl.Series:
        draw, pool = Draw(count), pl.Series(syllables)
        names = draw.among(pool) + draw.among(pool) + draw.among(pool)
        return self.among(names + draw.among(pl.concat([pool, pool + " " + pool.reverse()])), skew=3)


def orders(_: Bench, rows: int) -> pl.DataFrame:
    draw = Draw(rows)
    product, amount = draw.below(PRODUCTS, 2), pl.Series(draw.random.lognormal(3, 1, rows).round(2))
    milliseconds = draw.below(5000) + live.START_MS + np.arange(rows) * SPAN_MS // rows
    page = "https://shop.example/" + draw.names(300).str.replace(" ", "-") + "/item-" + product.cast(pl.String)
    return pl.select(
        id=pl.Series(np.arange(rows)),
        ts=(milliseconds * 1000).cast(pl.Datetime("us")),
        customer=draw.below(rows // 10 + 1, 2) * 7919 + 10**9,
        country=draw.names(60),
        city=draw.names(20_000),
        status=draw.among(pl.Series(["delivered", "shipped", "paid", "cancelled", "returned"]), 2),
        product=product,
        quantity=draw.below(20, 3) + 1,
        amount=pl.when(draw.below(100) >= 3).then(amount),
        url=page,
    )


def products(_: Bench, rows: int) -> pl.DataFrame:
    draw = Draw(rows)
    return pl.select(sku=pl.Series(draw.random.permutation(rows)), brand=draw.names(500), grams=draw.below(9000))


def reviews(bench: Bench, rows: int) -> pl.DataFrame:
    return reviews_from(corpus.prose(bench, 1), rows, LATIN)


def foreign_reviews(bench: Bench, rows: int) -> pl.DataFrame:
    return reviews_from(corpus.russian(bench, 1), rows, HAN)


def reviews_from(text: Dataset, rows: int, syllables: list[str]) -> pl.DataFrame:
    """Each has two lines of real text, with their commas and quotes."""
    draw, lines = Draw(rows), pl.read_lines(text.get())["line"].str.strip_chars()
    lines = lines.filter(lines.str.len_chars() > 20)
    body = draw.among(lines) + "\n" + draw.among(lines)
    return pl.select(
        id=pl.Series(np.arange(rows)), author=draw.names(50_000, syllables), stars=draw.below(5), body=body
    )


def prose(bench: Bench, rows: int) -> pl.DataFrame:
    lines = pl.read_lines(corpus.prose(bench, 1).get())
    return lines.select(pl.all().gather(np.arange(rows) % len(lines)))


def requests(bench: Bench, rows: int) -> pl.DataFrame:
    address = pl.format("10.{}.{}.{}", *(pl.col("customer") // step % 256 for step in (65_536, 256, 1)))
    at, path = pl.col("ts").dt.strftime("%d/%b/%Y:%T +0000"), pl.col("url").str.slice(20)
    code = Draw(rows).among(pl.Series([200, 304, 404, 500]), 4)
    return orders(bench, rows).select(line=pl.format(LOG_LINE, address, "customer", at, path, code, "product"))


def sensors(_: Bench, rows: int) -> pl.DataFrame:
    draw = Draw(rows)
    values = {f"m{index}": draw.below(10**5) / 100 if index % 2 else draw.below(1000) for index in range(250)}
    return pl.DataFrame({"site": draw.names(100), **values})


def stations(_: Bench, rows: int) -> pl.DataFrame:
    return pl.select(id="S" + pl.Series(np.arange(rows)).cast(pl.String), place=Draw(rows).names(5000))


def readings(_: Bench, rows: int) -> pl.DataFrame:
    """A hundred days of each station, shuffled."""
    draw = Draw(rows)
    order = pl.Series(draw.random.permutation(rows))
    day = (order % 100 + 20_000).cast(pl.Date).cast(pl.String)
    return pl.select(station="S" + (order // 100).cast(pl.String), day=day, temperature=draw.below(160) / 4)


def write_lines(table: pl.DataFrame, path: Path) -> None:
    table.write_csv(path, include_header=False, quote_style="never")


WRITERS: dict[str, Callable[[pl.DataFrame, Path], object]] = {
    "parquet": lambda table, path: pq.write_table(table.to_arrow(), path, store_schema=False),
    "zstd.parquet": lambda table, path: table.write_parquet(path, compression="zstd"),
    "arrow": lambda table, path: table.write_ipc(path, compat_level=pl.CompatLevel.oldest(), record_batch_size=65_536),
    "csv": lambda table, path: table.write_csv(path),
    "quoted.csv": lambda table, path: table.write_csv(path, quote_style="non_numeric", line_terminator="\r\n"),
    "tsv": lambda table, path: table.write_csv(path, separator="\t"),
    "jsonl": lambda table, path: table.write_ndjson(path),
    "txt": write_lines,
    "log": write_lines,
}
PACKERS: dict[str, Callable[[bytes], bytes]] = {
    "gz": lambda data: gzip.compress(data, 6),
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "bz2": bz2.compress,
}


def split_packing(suffix: str) -> tuple[str, str]:
    """Splits `csv.gz` into `csv` and `gz`, and `csv` into itself and nothing."""
    rest, _, last = suffix.rpartition(".")
    return (rest, last) if last in PACKERS else (suffix, "")


@dataclass(frozen=True)
class Table:
    make: Callable[[Bench, int], pl.DataFrame]
    rows: int
    suffix: str = "parquet"
    files: int = 1
    """With more than one, the table is a folder."""

    @property
    def format(self) -> str:
        return split_packing(self.suffix)[0].rpartition(".")[2]

    def dataset(self, bench: Bench) -> Dataset:
        def write(path: Path) -> None:
            table = self.make(bench, bench.scaled(self.rows) if self.rows > 1000 else self.rows)
            if self.files == 1:
                return self.write_file(table, path)
            path.mkdir()
            for index, part in enumerate(table.iter_slices(-(-len(table) // bench.scaled(self.files)))):
                self.write_file(part, path / f"{index:05}.{self.suffix}")
            return None

        ending = f".{self.suffix}" if self.files == 1 else f"-{self.suffix}-x{self.files}"
        return Dataset(bench.data / "shop" / f"{self.make.__name__}-{self.rows}{ending}", write)

    def write_file(self, table: pl.DataFrame, path: Path) -> None:
        plain, packing = split_packing(self.suffix)
        unpacked = path.with_suffix("") if packing else path
        WRITERS[plain](table, unpacked)
        if packing:
            path.write_bytes(PACKERS[packing](unpacked.read_bytes()))
            unpacked.unlink()
