"""Real text, from Debian's packages.

The text is normalised once, so that a peer's quickest functions (split at a space, simple lower case) give exactly
millrun's words. It is valid UTF-8 in NFC with no control characters, all white space is a space or a line feed, and the
two letters whose lower case is special are lower-cased already. millrun is told none of this.
"""

import gzip
import re
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from benches.harness import Bench, Dataset
from benches.measure import run_checked

SPECIAL_CAPITALS = {"\N{GREEK CAPITAL LETTER SIGMA}", "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}"}


def prose(bench: Bench, copies: int) -> Dataset:
    """Copies of 68 MB of English: a dictionary, the King James Bible and Linux's documentation."""
    return repeated(bench, "prose", write_prose, copies)


def russian(bench: Bench, copies: int) -> Dataset:
    """Copies of 3.5 MB of Russian sayings and verse."""
    return repeated(bench, "russian", write_russian, copies)


def small_vocabulary(bench: Bench, copies: int) -> Dataset:
    """Copies of 7 MB of lines drawn evenly from 1,000 made-up words."""
    return repeated(bench, "vocabulary", write_small_vocabulary, copies)


def repeated(bench: Bench, name: str, write_original: Callable[[Path], None], copies: int) -> Dataset:
    original = Dataset(bench.options.data / f"{name}.txt", write_original)

    def write(path: Path) -> None:
        text = original.get().read_bytes()
        whole, rest = divmod(bench.scaled(copies * len(text)), len(text))
        with path.open("wb") as file:
            file.writelines([text] * whole)
            file.write(text[: text.rfind(b"\n", 0, rest) + 1])

    return Dataset(bench.data / f"{name}-x{copies}.txt", write)


def write_prose(path: Path) -> None:
    # linux-doc only points to the package of the current kernel.
    linux_doc = re.findall(r"Depends: (\S+)", run_checked(["apt-cache", "depends", "linux-doc"]).decode())
    usr = unpack(path.parent, ["dict-gcide", "bible-kjv", "bible-kjv-text", *linux_doc])
    dictionary = gzip.decompress((usr / "share/dictd/gcide.dict.dz").read_bytes())
    bible = run_checked([usr / "bin/bible", "-p", usr / "lib", "-l80", "gen1:1-rev22:21"])
    pages = sorted(usr.glob("share/doc/linux-doc-*/html/_sources/**/*.rst.txt"))
    write_normalised(path, [dictionary, bible, *map(Path.read_bytes, pages)])


def write_russian(path: Path) -> None:
    usr = unpack(path.parent, ["fortunes-ru"])
    write_normalised(path, map(Path.read_bytes, sorted(usr.glob("share/games/fortunes/ru/*.u8"))))


def write_small_vocabulary(path: Path) -> None:
    random = np.random.default_rng(1)
    letters = list("abcdefghijklmnopqrstuvwxyz")
    words = ["".join(random.choice(letters, length)) for length in random.integers(2, 11, 1000)]
    path.write_text("".join(" ".join(line) + "\n" for line in random.choice(words, (100_000, 10)).tolist()))


def unpack(folder: Path, packages: list[str]) -> Path:
    """Unpacks packages without installing them, and returns their `usr` folder."""
    run_checked(["apt-get", "download", *packages], cwd=folder)
    for archive in folder.glob("*.deb"):
        run_checked(["dpkg-deb", "-x", archive, folder / "unpacked"])
    return folder / "unpacked/usr"


def write_normalised(path: Path, documents: Iterable[bytes]) -> None:
    with path.open("w", encoding="utf-8") as file:
        for document in documents:
            text = re.sub(r"[^\S \n]|[\x00-\x08\x0e-\x1f\x7f-\x9f\ufeff]", " ", document.decode(errors="ignore"))
            text = unicodedata.normalize("NFC", text)
            for capital in SPECIAL_CAPITALS:
                text = text.replace(capital, capital.lower())
            file.write(text + "\n")
