"""Checkpoints and LoRA files: every key is placed, or the error names it."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import lora
import x2hdr
from x2hdr_lib.models import backbones, checkpoint, devices, hub, layouts, lora_files, model_parts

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


def single_file(backbone):
    """Each of a FLUX's four networks, in the naming of ComfyUI's all-in-one files."""
    tensors = {"text_encoders.clip_l.logit_scale": torch.tensor(1.0)}
    for prefix, part, layout in (
        ("model.diffusion_model.", model_parts.TRANSFORMER, layouts.FLUX_SINGLE_FILE),
        ("vae.", model_parts.VAE, layouts.vae_single_file(4)),
        ("text_encoders.clip_l.transformer.text_model.", model_parts.CLIP, layouts.CLIP),
        ("text_encoders.t5xxl.transformer.", model_parts.T5, layouts.T5),
    ):
        state = backbone.read(part).state_dict()
        for theirs, ours in layouts.group(state, layout).items():
            value = torch.cat([state[name] for name in ours])
            tensors[prefix + theirs] = torch.cat(value.chunk(2)[::-1]) if theirs.startswith(layouts.SWAPPED) else value
    return tensors


def generate(weights, **choices):
    model = x2hdr.load("text", "flux", weights=str(weights), **{"lora": "none", "dtype": "float32"} | choices)
    return x2hdr.text_to_hdr(model, "a lamp", width=30, height=17, steps=1)


def test_a_file_with_the_transformer_alone_takes_the_rest_from_beside_it(flux):
    shutil.copytree(flux, "copy", ignore=shutil.ignore_patterns("*-of-*"))
    tensors = single_file(backbones.Flux(str(flux), *CPU))
    prefix = "model.diffusion_model."
    save_file({k.removeprefix(prefix): v for k, v in tensors.items() if prefix in k}, "copy/flux1-dev.safetensors")
    assert torch.equal(generate("copy/flux1-dev.safetensors"), generate(flux))


def test_an_all_in_one_file_needs_no_other_weights(flux):
    shutil.copytree(flux, "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(single_file(backbones.Flux(str(flux), *CPU)), "copy/all.safetensors")
    assert torch.equal(generate("copy/all.safetensors"), generate(flux))


@pytest.mark.parametrize(("suffix", "room"), [("scale_weight", 2**30), ("weight_scale", 0)])
def test_scaled_fp8_equals_the_same_weights_written_out(flux, monkeypatch, suffix, room):
    shutil.copytree(flux, "copy")
    plain = single_file(backbones.Flux(str(flux), *CPU))
    scaled = plain | {"model.diffusion_model.scaled_fp8": torch.zeros(2)}
    for key in [key for key, value in plain.items() if value.ndim == 2 and "block" in key and "vae" not in key]:
        scale = plain[key].abs().max() / 448
        scaled[key] = (plain[key] / scale).to(torch.float8_e4m3fn)
        scaled |= {key.removesuffix("weight") + suffix: scale, key.removesuffix("weight") + "scale_input": scale + 1}
        plain[key] = scaled[key].float() * scale
    for name, tensors in (("plain", plain), ("scaled", scaled), ("lora", pair())):
        save_file(tensors, f"copy/{name}.safetensors")
    monkeypatch.setattr(devices, "room", lambda *_: room)
    for bits in (16, 8):
        pictures = [
            generate(f"copy/{n}.safetensors", lora="copy/lora.safetensors", bits=bits) for n in ("plain", "scaled")
        ]
        assert_close(*pictures, rtol=1e-3, atol=1e-4)


def test_what_peft_saves_gives_pefts_own_weights(flux):
    import peft
    from diffusers import FluxTransformer2DModel

    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["to_q"], init_lora_weights=False)
    theirs = peft.get_peft_model(FluxTransformer2DModel.from_pretrained(flux / "transformer"), config)
    theirs.save_pretrained("saved")
    ours = x2hdr.load("text", weights=str(flux), lora="saved", dtype="float32").backbone.denoiser
    assert_close(
        ours.single_blocks[1].qkv.q.weight, theirs.merge_and_unload().single_transformer_blocks[1].attn.to_q.weight
    )


def test_lora_scale_scales_the_update(flux):
    tensors = pair()
    save_file(tensors, "whole.safetensors")
    save_file({k: v / 2 if "lora_B" in k else v for k, v in tensors.items()}, "half.safetensors")
    assert_close(generate(flux, lora="whole.safetensors", lora_scale=0.5), generate(flux, lora="half.safetensors"))
    assert_close(generate(flux, lora="whole.safetensors", lora_scale=0), generate(flux))


def test_a_lora_that_training_starts_from_is_written_out_whole(flux):
    save_file(pair() | pair("text_encoder.text_model.encoder.layers.1.self_attn.v_proj", width=24), "start.safetensors")
    backbone = backbones.Flux(str(flux), *CPU)
    plain_key = backbone.text_key
    updates = backbone.start_from(Path("start.safetensors"), "text")
    network, _ = backbone.lora_target(conditional=False)
    lora.trainable(network, updates)
    backbone.write_lora(Path("again.safetensors"), network, {})
    assert_close(*(checkpoint.read(Path(f"{name}.safetensors"))[0] for name in ("again", "start")))
    assert backbone.text_key != plain_key


def test_attention_layers_are_the_projections_around_attention(flux, sd15):
    for backbone, count in ((backbones.Flux(str(flux), *CPU), 2 * 8 + 2 * 3), (backbones.SD15(str(sd15), *CPU), 7 * 8)):
        names = lora.fresh(*backbone.lora_target(False, "attention"))
        assert len(names) == count
        assert all(re.search(r"\.attn\d?\.", layouts.rename(name, backbone.denoiser_part.layout)) for name in names)


@pytest.mark.parametrize(
    ("file", "key"), [("vae/diffusion_pytorch_model", "vae_key"), ("text_encoder_2/model", "text_key")]
)
def test_keys_follow_the_content_of_weights_and_not_their_place(flux, file, key):
    shutil.copytree(flux, "copy")
    before = getattr(backbones.Flux("copy", *CPU), key)
    assert before == getattr(backbones.Flux(str(flux), *CPU), key)
    data = bytearray(Path(f"copy/{file}.safetensors").read_bytes())
    data[-4] ^= 1
    Path(f"copy/{file}.safetensors").write_bytes(data)
    assert before != getattr(backbones.Flux("copy", *CPU), key)


@pytest.mark.parametrize("choice", ["weights", "lora", "vae"])
def test_a_file_that_cannot_load_is_refused_before_any_download(monkeypatch, choice):
    monkeypatch.setattr(hub, "download", lambda *file: pytest.fail(f"downloaded {file}"))
    save_file(pair(), "other.safetensors")
    with pytest.raises(ValueError, match="lack|another size"):
        x2hdr.load("text", "flux", device="cpu", **{choice: "other.safetensors"})


def test_weights_in_whole_numbers_are_refused():
    with pytest.raises(ValueError, match="quantized to torch.int8"):
        checkpoint.fill(nn.Linear(2, 2, bias=False), {"weight": torch.ones(2, 2, dtype=torch.int8)}, [])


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
