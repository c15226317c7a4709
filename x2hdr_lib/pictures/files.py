"""Finding and reading inputs, and writing outputs so that a crash or a full disk never leaves half a file.

Renaming a file is atomic and writing one is not, so every output is written under another name first.
"""

import os
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

MAX_PIXELS = 250_000_000  # above every camera; a header that claims more is refused before its pixels are read


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(f"{width}x{height} is over the limit of {MAX_PIXELS // 10**6} megapixels")


def find(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """The visible files of a folder that end in one of these suffixes, in any letter case."""
    return sorted(p for p in folder.iterdir() if p.suffix.lower() in suffixes and not p.name.startswith("."))


def write(path: Path, data: bytes | bytearray | memoryview) -> None:
    """The data go to a hidden file, which takes the name `path` only once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def lock(path: Path) -> Iterator[None]:
    """Hold the lock file `path`, or raise BlockingIOError at once if another holds it.

    The system frees the lock when its process ends, however that happens. The empty file may stay, and blocks nobody.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(path, thread_local=False).acquire(blocking=False)
    except filelock.Timeout:
        raise BlockingIOError(f"{path.parent} is in use by another run") from None
    with held:
        yield


def read_picture(path: Path) -> bytes:
    if path.stat().st_size > 16 * MAX_PIXELS:
        raise ValueError(f"the file is over the limit of {16 * MAX_PIXELS // 10**9} GB")
    return path.read_bytes()


@contextmanager
def decoding() -> Iterator[None]:
    """A decoder may raise anything at a damaged file. Callers get a ValueError."""
    try:
        yield
    except Exception as error:
        if type(error) in (ValueError, MemoryError) or getattr(error, "errno", None):  # these name their own cause
            raise
        raise ValueError(f"damaged or cut off ({error})") from error


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from error
