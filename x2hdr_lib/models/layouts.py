"""What the same weights are called in our modules and in other people's files.

A layout is a list of (ours, theirs) replacements, applied in order to a dotted name; # stands for a number.
When several of our names end up as one, the file holds their rows stacked, in the order of our modules.
"""

import re
from collections.abc import Iterable

Layout = list[tuple[str, str]]

FLUX_PARTS = [  # ours, the hub's, and the single file's (which kohya's LoRAs follow)
    ("image_in", "x_embedder", "img_in"),
    ("text_in", "context_embedder", "txt_in"),
    ("image_out", "proj_out", "final_layer.linear"),
    ("modulation.time", "time_text_embed.timestep_embedder", "time_in"),
    ("modulation.guidance", "time_text_embed.guidance_embedder", "guidance_in"),
    ("modulation.pooled", "time_text_embed.text_embedder", "vector_in"),
    ("modulation.image.#", "transformer_blocks.#.norm1.linear", "double_blocks.#.img_mod.lin"),
    ("modulation.text.#", "transformer_blocks.#.norm1_context.linear", "double_blocks.#.txt_mod.lin"),
    ("modulation.single.#", "single_transformer_blocks.#.norm.linear", "single_blocks.#.modulation.lin"),
    ("modulation.last", "norm_out.linear", "final_layer.adaLN_modulation.1"),
    ("double_blocks.#", "transformer_blocks.#", "double_blocks.#"),
    ("single_blocks.#", "single_transformer_blocks.#", "single_blocks.#"),
    ("linear_1", "linear_1", "in_layer"),
    ("linear_2", "linear_2", "out_layer"),
    *((f"image.qkv.{x}", f"attn.to_{x}", "img_attn.qkv") for x in "qkv"),
    ("image.qkv.q_norm.weight", "attn.norm_q.weight", "img_attn.norm.query_norm.scale"),
    ("image.qkv.k_norm.weight", "attn.norm_k.weight", "img_attn.norm.key_norm.scale"),
    ("image.out", "attn.to_out.0", "img_attn.proj"),
    ("image.mlp_in", "ff.net.0.proj", "img_mlp.0"),
    ("image.mlp_out", "ff.net.2", "img_mlp.2"),
    *((f"text.qkv.{x}", f"attn.add_{x}_proj", "txt_attn.qkv") for x in "qkv"),
    ("text.qkv.q_norm.weight", "attn.norm_added_q.weight", "txt_attn.norm.query_norm.scale"),
    ("text.qkv.k_norm.weight", "attn.norm_added_k.weight", "txt_attn.norm.key_norm.scale"),
    ("text.out", "attn.to_add_out", "txt_attn.proj"),
    ("text.mlp_in", "ff_context.net.0.proj", "txt_mlp.0"),
    ("text.mlp_out", "ff_context.net.2", "txt_mlp.2"),
    *((f"qkv.{x}", f"attn.to_{x}", "linear1") for x in "qkv"),
    ("qkv.q_norm.weight", "attn.norm_q.weight", "norm.query_norm.scale"),
    ("qkv.k_norm.weight", "attn.norm_k.weight", "norm.key_norm.scale"),
    ("mlp_in", "proj_mlp", "linear1"),
    ("out", "proj_out", "linear2"),
]
FLUX = [(ours, hub) for ours, hub, _ in FLUX_PARTS]
FLUX_SINGLE_FILE = [(ours, single) for ours, _, single in FLUX_PARTS]
SWAPPED = "final_layer.adaLN_modulation.1"  # its rows are (shift, scale); ours and the hub's are (scale, shift)

EASYCONTROL = [  # the authors' RAW and LDR LoRAs
    ("double_blocks.#.image.out", "transformer_blocks.#.attn.processor.proj_loras.0"),
    *((f"double_blocks.#.image.qkv.{x}", f"transformer_blocks.#.attn.processor.{x}_loras.0") for x in "qkv"),
    *((f"single_blocks.#.qkv.{x}", f"single_transformer_blocks.#.attn.processor.{x}_loras.0") for x in "qkv"),
]

RESAMPLERS = [("downsample", "downsamplers.0.conv"), ("upsample", "upsamplers.0.conv"), ("to_out", "to_out.0")]
VAE = [
    ("encoder.levels", "encoder.down_blocks"),
    ("decoder.levels", "decoder.up_blocks"),
    ("attention", "attentions.0"),
    ("group_norm", "attentions.0.group_norm"),
    *RESAMPLERS,
]
UNET = [
    *((f"attentions.#.norm{n}", f"attentions.#.transformer_blocks.0.norm{n}") for n in "123"),
    *((f"attentions.#.attn{n}", f"attentions.#.transformer_blocks.0.attn{n}") for n in "12"),
    ("ff_in", "transformer_blocks.0.ff.net.0.proj"),
    ("ff_out", "transformer_blocks.0.ff.net.2"),
    *RESAMPLERS,
]
CLIP = [
    *((x, f"embeddings.{x}") for x in ("token_embedding", "position_embedding")),
    ("layers", "encoder.layers"),
    *((f"to_{x}", f"{x}_proj") for x in ("q", "k", "v", "out")),
    *((x, f"mlp.{x}") for x in ("fc1", "fc2")),
]
T5 = [
    *((x, f"encoder.{x}") for x in ("block", "final_layer_norm")),
    ("distance_bias", "encoder.block.0.layer.0.SelfAttention.relative_attention_bias"),
    ("attention_norm", "layer.0.layer_norm"),
    ("mlp_norm", "layer.1.layer_norm"),
    *((x, f"layer.0.SelfAttention.{x}") for x in "qkvo"),
    *((x, f"layer.1.DenseReluDense.{x}") for x in ("wi_0", "wi_1", "wo")),
]

SPELLINGS = [  # older and newer files, to the names above
    *((f"attentions.0.{old}", f"attentions.0.to_{old[0]}") for old in ("query", "key", "value")),
    ("attentions.0.proj_attn", "attentions.0.to_out.0"),
    *((f"text_model.{x}", x) for x in ("embeddings", "encoder", "final_layer_norm")),
]
UNUSED = ("embeddings.position_ids", "encoder.embed_tokens.weight")  # a range of numbers, and a copy of shared.weight


def vae_single_file(levels: int) -> Layout:
    """The original naming, in which the decoder's levels count from the other end."""
    return [
        ("encoder.levels", "encoder.down"),
        *((f"decoder.levels.{i}", f"decoder.up.{levels - 1 - i}") for i in range(levels)),
        *((f"mid_block.resnets.{i}", f"mid.block_{i + 1}") for i in range(2)),
        ("mid_block.group_norm", "mid.attn_1.norm"),
        *((f"mid_block.attention.to_{x}", f"mid.attn_1.{x}") for x in "qkv"),
        ("mid_block.attention.to_out", "mid.attn_1.proj_out"),
        *((x, f"{x}.conv") for x in ("downsample", "upsample")),
        ("resnets", "block"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
    ]


def rename(name: str, layout: Layout) -> str:
    name = f".{name}."  # so that only whole parts match
    for ours, theirs in layout:
        if ours.partition("#")[0] in name:
            name = re.sub(re.escape(f".{ours}.").replace(r"\#", r"(\d+)"), f".{theirs}.".replace("#", r"\1"), name)
    return name[1:-1]


def group(names: Iterable[str], layout: Layout) -> dict[str, list[str]]:
    """For each name in a file, the names of ours that it holds."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(rename(name, layout), []).append(name)
    return groups
