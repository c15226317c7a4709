"""The training loop and every recipe."""

import itertools
import json
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import save_dng
from PIL import Image
from test_networks import oracle_velocity
from torch.testing import assert_close
from torch.utils.data import default_collate

import sample
import train
import x2hdr
from x2hdr_assets import ASSETS
from x2hdr_lib.models import checkpoint, layouts
from x2hdr_lib.models.backbones import Text
from x2hdr_lib.training import batches, latent_recipes, run_folder, train_settings

SMALL = ["--size=32", "--batch=4", "--crops=150", "--dtype=float32", "--device=cpu"]


@pytest.fixture(autouse=True)
def quick_saves(monkeypatch):
    def validate(self):
        self.recipe.validation_size = 1
        return original(self)

    original, cases = run_folder.Run.validate, latent_recipes.LatentRecipe.preview_cases
    monkeypatch.setattr(run_folder.Run, "validate", validate)
    monkeypatch.setattr(latent_recipes, "PREVIEW_STEPS", 1)
    monkeypatch.setattr(latent_recipes.LatentRecipe, "preview_cases", lambda self: cases(self)[:1])


def applies(option, arguments):
    return "crops" not in option or not ("pixel" in arguments or "vae" in arguments)


def weights(folder):
    tensors = checkpoint.read(Path(folder, train_settings.STATE))[0]
    return {name: value.clone() for name, value in tensors.items() if name.startswith("weight/")}


def steps_done(folder):
    return len(checkpoint.read(Path(folder, train_settings.STATE))[0]["log"])


@pytest.mark.parametrize(
    "arguments",
    [
        "--task text --encoding pq",
        "--task raw",
        "--task vae",
        "--task pretrain",
        "--task text --model flux --bits 8",
        "--task raw --model flux --rank 4",
        "--task text --model sd15",
        "--task raw --model pixel",
        "--task noise --model pixel",
        "--task mosaic --model pixel",
        "--task ldr --model pixel",
        "--task ldr --model pixel --objective ddpm --losses multiscale,reconstruction,exposure",
    ],
)
def test_every_recipe_trains_and_its_printed_command_runs(arguments, scenes, scene, request, capsys):
    given = [f"--weights={request.getfixturevalue(name)}" for name in ("flux", "sd15") if name in arguments]
    given += [option for option in SMALL if applies(option, arguments)]
    assert train.main([*arguments.split(), *given, f"--data={scenes}", "--steps=2", "--out=run"]) == 0
    rows = Path("run/log.csv").read_text().splitlines()
    assert len(rows) == 3 and all(math.isfinite(float(value)) for value in rows[2].split(","))
    assert (
        Path("run/previews/000000.png").read_bytes() != Path("run/previews/000002.png").read_bytes()
        or "pixel" in arguments
    )

    command = shlex.split(capsys.readouterr().out.split("try next: ")[1])
    command = [str(save_dng("a.dng", scene)) if word.endswith("example.dng") else word for word in command]
    first_option = next(i for i, word in enumerate(command) if word.startswith("--"))
    assert sample.main([*command[first_option:], "--width=32", "--steps=2", "--out=a.exr"]) == 0


def test_nano_can_be_made_from_nothing(scenes):
    small = [option for option in SMALL if applies(option, "vae")]
    assert train.main(["--task=pretrain-vae", *small, f"--data={scenes}", "--steps=1", "--out=vae"]) == 0
    assert train.main(["--task=pretrain", *SMALL, f"--data={scenes}", "--steps=1", "--weights=vae", "--out=base"]) == 0
    assert json.loads(Path("base/text_encoder/config.json").read_text())["vocabulary"] == ["hall", "lamps"]


