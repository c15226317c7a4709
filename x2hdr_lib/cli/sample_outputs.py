"""Where results go, so that nothing is lost and nothing is made twice.

There is one rule, in `place`: a file that holds something else is never overwritten. In a folder each result also has
a hidden record, with a key for all that went into it and a digest of each of its files. So a later run can tell whether
the result is its own and whole, and else takes the next name. Names are chosen and filled under a lock.
"""

import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock

from x2hdr_lib.pictures import export, files, page


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def holds(path: Path, data: bytes | None) -> bool:
    return data is not None and path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data


def place(path: Path, data: bytes) -> None:
    """A file in the way moves aside, unless it is only the start of these data."""
    if holds(path, data):
        return
    if path.exists() and not holds(path, data[: path.stat().st_size]):
        names = (path.with_stem(f"{path.stem}_earlier{n}") for n in count(1))
        kept = path.rename(next(name for name in names if not name.exists()))
        print(f"{path} held something else, which is now {kept}", file=sys.stderr)
    files.write(path, data)


def make_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"cannot write to the folder {folder}: {error.strerror}") from error


def choose(out: str, formats: str | None, results: int, inputs: list[Path]) -> "File | Folder":
    """`out` is a file if it ends as files do. Names such as 2024.06.01, run.v2 and my.results are folders."""
    path = Path(out)
    if out.endswith(("/", os.sep)) or path.is_dir() or not re.fullmatch(r"\.[a-z][a-z\d]{2,4}", path.suffix.lower()):
        return Folder(path, formats or "exr,jpg,png")
    try:
        export.format_of(path.suffix)
    except ValueError as error:
        raise ValueError(f"{error}; for a folder, give --out {out}/") from None
    if formats:
        raise ValueError(f"--formats is for a folder, but --out {out} is one file")
    if results > 1:
        raise ValueError(f"--out {out} is one file, but there are {results} pictures: give a folder")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise ValueError(f"--out {out} is the input itself, and would destroy it")
    return File(path)


class File:
    """The one file that the user named."""

    def __init__(self, path: Path) -> None:
        make_writable(path.parent)
        self.path = path

    def write(self, picture: export.Export) -> list[Path]:
        data = picture.encode(self.path.suffix)
        name = digest(os.fsencode(self.path.resolve()))
        with FileLock(Path(tempfile.gettempdir(), f"x2hdr-{name}.lock")):  # there, it leaves nothing beside the file
            place(self.path, data)
        return [self.path]


class Folder:
    """A folder, in which a result is a `stem`, such as out/trip/beach_2, and one file for each ending."""

    def __init__(self, root: Path, formats: str) -> None:
        suffixes = [export.format_of("." + name.strip(". ")) for name in formats.split(",")]
        self.endings = {"_ev.png" if suffix == ".png" else suffix: suffix for suffix in suffixes}
        make_writable(root)
        self.root = root
        self.stems: set[Path] = set()  # this run's results: two inputs that are alike still get two

    def candidates(self, name: Path) -> Iterator[tuple[Path, dict[str, Any], list[str]]]:
        """Each stem that a result of this name may take, with its record and the endings that exist."""
        for n in count(1):
            stem = self.root / (name if n == 1 else f"{name}_{n}")
            if stem not in self.stems:
                record = page.read_record(stem)
                endings = {*self.endings, *record.get("files", ())}
                yield stem, record, [ending for ending in endings if Path(f"{stem}{ending}").exists()]

    def earlier(self, name: Path, key: str) -> Iterator[tuple[Path, dict[str, str]]]:
        """The stems that other runs gave to this key, each with the digests of those of its files that are whole."""
        for stem, record, present in self.candidates(name):
            if not record and not present:
                return
            if record.get("key") == key and set(present) <= set(record["files"]):
                digests = {ending: digest(Path(f"{stem}{ending}").read_bytes()) for ending in present}
                yield stem, dict(digests.items() & record["files"].items())

    def done(self, name: Path, key: str) -> list[Path]:
        """The files of this result, if all that are asked for are there and whole."""
        for stem, whole in self.earlier(name, key):
            if whole.keys() >= self.endings.keys() and page.has_pixels(stem):
                return self.claim(stem)
        return []

    def write(self, picture: export.Export, name: Path, key: str, source: str) -> list[Path]:
        data = {ending: picture.encode(suffix) for ending, suffix in self.endings.items()}
        card, pixels = page.describe(picture, source)
        with self.lock((self.root / name).parent):
            stem, whole = next(self.earlier(name, key), None) or (self.first_free(name, data), {})
            paths = self.claim(stem)
            # The record goes first, so that whatever an interruption leaves is known as a result to mend.
            record = page.read_record(stem)
            known = record["files"] if record.get("key") == key else {}
            missing = {ending: content for ending, content in data.items() if ending not in whole}
            digests = known | {ending: digest(content) for ending, content in missing.items()}
            page.write_record(stem, {"key": key, "files": digests, "card": card}, pixels)
            for ending, content in missing.items():
                place(Path(f"{stem}{ending}"), content)
        return paths

    def first_free(self, name: Path, data: dict[str, bytes]) -> Path:
        """A stem is free if it has no files, or only these very ones: other settings can give the same picture."""
        return next(
            stem
            for stem, _, present in self.candidates(name)
            if all(holds(Path(f"{stem}{ending}"), data.get(ending)) for ending in present)
        )

    def claim(self, stem: Path) -> list[Path]:
        self.stems.add(stem)
        return [Path(f"{stem}{ending}") for ending in self.endings]

    def lock(self, folder: Path) -> FileLock:
        """It waits for other runs. The system frees it when its process ends, however that happens."""
        return FileLock(folder / page.RECORDS / "lock")

    def write_page(self) -> Path:
        with self.lock(self.root):
            return page.write(self.root, min(self.stems))
