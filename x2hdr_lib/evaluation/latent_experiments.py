"""The paper's central claim, re-run: a model trained on ordinary photos can carry HDR in PU21 or PQ, but not as linear.

There are two halves. The frozen VAE must pass an encoded HDR picture unharmed (Table 1), and a LoRA must then bring
the denoiser's pictures to the range of real ones (Table 4).
"""

import sys
from argparse import Namespace
from collections import defaultdict
from contextlib import redirect_stdout
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import pu21
import sd15_model
import train
import x2hdr
from x2hdr_lib.evaluation import hdr_metrics, report
from x2hdr_lib.evaluation.report import Attempt
from x2hdr_lib.models import checkpoint, devices, loader, model_parts, prompts
from x2hdr_lib.models.backbones import BACKBONES
from x2hdr_lib.models.picture_options import Options
from x2hdr_lib.pictures import hdr_io, rgb
from x2hdr_lib.training import crops, hdr_data, simulate, train_settings

SAMPLES = 64
SHARES = (np.arange(1000) + 0.5) / 1000  # the quantiles at which two histograms are compared
NANO_SAMPLER: dict[str, Any] = {"steps": 12, "solver": "multistep"}  # as close to the limit as 30 Euler steps
SD_VAE = "stabilityai/sd-vae-ft-mse"  # a repository of the VAE alone


def test_views(scenes: Path, size: int, attempt: Attempt, count: int | None = None) -> list[tuple[str, Tensor]]:
    """Captions and views of at least 5 stops, from each scene in turn: `count` of them, or as many as scenes."""
    pictures = []
    for scene in hdr_data.catalogue(scenes):
        with attempt(scene.path):
            pictures.append((scene.captions, rgb.shrunk(scene.read(), hdr_data.pixels_for_views(size))))
    rng = np.random.default_rng(2026)
    found = []
    count = count or len(pictures)
    for captions, linear in islice(cycle(pictures), 20 * count):
        view = hdr_data.random_view(linear, size, rng)
        if hdr_metrics.dynamic_range(view) >= crops.MIN_STOPS:
            found.append((captions[0] if captions else "", view))
        if len(found) == count:
            break
    if not found:
        raise ValueError(f"{scenes} holds no picture with {crops.MIN_STOPS} stops or more")
    return found


def open_vae(args: Namespace, device: torch.device) -> sd15_model.VAE:
    if args.model == "sd15" and not args.weights and not args.vae:
        return model_parts.VAE._replace(folder="").read(checkpoint.Source(SD_VAE)).to(device, torch.float32)
    backbone = BACKBONES[args.model](args.weights, device, torch.float32)
    if args.vae:
        backbone.replace_vae(Path(args.vae))
    return backbone.vae


@torch.no_grad()
def round_trip(args: Namespace, attempt: Attempt) -> Tensor:
    """Table 1 and Fig. 2: pictures through the VAE and back, in each encoding and as an ordinary photo."""
    device, _ = devices.choose(args.device, "float32")
    network = open_vae(args, device)

    def through_vae(picture: Tensor) -> Tensor:
        mean, _ = network.encode(picture[None].to(device))
        return network.decode(mean)[0].cpu()

    size = args.size + -args.size % network.config.stride  # rounded up
    scores = defaultdict(list)
    figure: dict[str, Tensor] = {}
    for _, view in tqdm(test_views(args.scenes, size, attempt), leave=False, disable=None):
        ldr = simulate.render_ldr(view, np.random.default_rng(0))
        pairs = {"LDR": (rgb.from_srgb(rgb.from_signed(through_vae(2 * ldr - 1))), rgb.from_srgb(ldr))}
        for name in ("linear", "pq", "pu21"):
            pairs[name] = pu21.from_model(through_vae(pu21.to_model(view, name)), name), pu21.scale_to_peak(view)
        for name, (result, truth) in pairs.items():
            scores[name].append(hdr_metrics.scores(args.metrics, result, truth))
            figure.setdefault(name, report.labelled(with_error(result, truth), f"{name}: EV -4, 0, +4, and the error"))
    report.summary(f"round trip, {len(scores['LDR'])} views", scores)
    return report.stacked(list(figure.values()))


def with_error(result: Tensor, truth: Tensor) -> Tensor:
    """A result's EV strip, and a heat map of its error in PU21."""
    error = pu21.encode(result * pu21.PEAK_NITS / truth.max()) - pu21.encode(pu21.scale_to_peak(truth))
    heat = (error.abs().mean(0) * torch.tensor([30, 15, 7]).view(3, 1, 1)).clamp(0, 1)
    return torch.cat([hdr_io.ev_strip(result * rgb.MIDDLE_GREY / truth.median()), heat], dim=2)


