"""The one training loop. A recipe says what an example and its loss are; the loop does the rest.

Each example is made from a seed that depends only on the step and its place in the batch. There is no loader or
random state to save, so a resumed run repeats an unbroken one exactly, and several processes repeat a single one.

    python train.py --task text
"""

import json
import math
import signal
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import default_collate
from tqdm import tqdm

import checkpoint
import devices
import files
import hdr_io
from muon import Muon

Batch = dict[str, Tensor]
STATE = "state.safetensors"


@dataclass(frozen=True)
class Settings:
    task: str
    model: str
    data: str
    out: str
    size: int
    steps: int
    batch: int  # examples in one step, over all processes
    lr: float
    accumulate: int = 1
    weight_decay: float = 0.01
    seed: int = 42
    weights: str | None = None
    encoding: str = "pu21"
    rank: int = 0
    crops: float = 0
    captions: str | None = None
    save_every: int = 0
    recompute: bool = False
    objective: str = "flow"
    losses: str = "all"
    refine: bool = False
    device: str = "cpu"
    dtype: str = "float32"


class Recipe(nn.Module):
    """What is trained: the parameters that require a gradient. `forward` gives a batch's mean loss."""

    from_scratch = False  # if so, Muon and a learning rate that warms up and decays; else AdamW at a constant rate
    validation_size = 64

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings

    def example(self, rng: np.random.Generator, held_out: bool) -> Batch:
        raise NotImplementedError

    def save(self, folder: Path) -> None:
        """Write what sample.py needs."""
        raise NotImplementedError

    def preview(self) -> Tensor:
        """An sRGB picture of how it is doing."""
        raise NotImplementedError


