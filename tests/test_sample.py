"""sample.py as a user meets it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import save_dng
from PIL import Image

import sample
import x2hdr
from x2hdr_assets import ASSETS
from x2hdr_lib.models import loader
from x2hdr_lib.pictures import hdr_io, page

ROOT = Path(sample.__file__).parent
NANO = ["--model", "nano", "--steps", "2"]


def names(folder="out"):
    return sorted(path.name for path in Path(folder).iterdir() if path.name != page.RECORDS)


def test_the_example_becomes_hdr_offline():
    command = [sys.executable, ROOT / "sample.py", "--raw", ASSETS / "example.dng"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert (done.returncode, done.stderr) == (0, "")
    first, summary, *lines = done.stdout.splitlines()
    assert first.startswith("model pixel, LoRA none, device")
    assert "example.dng" in summary and "clipped" in summary and "stops" in summary
    assert "scene light" in lines[0] and "gain map" in lines[1] and "only a preview" in lines[2]
    assert lines[3].startswith(str(Path("out/index.html")))
    assert names() == ["example.exr", "example.jpg", "example_ev.png", "index.html"]
    assert hdr_io.read(Path("out/example.exr")).max() > 8


def test_help_does_not_wait_for_torch():
    command = [sys.executable, "-X", "importtime", ROOT / "sample.py", "--help"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "--strength" in done.stdout and "argparse" in done.stderr and "torch" not in done.stderr


def test_one_stem_twice_and_a_missing_file(scene, capfd):
    paths = [save_dng("a/x.dng", scene), save_dng("b/x.dng", scene), "missing.dng"]
    assert sample.main(["--raw", *map(str, paths)]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert "missing.dng" in line and "No such file" in line
    assert [name for name in names() if name.endswith(".exr")] == ["x.exr", "x_2.exr"]


def test_each_broken_file_gets_one_line_and_the_rest_finish(scene, capfd):
    good = save_dng("in/Ночь 夜 1.DNG", scene)
    hdr_io.write(Path("in/cut.exr"), scene)
    Path("in/cut.exr").write_bytes(Path("in/cut.exr").read_bytes()[:9000])
    Path("in/empty.nef").touch()
    Path("in/text.cr2").write_text("not a picture" * 99)
    Path("in/short.dng").write_bytes(good.read_bytes()[:9000])
    assert sample.main(["--raw", "in"]) == 1
    lines = capfd.readouterr().err.splitlines()
    assert sorted(line.split(": ")[1] for line in lines) == [
        str(Path("in", n)) for n in ("cut.exr", "empty.nef", "short.dng", "text.cr2")
    ]
    assert "Ночь 夜 1.exr" in names() and len(names()) == 4


def test_the_wrong_flag_is_told_before_a_model_opens(scene, capsys, monkeypatch):
    monkeypatch.delattr(x2hdr, "load")
    Image.new("RGB", (8, 8)).save("a.JPG")
    assert sample.main(["--raw", "a.JPG"]) == 1 and "use --ldr" in capsys.readouterr().err
    assert sample.main(["--ldr", str(save_dng("a.dng", scene))]) == 1 and "use --raw" in capsys.readouterr().err


def test_nothing_is_ever_overwritten(scene, capsys):
    hdr_io.write(Path("x.exr"), scene)
    original = Path("x.exr").read_bytes()
    assert sample.main(["--raw", "x.exr", "--out", "x.exr"]) == 1 and "input itself" in capsys.readouterr().err
    for model in ("none", "none", "pixel"):
        assert sample.main(["--raw", "x.exr", "--out", ".", "--model", model]) == 0
    assert Path("x.exr").read_bytes() == original
    assert [name for name in names(".") if name.endswith(".exr")] == ["x.exr", "x_2.exr", "x_3.exr"]

    for seed in ("1", "1", "2"):
        assert sample.main([*NANO, "--prompt", "a room", "--seed", seed, "--out", "one/y.exr"]) == 0
    assert [hdr_io.attribute(Path("one", name), "seed") for name in names("one")] == ["2", "1"]


def test_an_unwritable_folder_is_told_at_once(capsys):
    Path("file").touch()
    assert sample.main([*NANO, "--prompt", "a room", "--out", "file/out"]) == 1
    assert "cannot write to the folder" in capsys.readouterr().err


@pytest.mark.parametrize("size", [(1, 1), (16000, 16), (33, 17)])
@pytest.mark.parametrize("level", [0, 255])
def test_extreme_photos(size, level):
    Image.new("L", size, level).save("a.png")
    assert sample.main(["--ldr", "a.png"]) == 0
    result = hdr_io.read(Path("out/a.exr"))
    assert result.shape == (3, *size[::-1]) and level / 255 <= result.min() <= result.max() <= level / 4


@pytest.mark.parametrize("level", [0.0, 9.0])
@pytest.mark.parametrize("model", ["pixel", "nano"])
def test_all_black_and_all_clipped_raw_files(level, model):
    assert (
        sample.main(["--raw", str(save_dng("a.dng", torch.full((3, 64, 96), level))), "--model", model, "--steps", "1"])
        == 0
    )
    result = hdr_io.read(Path("out/a.exr"))
    assert result.median() >= 1 if level else result.abs().max() < 0.01


@pytest.mark.parametrize(
    "option",
    [
        "--steps=0",
        "--steps=100000",
        "--width=99999",
        "--seed=-1",
        "--guidance=nan",
        "--device=tpu",
        "--strength=3",
        "--denoise=2",
    ],
)
def test_limits(option, capsys):
    assert sample.main(["--model=nano", "--prompt=a room", option]) == 1
    assert option[2:].split("=")[0] in capsys.readouterr().err


def test_the_same_seed_gives_the_same_picture_alone_or_in_a_batch():
    prompt = "../a street -- at night/é"
    Path("p.txt").write_text(f"a forest --w 32 --h 48\n{prompt} --d 5\n", "utf-8")
    assert (
        sample.main([*NANO, "--prompts", "p.txt"])
        == sample.main([*NANO, "--prompt", prompt, "--seed", "5", "--out", "a.exr"])
        == 0
    )
    assert hdr_io.read(Path("out/text_001.exr")).shape == (3, 48, 32)
    assert torch.equal(hdr_io.read(Path("out/text_002.exr")), hdr_io.read(Path("a.exr")))
    assert hdr_io.attribute(Path("a.exr"), "prompt") == f"PU21, {prompt}"


def test_nano_reports_words_that_it_does_not_know(capsys):
    assert sample.main([*NANO, "--prompt", "a unicorn in a forest"]) == 0
    ignored, known = capsys.readouterr().err.split("It knows")
    assert "unicorn" in ignored and "forest" not in ignored and "forest" in known


def test_a_prompt_for_a_model_that_reads_none_is_refused(capsys):
    assert sample.main(["--raw", str(ASSETS / "example.dng"), "--prompt", "a sky"]) == 1
    assert "reads no prompt" in capsys.readouterr().err and not names()


def test_large_models_explain_what_they_need(capsys, monkeypatch):
    monkeypatch.setattr(loader.devices, "choose", lambda *_: (torch.device("cpu"), torch.float32))
    assert sample.main(["--prompt", "a candle"]) == 1
    message = capsys.readouterr().err
    assert "--model nano" in message and "--device cpu" in message
    assert sample.main(["--prompt", "a candle", "--model", "sd15"]) == 1 and "train.py" in capsys.readouterr().err


@pytest.mark.parametrize("task", ["raw", "ldr"])
def test_flux_is_fused_to_full_size_by_default(flux, scene, task):
    path = save_dng("a.dng", scene) if task == "raw" else Path("a.png")
    hdr_io.write_png(Path("a.png"), scene.clamp(max=1))
    model = x2hdr.load(task, "flux", weights=str(flux), lora="none", dtype="float32")
    convert = {"raw": x2hdr.raw_to_hdr, "ldr": x2hdr.ldr_to_hdr}[task]
    fused, plain = convert(model, path, width=48, steps=1, denoise=False), convert(x2hdr.load(task, "none"), path)
    assert fused.shape == scene.shape and (fused - plain).abs().median() < 1e-5
    assert convert(model, path, width=50, steps=1, fuse=False).shape == (3, 25, 50)


def test_a_first_picture_waits_for_no_compiler():
    code = "import sample, sys; sample.main(['--model=nano', '--prompt=a room']); print('torch._dynamo' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    assert done.stdout.splitlines()[-1] == "False"


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e5, -5.0])
@pytest.mark.parametrize("model", ["pixel", "nano", "none"])
def test_one_bad_pixel_does_not_change_the_others(bad, model):
    picture = torch.ones(3, 64, 64)
    picture[:, 0, 0] = bad
    hdr_io.write(Path("a.exr"), picture)
    assert sample.main(["--raw", "a.exr", "--model", model]) == 0
    assert (hdr_io.read(Path("out/a.exr"))[:, 1:] == 1).all()
