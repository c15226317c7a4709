"""What the one training loop, in train.py, is handed: examples and a loss."""

from pathlib import Path

import numpy as np
from torch import Tensor, nn

from x2hdr_lib.training.hdr_data import Pool
from x2hdr_lib.training.train_settings import Settings

Batch = dict[str, Tensor]


class Recipe(nn.Module):
    """What is trained: the parameters that require a gradient. `forward` gives a batch's mean loss."""

    from_scratch = False  # if so, Muon and a learning rate that warms up and decays; else AdamW at a constant rate
    validation_size = 64
    keeps_saves = False  # whether each save's result is kept, and not only the last

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings

    def example(self, rng: np.random.Generator, held_out: bool) -> Batch:
        """One example with its noise and time, made of nothing but `rng`. Held-out ones are for validation."""
        raise NotImplementedError

    def save(self, folder: Path) -> None:
        """Write what sample.py needs."""
        raise NotImplementedError

    def preview(self) -> Tensor:
        """An sRGB picture of how it is doing."""
        raise NotImplementedError

    def sizes(self) -> list[int]:
        """Steps take them in turn. A recipe that has several takes a `size` in `example` too."""
        return [self.settings.size]

    def describe(self) -> list[str]:
        """Lines that say what it trains on."""
        pools = [value for value in vars(self).values() if isinstance(value, Pool)]
        return [line for pool in pools for line in pool.describe(self.settings.size)]

    def check_size(self, multiple: int) -> None:
        if self.settings.size % multiple:
            raise ValueError(f"--size must be a multiple of {multiple} for this model")
