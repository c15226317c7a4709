"""Checkpoints and LoRA files: every key is placed, or the error names it."""

import json
import random
import shutil
from pathlib import Path

import httpx2 as httpx
import pytest
import torch
from huggingface_hub import errors
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import lora
import x2hdr
from x2hdr_lib.models import backbones, checkpoint, layouts, lora_files, model_parts

CPU = torch.device("cpu"), torch.float32
TO_Q = "transformer.transformer_blocks.0.attn.to_q"


def read_lora(flux, tensors, header=None):
    save_file(tensors, "lora.safetensors", header)
    return lora_files.read(Path("lora.safetensors"), backbones.Flux(str(flux), *CPU).lora_targets())


def pair(name=TO_Q, rank=4, width=48):
    return {f"{name}.lora_A.weight": torch.randn(rank, width), f"{name}.lora_B.weight": torch.randn(width, rank)}


def test_kohya_alpha_and_fused_rows(flux):
    down, up, name = torch.randn(32, 48), torch.randn(7 * 48, 32), "lora_unet_single_blocks_1_linear1"
    tensors = {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up, f"{name}.alpha": torch.tensor(1.0)}
    updates = read_lora(flux, tensors).updates["transformer"]
    ours = [updates[f"single_blocks.1.{layer}"] for layer in ("qkv.q", "qkv.k", "qkv.v", "mlp_in")]
    assert_close(torch.cat([lora.merged(torch.zeros(len(u.B), 48), u) for u in ours]), up @ down / 32)


def test_peft_alpha_comes_from_the_header(flux):
    tensors = pair()
    header = {"lora_adapter_metadata": json.dumps({"transformer.lora_alpha": 2, "transformer.r": 4})}
    (update,) = read_lora(flux, tensors, header).updates["transformer"].values()
    assert update.scale == 0.5 and torch.equal(update.B, tensors[f"{TO_Q}.lora_B.weight"])


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (pair() | {"transformer.mystery.lora_A.weight": torch.ones(1)}, "transformer.mystery.lora_A.weight"),
        (pair() | {f"{TO_Q}.dora_scale": torch.ones(1)}, "dora_scale"),
        ({f"{TO_Q}.lora_A.weight": torch.ones(4, 48)}, "only half"),
        (pair(width=64), "another size"),
    ],
)
def test_a_lora_that_does_not_fit_is_refused(flux, tensors, message):
    with pytest.raises(ValueError, match=message):
        read_lora(flux, tensors)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["flux", "conditional", "sd15"])
def test_any_set_of_layers_survives_writing_and_reading(request, kind, seed):
    name, conditional = "sd15" if kind == "sd15" else "flux", kind == "conditional"
    backbone = backbones.BACKBONES[name](str(request.getfixturevalue(name)), *CPU)
    updates = lora.fresh(backbone.denoiser, backbone.condition_layers if conditional else ".", 1 + seed, conditional)
    chosen = {k: u._replace(B=torch.randn_like(u.B)) for k, u in random.Random(seed).sample(list(updates.items()), 9)}
    network = backbone.condition_reader if conditional else backbone.denoiser
    backbone.write_lora(Path("l.safetensors"), lora.apply(network, chosen), {})
    adapter = lora_files.read(Path("l.safetensors"), backbone.lora_targets())
    assert adapter.conditional == conditional
    assert_close(adapter.updates[backbone.denoiser_part.folder], chosen)


@pytest.mark.parametrize("layer", [nn.Linear(96, 96), nn.Conv2d(96, 96, 1)])
def test_merged_equals_side_branch(layer):
    update, x = lora.Update(torch.randn(4, 96), torch.randn(96, 4), scale=0.02), torch.randn(1, 96, 2, 96)
    branch = lora.LoRALinear(layer, update)(x)
    merged = lora.apply(nn.Sequential(layer), {"0": update}, torch.float32)
    assert merged[0] is layer
    assert_close(merged(x), branch)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_an_update_that_rounding_would_erase_is_not_merged(dtype):
    weight = torch.randn(128, 128).to(dtype)
    update = lora.Update(torch.randn(4, 128), torch.randn(128, 4) / 2000)  # 0.1% of the weights
    assert lora.merged_if_faithful(weight, update, dtype) is None
    assert lora.merged_if_faithful(weight, update, torch.float32) is not None


