"""Muon (Jordan et al., 2024), the optimiser for the small networks that are trained from scratch.

A weight matrix's gradient is dominated by a few directions. Muon gives all its directions the same length
before stepping, so the rare ones are learned as fast as the common ones. LoRAs use AdamW, as in the authors' code.
"""

from collections.abc import Iterable

import torch
from torch import Tensor


def orthogonalise(matrix: Tensor) -> Tensor:
    """Push every singular value towards 1 by five Newton-Schulz steps, which need only matrix products."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T  # each singular value s becomes 3.4445 s - 4.7750 s^3 + 2.0315 s^5, Jordan's polynomial
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """Unlike torch.optim.Muon, it takes convolutions too, as matrices with one row for each output."""

    def __init__(self, params: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype

    @staticmethod
    def suits(weight: Tensor) -> bool:
        """Biases, norms and very thin layers have few directions to even out, and are left to AdamW."""
        return weight.ndim > 1 and min(weight.shape[:2]) >= 16

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                momentum = self.state[p].setdefault("momentum", torch.zeros_like(p)).lerp_(p.grad, 0.05)
                nesterov = p.grad.lerp(momentum, 0.95)
                direction = orthogonalise(nesterov.flatten(1).to(self.dtype))
                size = 0.2 * max(direction.shape) ** 0.5  # that of an AdamW step, so one learning rate serves both
                p.mul_(1 - group["lr"] * group["weight_decay"])
                p.add_(direction.reshape(p.shape), alpha=-group["lr"] * size)
