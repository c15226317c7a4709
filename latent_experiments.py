"""The paper's central claim, re-run: a model trained on ordinary photos can carry HDR in PU21 or PQ, but not as linear.

python evaluate.py vae
python evaluate.py encodings
"""

import sys
from argparse import Namespace
from collections import defaultdict
from contextlib import redirect_stdout
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import checkpoint
import crops
import devices
import hdr_data
import hdr_io
import hdr_metrics
import pu21
import report
import rgb
import train
import x2hdr
from backbones import BACKBONES
from loader import Model

SAMPLES = 64
SD_VAE = "stabilityai/sd-vae-ft-mse"


def test_views(scenes: Path, size: int, count: int | None = None) -> list[tuple[str, Tensor]]:
    """Captions and views of at least 5 stops, from each scene in turn: `count` of them, or one for each scene."""
    pictures = [
        (next(iter(s.captions), ""), hdr_data.shrunk(s.read(), 32 * size**2)) for s in hdr_data.catalogue(scenes)
    ]
    rng, count = np.random.default_rng(2026), count or len(pictures)
    views = ((caption, hdr_data.random_view(x, size, rng)) for caption, x in islice(cycle(pictures), 20 * count))
    found = list(islice((view for view in views if hdr_metrics.dynamic_range(view[1]) >= crops.MIN_STOPS), count))
    if not found:
        raise ValueError(f"{scenes} holds no picture with {crops.MIN_STOPS} stops or more")
    return found