def test_a_single_file_gives_the_same_transformer(flux):
    shutil.copytree(flux, "copy")
    expected = backbones.Flux(str(flux), *CPU).denoiser.state_dict()
    tensors = {
        k: torch.cat([expected[n] for n in ours])
        for k, ours in layouts.group(expected, layouts.FLUX_SINGLE_FILE).items()
    }
    tensors = {k: torch.cat(v.chunk(2)[::-1]) if k.startswith(layouts.SWAPPED) else v for k, v in tensors.items()}
    save_file(tensors, "copy/flux1-dev.safetensors")
    assert_close(backbones.Flux("copy/flux1-dev.safetensors", *CPU).denoiser.state_dict(), expected)


def test_missing_unknown_and_cut_off_weights_are_named(flux):
    backbone, file = backbones.Flux(str(flux), *CPU), flux / "vae/diffusion_pytorch_model.safetensors"
    tensors = checkpoint.read(file)[0]
    with pytest.raises(ValueError, match="unknown 1 key.*stray"):
        checkpoint.fill(model_parts.VAE.blank(backbone.source), tensors | {"stray": torch.ones(1)}, layouts.VAE)
    del tensors["decoder.conv_in.bias"]
    with pytest.raises(ValueError, match="lack 1 key.*decoder.conv_in.bias"):
        checkpoint.fill(model_parts.VAE.blank(backbone.source), tensors, layouts.VAE)
    Path("cut.safetensors").write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match="cut off"):
        checkpoint.read(Path("cut.safetensors"))


def mock_hub(monkeypatch, answer):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", answer)


def response(status):
    return httpx.Response(status, request=httpx.Request("GET", "http://localhost/"))


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (errors.GatedRepoError("", response=response(403)), "accept its licence"),
        (errors.RepositoryNotFoundError("", response=response(401)), "check the name"),
        (errors.LocalEntryNotFoundError(""), "check the network"),
    ],
)
def test_hub_failures_say_what_to_do(monkeypatch, error, advice):
    def fail(repo, name):
        raise error

    mock_hub(monkeypatch, fail)
    with pytest.raises(OSError, match=advice):
        x2hdr.load("text", "flux", device="cpu")


@pytest.mark.parametrize(
    "absent", [errors.LocalEntryNotFoundError(""), errors.RemoteEntryNotFoundError("", response=response(404))]
)
def test_the_default_flux_fetches_only_what_it_needs_online_or_from_the_cache(monkeypatch, flux, absent):
    save_file(pair(), "text2hdr_lora.safetensors")
    fetched = set()

    def download(repo, name):
        path = {"black-forest-labs/FLUX.1-dev": flux, "x2hdr/HDR": Path()}[repo] / name
        if not path.exists():
            raise absent
        fetched.add(name)
        return path

    mock_hub(monkeypatch, download)
    picture = x2hdr.text_to_hdr(x2hdr.load("text", device="cpu"), "a lamp", width=30, height=17, steps=1)
    assert picture.shape == (3, 17, 30)
    assert fetched == {"text2hdr_lora.safetensors", *(p.relative_to(flux).as_posix() for p in flux.glob("*/*"))}


@pytest.mark.parametrize(
    ("header", "task", "message"),
    [
        ({"model": "sd15"}, "text", "for model sd15"),
        ({"task": "ldr"}, "raw", "for task ldr"),
        ({}, "raw", "for task text"),
        ({"encoding": "hlg"}, "text", "encoding hlg"),
        ({"x2hdr_format": "99"}, "text", "newer X2HDR"),
    ],
)
def test_a_lora_for_something_else_is_refused_by_name(flux, header, task, message):
    save_file(pair(), "lora.safetensors", header or None)
    with pytest.raises(ValueError, match=message):
        x2hdr.load(task, "flux", weights=str(flux), lora="lora.safetensors")
