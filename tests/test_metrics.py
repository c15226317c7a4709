"""Each metric against a known answer, and evaluate.py as a user meets it."""

import json
import math
import os
from pathlib import Path

import pytest
import torch
from conftest import save_dng

import x2hdr
from x2hdr_lib.cli import evaluate
from x2hdr_lib.evaluation import hdr_metrics
from x2hdr_lib.evaluation.hdr_metrics import FIT_LOSSES, display
from x2hdr_lib.pictures import hdr_io, rgb


def pattern_pair():
    y, x = torch.meshgrid(torch.arange(48.0), torch.arange(64.0), indexing="ij")
    a = torch.stack([0.5 + 0.4 * torch.sin(x / (3 + c) + y / 7) * torch.cos(y / (2 + c)) for c in range(3)])
    return a, (a**1.3 + 0.1 * torch.sin(x * y / 11)).clamp(0, 1)


def test_a_ramp_has_its_range_at_any_exposure():
    ramp = torch.logspace(0, 10, 2000, base=2).expand(3, 8, 2000)
    assert hdr_metrics.dynamic_range(ramp) == pytest.approx(9.9, abs=0.02)
    assert hdr_metrics.dynamic_range(ramp / 700) == pytest.approx(9.9, abs=0.02)
    assert hdr_metrics.dynamic_range(0 * ramp) == 0


def test_pu21_psnr_of_a_known_error():
    assert hdr_metrics.pu21_psnr(torch.tensor([100.0]), torch.tensor([0.005])) == pytest.approx(
        -20 * math.log10(0.5009), abs=0.01
    )


@pytest.mark.parametrize("metric", ["q_psnr", "q_ssim", "pu21_psnr"])
def test_scores_ignore_exposure_and_fall_with_error(scene, metric):
    truth = rgb.resize(scene, (32, 64))
    slight, heavy = (truth * (level * torch.randn_like(truth)).exp() for level in (0.05, 0.3))
    score = hdr_metrics.score(metric, slight, truth)
    assert hdr_metrics.score(metric, slight * 37, truth / 5) == pytest.approx(score, rel=1e-3)
    assert hdr_metrics.score(metric, truth, truth) > score > hdr_metrics.score(metric, heavy, truth)


def test_ssim_has_scikit_images_value():
    """structural_similarity(gaussian_weights=True, use_sample_covariance=False, data_range=1), which drops a border."""
    assert float(hdr_metrics.ssim_map(*pattern_pair())[:, 5:-5, 5:-5].mean()) == pytest.approx(0.814414, abs=1e-5)


@pytest.mark.skipif(
    not os.environ.get("X2HDR_TEST_DOWNLOADS"), reason="X2HDR_TEST_DOWNLOADS is unset: VGG-16 is 550 MB"
)
def test_lpips_and_dists_have_their_authors_values():
    """From lpips 0.1.4 and DISTS-pytorch 0.1."""
    a, b = (x[None] for x in pattern_pair())
    assert float(hdr_metrics.perceptual().lpips(2 * a - 1, 2 * b - 1)) == pytest.approx(0.322225, abs=1e-5)
    assert float(hdr_metrics.perceptual().dists(a, b)) == pytest.approx(0.344266, abs=1e-5)


@pytest.mark.parametrize("metric", ["q_psnr", "q_ssim", "q_lpips"])
def test_the_search_finds_a_loss_as_low_as_adam(scene, metric):
    truth = rgb.resize(scene, (12, 24))
    test = truth.clamp(max=2) * (0.2 * torch.randn_like(truth)).exp()
    test = test / test.max()
    for shown, _ in hdr_metrics.exposure_stack(truth):
        k = torch.zeros((), requires_grad=True)
        adam = torch.optim.Adam([k], 0.1)
        for _ in range(200):
            adam.zero_grad()
            (1000 * FIT_LOSSES[metric](display(test, k), shown)).backward()
            adam.step()
        found, fitted = (
            FIT_LOSSES[metric](display(test, x), shown) for x in (hdr_metrics.best_exposure(metric, test, shown), k)
        )
        assert found <= fitted * 1.0001


def test_score_reports_what_it_cannot_score(scene, capsys):
    small = rgb.resize(scene, (32, 64))
    for name, picture in {
        "a/x.exr": small * 2,
        "truth/x.hdr": small,
        "a/y.exr": small,
        "a/z.exr": small,
        "truth/z.exr": scene,
    }.items():
        hdr_io.write(Path(name), picture)
    assert evaluate.main(["score", "a", "--reference", "truth", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert result["mean"] == result["images"][str(Path("a/x.exr"))] and result["mean"]["q_ssim"] > 0.99
    assert ["named y" in text or "same size" in text for text in result["errors"].values()] == [True, True]


@pytest.mark.parametrize(
    ("command", "row"),
    [
        ("captures --scenes few --captures overexposed,photo", "LibRaw"),
        ("vae --scenes few --model nano --size 32", "pu21"),
        ("captures --pairs pairs.jsonl --model nano --steps 2 --no-fuse", "nano"),
        ("gradients", "pixel"),
        ("range --data few", "with the LoRA"),
        ("encodings --scenes few --data few --steps 1 --metrics pu21_psnr", "shuffled"),
    ],
)
def test_each_experiment_prints_a_table_and_draws_a_figure(scene, capsys, monkeypatch, command, row):
    monkeypatch.setattr("x2hdr_lib.evaluation.latent_experiments.SAMPLES", 2)
    monkeypatch.setattr("x2hdr_lib.training.trainer.Trainer.validate", lambda self: 0.0)
    monkeypatch.setattr("x2hdr_lib.training.latent_recipes.LatentRecipe.preview", lambda self: torch.zeros(3, 1, 1))
    hdr_io.write(Path("few/a.exr"), rgb.resize(scene, (64, 128)))
    save_dng("a.dng", rgb.resize(scene, (64, 128)))
    Path("pairs.jsonl").write_text('{"source": "a.dng", "target": "few/a.exr"}')
    assert evaluate.main([*command.split(), "--figure", "figure.png"]) == 0
    assert row in capsys.readouterr().out and Path("figure.png").stat().st_size > 1000


def test_raw_files_and_photos_among_the_pairs_each_get_their_own_model(scene, monkeypatch):
    tasks, original = [], x2hdr.reconstruct
    monkeypatch.setattr(x2hdr, "reconstruct", lambda model, *rest: tasks.append(model.task) or original(model, *rest))
    hdr_io.write(Path("a.exr"), scene)
    hdr_io.write_png(Path("a.png"), rgb.to_srgb(scene))
    save_dng("a.dng", scene)
    Path("pairs.jsonl").write_text('{"source": "a.dng", "target": "a.exr"}\n{"source": "a.png", "target": "a.exr"}')
    assert evaluate.main(["captures", "--pairs", "pairs.jsonl"]) == 0 and tasks == ["raw", "ldr"]


def test_an_experiment_does_not_train_over_a_users_lora(capsys):
    mine = Path("runs/encodings/text-linear-1/lora.safetensors")
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert evaluate.main(["encodings", "--steps=1"]) == 1 and "not empty" in capsys.readouterr().err
    assert mine.read_text() == "mine"
