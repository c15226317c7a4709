"""Each metric against a known answer, and evaluate.py as a user meets it."""

import json
import math
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import save_dng

import pu21
import x2hdr
from x2hdr_lib.cli import evaluate
from x2hdr_lib.evaluation import capture_experiments, hdr_metrics
from x2hdr_lib.evaluation.hdr_metrics import FIT_LOSSES, display
from x2hdr_lib.models.picture_options import Options
from x2hdr_lib.pictures import hdr_io, rgb
from x2hdr_lib.training import simulate, train_settings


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


def test_gfxdisp_psnr_has_its_authors_scale():
    """Their curve runs from 0 to 595.39, and puts 100 cd/m2 at about 256, which is also the peak of their PSNR."""
    values = hdr_metrics.gfxdisp_pu21(torch.tensor([0, 100, 1e6])).tolist()
    assert values == [pytest.approx(0, abs=1e-5), pytest.approx(256, abs=0.5), pytest.approx(595.3939, abs=1e-3)]
    assert hdr_metrics.gfxdisp_psnr(torch.tensor([100.0]), torch.tensor([0.0])) == pytest.approx(0, abs=0.02)


def test_jod_is_given_a_display_that_shows_the_whole_picture(monkeypatch):
    """The stand-in cuts light at the display's peak, as ColorVideoVDP does, and gives 10 if no difference is left."""

    def cvvdp(display_photometry, **_):
        top = display_photometry
        return SimpleNamespace(predict=lambda a, b, **_: [10 * torch.equal(a.clamp(max=top), b.clamp(max=top))])

    stand_in = SimpleNamespace(cvvdp=cvvdp, vvdp_display_photo_eotf=lambda peak, *_, **__: peak)
    monkeypatch.setitem(sys.modules, "pycvvdp", stand_in)
    nits = torch.full((3, 4, 4), pu21.PEAK_NITS)
    assert [hdr_metrics.jod(nits * gain, nits) for gain in (0.5, 1, 2)] == [0, 10, 0]


