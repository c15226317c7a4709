"""What training reads, what it says of it, the cache, and exported and captioned crops."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import save_dng
from test_train import SMALL, quick_saves  # noqa: F401
from test_train_method import choose
from torch.testing import assert_close

import train
from x2hdr_assets import ASSETS
from x2hdr_lib.models import checkpoint
from x2hdr_lib.models.condition import condition_picture
from x2hdr_lib.pictures import hdr_io, rgb
from x2hdr_lib.training import captioning, crops, hdr_data, metadata


def test_unreadable_flat_and_small_pictures_are_named_and_none_is_an_error(scene, capsys):
    hdr_io.write(Path("set/flat.exr"), torch.ones(3, 64, 64))
    Path("set/bad.exr").write_text("no")
    Path("set/photo.jpg").touch()
    assert train.main([*SMALL, "--data=set", "--steps=1"]) == 1
    out, err = capsys.readouterr()
    assert "bad.exr" in err and "flat.exr" in err and "holds no readable" in err and "photo.jpg" in out
    hdr_io.write(Path("set/tiny.exr"), torch.logspace(-3, 3, 20).expand(3, 20, 20))
    assert train.main([*SMALL, "--data=set", "--steps=1"]) == 0
    assert "enlarged: tiny.exr" in capsys.readouterr().out


def test_a_bracket_trains_and_one_of_two_scenes_is_named(scene, capsys):
    scene, other = rgb.resize(scene, (128, 256)), rgb.resize(hdr_io.read(ASSETS / "starter/lab.exr"), (128, 256))
    for i, gain in enumerate((0.1, 0.8)):
        save_dng(Path("one", f"{i}.dng"), scene * gain)
        save_dng(Path("two", f"{i}.dng"), (scene, other * scene.median() / other.median())[i].clamp(min=0) * gain)
    assert train.main(["--task=raw", *SMALL, "--data=.", "--steps=1"]) == 0
    out, err = capsys.readouterr()
    assert "1 scenes" in out and f"skipping {Path('two').resolve()}" in err


@pytest.mark.parametrize(
    "texts",
    [
        {
            "metadata.json": '{"hall.exr": {"caption": "a hall"}}',
            "metadata.json.bak": '{"hall.exr": {"caption": "old"}}',
        },
        {"metadata.json": '{"hall.exr": {"text": "a hall"}}'},
        {"Metadata.JSON": '{"Hall.EXR": "a hall"}'},
        {"metadata.json": '[{"target": "hall.exr", "Caption": ["a hall"]}]'},
        {"metadata.jsonl": '{"file_name": "hall.exr", "text": "a hall", "source": null}'},
        {"hall.caption": "a hall"},
        {"Hall.TXT": "a hall"},
        {"hall.exr.txt": "a hall"},
    ],
)
def test_captions_are_found_as_people_keep_them(texts):
    for name, text in ({"hall.exr": "", "lab.exr": ""} | texts).items():
        Path(name).write_text(text)
    assert [scene.captions for scene in hdr_data.catalogue(Path())] == [("a hall",), ()]


def test_captions_that_are_not_used_are_named():
    Path("hall.exr").touch()
    Path("metadata.json").write_text('{"hall.exr": {"description": "x", "caption": "y"}, "gone.exr": "z"}')
    Path("metadata.csv").touch()
    Path("hall.txt").write_text("a hall")
    Path("hal.txt").write_bytes("é".encode("utf-16"))
    notes = " ".join(metadata.survey(Path())[1])
    assert all(name in notes for name in ("description", "gone.exr", "metadata.csv", "hal.txt", "used: hall.exr"))


def test_a_bad_line_of_metadata_is_named():
    Path("pairs.jsonl").write_text('{"target": "a.exr"}\n\n{"source": "b.dng"}')
    with pytest.raises(ValueError, match="line 3 .*target"):
        hdr_data.catalogue(Path("pairs.jsonl"))


def test_a_captions_file_and_text_files_apply_to_listed_pairs_too():
    Path("pairs.jsonl").write_text('{"source": "a.dng", "target": "a.exr"}\n{"source": "b.dng", "target": "b.exr"}')
    Path("more.json").write_text('{"a.exr": "one"}')
    Path("b.txt").write_text("two")
    assert [s.captions for s in hdr_data.catalogue(Path("pairs.jsonl"), Path("more.json"))] == [("one",), ("two",)]


def test_the_cache_is_shared_and_follows_the_content_of_data_and_weights(scene):
    shutil.copytree(ASSETS / "nano", "base", ignore=shutil.ignore_patterns("*lora*"))
    Path("set").mkdir()
    frames = [save_dng(f"set/one/{i}.dng", rgb.resize(scene, (128, 256)) * gain) for i, gain in enumerate((0.1, 0.8))]

    def added(data="set"):
        before = set(Path("cache").glob("*.safetensors"))
        train.LoRA(choose(data, task="raw", crops=1, weights="base", cache="cache"))
        return [set(checkpoint.read(path)[0]) for path in set(Path("cache").glob("*.safetensors")) - before]

    def change(path):
        """In place, to the same size and the same date."""
        stat, content = path.stat(), bytearray(path.read_bytes())
        content[len(content) // 4 * 2] ^= 1
        path.write_bytes(content)
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    assert len(added()) == 2
    assert added(shutil.copytree("set", "copy", copy_function=shutil.copy)) == []
    change(frames[0])
    assert added() == [{"mean", "std"}]
    change(next(Path("base/vae").glob("*.safetensors")))
    assert added() == [{"mean", "std"}]
    change(next(Path("base/text_encoder").glob("*.safetensors")))
    assert added() == [{"tokens", "pooled"}]


def test_resuming_refuses_changed_data_by_name(scenes, capsys):
    shutil.copytree(scenes, "set")
    assert train.main([*SMALL, "--data=set", "--steps=1", "--out=run"]) == 0
    for name, content in (("attic.exr", scenes / "lab.exr"), ("park.exr", scenes / "lab.exr"), ("lab.txt", __file__)):
        shutil.copy(content, Path("set", name))
        assert train.main(["--resume", "--steps=2", "--out=run"]) == 1
        assert f"({Path(name).stem}.exr)" in capsys.readouterr().err
        shutil.rmtree("set")
        shutil.copytree(scenes, "set", copy_function=shutil.copy)
    assert train.main(["--resume", "--steps=2", "--out=run"]) == 0


def test_captioning_goes_on_where_it_stopped_and_a_scenes_crops_stay_together(scenes, monkeypatch, capsys):
    asked = []

    def answer(image, request, tokens):
        asked.append(request)
        if len(asked) == 4:
            raise KeyboardInterrupt
        return f" A picture of {image.width}\npixels in {tokens} tokens. There is: 1. A cut sh"

    monkeypatch.setattr(captioning, "load", lambda *_: answer)
    arguments = [*SMALL, f"--data={scenes}", "--size", "32", "64", "--caption", "--out=run"]
    assert train.main(arguments) == 130
    Path("run-crops/000001.txt").write_text("mine")
    assert train.main(arguments) == 0
    found = hdr_data.catalogue(Path("run-crops"))
    assert len(asked) == 2 * len(found) + 2 and found[0].captions == ("mine",)
    assert found[1].captions == ("A picture of 32 pixels in 60 tokens.", "A picture of 32 pixels in 160 tokens.")
    assert train.main([*arguments, "--seed=1"]) == 1 and "other data or settings" in capsys.readouterr().err

    splits = train.LoRA(choose("run-crops", size=[32, 64])).cache.crops
    assert sum(len(split.all()) for split in splits.values()) == len(found) and len(splits) == 2
    for split in splits.values():
        assert {Path(crop.scene.origin).stem for crop in split.held_out} == {"park"}
        assert "park" not in {Path(crop.scene.origin).stem for crop in split.training}


def test_pairs_with_one_target_stay_together(scenes):
    names = ["hall", "hall", "lab", "lab", "night", "park", "park"]
    Path("pairs.jsonl").write_text("\n".join(json.dumps({"target": f"{scenes / name}.exr"}) for name in names))
    assert [s.path.stem for s in hdr_data.Pool(Path("pairs.jsonl"), 10**4).scenes.held_out] == ["park", "park"]


@pytest.mark.parametrize("task", ["raw", "ldr"])
def test_exported_real_pairs_give_the_model_the_same_target_and_condition(scene, task):
    scene = rgb.resize(scene, (128, 256))
    hdr_io.write(Path("target.exr"), scene)
    hdr_io.write_png(Path("a.png"), rgb.to_srgb(scene))
    source = save_dng("a.dng", scene).name if task == "raw" else "a.png"
    Path("pairs.jsonl").write_text(json.dumps({"source": source, "target": "target.exr"}))
    assert train.main([*SMALL, f"--task={task}", "--data=pairs.jsonl", "--export-crops=crops"]) == 0

    def inputs(data):
        settings = choose(data, task=task, crops=150)
        pairs = [pair for s in crops.catalogue(settings) for pair in crops.examples(s, 0, s.read(), settings, 32)]
        return [(target, condition_picture(capture, task, (32, 32))) for target, capture in pairs]

    assert_close(inputs("crops"), inputs("pairs.jsonl"), rtol=2e-3, atol=2e-3)


@pytest.mark.skipif(not os.environ.get("X2HDR_TEST_CAPTIONER"), reason="X2HDR_TEST_CAPTIONER names no model")
def test_a_real_captioner_sees_the_forest():
    Path("set").mkdir()
    shutil.copy(ASSETS / "starter/forest.exr", "set")
    captioner = os.environ["X2HDR_TEST_CAPTIONER"]
    assert train.main(["--data=set", "--size=64", "--crops=1", "--caption", "--captioner", captioner, "--out=a"]) == 0
    for short, long in (scene.captions for scene in hdr_data.catalogue(Path("a-crops"))):
        assert len(short) < len(long)
        assert "tree" in long.lower() or "forest" in long.lower()


def test_a_view_of_a_panorama_keeps_the_horizon_straight_and_the_sky_up():
    panorama = torch.zeros(3, 256, 512)
    panorama[:, :128] = 1
    for seed in range(5):
        view = hdr_data.random_view(panorama, 64, np.random.default_rng(seed))[0]
        assert view[0].min() > 0.99 and view[-1].max() < 0.01 and view.sum(0).std() < 0.1
