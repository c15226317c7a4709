"""That training does what the paper says: each test fails if one step of the method is wrong."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import save_dng
from torch import nn
from torch.testing import assert_close

import pu21
import train
from x2hdr_lib.pictures import hdr_io
from x2hdr_lib.training import batches, crops, hdr_data, pixel_recipes, run_folder, train_settings
from x2hdr_lib.training.recipe import Recipe


def choose(data, **given):
    small = {"size": 32, "batch": 4, "dtype": "float32", "device": "cpu", "out": "run"}
    return train_settings.choose(small | {"data": str(data)} | given)


@pytest.fixture
def unsaved(monkeypatch):
    monkeypatch.setattr(run_folder.Run, "save", lambda self: None)


@pytest.mark.parametrize(
    "given",
    [
        {"task": "text", "crops": 150, "steps": 4},
        {"task": "raw", "crops": 150, "steps": 4},
        {"task": "ldr", "crops": 150, "steps": 4},
        {"task": "text", "model": "flux", "steps": 4, "lr": 3e-3, "size": 32, "rank": 4},
        {"task": "text", "model": "sd15", "steps": 4, "lr": 3e-3},
        {"task": "vae", "steps": 4, "lr": 5e-5},
        {"task": "pretrain-vae", "steps": 4, "lr": 0.02},
        {"task": "pretrain", "crops": 150, "steps": 4, "lr": 0.05},
        *({"task": task, "model": "pixel", "batch": 16, "steps": 4, "lr": 0.01} for task in pixel_recipes.RECIPES),
        {"task": "ldr", "model": "pixel", "objective": "ddpm", "losses": "none", "steps": 4, "lr": 0.01},
    ],
    ids=lambda given: "-".join(given[name] for name in ("model", "task", "objective") if name in given),
)
def test_each_recipes_held_out_loss_falls(given, scenes, request, monkeypatch):
    losses = []

    def validate_only(run):
        run.recipe.validation_size = 32 if run.settings.model == "pixel" else 16
        losses.append(run.validate())

    monkeypatch.setattr(run_folder.Run, "save", validate_only)
    if given.get("model") in ("flux", "sd15"):
        given = given | {"weights": str(request.getfixturevalue(given["model"])), "accumulate": 1, "recompute": False}
    train.train(choose(scenes, **given))
    before, after = losses
    assert after < before


def psnr(a, b):
    return -10 * math.log10((a - b).square().mean() / 4)


@pytest.mark.parametrize("encoding", ["pu21", "pq"])
def test_cached_latents_decode_to_the_encoded_crop_and_its_photo(scene, encoding):
    crop = torch.nn.functional.interpolate(scene[None, :, 60:188, 100:228], size=64, mode="area")[0]
    hdr_io.write(Path("set/crop.exr"), crop)
    hdr_io.write_png(Path("set/photo.png"), crop.clamp(0, 1) ** (1 / 2.2))
    Path("set/pairs.jsonl").write_text('{"source": "photo.png", "target": "crop.exr"}')
    recipe = train.LoRA(choose("set/pairs.jsonl", task="ldr", size=64, encoding=encoding))
    example = recipe.example(np.random.default_rng(0), held_out=False)
    target, photo = recipe.backbone.vae.decode(torch.stack([example["x0"], example["condition"]]))

    nits = crop / crop.max() * 4000
    stops = (nits.clamp(min=0.005) / 0.005).log2()
    curves = {"pu21": 0.001908 * stops**2 + 0.0078 * stops, "pq": pu21.pq_encode(nits), "linear": nits / 4000}
    scores = {name: psnr(target, 2 * curve - 1) for name, curve in curves.items()}
    assert max(scores, key=scores.get) == encoding and scores[encoding] > 25
    assert psnr(photo, 2 * crop.clamp(0, 1) ** (1 / 2.2) - 1) > 22


@pytest.fixture(scope="module")
def recipes(scenes, tmp_path_factory):
    out = str(tmp_path_factory.mktemp("run"))
    return {task: train.LoRA(choose(scenes, task=task, crops=150, out=out)) for task in ("text", "raw")}


def test_examples_have_gaussian_noise_the_authors_times_and_a_sampled_latent(recipes):
    text, raw = (batches.collate(recipes[task], [(i,) for i in range(400)]) for task in ("text", "raw"))
    assert abs(text["noise"].mean()) < 0.01 and abs(text["noise"].std() - 1) < 0.01
    mu = 0.5 + 0.65 * (16 - 256) / 3840
    assert abs(text["t"].logit().mean() - mu) < 0.15 and abs(text["t"].logit().std() - 1) < 0.15
    assert (raw["t"].sort().values - torch.linspace(0, 1, 400)).abs().max() < 0.08
    assert len(text["x0"].flatten(1).unique(dim=0)) == 400  # though there are only a few crops


def test_text_captions_have_the_trigger_and_half_of_raw_captions_are_dropped(recipes, monkeypatch):
    def prompts_drawn(recipe):
        drawn, (hall,) = [], [crop for crop in recipe.cache.crops[32].all() if crop.scene.captions and crop.row == 0]
        monkeypatch.setattr(recipe.cache.crops[32], "training", [hall])
        monkeypatch.setattr(
            recipe.cache, "text", lambda prompt, text=recipe.cache.text: drawn.append(prompt) or text(prompt)
        )
        batches.collate(recipe, [(i,) for i in range(200)])
        return drawn

    assert set(prompts_drawn(recipes["text"])) == {"PU21, a hall", "PU21, a hall with lamps"}
    drawn = prompts_drawn(recipes["raw"])
    assert set(drawn) == {" ", "a hall", "a hall with lamps"} and 80 < drawn.count(" ") < 120


def test_a_real_pairs_crops_show_the_same_place(scene):
    pair = hdr_data.Scene(Path("target.exr"), source=save_dng("a.dng", scene * 0.5))
    for target, capture in crops.examples(pair, 0, scene, choose(".", task="raw", size=64, crops=1), 64):
        greens = torch.stack([x[1].clamp(0.01, 1).log().flatten() for x in (target * 0.5, capture.rec709())])
        assert greens.corrcoef()[0, 1] > 0.8


class Line(Recipe):
    """Fits a line to noise, with gradients far above the norm at which they are clipped."""

    def __init__(self, settings):
        super().__init__(settings)
        self.weight = nn.Parameter(torch.ones(3))
        self.drawn = {False: [], True: []}

    def example(self, rng, held_out):
        self.drawn[held_out].append(x := 10 * torch.tensor(rng.standard_normal(3)).float())
        return {"x": x}

    def forward(self, batch):
        return (batch["x"] @ self.weight).square().mean()


@pytest.mark.parametrize("from_scratch", [False, True])
def test_the_loop_is_adamw_on_clipped_gradients_of_fresh_examples(unsaved, monkeypatch, from_scratch):
    monkeypatch.setattr(train, "recipe_for", Line)
    monkeypatch.setattr(Line, "from_scratch", from_scratch)
    run = train.train(choose(".", steps=200, lr=0.002, accumulate=2))
    examples = torch.stack(run.recipe.drawn[False][:800])
    assert len(examples.unique(dim=0)) == 800 and not run.recipe.drawn[True]

    weight = nn.Parameter(torch.ones(3))
    optimiser = torch.optim.AdamW([weight], 0.002, weight_decay=0.01)
    for step, x in enumerate(examples.split(4)):
        loss = (x @ weight).square().mean()
        (gradient,) = torch.autograd.grad(loss, weight)
        weight.grad = gradient / max(1, gradient.norm())
        ramp = np.interp(step, [-1, 99, 120, 200], [0, 1, 1, 0]) if from_scratch else 1
        optimiser.param_groups[0]["lr"] = 0.002 * ramp
        optimiser.step()
        assert run.log[step][0] == pytest.approx(loss.item(), rel=1e-3)
    assert_close(run.recipe.weight, weight)
    run.validate()
    assert len(run.recipe.drawn[True]) == Line.validation_size


def test_validation_draws_only_scenes_that_training_never_does(recipes):
    rng = np.random.default_rng(0)
    training, held_out = (
        {recipes["text"].cache.pick(rng, side)[0].path.stem for _ in range(50)} for side in (False, True)
    )
    assert (training, held_out) == ({"hall", "lab", "night"}, {"park"})