@pytest.mark.parametrize(("task", "name"), [("text", "SIGINT"), ("pretrain-vae", "SIGTERM"), ("vae", "SIGHUP")])
def test_a_signal_saves_and_resuming_equals_an_unbroken_run(scenes, monkeypatch, request, task, name):
    if not (number := getattr(signal, name, None)):
        pytest.skip(f"this system has no {name}")
    request.addfinalizer(partial(signal.signal, number, signal.signal(number, print)))
    task = f"--task={task}"
    arguments = [task, *(option for option in SMALL if applies(option, task)), f"--data={scenes}", "--steps=3"]
    assert train.main([*arguments, "--out=whole"]) == 0
    original = run_folder.Run.record

    def interrupted(self, *results):
        if self.step == 1:
            signal.raise_signal(number)
        return original(self, *results)

    monkeypatch.setattr(run_folder.Run, "record", interrupted)
    assert train.main([*arguments, "--out=broken"]) == 130 and steps_done("broken") == 2
    assert train.main(["--resume", "--out=broken"]) == 0
    assert_close(weights("broken"), weights("whole"), rtol=0, atol=0)
    assert signal.getsignal(number) is print


@pytest.mark.parametrize(
    ("name", "result", "third_loss"),  # the loss that the release itself gives when it goes on
    [("format-1", "lora", 1.19174), ("format-1-text", "lora", 1.35536), ("format-1-vae", "vae", 0.331946)],
)
def test_a_run_stored_in_format_1_opens_whole_and_goes_on(scenes, name, result, third_loss):
    stored = Path(__file__).parent / "stored" / name
    shutil.copytree(stored, "run")
    shutil.copytree(scenes, "scenes")
    Path(f"run/{result}.safetensors").unlink()
    assert train.main(["--resume", "--out=run"]) == 0  # it is finished, so this writes again what it read
    for file in (f"{result}.safetensors", train_settings.STATE):
        ours, theirs = (checkpoint.read(folder / file)[0] for folder in (Path("run"), stored))
        assert_close(ours | {"log": 0}, theirs | {"log": 0}, rtol=0, atol=0)
    assert result == "vae" or x2hdr.load("text" if "text" in name else "raw", lora=stored).name == "nano"
    assert train.main(["--resume", "--out=run", "--steps=3"]) == 0
    assert checkpoint.read(Path("run", train_settings.STATE))[0]["log"][2, 0] == pytest.approx(third_loss, rel=0.01)


@pytest.mark.parametrize(("run", "task"), [("raw", "raw"), ("ldr", "ldr"), ("noise", "noise"), ("ddpm", "ldr")])
def test_a_pixel_run_stored_in_format_1_opens_whole_and_goes_on(scenes, run, task, monkeypatch):
    """The release wrote these runs. Their large tensors were then filled with a pattern, so that they pack small."""
    shutil.unpack_archive(Path(__file__).parent / "stored/format-1-pixel.zip", "stored")
    shutil.copytree(Path("stored", run), run)
    shutil.copytree(scenes, "scenes")
    monkeypatch.setattr("x2hdr_lib.training.run_folder.Run.validate", lambda self: 0.0)
    source = ["--ldr", str(ASSETS / "example.jpg")] if task == "ldr" else ["--raw", str(ASSETS / "example.dng")]
    assert sample.main([*source, f"--weights={run}", "--width=32", "--steps=1", "--out=a.exr"]) == 0
    Path(run, f"{task}.safetensors").unlink()
    assert train.main(["--resume", f"--out={run}"]) == 0
    for file in (f"{task}.safetensors", train_settings.STATE):
        ours, theirs = (checkpoint.read(Path(folder, run, file))[0] for folder in (".", "stored"))
        assert_close(ours | {"log": 0}, theirs | {"log": 0}, rtol=0, atol=0)
    assert train.main(["--resume", f"--out={run}", "--steps=3"]) == 0 and steps_done(run) == 3


def test_a_killed_run_resumes_exactly(scenes):
    arguments = [*SMALL, f"--data={scenes}", "--save-every=3", "--preview-prompts=hall"]
    process = subprocess.Popen([sys.executable, train.__file__, *arguments, "--steps=999", "--out=killed"])
    while not Path("killed/lora.safetensors").exists():
        assert process.poll() is None
        time.sleep(0.05)
    process.kill()
    process.wait()
    steps = f"--steps={steps_done('killed') + 2}"
    assert train.main(["--resume", "--out=killed", steps]) == train.main([*arguments, steps, "--out=whole"]) == 0
    assert_close(weights("killed"), weights("whole"), rtol=0, atol=0)


