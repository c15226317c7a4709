"""A run of sample.py as a list of jobs, one for each input and prompt.

While the network works on one job, a thread reads the next and another writes the last. So at most three pictures are
in memory, however long the list is. A single job uses no thread.
"""

import argparse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from tqdm import tqdm

import x2hdr
from x2hdr_assets import ASSETS
from x2hdr_lib.cli import console, sample_outputs
from x2hdr_lib.cli.sample_inputs import Inputs
from x2hdr_lib.cli.sample_outputs import File, Folder, digest
from x2hdr_lib.models import prompts
from x2hdr_lib.models.loader import Choice
from x2hdr_lib.models.picture_options import Options
from x2hdr_lib.pictures import files, source
from x2hdr_lib.pictures.export import FORMATS, Export, format_of
from x2hdr_lib.pictures.result import Result

LARGE = 2**26  # bytes; weights above this are told apart by size and date, since reading them would take too long


@dataclass
class Job:
    paths: list[Path]  # one file, the frames of a bracket, or none for text
    name: Path  # within the output folder, and without a suffix
    prompt: str
    options: Options
    key: str = ""  # a digest of all that decides the result
    source: Any = None  # what was read

    def __str__(self) -> str:
        return " + ".join(map(str, self.paths)) or self.prompt

    def take_source(self) -> Any:
        """The job lets go of it, so that its memory is freed as soon as the model has no more use for it."""
        source = self.source
        self.source = None
        return source

    def memory_advice(self, error: Exception) -> str:
        if "CUDA" in str(error) or "MPS" in str(error):
            return "on the GPU; try --bits 8 for flux, a lower --width, or --device cpu"
        if self.paths and self.options.fuse:
            return "the result has the input's full size; close other programs, give this file alone, or use --no-fuse"
        return "close other programs, or lower --width and --height"


def version(choice: Choice) -> list[object]:
    """What the weights and the code hold. A version number would miss the edits of someone who is experimenting."""
    root = Path(x2hdr.__file__).parent
    paths = [root / f"{name}.py" for name in ("pu21", "diffusion", "lora", "flux_model", "sd15_model", "x2hdr")]
    paths += sorted(root.glob("x2hdr_lib/**/*.py"))
    for item in [ASSETS, *(Path(given) for given in (choice.weights, choice.lora, choice.vae) if given)]:
        paths += [item] if item.is_file() else sorted([*item.rglob("*.safetensors"), *item.rglob("*.json")])
    stats = {path: path.stat() for path in paths}
    return [digest(p.read_bytes()) if s.st_size < LARGE else (s.st_size, s.st_mtime_ns) for p, s in stats.items()]


class Batch:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.task = "raw" if args.raw else "ldr" if args.ldr else "text"
        self.failures = console.Failures()
        self.last_failure = ""
        self.writing: list[Callable[[], None]] = []  # at most one: call it to wait until that result is written

        options = Options(**{field.name: getattr(args, field.name) for field in fields(Options)})
        lines = prompts.read(args.prompts) if args.prompts else [(args.prompt or "", {})]
        requests = [(prompt, replace(options, **its_own)) for prompt, its_own in lines]
        self.prompts = [prompt for prompt, _ in requests]
        if given := args.raw or args.ldr or []:
            inputs = Inputs(given, self.task, args.bracket, self.failures.report)
            self.jobs = [Job(paths, name, *request) for paths, name in inputs.usable() for request in requests]
        else:
            self.jobs = [Job([], Path(f"text_{n:03}"), *request) for n, request in enumerate(requests, 1)]
        if self.jobs:
            self.out = sample_outputs.choose(args.out, args.formats, len(self.jobs), [*given, *self.jobs[0].paths])

    def run(self, read: Callable[[list[Path]], Any], make: Callable[[Job], None], choice: Choice) -> int:
        """Returns the exit status. `make` takes a job whose source has been read, and ends by calling `write`."""
        in_folder = isinstance(self.out, Folder)
        settings = (choice, self.args.exposure, self.args.keep_location, version(choice) if in_folder else None)

        def prepare(job: Job) -> list[Path]:
            """The job's files if it is done. Else its source is read."""
            if isinstance(self.out, Folder):
                notes = [note for path in job.paths for note in source.sidecars(path, self.task) if note.is_file()]
                contents = [digest(files.read_picture(path)) for path in job.paths + notes if path.stat().st_size]
                job.key = digest(ascii((settings, job.prompt, job.options, contents)).encode())
                if paths := self.out.done(job.name, job.key):
                    return paths
            job.source = read(job.paths)
            return []

        jobs: list[Any] = [*self.jobs, None]
        bar = tqdm(pairwise(jobs), total=len(self.jobs), unit="picture", leave=False, disable=None)
        try:
            with ThreadPoolExecutor(2) as self.threads, bar:
                prepared = self.start(prepare, jobs[0])
                for job, following in bar:
                    is_ready = self.receive(job, prepared)
                    if following:
                        prepared = self.start(prepare, following)
                    if is_ready:
                        self.attempt(make, job)
        finally:  # also after Ctrl-C: what the model has finished is kept
            self.finish_writing()
            if isinstance(self.out, Folder) and self.out.stems:
                print(f"{self.out.write_page()}  (open this in a browser to see the results)")
        return 1 if self.failures.reasons else 0

    def start(self, work: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        """Returns a function that waits for the work and gives its value."""
        return self.threads.submit(work, *arguments).result if len(self.jobs) > 1 else partial(work, *arguments)

    def receive(self, job: Job, prepared: Callable[[], list[Path]]) -> bool:
        """Whether the model is needed."""
        try:
            done = prepared()
        except Exception as error:
            self.fail(job, error)
            return False
        if done:
            self.finish_writing()
            tell(job, "already done", done)
        return not done

    def attempt(self, make: Callable[[Job], None], job: Job) -> None:
        """A failure is that picture's own, unless it is the model's: a file of weights, or the same twice in a row."""
        try:
            make(job)
            self.last_failure = ""
        except Exception as error:
            ends_run = len(self.jobs) == 1 or isinstance(error, OSError) or repr(error) == self.last_failure
            if ends_run and not console.out_of_memory(error):
                raise
            self.last_failure = repr(error)
            self.fail(job, error)

    def fail(self, job: Job, error: Exception) -> None:
        self.finish_writing()  # keeps the lines in the order of the jobs
        self.failures.report(job, error, job.memory_advice(error))

    def write(self, job: Job, result: Result) -> None:
        self.finish_writing()
        self.writing.append(self.start(self.write_now, job, result))

    def write_now(self, job: Job, result: Result) -> None:
        try:
            picture = Export(result, self.args.exposure, self.args.keep_location)
            if isinstance(self.out, File):
                paths = self.out.write(picture)
            else:
                paths = self.out.write(picture, job.name, job.key, " + ".join(path.name for path in job.paths))
            tell(job, picture.summary(), paths)
        except Exception as error:
            self.failures.report(job, error, job.memory_advice(error))

    def finish_writing(self) -> None:
        while self.writing:
            self.writing.pop()()


def tell(job: Job, summary: str, paths: list[Path]) -> None:
    lines = [f"{path}  ({FORMATS[format_of(path.suffix)]})" for path in paths]
    console.say("\n".join([f"{job}: {summary}", *lines]))