def text_range(args: Namespace, attempt: Attempt) -> Tensor:
    """Table 2 and Fig. 4, for any model that draws from text."""
    given = {"weights": args.weights, "vae": args.vae, "device": args.device}
    choice = loader.choose("text", args.model or (None if args.lora else "nano"), lora=args.lora, **given)
    choices = given | {"model": choice.name, "weights": choice.weights}
    size = args.width or BACKBONES[choice.name].size
    options = (NANO_SAMPLER if choice.name == "nano" else {}) | ({"steps": args.steps} if args.steps else {})
    lines = prompts.read(args.prompts) if args.prompts else None
    loras = {"no fine-tuning": "none", "with the LoRA": str(choice.lora or "none")}
    return ranges(loras, test_views(args.data, size, attempt, args.count), options, lines, **choices)


def ranges(
    loras: dict[str, str],
    data: list[tuple[str, Tensor]],
    options: dict[str, Any],
    lines: list[tuple[str, dict[str, Any]]] | None = None,
    **choices: Any,
) -> Tensor:
    """The views of `data`, beside a sample from each LoRA for each line of a prompt file, or else for each caption."""
    lines = lines or [(caption, {}) for caption, _ in data]
    height, width = data[0][1].shape[1:]
    sets = {"training data": [view for _, view in data]}
    for name, lora in loras.items():
        model = x2hdr.load("text", lora=lora, **choices)
        model.upcoming = [prompt for prompt, _ in lines]
        sets[name] = [
            x2hdr.text_to_hdr(model, prompt, **options | {"seed": i} | own | {"width": width, "height": height})
            for i, (prompt, own) in enumerate(tqdm(lines, name, leave=False, disable=None))
        ]

    stops = {}
    levels = {}
    rows = []
    for name, pictures in sets.items():
        stops[name] = torch.tensor([hdr_metrics.dynamic_range(x) for x in pictures])
        nits = rgb.luminance(torch.stack([pu21.scale_to_peak(x) for x in pictures]))
        levels[name] = torch.tensor(np.quantile(nits.clamp(min=pu21.MIN_NITS).log2().numpy(), SHARES))
        distance = (levels[name] - levels["training data"]).abs().mean()
        rows.append([name, report.spread(stops[name].tolist()), f"{2 ** levels[name].median():.1f}", f"{distance:.2f}"])
    columns = ["dynamic range, stops", "median cd/m2", "histogram's distance from the data's, stops"]
    report.table([f"{len(lines)} prompts", *columns], rows)

    figure = [report.histograms(stops, 0, 20, 20, columns[0]), report.histograms(levels, -8, 12, 40, "log2 cd/m2")]
    figure += [report.labelled(report.strips(pictures[:4]), name) for name, pictures in sets.items()]
    return report.stacked(figure)


def raw_scores(loras: dict[str, str], views: list[Tensor], metrics: list[str]) -> Tensor:
    """Table 4b, on the model's own picture. The shuffled row shows how much of the score comes from the condition."""
    rng = np.random.default_rng(2026)
    options = Options(fuse=False, **NANO_SAMPLER)
    captures = [crops.simulated_capture(view, "raw", rng) for view in views]
    results = {"input": [capture.plain() for capture in captures]}
    for name, lora in loras.items():
        model = x2hdr.load("raw", "nano", lora=lora)
        results[name] = [model.run(x, "", options).linear for x in tqdm(captures, name, leave=False, disable=None)]
    results["pu21, shuffled condition"] = results["pu21"][1:] + results["pu21"][:1]

    scores = defaultdict(list)
    for name, pictures in results.items():
        for picture, view in zip(pictures, views, strict=True):
            scores[name].append(hdr_metrics.scores(metrics, picture, view))
    report.summary(f"RAW, {len(views)} views", scores)
    results["truth"] = views
    return report.stacked([report.labelled(report.strips(xs[:4]), f"RAW: {name}") for name, xs in results.items()])


def encodings(args: Namespace, attempt: Attempt) -> Tensor:
    """Table 4: train a text and a RAW LoRA for nano in each encoding, and compare them. Finished runs are reused."""

    def trained(task: str, encoding: str) -> str:
        out = args.runs / f"{task}-{encoding}-{args.steps}"
        given = {"task": task, "encoding": encoding, "data": str(args.data), "steps": args.steps, "out": str(out)}
        resume = (out / train_settings.STATE).exists()
        with redirect_stdout(sys.stderr):  # the tables alone are this command's output
            run = train.train(train_settings.choose(given, resume), resume)
        if not run.finished:
            raise KeyboardInterrupt
        return str(out)

    def loras(task: str) -> dict[str, str]:
        return {"no fine-tuning": "none"} | {name: trained(task, name) for name in ("linear", "pq", "pu21")}

    data = test_views(args.data, 64, attempt, SAMPLES)
    views = [view for _, view in test_views(args.scenes, 64, attempt, SAMPLES // 2)]
    text = ranges(loras("text"), data, NANO_SAMPLER, model="nano")
    return report.stacked([text, raw_scores(loras("raw"), views, args.metrics)])