def test_two_processes_and_accumulation_and_recomputation_equal_one_pass(scenes):
    arguments = ["--task=raw", *SMALL, f"--data={scenes}", "--steps=3", "--preview-prompts=hall", "--batch=7"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    subprocess.run([*torchrun, train.__file__, *arguments, "--accumulate=2", "--recompute", "--out=two"], check=True)
    assert train.main([*arguments, "--out=one"]) == 0
    one, two = (torch.cat([w.flatten() for _, w in sorted(weights(run).items())]) for run in ("one", "two"))
    assert (one - two).abs().mean() < 1e-6  # a step moves a weight by about 2e-3


def test_a_nan_stops_the_run_and_keeps_the_last_good_state(scenes, monkeypatch, capsys):
    original, passes = train.LoRA.forward, itertools.count(1)

    def forward(self, batch):
        return original(self, batch) * (math.nan if torch.is_grad_enabled() and next(passes) == 4 else 1)

    monkeypatch.setattr(train.LoRA, "forward", forward)
    assert train.main([*SMALL, f"--data={scenes}", "--steps=6", "--save-every=2", "--out=run"]) == 1
    assert "NaN" in capsys.readouterr().err and steps_done("run") == 2
    assert all(w.isfinite().all() for w in checkpoint.read(Path("run/lora.safetensors"))[0].values())


def test_a_run_is_not_overwritten_or_changed_by_accident(scenes, capsys):
    arguments = [*SMALL, f"--data={scenes}", "--steps=1", "--out=run"]
    assert train.main(arguments) == 0
    assert train.main(arguments) == 1 and "--resume" in capsys.readouterr().err
    assert train.main([*arguments, "--resume", "--encoding=pq"]) == 1 and "--encoding pu21" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        "--model=pixel --task=ldr --losses=none",
        "--task=vae --rank=4",
        "--task=pretrain --encoding=pq",
        "--task=vae --captions=a.json",
    ],
)
def test_an_option_that_would_be_ignored_is_refused(arguments, capsys):
    assert train.main(arguments.split()) == 1
    assert f"{arguments.split()[-1].split('=')[0]} does not apply" in capsys.readouterr().err


def test_a_folder_is_claimed_by_one_run_and_a_run_that_saved_no_step_blocks_none(scenes, monkeypatch, capsys):
    arguments = [*SMALL, f"--data={scenes}", "--steps=1", "--out=run"]

    def start_another_and_die(self, *results):
        patch.undo()
        assert train.main(arguments) == train.main(["--resume", "--out=run"]) == 1
        assert capsys.readouterr().err.count("in use by another run") == 2
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(run_folder.Run, "record", start_another_and_die)
        assert train.main(arguments) == 130 and steps_done("run") == 0
    assert train.main(arguments) == 0


def test_a_run_shows_its_progress_and_keeps_each_saves_lora(scenes, monkeypatch, capsys):
    Path("prompts.txt").write_text("a forest --d 3\n")
    asked, text = [], train.LoRA.text
    monkeypatch.setattr(train.LoRA, "text", lambda self, caption: asked.append(caption) or text(self, caption))
    options = ["--steps=2", "--save-every=1", "--preview-prompts=prompts.txt", "--out=run"]
    assert train.main([*SMALL, f"--data={scenes}", *options]) == 0
    out, err = capsys.readouterr()
    assert "4 scenes with 2 captions; 3 scenes have none" in out and "crops of 32 pixels to train on" in out
    assert "loss " in err and asked.count("a forest") == 3
    first, second, last = (Path("run", name, "lora.safetensors") for name in ("saves/000001", "saves/000002", ""))
    assert_close(checkpoint.read(second)[0], checkpoint.read(last)[0], rtol=0, atol=0)
    assert any(not x.equal(checkpoint.read(last)[0][name]) for name, x in checkpoint.read(first)[0].items())
    assert (np.asarray(Image.open("run/loss.png")) == (255, 0, 0)).all(-1).any()
    before = np.asarray(Image.open("run/previews/000000.png"))
    assert 30 < np.median(before[18:, 192:384]) < 170  # the picture at EV 0
    assert Image.open("run/before_after.png").height > 2 * len(before)


