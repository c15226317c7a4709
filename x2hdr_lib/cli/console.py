"""What the three commands share: a parser, and failures as one line and an exit status.

An error that the user can mend is a ValueError or an OSError whose message says how. Anything else is a bug.
"""

import argparse
import ctypes
import errno
import gc
import io
import logging
import math
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

INTERRUPTED = 130
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
MEMORY_ADVICE = "close other programs, or work at a smaller size"


def parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    return number


def command(name: str, *arguments: object) -> str:
    """A line to paste, which calls one of the commands as this user does."""
    program = f"python {name}.py" if sys.argv[0].endswith(".py") else f"x2hdr-{name}"
    return f"{program} {shlex.join(map(str, arguments))}"


def out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "memory" in str(error).lower())


def explain(error: Exception, memory_advice: str) -> str | None:
    """One line for a failure that the user can mend, or None."""
    if out_of_memory(error):
        return f"out of memory: {memory_advice}"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return " ".join(str(error).split()) if isinstance(error, OSError | ValueError) else None


def say(line: str, file: TextIO | None = None) -> None:
    """Print above a progress bar."""
    from tqdm import tqdm

    tqdm.write(line, file)


class Failures:
    """The inputs that failed, each told in one line as it happens, so that the others can go on."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}

    def report(self, name: object, error: Exception, memory_advice: str = MEMORY_ADVICE) -> None:
        """A damaged file can make a library raise anything at all, so every error counts."""
        reason = explain(error, memory_advice) or " ".join(f"failed with {type(error).__name__}: {error}".split())
        if self.reasons.get(str(name)) != reason:
            say(f"error: {name}: {reason}", sys.stderr)
        self.reasons[str(name)] = reason

    @contextmanager
    def attempt(self, file: object) -> Iterator[None]:
        try:
            with redirect_stdout(None):  # where OpenEXR prints its own complaint
                yield
        except Exception as error:
            self.report(file, error)


class Unbreakable:
    """A stream that outlives its reader, so that `| head -1` or a closed terminal does not stop the work."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        if isinstance(stream, io.TextIOWrapper):  # nor must a file name that the terminal cannot show
            stream.reconfigure(errors="backslashreplace")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO, errno.EINVAL):  # the last is Windows' closed pipe
                raise
            discard(self.stream.fileno())
        return len(text)


def discard(descriptor: int) -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """A damaged file gets our one line, and none from its decoder. C libraries print straight to descriptor 2."""
    for name in ("tifffile", "imagecodecs"):
        logging.getLogger(name).disabled = True
    warnings.filterwarnings("ignore", module="PIL")
    if sys.stderr is sys.__stderr__:
        sys.stderr = open(os.dup(2), "w")  # noqa: SIM115 (it stays open: loggers keep their stream until exit)
    with open(os.dup(2), "wb") as terminal:
        discard(2)
        try:
            yield
        finally:
            os.dup2(terminal.fileno(), 2)


def set_up_libraries() -> None:
    """Settings of the whole process, which a command may change and the library may not."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # read by torch on Linux as it loads: huge pages for tensors
    if sys.platform == "linux":  # by default, malloc hands each tile's memory back to the kernel and asks for it again
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 31 * 2**20)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 192 * 2**20)
    first = "torch" not in sys.modules
    gc.disable()  # torch makes a million objects as it loads, and none is garbage
    from PIL import Image

    from x2hdr_lib.pictures import files, hdr_io

    if first:
        gc.freeze()
    gc.enable()
    Image.MAX_IMAGE_PIXELS = files.MAX_PIXELS  # Pillow's own limit is below a 200-megapixel phone's
    hdr_io.use_all_cores()


def guard(
    run: Callable[[argparse.Namespace], int],
    args: argparse.Namespace,
    memory_advice: str = MEMORY_ADVICE,
    quiet: bool = False,
) -> int:
    """Run a command, and turn its failure or Ctrl-C into a line and an exit status."""
    with (
        quiet_libraries() if quiet else nullcontext(),
        redirect_stdout(cast(TextIO, Unbreakable(sys.stdout))),
        redirect_stderr(cast(TextIO, Unbreakable(sys.stderr))),
    ):
        try:
            set_up_libraries()
            return run(args)
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            return INTERRUPTED
        except Exception as error:
            if (reason := explain(error, memory_advice)) is None:
                raise
            print(f"error: {reason}", file=sys.stderr)
            return 1
