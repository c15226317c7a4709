"""The one training loop. A recipe says what an example and its loss are; `Trainer.train_step` does the rest.

Each example is made from a seed that depends only on the step and its place in the batch. There is no loader or
random state to save, so a resumed run repeats an unbroken one exactly, and several processes repeat a single one.
"""

import json
import math
import signal
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import default_collate
from tqdm import tqdm

from x2hdr_lib.models import checkpoint, devices
from x2hdr_lib.pictures import files, hdr_io
from x2hdr_lib.training.muon import Muon
from x2hdr_lib.training.recipe import Recipe
from x2hdr_lib.training.train_settings import STATE, Settings, refuse_used


class Trainer:
    def __init__(self, kind: type[Recipe], settings: Settings, resume: bool) -> None:
        if not resume:
            refuse_used(Path(settings.out), "choose another folder, or add --resume")
        torch.manual_seed(settings.seed)  # for the first weights
        self.recipe = recipe = kind(settings)
        self.settings = settings
        self.folder, self.device = Path(self.settings.out), torch.device(self.settings.device)
        self.dtype = getattr(torch, self.settings.dtype)
        self.log: list[list[float]] = []  # each step's loss, and its validation loss or NaN
        self.interrupted = False
        self.processes = devices.world_size()
        self.parallel = DistributedDataParallel(recipe, find_unused_parameters=True) if self.processes > 1 else None

        self.trained = {name: p for name, p in recipe.named_parameters() if p.requires_grad}
        for_muon = [p for p in self.trained.values() if recipe.from_scratch and Muon.suits(p)]
        for_adam = [p for p in self.trained.values() if not (recipe.from_scratch and Muon.suits(p))]
        lr, decay = self.settings.lr, self.settings.weight_decay
        self.optimisers: list[torch.optim.Optimizer] = [torch.optim.AdamW(for_adam, lr, weight_decay=decay, fused=True)]
        if for_muon:
            self.optimisers.append(Muon(for_muon, lr, decay, self.dtype))
        if resume:
            self.restore()

    @property
    def step(self) -> int:
        return len(self.log)

    @property
    def finished(self) -> bool:
        return self.step >= self.settings.steps

    def run(self) -> None:
        """Train to the last step, or until Ctrl-C. Only the first process writes files."""
        steps, first = self.settings.steps, devices.rank() == 0
        every = self.settings.save_every or min(500, max(25, steps // 5))
        if first and self.step in (0, steps):  # a finished run may have been killed before its last file
            self.save()
        usual_ctrl_c = signal.signal(signal.SIGINT, lambda *_: setattr(self, "interrupted", True))
        try:
            with tqdm(initial=self.step, total=steps, unit="step", mininterval=1, disable=not first) as bar:
                while not self.finished:
                    stop = self.train_step()
                    bar.update()
                    if stop:
                        self.interrupted = True
                        break
                    if first and (self.step % every == 0 or self.finished):
                        self.save()
                        recent = np.mean([loss for loss, _ in self.log[-every:]])
                        bar.write(f"step {self.step}: loss {recent:.4f}, validation {self.log[-1][1]:.4f}")
            if first and self.interrupted:
                self.save()
        finally:
            signal.signal(signal.SIGINT, usual_ctrl_c)

    def train_step(self) -> bool:
        """One update. Returns whether any process was asked to stop."""
        seeds = devices.my_share([(self.settings.seed, self.step, i) for i in range(self.settings.batch)])
        passes = self.settings.accumulate
        total = torch.zeros((), device=self.device)
        for i in range(passes):  # processes exchange their gradients only after the last pass
            with self.parallel.no_sync() if self.parallel and i < passes - 1 else nullcontext():
                loss = self.loss(self.parallel or self.recipe, seeds[i::passes]) / passes
                loss.backward()
            total += loss.detach()
        norm = nn.utils.clip_grad_norm_(self.trained.values(), 1.0)

        sums = torch.stack([total / self.processes, norm, total.new_tensor(self.interrupted)])
        if self.parallel:  # so that all processes stop at the same step, for a NaN or for Ctrl-C
            dist.all_reduce(sums)
        mean_loss, gradient_norm, interruptions = sums.tolist()
        self.check_finite(mean_loss, gradient_norm)

        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = self.learning_rate()
            optimiser.step()
            optimiser.zero_grad()
        self.log.append([mean_loss, math.nan])
        return interruptions > 0

    def loss(self, module: nn.Module, seeds: Sequence[tuple[int, ...]], held_out: bool = False) -> Tensor:
        batch = default_collate([self.recipe.example(np.random.default_rng(seed), held_out) for seed in seeds])
        with devices.autocast(self.device, self.dtype):
            return module({name: value.to(self.device) for name, value in batch.items()})

    def learning_rate(self) -> float:
        """From scratch, it rises over 100 steps, holds, and falls to zero over the last 40% of the run."""
        lr, steps = self.settings.lr, self.settings.steps
        if not self.recipe.from_scratch:
            return lr
        return lr * min((self.step + 1) / 100, 1, (steps - self.step) / (0.4 * steps))

    def check_finite(self, *values: float) -> None:
        if not all(map(math.isfinite, values)):
            raise ValueError(f"the loss is NaN or Inf at step {self.step}; {self.folder} keeps the last good state")

    @torch.no_grad()
    def validate(self) -> float:
        """The loss on the same held-out examples, noise and times at every call."""
        size = self.settings.batch // self.processes // self.settings.accumulate
        batches = [[(start + i,) for i in range(size)] for start in range(0, self.recipe.validation_size, size)]
        return float(np.mean([float(self.loss(self.recipe, seeds, held_out=True)) for seeds in batches]))

    @torch.no_grad()
    def save(self) -> None:
        """After Ctrl-C, validation and the preview are left out: torchrun waits only half a minute."""
        if self.log and not self.interrupted:
            self.log[-1][1] = self.validate()
            self.check_finite(self.log[-1][1])
        checkpoint.write(self.folder / STATE, self.state(), {"settings": json.dumps(asdict(self.settings))})
        rows = [f"{i},{loss:.6g},{validation:.6g}\n" for i, (loss, validation) in enumerate(self.log, 1)]
        files.write(self.folder / "log.csv", "".join(["step,loss,validation\n", *rows]).replace("nan", "").encode())
        if self.log:
            self.recipe.save(self.folder)
        if not self.interrupted or self.finished:
            hdr_io.write_png(self.preview_path(self.step), self.recipe.preview())

    def preview_path(self, step: int) -> Path:
        return self.folder / "previews" / f"{step:06}.png"

    def state(self) -> dict[str, Tensor]:
        """The log, and each trained tensor as weight/NAME, with what its optimiser remembers as KEY/NAME."""
        tensors = {"log": torch.tensor(self.log).view(-1, 2)}
        for name, p in self.trained.items():
            tensors[f"weight/{name}"] = p
            for optimiser in self.optimisers:
                tensors |= {f"{key}/{name}": value for key, value in optimiser.state.get(p, {}).items()}
        return tensors

    def restore(self) -> None:
        tensors, _ = checkpoint.read(self.folder / STATE)
        self.log = tensors.pop("log").tolist()
        optimiser_of = {p: optimiser for optimiser in self.optimisers for p in optimiser.param_groups[0]["params"]}
        for full_name, value in tensors.items():
            key, name = full_name.split("/")
            p = self.trained[name]
            if key == "weight":
                p.data.copy_(value)
            elif value.ndim:  # a moment, which must lie in memory as its weight does
                optimiser_of[p].state[p][key] = torch.empty_like(p).copy_(value)
            else:  # AdamW's count of steps
                optimiser_of[p].state[p][key] = value.to(p.device, copy=True)