@torch.no_grad()
def round_trip(args: Namespace) -> Tensor:
    """Table 1 and Fig. 2."""
    if args.model not in BACKBONES:
        raise ValueError(f"--model must be one of {', '.join(BACKBONES)}")
    backbone = BACKBONES[args.model](args.weights, *devices.choose(args.device, "float32"))
    if args.model == "sd15" and not args.weights:  # a repository of the VAE alone
        backbone.source, backbone.vae_part = checkpoint.Source(SD_VAE), backbone.vae_part._replace(folder="")
    backbone.vae_file = Path(args.vae) if args.vae else None

    def through_vae(picture: Tensor) -> Tensor:
        return backbone.vae.decode(backbone.vae.encode(picture[None].to(backbone.device))[0])[0].cpu()

    size = -(-args.size // backbone.vae.config.stride) * backbone.vae.config.stride
    scores, figure = defaultdict(list), dict[str, Tensor]()
    for _, view in tqdm(test_views(args.scenes, size), leave=False, disable=None):
        ldr = hdr_data.render_ldr(view, np.random.default_rng(0))
        pairs = {"LDR": (rgb.from_srgb((through_vae(2 * ldr - 1).clamp(-1, 1) + 1) / 2), rgb.from_srgb(ldr))}
        for name in ("linear", "pq", "pu21"):
            pairs[name] = x2hdr.from_model(through_vae(x2hdr.to_model(view, name)), name), pu21.scale_to_peak(view)
        for name, (result, truth) in pairs.items():
            scores[name].append({metric: hdr_metrics.score(metric, result, truth) for metric in args.metrics})
            error = pu21.encode(result * 4000 / truth.max()) - pu21.encode(pu21.scale_to_peak(truth))
            heat = (10 * error.abs().mean(0) * torch.tensor([3, 1.5, 0.7]).view(3, 1, 1)).clamp(0, 1)
            strip = torch.cat([hdr_io.ev_strip(result * 0.18 / truth.median()), heat], dim=2)
            figure.setdefault(name, report.labelled(strip, f"{name}: EV -4, 0, +4, and the error in PU21"))
    report.summary(f"round trip, {len(scores['LDR'])} views", scores)
    return report.stacked(list(figure.values()))


def ranges(loras: dict[str, str | None], data: Path) -> Tensor:
    """Table 4a and Fig. 4: 64 samples from each LoRA, on the captions of 64 training views."""
    views = test_views(data, 64, SAMPLES)
    sets = {"training data": [view for _, view in views]}
    for name, lora in loras.items():
        model = x2hdr.load("text", "nano", lora=lora)
        model.upcoming = [caption for caption, _ in views]
        prompts = tqdm([caption for caption, _ in views], name, leave=False, disable=None)
        sets[name] = [
            x2hdr.text_to_hdr(model, prompt, seed=i, steps=12, solver="multistep") for i, prompt in enumerate(prompts)
        ]

    stops = {name: torch.tensor([hdr_metrics.dynamic_range(x) for x in pictures]) for name, pictures in sets.items()}
    levels = {}  # log2 of each pixel's cd/m2, sorted
    for name, pictures in sets.items():
        nits = rgb.luminance(torch.stack([pu21.scale_to_peak(x) for x in pictures]))
        levels[name] = nits.clamp(min=pu21.MIN_NITS).log2().flatten().sort().values
    distance = {name: float((values - levels["training data"]).abs().mean()) for name, values in levels.items()}
    report.table(
        [
            f"{len(views)} pictures",
            "dynamic range, stops",
            "median cd/m2",
            "histogram's distance from the data's, stops",
        ],
        [[n, report.spread(stops[n].tolist()), f"{2 ** levels[n].median():.1f}", f"{distance[n]:.2f}"] for n in sets],
    )
    strips = {
        n: torch.cat([hdr_io.ev_strip(x * 0.18 / x.median()) for x in pictures[:4]], dim=2)
        for n, pictures in sets.items()
    }
    plots = [
        report.histograms(stops, 0, 20, 20, "dynamic range, stops"),
        report.histograms(levels, -8, 12, 40, "log2 cd/m2"),
    ]
    return report.stacked([*plots, *(report.labelled(strip, name) for name, strip in strips.items())])


def text_range(args: Namespace) -> Tensor:
    return ranges({"no fine-tuning": "none", "with the LoRA": args.lora}, args.data)


def raw_scores(models: dict[str, Model], scenes: Path, metrics: list[str]) -> Tensor:
    """Table 4b, on the model's own picture. The shuffled row shows how much of the score comes from the condition."""
    rng, options = np.random.default_rng(2026), x2hdr.Options(fuse=False, steps=12, solver="multistep")
    views = [view for _, view in test_views(scenes, 64, SAMPLES // 2)]
    captures = [crops.simulated_capture(view, "raw", rng) for view in views]
    results = {"input": [capture.plain() for capture in captures]}
    for name, model in models.items():
        results[name] = [
            x2hdr.reconstruct(model, c, "", options) for c in tqdm(captures, name, leave=False, disable=None)
        ]
    results["pu21, shuffled condition"] = results["pu21"][1:] + results["pu21"][:1]
    report.summary(
        f"RAW, {len(views)} views",
        {
            n: [{m: hdr_metrics.score(m, x, view) for m in metrics} for x, view in zip(xs, views, strict=True)]
            for n, xs in results.items()
        },
    )
    strips = {
        n: torch.cat([hdr_io.ev_strip(x * 0.18 / x.median()) for x in xs[:4]], dim=2)
        for n, xs in (results | {"truth": views}).items()
    }
    return report.stacked([report.labelled(strip, f"RAW: {name}") for name, strip in strips.items()])


def encodings(args: Namespace) -> Tensor:
    """Table 4. Runs that are already finished are used as they are."""

    def trained(task: str, encoding: str) -> str:
        out = args.runs / f"{task}-{encoding}"
        command = [
            "--task",
            task,
            "--encoding",
            encoding,
            "--data",
            str(args.data),
            "--steps",
            str(args.steps),
            "--out",
            str(out),
        ]
        with redirect_stdout(sys.stderr):
            if train.main([*command, *["--resume"] * (out / "state.safetensors").exists()]):
                raise ValueError(f"training {out} did not finish")
        return str(out)

    loras = {
        task: {"no fine-tuning": "none"} | {e: trained(task, e) for e in ("linear", "pq", "pu21")}
        for task in ("text", "raw")
    }
    raw_models = {name: x2hdr.load("raw", "nano", lora=lora) for name, lora in loras["raw"].items()}
    return report.stacked([ranges(dict(loras["text"]), args.data), raw_scores(raw_models, args.scenes, args.metrics)])