def test_the_next_steps_examples_are_made_during_this_one():
    made = threading.Event()
    settings = train_settings.choose({"steps": 2, "batch": 1})

    def example(rng, held_out):
        if rng.random() == np.random.default_rng((settings.seed, 1, 0)).random():
            made.set()
        return {}

    steps = batches.ahead(SimpleNamespace(settings=settings, sizes=lambda: [64], example=example), 0)
    next(steps)
    assert made.wait(10) and len(list(steps)) == 1


def test_resuming_on_fewer_processes_keeps_the_pictures_in_a_pass(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("os.environ", os.environ | {"WORLD_SIZE": "4", "RANK": "0"})
        four = train_settings.choose({"model": "flux", "device": "cpu", "out": "run"})
    checkpoint.write(Path("run", train_settings.STATE), {}, {"settings": json.dumps(asdict(four))})
    one = train_settings.choose({"out": "run"}, resume=True)
    assert (four.sizes, four.accumulate, one.accumulate) == ((512, 1024), 16, 64)
    assert [run.pass_at(size) for run in (four, one) for size in run.sizes] == [2, 1, 2, 1]


def test_steps_take_the_sizes_in_turn_with_fewer_pictures_at_the_larger(scenes, monkeypatch, capsys):
    shapes, forward = [], train.LoRA.forward
    monkeypatch.setattr(train.LoRA, "forward", lambda self, x: shapes.append(x["x0"].shape) or forward(self, x))
    assert train.main([*SMALL, f"--data={scenes}", "--size", "64", "32", "128", "--steps=3", "--out=run"]) == 0
    assert shapes[:3] == [(4, 8, 8, 8), (1, 8, 16, 16), (4, 8, 8, 8)]
    assert "no training scene is large enough for crops of 128" in capsys.readouterr().out
    assert train.main(["--resume", "--out=run", "--steps=4"]) == 0 and shapes[4] == (1, 8, 16, 16)


def test_alpha_scales_the_update_and_attention_leaves_the_other_layers(scenes):
    arguments = [*SMALL, f"--data={scenes}", "--steps=1", "--layers=attention", "--rank=4"]
    assert train.main([*arguments, "--out=plain"]) == train.main([*arguments, "--alpha=1", "--out=small"]) == 0
    plain, small = (checkpoint.read(Path(run, "lora.safetensors"))[0] for run in ("plain", "small"))
    assert all(".attn." in name for name in plain)
    ratios = [small[name].norm() / x.norm() for name, x in plain.items() if "lora_B" in name and x.any()]
    assert torch.stack(ratios).median() == pytest.approx(1 / 4, rel=0.05)  # Adam's first step is the same in both


@pytest.mark.parametrize("task", ["text", "raw"])
def test_a_run_starts_from_the_authors_lora(data, scenes, task):
    base, start = data / "reference/flux", data / f"reference/loras/{task}2hdr_lora.safetensors"
    options = [f"--task={task}", f"--weights={base}", f"--lora={start}", "--lr=1e-12", "--steps=1", "--out=run"]
    assert train.main([*SMALL, f"--data={scenes}", *options]) == 0
    pictures = []
    for file in (start, "run"):
        model = x2hdr.load(task, "flux", weights=str(base), lora=file, device="cpu", dtype="float32")
        make = x2hdr.text_to_hdr if task == "text" else partial(x2hdr.raw_to_hdr, fuse=False, denoise=False)
        pictures.append(make(model, "a lamp" if task == "text" else scenes / "hall.exr", width=32, height=32, steps=1))
    assert_close(*pictures, rtol=1e-2, atol=1e-4)


def test_a_lora_trains_on_a_tuned_vaes_latents_and_samples_with_it(scenes):
    small = [option for option in SMALL if applies(option, "vae")]
    assert train.main(["--task=vae", *small, f"--data={scenes}", "--steps=1", "--lr=1e-3", "--out=tuned"]) == 0
    arguments = [*SMALL, f"--data={scenes}", "--steps=1", "--cache=cache"]
    assert train.main([*arguments, "--vae=tuned", "--out=with"]) == train.main([*arguments, "--out=without"]) == 0
    assert Path("with/log.csv").read_text() != Path("without/log.csv").read_text()
    assert x2hdr.load("text", lora="with").choice.vae == Path("tuned/vae.safetensors").resolve()
    assert train_settings.choose({"lora": "with"}).vae == str(Path("tuned/vae.safetensors").resolve())


@pytest.fixture
def text_run(flux, scenes):
    assert (
        train.main(
            [
                "--model=flux",
                f"--weights={flux}",
                *SMALL,
                f"--data={scenes}",
                "--steps=3",
                "--lr=1e-2",
                "--rank=4",
                "--out=run",
            ]
        )
        == 0
    )
    from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel

    scheduler = FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    vae, transformer = (
        AutoencoderKL.from_pretrained(flux / "vae"),
        FluxTransformer2DModel.from_pretrained(flux / "transformer"),
    )
    pipeline = FluxPipeline(scheduler, vae, None, None, None, None, transformer)
    pipeline.load_lora_weights("run", weight_name="lora.safetensors")
    return pipeline


def test_diffusers_draws_the_same_picture_with_our_lora(text_run):
    model = x2hdr.load("text", lora="run/lora.safetensors", device="cpu", dtype="float32")
    ours, text = x2hdr.text_to_hdr(model, "a lamp", width=48, height=32, steps=3, seed=4), model.text("a lamp")
    arguments = {"prompt_embeds": text.tokens, "pooled_prompt_embeds": text.pooled, "output_type": "pt"}
    code = text_run(
        width=48, height=32, num_inference_steps=3, generator=torch.Generator().manual_seed(4), **arguments
    ).images[0]
    assert_close(ours, x2hdr.authors_scale(x2hdr.from_model(2 * code - 1), "text"), rtol=2e-3, atol=1e-6)


def test_loss_and_gradients_match_diffusers_with_peft(text_run):
    recipe = train.train(train_settings.choose({"out": "run"}, resume=True), resume=True).recipe
    batch = default_collate([recipe.example(np.random.default_rng(i), False) for i in range(2)])
    ours = recipe(batch)
    ours.backward()

    x0, noise, t = batch["x0"], batch["noise"], batch["t"]
    z = (1 - t.view(2, 1, 1, 1)) * x0 + t.view(2, 1, 1, 1) * noise
    text_run.transformer.requires_grad_()
    velocity = oracle_velocity(text_run.transformer, z, t, Text(batch["tokens"], batch["pooled"]), 1.0)
    theirs = torch.nn.functional.mse_loss(velocity, noise - x0)
    theirs.backward()
    assert_close(ours, theirs)
    gradients = {name: p.grad for name, p in text_run.transformer.named_parameters() if "lora_" in name}
    assert len(gradients) == len(recipe.matrices)
    for name, p in recipe.adapted[0].named_parameters():
        if p.requires_grad:
            expected = gradients[f"{layouts.rename(name[:-2], layouts.FLUX)}.lora_{name[-1]}.default_0.weight"]
            assert_close(p.grad, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("task", ["text", "raw"])
def test_training_on_weights_that_are_fetched_layer_by_layer(scenes, monkeypatch, task):
    arguments = [f"--task={task}", *SMALL, f"--data={scenes}", "--steps=1", "--recompute"]
    assert train.main([*arguments, "--out=resident"]) == 0
    monkeypatch.setattr("x2hdr_lib.models.devices.room", lambda *_: 0)
    assert train.main([*arguments, "--out=fetched"]) == 0
    assert_close(weights("fetched"), weights("resident"))
