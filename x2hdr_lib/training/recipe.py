"""What the one training loop, in train.py, is handed: examples and a loss."""

from pathlib import Path

import numpy as np
from torch import Tensor, nn

from x2hdr_lib.training.train_settings import Settings

Batch = dict[str, Tensor]


class Recipe(nn.Module):
    """What is trained: the parameters that require a gradient. `forward` gives a batch's mean loss."""

    from_scratch = False  # if so, Muon and a learning rate that warms up and decays; else AdamW at a constant rate
    validation_size = 64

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

    def check_size(self, multiple: int) -> None:
        if self.settings.size % multiple:
            raise ValueError(f"--size must be a multiple of {multiple} for this model")
