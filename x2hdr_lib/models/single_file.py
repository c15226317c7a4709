"""FLUX in one file, as Black Forest Labs and ComfyUI save it: the transformer alone, or all four networks.

In a "scaled fp8" file, a layer's true weight is the stored one times a number, which `memory.place` applies.
"""

from pathlib import Path
from typing import Any

from x2hdr_lib.models import checkpoint, layouts
from x2hdr_lib.models.model_parts import CLIP, T5, TRANSFORMER, VAE, Part

PREFIXES = {
    TRANSFORMER.folder: "model.diffusion_model.",
    VAE.folder: "vae.",
    CLIP.folder: "text_encoders.clip_l.transformer.",
    T5.folder: "text_encoders.t5xxl.transformer.",
}
SCALES = (".scale_weight", ".weight_scale")
UNUSED = ("scaled_fp8", ".scale_input", ".input_scale", ".comfy_quant", "logit_scale", "text_projection.weight")


def read(path: Path, part: Part, source: checkpoint.Source) -> Any:
    """One network, with the sizes that `source` gives it. None if the file has no such part."""
    everything = {key: value for key, value in checkpoint.read(path)[0].items() if not key.endswith(UNUSED)}
    prefix = PREFIXES[part.folder]
    others = tuple(other for other in PREFIXES.values() if other != prefix)
    mine = [key for key in everything if key.startswith(prefix) or (part is TRANSFORMER and not key.startswith(others))]
    if not mine and part is not TRANSFORMER:
        return None
    tensors = {key.removeprefix(prefix): everything[key] for key in mine}
    scales = {key.rpartition(".")[0]: tensors.pop(key) for key in list(tensors) if key.endswith(SCALES)}

    network = part.blank(source)
    layout = layouts.FLUX_SINGLE_FILE if part is TRANSFORMER else part.layout
    if part is VAE:
        layout = layouts.vae_single_file(len(network.config.block_out_channels))
        tensors = {k: v.flatten(1) if ".attn_1." in k and v.ndim == 4 else v for k, v in tensors.items()}  # 1x1 kernels
    try:
        checkpoint.fill(network, tensors, layout)
    except ValueError as error:
        raise ValueError(f"{path} is not FLUX.1-dev in 32, 16 or 8-bit floats: {error}") from error
    layers = layouts.group((name for name, _ in network.named_modules()), layout) if scales else {}
    for theirs, scale in scales.items():
        if scale.numel() != 1 or theirs not in layers:
            raise ValueError(f"{path} has a scale for {theirs} that is not one number for one layer")
        for name in layers[theirs]:
            network.get_submodule(name).weight_scale = scale.float().view(())
    return network
