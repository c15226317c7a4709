"""FLUX, SD-1.5 and nano behind one interface: `text`, `vae`, `velocity` and `objective`.

A backbone is a pretrained latent diffusion model: text encoders, a VAE and a denoiser. Each class here binds its
denoiser to a prompt, which gives the function of (z, t) that diffusion.py works on. Nothing here knows of HDR, which
comes from the pictures that x2hdr.py passes through. pretrained.py loads the networks.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

import diffusion
from x2hdr_lib.models import speedups, tokenizer
from x2hdr_lib.models.model_parts import CLIP, T5, TRANSFORMER, UNET, WORDS, Part
from x2hdr_lib.models.pretrained import Pretrained


class Text(NamedTuple):
    """An encoded prompt, c_p in the paper."""

    tokens: Tensor  # (B, N, width): a vector for each token
    pooled: Tensor  # (B, width): one for the whole prompt


Times = list[float] | None
CLIP_FILES = ("tokenizer/vocab.json", "tokenizer/merges.txt")
T5_FILE = "tokenizer_2/tokenizer.json"


def repeat_to(x: Tensor, count: int) -> Tensor:
    """Each prompt's row, once for each of the pictures that share it."""
    return x if len(x) == count else x.repeat_interleave(count // len(x), dim=0)


class Backbone(Pretrained):
    size: int  # the default side of a picture
    patch: int  # latent positions along the side of one token
    guidance: float  # the default
    distilled = False  # whether it was trained to imitate guidance: then the scale is an input, and one pass does

    @cached_property
    def texts(self) -> dict[str, Text]:
        return {}

    def encode_text(self, prompts: Iterable[str]) -> Iterator[Text]:
        """The encoders live only as long as this iterator."""
        raise NotImplementedError

    def text(self, prompt: str, upcoming: Iterable[str] = ()) -> Text:
        """All prompts are encoded together, so the text encoders load once and are gone before the denoiser loads."""
        if prompt not in self.texts:
            new = [wanted for wanted in dict.fromkeys([prompt, *upcoming]) if wanted not in self.texts]
            for wanted, text in zip(new, self.encode_text(new), strict=True):
                self.texts[wanted] = Text(text.tokens.cpu(), text.pooled.cpu())
        return self.texts[prompt]

    @cached_property
    def objective(self) -> diffusion.FlowMatching | diffusion.DDPM:
        return diffusion.FlowMatching()

    def velocity(
        self, text: Text, condition: Tensor | None, guidance: float | None = None, times: Times = None
    ) -> diffusion.Denoiser:
        """The paper's v(z, t, c_p, c_RAW) as a function of z and t; for SD-1.5, the predicted noise.

        Training passes a guidance of 1, which turns it off. A solver may name all its `times` ahead, for speed.
        """
        scale = self.guidance if guidance is None else guidance
        one_pass = self.distilled or scale == 1 or not text.pooled.any()  # the last: no word that nano knows
        text = Text(*(x.to(self.device, self.dtype) for x in text))
        if one_pass:
            return self.bind(text, condition, scale, times)
        # One batch holds each picture twice: without its prompt, and with it.
        pairs = (torch.cat([empty.to(x).expand_as(x), x]) for empty, x in zip(self.no_prompt, text, strict=True))
        both = self.bind(Text(*pairs), None if condition is None else condition.repeat(2, 1, 1, 1), scale, times)

        def guided(z: Tensor, t: Tensor) -> Tensor:
            unconditional, conditional = both(z.repeat(2, 1, 1, 1), t.repeat(2)).chunk(2)
            return diffusion.guide(unconditional, conditional, scale)

        return guided

    def bind(self, text: Text, condition: Tensor | None, guidance: float, times: Times) -> diffusion.Denoiser:
        """One pass of the denoiser."""
        raise NotImplementedError

    @property
    def cell(self) -> int:
        """The pixels along the side of one token. A picture's sides must be multiples of it."""
        return self.vae.config.stride * self.patch

    @cached_property
    def no_prompt(self) -> Text:
        return next(self.encode_text([""]))

    def clip_encoder(self) -> Callable[[str], Text]:
        tokenize = tokenizer.CLIPTokenizer(*map(self.source.file, CLIP_FILES))
        encoder = self.load(CLIP, torch.float32)
        length = encoder.config.max_position_embeddings
        return lambda prompt: Text(*encoder(torch.tensor([tokenize(prompt, length)], device=self.device)))


class Flux(Backbone):
    name = "flux"
    denoiser_part = TRANSFORMER
    text_parts: tuple[Part, ...] = (CLIP, T5)
    tokenizer_files: tuple[str, ...] = (*CLIP_FILES, T5_FILE)
    lora_layers = r"^(double_blocks|single_blocks|modulation\.(text|image|single))\."  # all layers of all blocks
    attention_layers = r"\.qkv\.|(text|image)\.out$"
    condition_layers = r"(image|single_blocks\.\d+)\.qkv|image\.out"  # for a RAW or LDR LoRA, only attention
    size = 512
    patch = 2
    guidance = 3.5
    distilled = True

    def encode_text(self, prompts: Iterable[str]) -> Iterator[Text]:
        clip = self.clip_encoder()
        tokenize = tokenizer.T5Tokenizer(self.source.file(T5_FILE))
        t5 = self.load(T5, torch.bfloat16 if self.dtype == torch.float16 else self.dtype)  # it overflows float16
        for prompt in prompts:
            yield Text(t5(torch.tensor([tokenize(prompt)], device=self.device)), clip(prompt).pooled)

    def bind(self, text: Text, condition: Tensor | None, guidance: float, times: Times) -> diffusion.Denoiser:
        network = self.denoiser
        tokens = network.text_in(text.tokens)

        def modulations_at(t: Tensor) -> list[Tensor]:
            return network.modulation(t, guidance, repeat_to(text.pooled, len(t)))

        modulations = speedups.tabulated(modulations_at, times, len(tokens), self.device) if times else modulations_at
        kv_cache = None
        if condition is not None:  # it holds no noise, so its time is 0
            kv_cache = self.condition_reader.kv_cache(condition, modulations(condition.new_zeros(len(condition))))
        return lambda z, t: network(z, repeat_to(tokens, len(z)), modulations(t), kv_cache)


class Nano(Flux):
    """FLUX's transformer at a 2,500th of its size, with a bag of words for a text encoder."""

    name = "nano"
    text_parts = (WORDS,)
    tokenizer_files = ()
    size = 64
    guidance = 2.0
    distilled = False

    def encode_text(self, prompts: Iterable[str]) -> Iterator[Text]:
        encoder = self.load(WORDS, torch.float32)
        unknown = set()
        vocabulary = encoder.config.vocabulary
        for prompt in prompts:
            unknown |= set(tokenizer.words(prompt)) - set(vocabulary)
            ids = tokenizer.word_ids(prompt, vocabulary, encoder.config.length)
            yield Text(*encoder(torch.tensor([ids], device=self.device)))
        if unknown:
            print(f"nano ignores: {', '.join(sorted(unknown))}. It knows: {', '.join(vocabulary)}.", file=sys.stderr)


class SD15(Backbone):
    """Sec. D.5."""

    name = "sd15"
    denoiser_part = UNET
    text_parts = (CLIP,)
    tokenizer_files = CLIP_FILES
    lora_layers = r"\.attentions\."
    attention_layers = r"\.attn[12]\."
    size = 512
    patch = 1
    guidance = 7.5

    def encode_text(self, prompts: Iterable[str]) -> Iterator[Text]:
        return map(self.clip_encoder(), prompts)

    @cached_property
    def objective(self) -> diffusion.DDPM:
        config = self.source.config("scheduler", "scheduler_config.json")
        if config.get("prediction_type", "epsilon") != "epsilon" or config["beta_schedule"] != "scaled_linear":
            raise ValueError(f"{self.source.location} does not have SD-1.5's noise schedule and objective")
        schedule = config["beta_start"], config["beta_end"], config["num_train_timesteps"]
        return diffusion.DDPM(diffusion.scaled_linear_schedule(*schedule))

    def bind(self, text: Text, condition: Tensor | None, guidance: float, times: Times) -> diffusion.Denoiser:
        return lambda z, t: self.denoiser(z, t, repeat_to(text.tokens, len(z)))


BACKBONES: dict[str, type[Backbone]] = {kind.name: kind for kind in (Flux, SD15, Nano)}