@pytest.mark.parametrize("metric", ["q_psnr", "q_ssim", "pu21_psnr", "gfxdisp_psnr"])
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
    for shown, _ in hdr_metrics.exposure_stack(truth)[::2]:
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
        "a/sub/x.exr": small * 2,
        "truth/sub/x.hdr": small,
        "truth/x.hdr": scene,
        "a/y.exr": small,
        "a/z.exr": small,
        "truth/z.exr": scene,
    }.items():
        hdr_io.write(Path(name), picture)
    assert evaluate.main(["score", "a", "--reference", "truth", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert result["mean"] == result["images"][str(Path("a/sub/x.exr"))] and result["mean"]["q_ssim"] > 0.99
    assert ["named y" in text or "same size" in text for text in result["errors"].values()] == [True, True]


@pytest.fixture
def few(scene, monkeypatch):
    """A scene and a real pair of each kind, beside files that are damaged."""
    monkeypatch.setattr("x2hdr_lib.evaluation.latent_experiments.SAMPLES", 2)
    monkeypatch.setattr("x2hdr_lib.training.run_folder.Run.validate", lambda self: 0.0)
    monkeypatch.setattr("x2hdr_lib.training.latent_recipes.LatentRecipe.preview", lambda self: torch.zeros(3, 1, 1))
    for task in ("text", "raw"):
        monkeypatch.setitem(train_settings.DEFAULTS["nano", task], "batch", 1)
    small = rgb.resize(scene, (64, 128))
    for folder in ("few", "damaged"):
        hdr_io.write(Path(folder, "good.exr"), small)
    Path("damaged/bad.exr").write_bytes(Path("few/good.exr").read_bytes()[:9000])
    Path("bad.dng").write_bytes(save_dng("a.dng", small).read_bytes()[:900])
    hdr_io.write_png(Path("a.png"), rgb.to_srgb(small))
    for name, pairs in {
        "pairs": {"a.dng": "few/good.exr", "a.png": "few/good.exr"},
        "source": {"bad.dng": "few/good.exr", "a.png": "few/good.exr"},
        "target": {"a.dng": "damaged/bad.exr", "a.png": "few/good.exr"},
    }.items():
        Path(f"{name}.jsonl").write_text("\n".join(json.dumps({"source": a, "target": b}) for a, b in pairs.items()))


def means(out, row):
    """The figures of each line of a printed table that has this first cell."""
    lines = [line.split("|")[2:-1] for line in out.splitlines() if line.startswith(f"| {row} ")]
    return [[float(cell.split()[0]) for cell in cells] for cells in lines]


@pytest.mark.parametrize(
    ("command", "row"),
    [
        ("score damaged", "damaged/good.exr"),
        ("score damaged --reference damaged --metrics pu21_psnr", "damaged/good.exr"),
        ("captures --scenes damaged --captures overexposed,photo --width 32", "LibRaw,"),
        ("captures --pairs source.jsonl --model none", "none"),
        ("captures --pairs target.jsonl --model none", "none"),
        ("vae --scenes damaged --model nano --size 32 --metrics pu21_psnr", "pu21"),
        ("range --data damaged --count 2 --steps 2", "with the LoRA"),
        ("encodings --scenes damaged --data few --steps 1 --metrics pu21_psnr", "pu21, shuffled"),
    ],
)
def test_a_damaged_file_is_one_line_and_the_rest_are_scored(few, capfd, command, row):
    assert evaluate.main(command.split()) == 1
    out, err = capfd.readouterr()
    (line,) = [line for line in err.splitlines() if "bad." in line or "rror" in line]
    assert "Warning" not in out + err
    assert line.startswith("error: ") and "bad." in line and means(out, row)
    assert command.startswith("score") or Path("out", f"{command.split()[0]}.png").stat().st_size > 1000


def test_the_gradients_lose_light_in_the_camera_and_libraw_puts_some_back(capsys):
    assert evaluate.main(["gradients", "--model", "none"]) == 0
    out = capsys.readouterr().out
    assert [rival > plain for rival, plain in zip(means(out, "LibRaw,"), means(out, "input"), strict=True)] == [
        True
    ] * 3


def test_raw_files_and_photos_among_the_pairs_each_get_their_own_model_and_the_vae(few, monkeypatch):
    loaded, load = [], x2hdr.load
    monkeypatch.setattr(x2hdr, "load", lambda task, *_, vae, **__: loaded.append((task, vae)) or load(task, "none"))
    assert evaluate.main(["captures", "--pairs", "pairs.jsonl", "--vae", "tuned"]) == 0
    assert loaded == [("raw", "tuned"), ("ldr", "tuned")]


def test_a_perfect_unfused_picture_scores_as_perfect_under_tungsten(scene, monkeypatch):
    truth = rgb.resize(scene, (64, 128)).clamp(max=1) / 4
    path = save_dng("a.dng", truth, simulate.Sensor(balance=(1.2, 1, 2.8)))

    def generate(self, prompt, capture, options):  # the truth as the paper's models draw it, at the daylight balance
        return rgb.transform(capture.matrix, rgb.transform(capture.matrix.inverse(), truth) * capture.daylight)

    monkeypatch.setattr(x2hdr.LatentModel, "generate", generate)
    _, result = capture_experiments.reconstruct(x2hdr.load("raw", "nano"), path, Options(fuse=False))
    assert hdr_metrics.capture_psnr(result, truth) > 50


def test_range_takes_another_model_and_a_prompt_file(few, sd15, capsys):
    Path("prompts.txt").write_text("a lamp\na hall --d 3\na road")
    command = f"range --data few --count 2 --model sd15 --weights {sd15} --lora none --width 64 --steps 1"
    assert evaluate.main([*command.split(), "--prompts", "prompts.txt"]) == 0
    out = capsys.readouterr().out
    assert "3 prompts" in out and means(out, "no fine-tuning") == means(out, "with the LoRA") != []


def test_an_experiment_does_not_train_over_a_users_lora(capsys):
    mine = Path("runs/encodings/text-linear-1/lora.safetensors")
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert evaluate.main(["encodings", "--steps=1"]) == 1 and "not empty" in capsys.readouterr().err
    assert mine.read_text() == "mine"
