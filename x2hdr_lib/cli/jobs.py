"""The two ends of a run of sample.py: which inputs are worth starting on, and names that destroy nothing.

Each EXR records a checksum of its picture. So running a command again finds its own results and leaves them, while a
different picture of the same name gets a number.
"""

import filecmp
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from pathlib import Path

from torch import Tensor

from x2hdr_lib.pictures import camera, files, hdr_io, photo

SUFFIXES = {"raw": camera.SUFFIXES | hdr_io.SUFFIXES, "ldr": photo.SUFFIXES}
READERS = {"raw": camera.read, "ldr": photo.read}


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


def usable_inputs(given: list[Path], task: str, report: Callable[[Path, Exception], None]) -> list[Path]:
    """The files given, and those in the folders given, that pass `check`. The others are reported."""
    usable = []
    for item in dict.fromkeys(given):
        paths = files.find(item, SUFFIXES[task]) if item.is_dir() else [item]
        if not paths:
            report(item, ValueError(f"the folder holds no file for --{task}"))
        for path in paths:
            try:
                check(path, task)
                usable.append(path)
            except (OSError, ValueError) as error:
                report(path, error)
    return usable


class Outputs:
    """A folder, where each result gets three files, or the one file that the user named."""

    def __init__(self, out: Path, results: int, inputs: list[Path]) -> None:
        self.out, self.used = out, set[Path]()
        self.is_file = out.suffix.lower() in hdr_io.WRITABLE and not out.is_dir()
        if self.is_file and results > 1:
            raise ValueError(f"--out {out} is one file, but there are {results} pictures: give a folder")
        if self.is_file and out.exists() and any(path.exists() and out.samefile(path) for path in inputs):
            raise ValueError(f"--out {out} is the input itself, and would destroy it")
        if out.suffix.lower() in SUFFIXES["raw"] | SUFFIXES["ldr"] and not self.is_file and not out.is_dir():
            raise ValueError(f"cannot write {out.suffix}: use .exr, .hdr, .jpg or .png, or a folder")
        self.folder = out.parent if self.is_file else out
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise OSError(f"cannot write to the folder {self.folder}: {error.strerror}") from error

    def write(self, name: str, linear: Tensor, header: Mapping[str, str]) -> Iterator[Path]:
        """Yields each path once it is written."""
        if self.is_file:
            self.write_named_file(linear, header)
            yield self.out
            return
        # A name is free if it has no files, or if its EXR is this very result: running again then only fills gaps.
        checksum = zlib.crc32(linear.contiguous().numpy().data, zlib.crc32(repr(header).encode()))
        header = {**header, "checksum": f"{checksum:08x}"}
        for n in count(1):
            stem = name if n == 1 else f"{name}_{n}"
            paths = [self.folder / (stem + ending) for ending in (".exr", ".jpg", "_ev.png")]
            same = hdr_io.attribute(paths[0], "checksum") == header["checksum"]
            if paths[0] not in self.used and (same or not any(path.exists() for path in paths)):
                break
        self.used.add(paths[0])
        for path in paths:
            if not path.exists():
                hdr_io.write(path, linear, header)
            yield path

    def write_named_file(self, linear: Tensor, header: Mapping[str, str]) -> None:
        """The user chose this name, so a different file that already has it moves aside."""
        if not self.out.exists():
            return hdr_io.write(self.out, linear, header)
        with tempfile.TemporaryDirectory(prefix=".", dir=self.folder) as scratch:
            new = Path(scratch, self.out.name)
            hdr_io.write(new, linear, header)
            if not filecmp.cmp(new, self.out, shallow=False):
                names = (self.out.with_stem(f"{self.out.stem}_earlier{n}") for n in count(1))
                kept = self.out.rename(next(path for path in names if not path.exists()))
                print(f"{self.out} held another picture, which is now {kept}", file=sys.stderr)
                new.replace(self.out)
