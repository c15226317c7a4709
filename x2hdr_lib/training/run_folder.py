"""All that happens around the loop of train.py: the run's folder, its log, validating, saving, stopping and resuming.

Of several processes, only the first writes files.
"""

import json
import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from x2hdr_lib.models import checkpoint, devices
from x2hdr_lib.pictures import files, hdr_io, rgb
from x2hdr_lib.training import batches, figures, fingerprint, metadata
from x2hdr_lib.training.recipe import Recipe
from x2hdr_lib.training.train_settings import STATE, Settings


def say(line: str) -> None:
    if devices.rank() == 0:
        tqdm.write(line)


def refuse_used(folder: Path, advice: str) -> None:
    """A run that ended before it saved a step has left nothing to lose."""
    spare = {"cache"}
    if (folder / STATE).is_file() and not len(checkpoint.read(folder / STATE)[0]["log"]):
        spare |= {STATE, "log.csv", "previews"}
    if any(path.name not in spare for path in folder.glob("[!.]*")):
        raise ValueError(f"{folder} is not empty: {advice}")


def announce_data(settings: Settings) -> list[metadata.Scene]:
    scenes, notes = metadata.survey(Path(settings.data), Path(settings.captions) if settings.captions else None)
    for note in notes:
        say(note)
    return scenes


def check_data(settings: Settings, scenes: list[metadata.Scene], resume: bool) -> str:
    """The data's fingerprint. With other data, a resumed run would validate on scenes that it had trained on."""
    photos = sorted(Path(settings.photos).glob("[!.]*")) if settings.photos else []
    scenes = scenes + [metadata.Scene(path) for path in photos if path.is_file()]
    now = fingerprint.of_data(scenes, settings.cache_folder / "hashes.json")
    stored = checkpoint.read(Path(settings.out, STATE))[1].get("data") if resume else None
    if stored and (then := json.loads(stored)) != now:
        changed = sorted({name for name, _ in {*map(tuple, then)} ^ {*map(tuple, now)}}) or ["their order"]
        advice = "put them back, or start a new run from this one's result with --lora, --vae or --weights"
        raise ValueError(f"the data have changed since {settings.out} began ({metadata.some(changed)}): {advice}")
    return json.dumps(now)


@contextmanager
def started(settings: Settings, resume: bool) -> Iterator[str]:
    """Claim the folder, join the processes and seed the first weights, alike in all. Gives the data's fingerprint."""
    say(f"model {settings.model}, task {settings.task}, device {settings.device}, {settings.dtype}")
    scenes = announce_data(settings)
    data = ""
    with ExitStack() as stack:
        if devices.rank() == 0:
            stack.enter_context(files.lock(Path(settings.out, ".lock")))
            if not resume:
                refuse_used(Path(settings.out), "choose another --out, or add --resume")
        stack.enter_context(devices.process_group(torch.device(settings.device)))
        if devices.rank() == 0:
            data = check_data(settings, scenes, resume)
        devices.wait_for_all()
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(settings.seed)
        yield data


