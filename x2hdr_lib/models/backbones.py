"""FLUX, SD-1.5 and nano behind one interface: `encode_text`, `sample` a latent, and take a training `loss`.

A backbone is a pretrained latent diffusion model: text encoders, a VAE and a denoiser. Each class here binds its
denoiser to a prompt, and hands the resulting function of (z, t) to diffusion.py. Nothing here knows of HDR, which comes
from the pictures that x2hdr.py passes through. Read `Flux` first.

Each network loads at its first use, and the text encoders are let go when their prompts are done, so the largest
network alone decides the memory.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import diffusion
import flux_model
import lora
import sd15_model
from x2hdr_lib.models import checkpoint, devices, layouts, lora_files, speedups, tokenizer
from x2hdr_lib.models.model_parts import CLIP, T5, TRANSFORMER, UNET, VAE, WORDS, Part
from x2hdr_lib.models.picture_options import Options
from x2hdr_lib.models.registry import MODELS


class Text(NamedTuple):
    """An encoded prompt, c_p in the paper."""

    tokens: Tensor  # (B, N, width): a vector for each token
    pooled: Tensor  # (B, width): one for the whole prompt


Times = list[float] | None


def repeat_to(x: Tensor, count: int) -> Tensor:
    """Each prompt's row, once for each of the pictures that share it."""
    return x if len(x) == count else x.repeat_interleave(count // len(x), dim=0)


class Backbone:
    name: str
    denoiser_part: Part
    lora_layers: str  # a regular expression for the layers that a text LoRA trains
    size: int  # the default side of a picture
    guidance: float  # the default
    distilled = False  # whether it was trained to imitate guidance: then the scale is an input, and one pass does
    patch: int  # latent positions along the side of one token

    def __init__(self, weights: str | None, device: torch.device, dtype: torch.dtype) -> None:
        self.source = checkpoint.Source(weights or MODELS[self.name].weights)
        self.device, self.dtype = device, dtype
        self.adapter = lora_files.Adapter()
        self.texts: dict[str, Text] = {}
        self.workload = devices.Workload(self.size**2)  # what a network must leave memory for when it loads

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
        self, text: Text, condition: Tensor | None, guidance: float | None = None, times: list[float] | None = None
    ) -> diffusion.Denoiser:
        """The paper's v(z, t, c_p, c_RAW) as a function of z and t; for SD-1.5, the predicted noise.

        Training passes a guidance of 1, which turns it off. A solver may name all its `times` ahead, for speed.
        """
        scale = self.guidance if guidance is None else guidance
        text = Text(*(x.to(self.device, self.dtype) for x in text))
        if self.distilled or scale == 1 or not text.pooled.any():  # the last is a prompt with no word that nano knows
            return self.bind(text, condition, scale, times)
        # One batch holds each picture twice: without its prompt, and with it.
        pairs = (torch.cat([empty.to(x).expand_as(x), x]) for empty, x in zip(self.no_prompt, text, strict=True))
        both = self.bind(Text(*pairs), None if condition is None else condition.repeat(2, 1, 1, 1), scale, times)
        return lambda z, t: diffusion.guide(*both(z.repeat(2, 1, 1, 1), t.repeat(2)).chunk(2), scale=scale)

    def bind(self, text: Text, condition: Tensor | None, guidance: float, times: Times) -> diffusion.Denoiser:
        """One pass of the denoiser."""
        raise NotImplementedError

    def loss(self, x0: Tensor, noise: Tensor, u: Tensor, text: Text, condition: Tensor | None) -> Tensor:
        t = self.objective.training_times(u, x0, condition is not None)
        return self.objective.loss(self.velocity(text, condition, 1), x0, noise, t)

    def sample(self, noise: Tensor, text: Text, condition: Tensor | None, options: Options) -> Tensor:
        velocity = self.velocity(text, condition, options.guidance)
        return self.objective.sample(velocity, noise, options.steps or 30, options.solver)

    @property
    def cell(self) -> int:
        """The pixels along the side of one token. A picture's sides must be multiples of it."""
        return self.vae.config.stride * self.patch

    @cached_property
    def vae(self) -> sd15_model.VAE:
        """It samples in float32: in bfloat16 its output has too few levels, and shadows band (Sec. D.10)."""
        return self.read(VAE).to(self.device, torch.float32)

    def replace_vae(self, file: Path) -> None:
        """Use a fine-tuned VAE in place of the checkpoint's."""
        network = checkpoint.fill(VAE.blank(self.source), checkpoint.read(file)[0], VAE.layout)
        self.vae = network.to(self.device, torch.float32)

    @cached_property
    def denoiser(self) -> Any:
        return self.load(self.denoiser_part, self.dtype)

    @cached_property
    def no_prompt(self) -> Text:
        return next(self.encode_text([""]))

    def clip_encoder(self) -> Callable[[str], Text]:
        vocabulary, merges = self.source.file("tokenizer/vocab.json"), self.source.file("tokenizer/merges.txt")
        tokenize, encoder = tokenizer.CLIPTokenizer(vocabulary, merges), self.load(CLIP, torch.float32)
        length = encoder.config.max_position_embeddings
        return lambda prompt: Text(*encoder(torch.tensor([tokenize(prompt, length)], device=self.device)))

    def read(self, part: Part) -> Any:
        return part.read(self.source)

    def load(self, part: Part, dtype: torch.dtype) -> Any:
        return self.prepare(self.read(part), part.folder, dtype)

    def prepare(self, network: nn.Module, name: str, dtype: torch.dtype) -> Any:
        """Give a network its share of the LoRA, and put it where it will run."""
        if not self.adapter.conditional:
            merge_as = dtype if devices.can_copy(network, dtype) else None  # merging copies each weight
            lora.apply(network, self.adapter.updates.get(name, {}), merge_as)
        # In sampling, FLUX's modulation runs once for a picture, so it need not take up a GPU's memory.
        on_demand = getattr(network, "modulation", None) if self.device.type != "cpu" else None
        devices.place(network, self.device, dtype, self.workload.reserve, None if self.workload.training else on_demand)
        return network

    def write_lora(self, path: Path, network: nn.Module, header: dict[str, str]) -> None:
        """The side branches of the denoiser in PEFT's naming, or those of the condition's twin in the authors'."""
        part = self.denoiser_part
        naming = (f"{part.folder}.", part.layout) if network is self.denoiser else ("", layouts.EASYCONTROL)
        lora_files.write(path, network, *naming, header)

    def lora_targets(self) -> dict[str, tuple[nn.Module, list[layouts.Layout]]]:
        """The networks that a LoRA file may adapt, and the names that it may use for their layers."""
        return {part.folder: (part.blank(self.source), [part.layout]) for part in (self.denoiser_part, CLIP)}


