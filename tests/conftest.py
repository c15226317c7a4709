import json
import os
import struct
from base64 import b64encode
from pathlib import Path

import numpy as np
import pytest
import torch

from x2hdr_assets import ASSETS
from x2hdr_lib.pictures import hdr_io, rgb
from x2hdr_lib.training import simulate

# The tensors are tiny, so two workers with a thread each beat one with two. Child processes must round alike.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("X2HDR_TEST_DATA"):
        pytest.skip("X2HDR_TEST_DATA does not name a folder of outside test files")
    return Path(os.environ["X2HDR_TEST_DATA"])


@pytest.fixture(scope="session")
def scene():
    """A room with lamps, exposed so that 5% of it clips."""
    linear = hdr_io.read(ASSETS / "starter/warehouse.exr").clamp(min=0)
    return linear * simulate.exposure(linear, 0.05)


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    for name in ("hall", "lab", "night", "park"):
        hdr_io.write(folder / f"{name}.exr", rgb.resize(hdr_io.read(ASSETS / f"starter/{name}.exr"), (128, 256)))
    (folder / "hall.txt").write_text("##Short: a hall ##Long: a hall with lamps")
    return folder


def save_dng(name, linear, sensor=None):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(simulate.raw_file(linear, sensor or simulate.Sensor(), np.random.default_rng(0)))
    return path


def randomise(model):
    """Libraries start norms at 1 and biases at 0, which would hide a wrong name for either."""
    for p in model.parameters():
        p.data += 0.05 * torch.randn_like(p)
    return model.eval()


def save_clip(folder):
    from transformers import CLIPTextConfig, CLIPTextModel

    letters = [chr(c) for c in (*range(33, 127), *range(161, 173), *range(174, 324))]
    pieces = [*letters, *(c + "</w>" for c in letters), "la", "mp</w>", "lamp</w>", "<|startoftext|>", "<|endoftext|>"]
    (folder / "tokenizer").mkdir(parents=True)
    (folder / "tokenizer/vocab.json").write_text(json.dumps({piece: i for i, piece in enumerate(pieces)}))
    (folder / "tokenizer/merges.txt").write_text("#version: 0.2\nl a\nm p</w>\nla mp</w>\n")
    sizes = {"hidden_size": 24, "intermediate_size": 36, "num_attention_heads": 3, "num_hidden_layers": 2}
    config = CLIPTextConfig(vocab_size=len(pieces), bos_token_id=0, eos_token_id=2, hidden_act="quick_gelu", **sizes)
    randomise(CLIPTextModel(config)).save_pretrained(folder / "text_encoder")


def save_vae(folder, **config):
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = AutoencoderKL(block_out_channels=[8, 8, 12, 16], norm_num_groups=4, layers_per_block=1, **blocks, **config)
    randomise(vae).save_pretrained(folder / "vae")


@pytest.fixture(scope="session")
def flux(tmp_path_factory):
    """A random FLUX of odd sizes, built and saved by diffusers and transformers."""
    from diffusers import FluxTransformer2DModel
    from transformers import T5Config, T5EncoderModel

    torch.manual_seed(1)
    folder = tmp_path_factory.mktemp("flux")
    save_clip(folder)
    save_vae(
        folder, latent_channels=6, scaling_factor=0.4, shift_factor=0.1, use_quant_conv=False, use_post_quant_conv=False
    )
    t5 = T5Config(vocab_size=40, d_model=20, d_kv=6, d_ff=28, num_layers=2, num_heads=3, feed_forward_proj="gated-gelu")
    randomise(T5EncoderModel(t5)).save_pretrained(folder / "text_encoder_2")
    transformer = FluxTransformer2DModel(
        in_channels=24,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=3,
        joint_attention_dim=20,
        pooled_projection_dim=24,
        guidance_embeds=True,
        axes_dims_rope=(2, 6, 8),
    )
    randomise(transformer).save_pretrained(folder / "transformer", max_shard_size="400KB")
    pieces = ["<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz,", "▁a", "▁la", "amp", "mp"]
    empty_map = b64encode(struct.pack("<I", 1024) + bytes(1024)).decode()
    (folder / "tokenizer_2").mkdir()
    spec = {
        "added_tokens": [{"id": i, "content": piece} for i, piece in enumerate(pieces[:3])],
        "normalizer": {"precompiled_charsmap": empty_map},
        "model": {"vocab": [[piece, -2 - 0.07 * i] for i, piece in enumerate(pieces)]},
    }
    (folder / "tokenizer_2/tokenizer.json").write_text(json.dumps(spec))
    return folder


@pytest.fixture(scope="session")
def sd15(tmp_path_factory):
    from diffusers import DDIMScheduler, UNet2DConditionModel

    torch.manual_seed(2)
    folder = tmp_path_factory.mktemp("sd15")
    save_clip(folder)
    save_vae(folder)
    unet = UNet2DConditionModel(
        block_out_channels=[8, 16, 24],
        down_block_types=["CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"],
        layers_per_block=1,
        attention_head_dim=2,
        cross_attention_dim=24,
        norm_num_groups=4,
    )
    randomise(unet).save_pretrained(folder / "unet")
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    DDIMScheduler(**betas, clip_sample=False, set_alpha_to_one=False, steps_offset=1).save_pretrained(
        folder / "scheduler"
    )
    return folder