@contextmanager
def on_signals(act: Callable[[], None]) -> Iterator[None]:
    """Ctrl-C, a scheduler's SIGTERM, and the SIGHUP of a closed terminal, unless nohup has turned that off."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    with ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else []:
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: act()))
        yield


class Run:
    def __init__(self, recipe: Recipe, optimisers: list[torch.optim.Optimizer], data: str, resume: bool) -> None:
        self.data = data
        self.recipe = recipe
        self.settings = recipe.settings
        self.folder = Path(self.settings.out)
        self.device = torch.device(self.settings.device)
        self.trained = {name: p for name, p in recipe.named_parameters() if p.requires_grad}
        self.optimiser_of = {p: each for each in optimisers for p in each.param_groups[0]["params"]}
        self.log: list[list[float]] = []  # each step's loss, and its validation loss or NaN
        self.signalled = False  # this process was asked to stop
        self.stopped = False  # any was
        if resume:
            self.restore()

    @property
    def step(self) -> int:
        return len(self.log)

    @property
    def finished(self) -> bool:
        return self.step >= self.settings.steps

    def steps(self) -> Iterator[Iterator[batches.Pass]]:
        """The passes of each step that is left, until a signal. The caller trains on them, and calls `record`."""
        steps = self.settings.steps
        first = devices.rank() == 0
        every = self.settings.save_every or min(500, max(25, steps // 5))
        say("\n".join(self.recipe.describe()))
        if first and (self.step == 0 or self.finished):  # a finished run may have been killed before its last file
            self.save()
        if self.finished:
            return
        with (
            on_signals(lambda: setattr(self, "signalled", True)),
            closing(batches.ahead(self.recipe, self.step)) as prepared,
            tqdm(initial=self.step, total=steps, unit="step", mininterval=1, disable=not first) as bar,
        ):
            for passes in prepared:
                yield ((batches.to_device(batch, self.device), share) for batch, share in passes)
                bar.set_postfix_str(f"loss {self.recent_loss(20):.4f}", refresh=False)
                bar.update()
                if first and (self.step % every == 0 or self.finished or self.stopped):
                    self.save()
                if self.stopped:
                    break
                if self.step % every == 0 or self.finished:
                    say(f"step {self.step}: loss {self.recent_loss(every):.4f}, validation {self.log[-1][1]:.4f}")

    def recent_loss(self, steps: int) -> float:
        return float(np.mean([loss for loss, _ in self.log[-steps:]]))

    def record(self, loss: Tensor, gradient_norm: Tensor) -> None:
        """All processes stop at the same step, for a NaN or for a signal to any of them."""
        sums = torch.stack([loss, gradient_norm.to(loss), loss.new_tensor(self.signalled)])
        if dist.is_initialized():
            dist.all_reduce(sums)
        total, norm, signals = sums.tolist()
        self.check_finite(total + norm)
        self.log.append([total, math.nan])
        self.stopped = signals > 0

    def check_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise ValueError(f"the loss is NaN or Inf at step {self.step}; {self.folder} keeps the last good state")

    @torch.no_grad()
    def validate(self) -> float:
        """The loss on the same held-out examples, noise and times at every call."""
        count = self.settings.pass_at(self.recipe.sizes()[0])
        losses = []
        for start in range(0, self.recipe.validation_size, count):
            batch = batches.collate(self.recipe, [(start + i,) for i in range(count)], held_out=True)
            with devices.autocast(self.device, getattr(torch, self.settings.dtype)):
                losses.append(float(self.recipe(batches.to_device(batch, self.device))))
        return float(np.mean(losses))

    @torch.no_grad()
    def save(self) -> None:
        """After a signal, validation and the preview are left out: torchrun waits only half a minute."""
        if self.log and not self.stopped:
            self.log[-1][1] = self.validate()
            self.check_finite(self.log[-1][1])
        header = {"settings": json.dumps(asdict(self.settings)), "data": self.data}
        checkpoint.write(self.folder / STATE, self.state(), header)
        rows = [f"{i},{loss:.6g},{validation:.6g}\n" for i, (loss, validation) in enumerate(self.log, 1)]
        files.write(self.folder / "log.csv", "".join(["step,loss,validation\n", *rows]).replace("nan", "").encode())
        if self.log:
            self.recipe.save(self.folder)
            if self.recipe.keeps_saves:
                self.recipe.save(self.folder / "saves" / f"{self.step:06}")
            hdr_io.write_png(self.folder / "loss.png", figures.loss_curve(self.log))
        if not self.stopped or self.finished:
            self.write_previews()

    def write_previews(self) -> None:
        preview = self.recipe.preview()
        hdr_io.write_png(self.preview_path(self.step), preview)
        if self.log and self.preview_path(0).exists():
            with Image.open(self.preview_path(0)) as image:
                before = rgb.from_array(np.asarray(image.convert("RGB")))
            hdr_io.write_png(self.folder / "before_after.png", figures.before_and_after(before, preview, self.step))

    def preview_path(self, step: int) -> Path:
        return self.folder / "previews" / f"{step:06}.png"

    def state(self) -> dict[str, Tensor]:
        """The log, and each trained tensor as weight/NAME, with its optimiser's state as KEY/NAME."""
        tensors = {"log": torch.tensor(self.log).view(-1, 2)}
        for name, p in self.trained.items():
            tensors[f"weight/{name}"] = p
            tensors |= {f"{key}/{name}": value for key, value in self.optimiser_of[p].state.get(p, {}).items()}
        return tensors

    def restore(self) -> None:
        tensors, _ = checkpoint.read(self.folder / STATE)
        self.log = tensors.pop("log").tolist()
        for full_name, value in tensors.items():
            key, name = full_name.split("/")
            p = self.trained[name]
            if key == "weight":
                p.data.copy_(value)
            elif value.ndim:  # a moment, which must lie in memory as its weight does
                self.optimiser_of[p].state[p][key] = torch.empty_like(p).copy_(value)
            else:  # AdamW's count of steps
                self.optimiser_of[p].state[p][key] = value.to(p.device, copy=True)