class Flux(Backbone):
    name = "flux"
    denoiser_part = TRANSFORMER
    lora_layers = r"^(double_blocks|single_blocks|modulation\.(text|image|single))\."  # all layers of all blocks
    condition_layers = r"(image|single_blocks\.\d+)\.qkv|image\.out"  # for a RAW or LDR LoRA, only attention
    size = 512
    patch = 2
    guidance = 3.5
    distilled = True

    def __init__(self, weights: str | None, device: torch.device, dtype: torch.dtype) -> None:
        self.single_file = Path(weights) if weights and weights.endswith(".safetensors") else None
        if self.single_file:  # it holds only the transformer: the rest lies beside it, or comes from the hub
            checkpoint.read(self.single_file)  # a missing or cut-off file is told before anything is downloaded
            weights = str(self.single_file.parent) if (self.single_file.parent / "vae").is_dir() else None
        super().__init__(weights, device, dtype)

    def encode_text(self, prompts: Iterable[str]) -> Iterator[Text]:
        clip, tokenize = self.clip_encoder(), tokenizer.T5Tokenizer(self.source.file("tokenizer_2/tokenizer.json"))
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

    @cached_property
    def condition_reader(self) -> flux_model.Flux:
        """The denoiser again, with the LoRA that acts on the condition's tokens only."""
        return lora.apply(lora.twin(self.denoiser), self.adapter.updates.get("transformer", {}))

    def read(self, part: Part) -> Any:
        if part is not TRANSFORMER or not self.single_file:
            return super().read(part)
        tensors = {k.removeprefix("model.diffusion_model."): v for k, v in checkpoint.read(self.single_file)[0].items()}
        return checkpoint.fill(part.blank(self.source), tensors, layouts.FLUX_SINGLE_FILE)

    def lora_targets(self) -> dict[str, tuple[nn.Module, list[layouts.Layout]]]:
        names = [layouts.FLUX, layouts.FLUX_SINGLE_FILE, layouts.EASYCONTROL]
        return super().lora_targets() | {"transformer": (TRANSFORMER.blank(self.source), names)}


class Nano(Flux):
    """FLUX's transformer at a 2,500th of its size, with a bag of words for a text encoder."""

    name = "nano"
    size = 64
    guidance = 2.0
    distilled = False

    def encode_text(self, prompts: Iterable[str]) -> Iterator[Text]:
        encoder, unknown = self.load(WORDS, torch.float32), set()
        vocabulary = encoder.config.vocabulary
        for prompt in prompts:
            unknown |= set(tokenizer.words(prompt)) - set(vocabulary)
            ids = tokenizer.word_ids(prompt, vocabulary, encoder.config.length)
            yield Text(*encoder(torch.tensor([ids], device=self.device)))
        if unknown:
            print(f"nano ignores: {', '.join(sorted(unknown))}. It knows: {', '.join(vocabulary)}.", file=sys.stderr)

    def lora_targets(self) -> dict[str, tuple[nn.Module, list[layouts.Layout]]]:
        return {"transformer": (TRANSFORMER.blank(self.source), [layouts.FLUX, layouts.EASYCONTROL])}


class SD15(Backbone):
    """Sec. D.5. It is a DDPM: its times are whole timesteps from 0 to 999, and its solver is always DDIM."""

    name = "sd15"
    denoiser_part = UNET
    lora_layers = r"\.attentions\."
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
