"""How close each solver comes to the converged picture on nano, for a number of steps.

The reference is the same noise, solved in 200 steps.

    python -m benchmarks.solvers
"""

import torch

import x2hdr
from x2hdr_lib.evaluation import hdr_metrics, report
from x2hdr_lib.models.picture_options import Options
from x2hdr_lib.pictures import rgb

PROMPTS = (
    "a street at night",
    "a room with windows",
    "a forest",
    "a field with clouds",
    "a sunset",
    "a hall with lamps",
)
TRIALS = (("euler", 30), ("euler", 15), ("multistep", 15), ("multistep", 12), ("multistep", 10), ("multistep", 8))


@torch.no_grad()
def main() -> None:
    model = x2hdr.load("text", "nano", dtype="float32")
    assert isinstance(model, x2hdr.LatentModel)

    def generate(solver: str, steps: int) -> list[torch.Tensor]:
        options = [Options(seed=seed, solver=solver, steps=steps) for seed in range(len(PROMPTS))]
        return [model.generate(prompt, None, o) for prompt, o in zip(PROMPTS, options, strict=True)]

    converged, scores = generate("multistep", 200), {}
    for solver, steps in TRIALS:
        scores[f"{solver}, {steps} steps"] = [
            {
                "PU21 PSNR, dB": hdr_metrics.pu21_psnr(a, b),
                "mean error, stops": float((rgb.luminance(a) / rgb.luminance(b)).log2().abs().mean()),
            }
            for a, b in zip(generate(solver, steps), converged, strict=True)
        ]
    report.summary("against 200 steps", scores)


if __name__ == "__main__":
    main()