def processes() -> tuple[int, int]:
    """This process's number, and how many torchrun started."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def gaussian(rng: np.random.Generator, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, np.float32))


def learning_rate(step: int, settings: Settings, from_scratch: bool) -> float:
    if not from_scratch:
        return settings.lr
    return settings.lr * min(1, (step + 1) / 100, (settings.steps - step) / (0.4 * settings.steps))


class Trainer:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.settings = recipe, recipe.settings
        self.log: list[list[float]] = []  # each step's loss, and its validation loss or NaN
        self.interrupted = False
        self.folder, self.device = Path(self.settings.out), torch.device(self.settings.device)
        self.dtype = getattr(torch, self.settings.dtype)
        self.rank, self.world = processes()
        self.trained = {name: p for name, p in recipe.named_parameters() if p.requires_grad}
        self.parallel = DistributedDataParallel(recipe, find_unused_parameters=True) if self.world > 1 else None
        lr, decay = self.settings.lr, self.settings.weight_decay
        matrices = [p for p in self.trained.values() if recipe.from_scratch and p.ndim > 1 and min(p.shape[:2]) >= 16]
        others = [p for p in self.trained.values() if not any(p is m for m in matrices)]
        self.optimisers: list[torch.optim.Optimizer] = [torch.optim.AdamW(others, lr, weight_decay=decay, fused=True)]
        if matrices:
            self.optimisers.append(Muon(matrices, lr, decay, self.dtype))

    @property
    def step(self) -> int:
        return len(self.log)

    def loss(self, module: nn.Module, seeds: Sequence[tuple[int, ...]], held_out: bool = False) -> Tensor:
        batch = default_collate([self.recipe.example(np.random.default_rng(seed), held_out) for seed in seeds])
        with devices.autocast(self.device, self.dtype):
            return module({name: value.to(self.device) for name, value in batch.items()})

    def train_step(self) -> bool:
        """One update. Returns whether any process was asked to stop."""
        settings = self.settings
        seeds = [(settings.seed, self.step, i) for i in range(self.rank, settings.batch, self.world)]
        total = torch.zeros((), device=self.device)
        for part in range(settings.accumulate):
            with self.parallel.no_sync() if self.parallel and part < settings.accumulate - 1 else nullcontext():
                loss = self.loss(self.parallel or self.recipe, seeds[part :: settings.accumulate]) / settings.accumulate
                loss.backward()
            total += loss.detach()
        norm = nn.utils.clip_grad_norm_(self.trained.values(), 1.0)

        report = torch.stack([total / self.world, norm, total.new_tensor(self.interrupted)])
        if self.parallel:
            dist.all_reduce(report)
        mean_loss, gradient, stop = report.tolist()
        self.check(mean_loss + gradient)
        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = learning_rate(self.step, settings, self.recipe.from_scratch)
            optimiser.step()
            optimiser.zero_grad()
        self.log.append([mean_loss, math.nan])
        return stop > 0

    def check(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise ValueError(
                f"the loss is NaN or infinite at step {self.step}; {self.folder} keeps the last good state"
            )

    @torch.no_grad()
    def validate(self) -> float:
        """The loss on the same held-out examples, noise and times at every call."""
        size = self.settings.batch // self.world // self.settings.accumulate
        starts = range(0, self.recipe.validation_size, size)
        return float(np.mean([float(self.loss(self.recipe, [(s + i,) for i in range(size)], True)) for s in starts]))

    @torch.no_grad()
    def save(self) -> None:
        """After Ctrl-C, the slow parts are left out: torchrun waits only half a minute."""
        if self.log and not self.interrupted:
            self.log[-1][1] = self.validate()
            self.check(self.log[-1][1])
        tensors: dict[str, Tensor] = {f"weight/{name}": p for name, p in self.trained.items()}
        for optimiser in self.optimisers:
            for name, p in self.trained.items():
                tensors |= {f"{key}/{name}": value for key, value in optimiser.state.get(p, {}).items()}
        tensors["log"] = torch.tensor(self.log).view(-1, 2)
        checkpoint.write(self.folder / STATE, tensors, {"settings": json.dumps(asdict(self.settings))})
        rows = (f"{i},{loss:.6g},{held_out:.6g}\n".replace("nan", "") for i, (loss, held_out) in enumerate(self.log, 1))
        files.write(self.folder / "log.csv", "".join(["step,loss,validation\n", *rows]).encode())
        if self.log:
            self.recipe.save(self.folder)
        if not self.interrupted or self.step == self.settings.steps:
            hdr_io.write_png(self.preview_path(self.step), self.recipe.preview())

    def preview_path(self, step: int) -> Path:
        return self.folder / "previews" / f"{step:06}.png"

    def restore(self) -> None:
        tensors, _ = checkpoint.read(self.folder / STATE)
        self.log = tensors.pop("log").tolist()
        owner = {p: optimiser for optimiser in self.optimisers for p in optimiser.param_groups[0]["params"]}
        for full_name, value in tensors.items():
            key, name = full_name.split("/")
            p = self.trained[name]
            if key == "weight":
                p.data.copy_(value)
            else:
                owner[p].state[p][key] = (
                    torch.empty_like(p).copy_(value) if value.ndim else value.to(p.device, copy=True)
                )

    def run(self) -> bool:
        """Train to the last step, or until Ctrl-C. Returns whether it got there."""
        steps = self.settings.steps
        every = self.settings.save_every or min(500, max(25, steps // 5))
        if self.rank == 0 and self.step in (0, steps):  # a finished run may have been killed before its last file
            self.save()
        previous = signal.signal(signal.SIGINT, lambda *_: setattr(self, "interrupted", True))
        try:
            with tqdm(initial=self.step, total=steps, unit="step", mininterval=1, disable=self.rank > 0) as bar:
                while self.step < steps:
                    stop = self.train_step()
                    bar.update()
                    if stop:
                        self.interrupted = True
                        break
                    if self.rank == 0 and (self.step % every == 0 or self.step == steps):
                        self.save()
                        recent = np.mean([loss for loss, _ in self.log[-every:]])
                        bar.write(f"step {self.step}: loss {recent:.4f}, validation {self.log[-1][1]:.4f}")
            if self.rank == 0 and self.interrupted:
                self.save()
        finally:
            signal.signal(signal.SIGINT, previous)
        return self.step >= steps
