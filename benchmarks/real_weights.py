"""Check our VAE and T5 on real public weights against diffusers and transformers, and measure banding (D.10)
and the error of 8-bit weights.

It downloads 640 MB.

    python -m benchmarks.real_weights
"""

from typing import Any

import diffusers
import torch
import transformers

import sd15_model
import x2hdr
from benchmarks.solvers import PROMPTS
from x2hdr_assets import ASSETS
from x2hdr_lib.evaluation import hdr_metrics
from x2hdr_lib.models import checkpoint, memory, model_parts, speedups, tokenizer
from x2hdr_lib.pictures import hdr_io, rgb

VAE, T5 = "stabilityai/sd-vae-ft-mse", "google/flan-t5-small"


def load(repository: str, part: model_parts.Part) -> torch.nn.Module:
    source = checkpoint.Source(repository)
    tensors = source.tensors("", part.stem)
    if part is model_parts.T5:  # this repository also holds the decoder
        tensors = {name: value for name, value in tensors.items() if name.startswith(("shared", "encoder"))}
    network = part._replace(folder="").blank(source)
    return checkpoint.fill(network, tensors, part.layout)


def compare(name: str, ours: torch.Tensor, theirs: torch.Tensor) -> None:
    print(f"{name}: largest difference {(ours - theirs).abs().max():.1e}, in values up to {theirs.abs().max():.1f}")


def eight_bits(tokenize: tokenizer.T5Tokenizer) -> None:
    """Each lower precision against float32, in T5's output for the prompts' own tokens, and in nano's pictures."""

    def pictures(**choices: Any) -> list[torch.Tensor]:
        model = x2hdr.load("text", "nano", device="cpu", **choices)
        return [x2hdr.text_to_hdr(model, prompt, seed=seed) for seed, prompt in enumerate(PROMPTS)]

    ids = torch.tensor([tokenize(prompt) for prompt in PROMPTS])
    encoded = load(T5, model_parts.T5)(ids)[ids > 0]
    exact = pictures(dtype="float32")
    for dtype, bits in (("bfloat16", 16), ("float32", 8), ("bfloat16", 8)):
        encoder = load(T5, model_parts.T5)
        memory.place(encoder, torch.device("cpu"), getattr(torch, dtype), 2**40, bits)
        error = (encoder(ids)[ids > 0] - encoded).norm() / encoded.norm()
        scores = torch.tensor([*map(hdr_metrics.pu21_psnr, pictures(dtype=dtype, bits=bits), exact)])
        print(
            f"{dtype}, --bits {bits}: T5 is off by {error:.1%}; nano {scores.mean():.1f} dB, worst {scores.min():.1f}"
        )


@torch.no_grad()
def main() -> None:
    tokenize = tokenizer.T5Tokenizer(checkpoint.Source(T5).file("tokenizer.json"))
    ids = torch.tensor([tokenize("PU21, a candle in a café")])
    compare("T5 encoder", load(T5, model_parts.T5)(ids), transformers.T5EncoderModel.from_pretrained(T5)(ids)[0])
    eight_bits(tokenize)

    coder, oracle = load(VAE, model_parts.VAE), diffusers.AutoencoderKL.from_pretrained(VAE)
    assert isinstance(coder, sd15_model.VAE)
    picture = x2hdr.to_model(rgb.resize(hdr_io.read(ASSETS / "starter/lobby.exr"), (128, 256)))[None]
    latent, expected = coder.encode(picture)[0], oracle.encode(picture).latent_dist.mean
    compare("VAE encoder", latent / coder.config.scaling_factor, expected)
    whole = coder.decode(latent)
    compare("VAE decoder", whole, oracle.decode(expected).sample)

    limit, speedups.WHOLE, speedups.TILE, speedups.OVERLAP = speedups.WHOLE, 0, 128, 32
    psnr = hdr_metrics.pu21_psnr(x2hdr.from_model(coder.decode(latent)), x2hdr.from_model(whole))
    print(f"decoding in tiles of {speedups.TILE} pixels, against whole: {psnr:.1f} dB")
    speedups.WHOLE = limit

    latent = coder.encode(torch.linspace(-0.95, -0.75, 256).expand(1, 3, 64, 256))[0]
    rounded = oracle.bfloat16().decode((latent / coder.config.scaling_factor).bfloat16()).sample.float()
    for name, decoded in (("ours, float32", coder.decode(latent)), ("diffusers, bfloat16", rounded)):
        levels = x2hdr.from_model(decoded)[0, 1, 32, 16:-16].unique()
        print(
            f"a dark ramp of 224 pixels, {name}: {len(levels)} levels, {levels.log2().diff().median():.3f} stops apart"
        )


if __name__ == "__main__":
    main()
