"""What the three commands share: a parser, and failures as one line and an exit status.

An error that the user can mend is a ValueError or an OSError whose message says how. Anything else is a bug.
"""

import argparse
import io
import math
import os
import shlex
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


def command(name: str, *arguments: object) -> str:
    """A line to paste, which calls one of the commands as this user does."""
    program = f"python {name}.py" if sys.argv[0].endswith(".py") else f"x2hdr-{name}"
    return f"{program} {shlex.join(map(str, arguments))}"


def explain(error: Exception) -> str:
    """One line for a failure that the user can mend. Anything else is a bug, and is raised again with its traceback."""
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "memory" in str(error).lower()):
        return "out of memory: close other programs, or lower --width and --height (to train, raise --accumulate)"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    if isinstance(error, OSError | ValueError):
        return " ".join(str(error).split())
    raise error


class Failures:
    """The inputs that failed, each told in one line as it happens, so that the others can go on."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}

    def report(self, name: object, error: Exception) -> None:
        from tqdm import tqdm  # prints above a progress bar

        self.reasons[str(name)] = explain(error)
        tqdm.write(f"error: {name}: {self.reasons[str(name)]}", file=sys.stderr)


def guard(run: Callable[[argparse.Namespace], int], args: argparse.Namespace) -> int:
    """Run a command, and turn its failure or Ctrl-C into a line and an exit status."""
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
