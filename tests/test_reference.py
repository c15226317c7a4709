"""Against the authors' own outputs on miniature checkpoints, the full-size tensor lists, and public test files."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import sample
from x2hdr_lib.evaluation import hdr_metrics
from x2hdr_lib.models import backbones, checkpoint, layouts, lora_files, model_parts, single_file, tokenizer
from x2hdr_lib.pictures import hdr_io, photo

CPU = torch.device("cpu"), torch.float32


@pytest.mark.parametrize("number", range(7))
def test_the_authors_pictures(data, number):
    folder = data / "reference"
    case = json.loads((folder / "cases.json").read_text())[number]
    arguments = [
        f"--{name}={case[name]}" for name in ("model", "prompt", "width", "height", "steps", "guidance", "seed")
    ]
    arguments += [f"--weights={folder / case['model']}", f"--lora={folder / case['lora']}", "--dtype=float32"]
    arguments += [f"--{case['task']}={folder / case['input']}", "--no-fuse"] if case["input"] else []
    assert sample.main([*arguments, "--out=result.exr"]) == 0
    expected = hdr_io.read(folder / case["expected"])
    gain = 4000 / expected.max()
    assert hdr_metrics.pu21_psnr(hdr_io.read(Path("result.exr")) * gain, expected * gain) > 95


def test_tokenizers(data):
    folder = data / "reference/flux"
    clip = tokenizer.CLIPTokenizer(folder / "tokenizer/vocab.json", folder / "tokenizer/merges.txt")
    t5 = tokenizer.T5Tokenizer(folder / "tokenizer_2/tokenizer.json")
    for case in json.loads((data / "reference/tokens.json").read_bytes()):
        assert (clip(case["prompt"]), t5(case["prompt"])) == (case["clip"], case["t5"]), case["prompt"]


def test_the_single_file_miniature(data):
    backbone = backbones.Flux(str(data / "reference/flux"), *CPU)
    from_shards = backbone.read(model_parts.TRANSFORMER).state_dict()
    backbone.single_file = data / "reference/single_file/flux1-dev.safetensors"
    assert_close(backbone.read(model_parts.TRANSFORMER).state_dict(), from_shards)


def manifest(data, name):
    shapes = json.loads((data / f"reference/manifests/{name}.json").read_text())
    return {key: torch.empty(shape, device="meta") if shape else torch.tensor(1.0) for key, shape in shapes.items()}


@pytest.mark.parametrize(
    ("name", "model", "part"),
    [
        ("flux_transformer", "flux", model_parts.TRANSFORMER),
        ("flux_vae", "flux", model_parts.VAE),
        ("flux_clip_l", "flux", model_parts.CLIP),
        ("flux_t5xxl", "flux", model_parts.T5),
        ("sd15_unet", "sd15", model_parts.UNET),
        ("sd15_vae", "sd15", model_parts.VAE),
        ("sd15_clip_l", "sd15", model_parts.CLIP),
    ],
)
def test_full_size_models_take_every_real_key(data, name, model, part):
    backbone, tensors = (
        backbones.BACKBONES[model](str(data / "reference/manifests/configs" / model), *CPU),
        manifest(data, name),
    )
    network = checkpoint.fill(part.blank(backbone.source), tensors, part.layout)
    in_file = sum(v.numel() for k, v in tensors.items() if not k.endswith(layouts.UNUSED))
    assert sum(p.numel() for p in network.parameters()) == in_file


def test_the_published_configs_are_the_built_in_ones(data):
    for model in ("flux", "sd15"):
        built_in = backbones.BACKBONES[model](None, *CPU)
        real = checkpoint.Source(data / "reference/manifests/configs" / model)
        for part in (built_in.denoiser_part, model_parts.VAE, *built_in.text_parts):
            assert checkpoint.to_config(part.config, real.config(part.folder)) == part.blank(built_in.source).config


def test_a_full_size_all_in_one_file_maps_completely(data, monkeypatch):
    names = ("flux_transformer_single_file", "flux_vae_single_file", "flux_clip_l", "t5xxl_single_file")
    parts = zip(single_file.PREFIXES.values(), names, strict=True)
    tensors = {prefix + key: value for prefix, name in parts for key, value in manifest(data, name).items()}
    monkeypatch.setattr(checkpoint, "read", lambda path: (tensors, {}))
    monkeypatch.setattr(model_parts.Part, "read", lambda *_: pytest.fail("it looked outside the file"))
    network = backbones.Flux("all.safetensors", *CPU).read(model_parts.VAE)
    assert sum(p.numel() for p in network.parameters()) == sum(map(torch.numel, manifest(data, names[1]).values()))


@pytest.mark.parametrize(
    ("task", "layers"), [("text", {"transformer": 494, "text_encoder": 72}), ("raw", {"transformer": 190})]
)
def test_the_authors_full_size_loras_map_completely(data, monkeypatch, task, layers):
    targets = backbones.Flux(str(data / "reference/manifests/configs/flux"), *CPU).lora_targets()
    monkeypatch.setattr(checkpoint, "read", lambda path: (manifest(data, f"{task}2hdr_lora_predicted"), {}))
    assert {part: len(updates) for part, updates in lora_files.read(Path(), targets).updates.items()} == layers


REFUSED = {
    "Rec709_YC.exr": "luminance-chroma",
    "XYZ_YC.exr": "luminance-chroma",
    "Trunks.exr": "deep",
    "t09.exr": "display window",
    **{f"orientation{n}.hdr": "rotated" for n in (3, 4, 6)},
}


@pytest.mark.parametrize(
    ("flag", "folder"), [("--raw", "formats/exr"), ("--raw", "formats/hdr"), ("--ldr", "formats/ldr"), ("--raw", "raw")]
)
def test_every_public_file_is_converted_or_refused_by_name(data, capfd, flag, folder):
    names = {p.name: p.stem for p in (data / folder).glob("*.*") if p.suffix != ".csv"}
    refused = names.keys() & REFUSED.keys()
    assert sample.main([flag, str(data / folder), "--width=256"]) == bool(refused)
    lines = [line for line in capfd.readouterr().err.splitlines() if not line.startswith("passed over: ")]
    assert len(lines) == len(refused) and all(any(n in line and REFUSED[n] in line for line in lines) for n in refused)
    results = list(Path("out").glob("*.exr"))
    assert len(results) == len(names) - len(refused)


def test_public_files_that_should_agree(data):
    exr, ldr = data / "formats/exr", data / "formats/ldr"
    assert (hdr_io.read(exr / "XYZ.exr") - hdr_io.read(exr / "Rec709.exr")).abs().mean() < 1e-3
    assert torch.equal(hdr_io.read(exr / "t05.exr"), hdr_io.read(exr / "t01.exr")[:, 20:280, 30:370])
    upright = photo.read(ldr / "Landscape_1.jpg").linear
    for n in (6, 7):
        assert (photo.read(ldr / f"Landscape_{n}.jpg").linear - upright).abs().mean() < 0.02
    for name in ("apple_gainmap_new.jpg", "Ultra_HDR_Samples_Originals_05.jpg"):
        assert photo.read(ldr / name).linear.max() > 2
