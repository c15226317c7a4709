"""A pretrained model is several networks, each in a folder of its own. This table says which class opens which.

The same table serves the 34 GB of FLUX and the 11 MB of nano, since each network is built from its folder's config.
"""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import flux_model
import sd15_model
from x2hdr_lib.models import checkpoint, layouts, speedups, text_encoder
from x2hdr_lib.models.registry import MODELS
from x2hdr_lib.pictures import files


class Part(NamedTuple):
    folder: str
    stem: str  # of the file that holds its weights
    network: Callable[[Any], nn.Module]
    config: Callable[..., Any]
    layout: layouts.Layout  # what that file calls them

    def blank(self, source: checkpoint.Source) -> Any:
        """The network with shapes but no weights."""
        config = checkpoint.to_config(self.config, source.config(self.folder))
        return speedups.apply(checkpoint.blank(self.network, config))

    def read(self, source: checkpoint.Source) -> Any:
        """The network on its memory-mapped weights."""
        return checkpoint.fill(self.blank(source), source.tensors(self.folder, self.stem), self.layout)

    def write(self, root: Path, network: Any) -> None:
        files.write(root / self.folder / "config.json", json.dumps(asdict(network.config), indent=2).encode())
        checkpoint.write_network(
            root / self.folder / f"{self.stem}.safetensors", network, self.layout, torch.float16, {}
        )


VAE = Part("vae", "diffusion_pytorch_model", sd15_model.VAE, sd15_model.VAEConfig, layouts.VAE)
TRANSFORMER = Part("transformer", "diffusion_pytorch_model", flux_model.Flux, flux_model.Config, layouts.FLUX)
UNET = Part("unet", "diffusion_pytorch_model", sd15_model.UNet, sd15_model.UNetConfig, layouts.UNET)
CLIP = Part("text_encoder", "model", text_encoder.CLIP, text_encoder.CLIPConfig, layouts.CLIP)
T5 = Part("text_encoder_2", "model", text_encoder.T5, text_encoder.T5Config, layouts.T5)
WORDS = Part("text_encoder", "model", text_encoder.Words, text_encoder.WordsConfig, [])

# The published models' configs: what differs from each class's defaults.
FLUX_VAE = {
    "latent_channels": 16,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}
PUBLISHED_CONFIGS: dict[str, dict[str, dict[str, Any]]] = {
    MODELS["flux"].weights: {TRANSFORMER.folder: {}, CLIP.folder: {}, T5.folder: {}, VAE.folder: FLUX_VAE},
    MODELS["sd15"].weights: {UNET.folder: {}, CLIP.folder: {}, VAE.folder: {}},
}
