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
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import save_dng
from test_networks import oracle_velocity
from torch.testing import assert_close
from torch.utils.data import default_collate

import sample
import train
import x2hdr
from x2hdr_lib.models import checkpoint, layouts
from x2hdr_lib.models.backbones import Text
from x2hdr_lib.pictures import hdr_io
from x2hdr_lib.training import hdr_data, run_folder, train_settings

SMALL = ["--size=32", "--batch=4", "--crops=150", "--dtype=float32", "--device=cpu"]


@pytest.fixture(autouse=True)
def short_validation(monkeypatch):
    def validate(self):
        self.recipe.validation_size = 4
        return original(self)

    original = run_folder.Run.validate
    monkeypatch.setattr(run_folder.Run, "validate", validate)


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
        "--task ldr",
        "--task vae",
        "--task pretrain",
        "--task text --model flux",
        "--task raw --model flux --rank 4",
        "--task text --model sd15",
        "--task raw --model pixel",
        "--task noise --model pixel",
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


@pytest.mark.parametrize("task", ["--task=text", "--task=pretrain-vae"])  # AdamW, and Muon
def test_ctrl_c_saves_and_resuming_equals_an_unbroken_run(scenes, monkeypatch, task):
    arguments = [task, *(option for option in SMALL if applies(option, task)), f"--data={scenes}", "--steps=4"]
    assert train.main([*arguments, "--out=whole"]) == 0
    original = run_folder.Run.record

    def interrupted(self, *results):
        if self.step == 1:
            signal.raise_signal(signal.SIGINT)
        return original(self, *results)

    monkeypatch.setattr(run_folder.Run, "record", interrupted)
    assert train.main([*arguments, "--out=broken"]) == 130 and steps_done("broken") == 2
    assert train.main(["--resume", "--out=broken"]) == 0
    assert_close(weights("broken"), weights("whole"), rtol=0, atol=0)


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


def test_a_killed_run_resumes_exactly(scenes):
    arguments = [*SMALL, f"--data={scenes}", "--save-every=3"]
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
    arguments = ["--task=raw", *SMALL, f"--data={scenes}", "--steps=3"]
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
    "arguments", ["--model=pixel --task=ldr --losses=none", "--task=vae --rank=4", "--task=pretrain --encoding=pq"]
)
def test_an_option_that_would_be_ignored_is_refused(arguments, capsys):
    assert train.main(arguments.split()) == 1
    assert f"{arguments.split()[-1].split('=')[0]} does not apply" in capsys.readouterr().err


def test_unreadable_and_flat_pictures_are_skipped_and_none_is_an_error(scenes, capsys):
    Path("set").mkdir()
    Path("set/bad.exr").write_text("no")
    hdr_io.write(Path("set/flat.exr"), torch.ones(3, 64, 64))
    assert train.main([*SMALL, "--data=set", "--steps=1"]) == 1
    message = capsys.readouterr().err
    assert "bad.exr" in message and "flat.exr" in message and "holds no readable" in message
    shutil.copy(scenes / "hall.exr", "set")
    assert train.main([*SMALL, "--data=set", "--steps=1"]) == 0


def test_real_pairs_and_brackets_train(scene):
    for i, gain in enumerate((0.1, 0.8)):
        save_dng(Path("one", f"{i}.dng"), scene * gain)
    assert train.main(["--task=raw", *SMALL, "--data=.", "--steps=1", "--out=runs/brackets"]) == 0
    hdr_io.write(Path("target.exr"), scene)
    Path("pairs.jsonl").write_text('{"source": "one/1.dng", "target": "target.exr", "caption": "a hall"}\n')
    assert train.main(["--task=raw", *SMALL, "--data=pairs.jsonl", "--steps=1", "--out=runs/pairs"]) == 0


def test_a_brackets_latents_are_made_again_when_a_frame_changes(scene):
    frames = [save_dng(Path("one", f"{i}.dng"), scene * gain) for i, gain in enumerate((0.1, 0.8))]
    assert train.main(["--task=raw", *SMALL, "--data=.", "--steps=1", "--out=runs/a"]) == 0
    before = set(Path("runs/a/cache").iterdir())
    os.utime(frames[0], (0, 0))
    assert train.main(["--resume", "--steps=2", "--out=runs/a"]) == 0
    assert len(set(Path("runs/a/cache").iterdir()) - before) == 1


def test_exported_crops_can_be_captioned_and_trained_on(scenes):
    assert train.main([*SMALL, f"--data={scenes}", "--export-crops=crops"]) == 0
    assert len(list(Path("crops").glob("*.png"))) == len(list(Path("crops").glob("*.exr"))) > 0
    Path("crops/000001.txt").write_text("a hall")
    assert hdr_data.catalogue(Path("crops"))[0].captions == ("a hall",)
    assert train.main([*SMALL, "--data=crops", "--steps=1"]) == 0


def test_a_view_of_a_panorama_keeps_the_horizon_straight_and_the_sky_up():
    panorama = torch.zeros(3, 256, 512)
    panorama[:, :128] = 1
    for seed in range(5):
        view = hdr_data.random_view(panorama, 64, np.random.default_rng(seed))[0]
        assert view[0].min() > 0.99 and view[-1].max() < 0.01 and view.sum(0).std() < 0.1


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
