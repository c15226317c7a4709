"""What the three commands share: a parser, and failures as one line and an exit status."""

import argparse
import io
import math
import os
import sys
from collections.abc import Callable

INTERRUPTED = 130


def parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    return number


def program(name: str) -> str:
    """How this user would call one of the commands."""
    return f"python {name}.py" if sys.argv[0].endswith(".py") else f"x2hdr-{name}"


def explain(error: Exception) -> str:
    """One line for a failure that the user can mend. Anything else is a bug, and is raised again with its traceback."""
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "memory" in str(error).lower()):
        return "out of memory: close other programs, or lower --width and --height (to train, raise --accumulate)"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    if isinstance(error, OSError | ValueError):
        return " ".join(str(error).split())
    raise error


def guard(run: Callable[[argparse.Namespace], int], args: argparse.Namespace) -> int:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # read by torch on Linux: huge pages for large tensors
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file name that the terminal cannot show must not stop the run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return run(args)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED
    except Exception as error:
        print(f"error: {explain(error)}", file=sys.stderr)
        return 1
