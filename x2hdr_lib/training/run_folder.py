"""All that happens around the loop of train.py: the run's folder, its log, validating, saving, stopping and resuming.

Of several processes, only the first writes files.
"""

import json
import math
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from x2hdr_lib.models import checkpoint, devices
from x2hdr_lib.pictures import files, hdr_io
from x2hdr_lib.training import batches
from x2hdr_lib.training.recipe import Recipe
from x2hdr_lib.training.train_settings import STATE, Settings, refuse_used


def say(line: str) -> None:
    if devices.rank() == 0:
        tqdm.write(line)


@contextmanager
def started(settings: Settings, resume: bool) -> Iterator[None]:
    """Inside it the processes are joined, and torch's generator is seeded, so that all draw the same first weights."""
    if not resume:
        refuse_used(Path(settings.out), "choose another folder, or add --resume")
    say(f"model {settings.model}, task {settings.task}, device {settings.device}, {settings.dtype}")
    with devices.process_group(torch.device(settings.device)), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        yield


class Run:
    def __init__(self, recipe: Recipe, optimisers: list[torch.optim.Optimizer], resume: bool) -> None:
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

    def steps(self) -> Iterator[list[batches.Pass]]:
        """The passes of each step that is left, until Ctrl-C. The caller trains on them, and calls `record`."""
        steps, first = self.settings.steps, devices.rank() == 0
        every = self.settings.save_every or min(500, max(25, steps // 5))
        if first and self.step in (0, steps):  # a finished run may have been killed before its last file
            self.save()
        usual_ctrl_c = signal.signal(signal.SIGINT, lambda *_: setattr(self, "signalled", True))
        try:
            with tqdm(initial=self.step, total=steps, unit="step", mininterval=1, disable=not first) as bar:
                while not self.finished and not self.stopped:
                    passes = batches.of_step(self.recipe, self.step)
                    yield [(batches.to_device(batch, self.device), share) for batch, share in passes]
                    bar.update()
                    if first and (self.step % every == 0 or self.finished or self.stopped):
                        self.save()
                        recent = np.mean([loss for loss, _ in self.log[-every:]])
                        say(f"step {self.step}: loss {recent:.4f}, validation {self.log[-1][1]:.4f}")
        finally:
            signal.signal(signal.SIGINT, usual_ctrl_c)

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
        count = self.settings.batch // devices.world_size() // self.settings.accumulate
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
        checkpoint.write(self.folder / STATE, self.state(), {"settings": json.dumps(asdict(self.settings))})
        rows = [f"{i},{loss:.6g},{validation:.6g}\n" for i, (loss, validation) in enumerate(self.log, 1)]
        files.write(self.folder / "log.csv", "".join(["step,loss,validation\n", *rows]).replace("nan", "").encode())
        if self.log:
            self.recipe.save(self.folder)
        if not self.stopped or self.finished:
            hdr_io.write_png(self.preview_path(self.step), self.recipe.preview())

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
