"""Which examples make up a step, and how passes and processes share them.

Each example is made from a seed that depends only on the step and its place in the batch. There is no loader or
random state to save, so a resumed run repeats an unbroken one exactly, and several processes repeat a single one.
"""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import default_collate

from x2hdr_lib.models import devices
from x2hdr_lib.training.recipe import Batch, Recipe

Pass = tuple[Batch, float]  # what goes through the network at once, and its share of the step's examples


def collate(recipe: Recipe, seeds: Sequence[tuple[int, ...]], held_out: bool = False, **size: int) -> Batch:
    return default_collate([recipe.example(np.random.default_rng(seed), held_out, **size) for seed in seeds])


def to_device(batch: Batch, device: torch.device) -> Batch:
    return {name: value.to(device) for name, value in batch.items()}


def of_step(recipe: Recipe, step: int) -> list[Pass]:
    """This process's passes."""
    settings, sizes = recipe.settings, recipe.sizes()
    size = sizes[step % len(sizes)]
    count = settings.batch_at(size)
    seeds = devices.my_share([(settings.seed, step, i) for i in range(count)])
    passes = [seeds[i :: settings.accumulate] for i in range(settings.accumulate)]
    sized = {"size": size} if settings.larger_sizes else {}
    return [(collate(recipe, part, False, **sized), len(part) / count) for part in passes if part]


def ahead(recipe: Recipe, start: int) -> Generator[list[Pass], None, None]:
    """Each step's passes from `start` on. A second thread prepares the next step's while this one's are in use."""
    with ThreadPoolExecutor(1) as worker:
        coming = worker.submit(of_step, recipe, start)
        for step in range(start + 1, recipe.settings.steps):
            passes = coming.result()
            coming = worker.submit(of_step, recipe, step)
            yield passes
        yield coming.result()


def sum_gradients(weights: list[Tensor]) -> None:
    """Give every process the sum of all their gradients, in one exchange."""
    if not dist.is_initialized():
        return
    flat = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights])
    dist.all_reduce(flat)
    for weight, total in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
        if weight.grad is not None or total.any():  # a weight that no process used stays without a gradient
            weight.grad = torch.empty_like(weight).copy_(total.view(weight.shape))
