"""Which files a run of sample.py starts on: those named, and those in the folders named and in their subfolders.

Nothing is left out in silence. A file that cannot be read gets an error line, and the other kinds are counted.
"""

import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from x2hdr_lib.pictures import camera, hdr_io, mark, page, photo

SUFFIXES = {"raw": camera.SUFFIXES | hdr_io.SUFFIXES, "ldr": photo.SUFFIXES}


def check(path: Path, task: str) -> None:
    """Raise what a look at the name and the header can tell."""
    if not path.stat().st_size:
        raise ValueError("the file is empty")
    suffix = path.suffix.lower()
    if task == "ldr" and suffix in SUFFIXES["raw"]:
        raise ValueError("this is a RAW or HDR file: use --raw")
    if task == "ldr":
        photo.open_header(path).close()
    elif suffix not in hdr_io.SUFFIXES:
        try:
            camera.open_header(path).close()
        except ValueError:
            if suffix in photo.SUFFIXES:  # asked second, since a few cameras call their RAW files .tif
                raise ValueError("this is an ordinary photo: use --ldr") from None
            raise


def is_result(path: Path) -> bool:
    """Results carry a mark. Of those from version 0.1 only the EXR can be told, and it stands for all three files."""
    exr = path.with_name(re.sub(r"(\.jpg|_ev\.png)$", ".exr", path.name))
    return mark.read(path) is not None or (exr.suffix == ".exr" and hdr_io.attribute(exr, "checksum") is not None)


class Inputs:
    def __init__(self, given: list[Path], task: str, bracket: bool, report: Callable[[Path, Exception], None]) -> None:
        self.task = task
        self.report = report
        self.seen: set[str] = set()  # a file given twice is read once, and a link to a parent folder is no loop
        self.passed_over: Counter[str] = Counter()
        self.groups: dict[Path | None, tuple[list[Path], Path]] = {}  # the files of each result, and its name
        for item in given:
            if not item.is_dir():
                self.add(item, Path(item.name), None if bracket else item)
            elif self.is_new(item):
                paths = list(self.walk(item))
                if not paths:
                    report(item, ValueError(f"the folder holds no file for --{task}"))
                for path in paths:
                    self.add(path, path.relative_to(item), path.parent if bracket else path)
        if self.passed_over:
            kinds = ", ".join(f"{count} {kind}" for kind, count in self.passed_over.most_common())
            print(f"passed over: {kinds}", file=sys.stderr)

    def is_new(self, path: Path) -> bool:
        real = os.path.realpath(path) if path.is_dir() else os.path.join(os.path.realpath(path.parent), path.name)
        new = real not in self.seen
        self.seen.add(real)
        return new

    def add(self, path: Path, name: Path, group: Path | None) -> None:
        if self.is_new(path):
            self.groups.setdefault(group, ([], name.with_name(name.stem)))[0].append(path)

    def usable(self) -> list[tuple[list[Path], Path]]:
        """A bracket with one bad frame is left out as a whole."""
        return [(paths, name) for paths, name in self.groups.values() if sum(map(self.passes, paths)) == len(paths)]

    def passes(self, path: Path) -> bool:
        try:
            check(path, self.task)
        except Exception as error:
            self.report(path, error)
            return False
        return True

    def walk(self, folder: Path) -> Iterator[Path]:
        try:
            for path in sorted(folder.iterdir()):
                if path.name.startswith("."):
                    self.passed_over.update(["hidden"] if path.name != page.RECORDS else [])
                elif path.is_dir():
                    yield from self.walk(path) if self.is_new(path) else []
                elif kind := self.other_kind(path):
                    self.passed_over[kind] += 1
                else:
                    yield path
        except OSError as error:
            self.report(folder, error)

    def other_kind(self, path: Path) -> str | None:
        """What to count a file as, if it is no input."""
        suffix = path.suffix.lower()
        task = next((task for task in (self.task, *SUFFIXES) if suffix in SUFFIXES[task]), None)
        if page.is_page(path) if path.match("index*.html") else path.is_file() and is_result(path):
            return "made by X2HDR"
        if task is None:
            return ".xmp (read only as sidecars)" if suffix == ".xmp" else suffix or "without a suffix"
        return None if task == self.task else f"{suffix} (for --{task})"
