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
import vae
from x2hdr_assets import ASSETS
from x2hdr_lib.models import checkpoint, devices, layouts, tokenizer
from x2hdr_lib.models.model_parts import CLIP, T5, TRANSFORMER, UNET, VAE, WORDS, Part
from x2hdr_lib.models.picture_options import Options


class Text(NamedTuple):
    """An encoded prompt, c_p in the paper."""

    tokens: Tensor  # (B, N, width): a vector for each token
    pooled: Tensor  # (B, width): one for the whole prompt


class Backbone:
    home: str  # where its weights are by default
    lora_home: str  # and its LoRAs
    tasks: tuple[str, ...]
    denoiser_part: Part
    lora_layers: str  # a regular expression for the layers that a text LoRA trains
    size: int  # the default side of a picture
    guidance: float  # the default
    patch: int  # latent positions along the side of one token

    def __init__(self, weights: str | None, device: torch.device, dtype: torch.dtype) -> None:
        self.source = checkpoint.Source(weights or self.home)
        self.device, self.dtype = device, dtype
        self.adapter = lora.Adapter()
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

    def run(self, z: Tensor, text: Text, condition: Tensor | None, steps: int, guidance: float, solver: str) -> Tensor:
        """The solver's loop, which `sample` calls with the defaults filled in."""
        raise NotImplementedError

    def loss(self, x0: Tensor, noise: Tensor, u: Tensor, text: Text, condition: Tensor | None) -> Tensor:
        """One loss for each picture. `u` is (B,) uniform random numbers, which each model turns into its own times."""
        raise NotImplementedError

    def sample(self, noise: Tensor, text: Text, condition: Tensor | None, options: Options) -> Tensor:
        """From (1, C, H, W) noise to a latent."""
        self.workload = self.workload._replace(pixels=noise[0, 0].numel() * self.vae.config.stride**2)
        guidance = self.guidance if options.guidance is None else options.guidance
        return self.run(noise, text, condition, options.steps or 30, guidance, options.solver)

    @property
    def cell(self) -> int:
        """The pixels along the side of one token. A picture's sides must be multiples of it."""
        return self.vae.config.stride * self.patch

    @cached_property
    def vae(self) -> vae.VAE:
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

    def lora_targets(self) -> dict[str, tuple[nn.Module, list[layouts.Layout]]]:
        """The networks that a LoRA file may adapt, and the names that it may use for their layers."""
        return {part.folder: (part.blank(self.source), [part.layout]) for part in (self.denoiser_part, CLIP)}


class Flux(Backbone):
    home, lora_home = "black-forest-labs/FLUX.1-dev", "x2hdr/HDR"
    tasks = ("text", "raw", "ldr")
    denoiser_part = TRANSFORMER
    lora_layers = r"^(double_blocks|single_blocks|modulation\.(text|image|single))\."  # all layers of all blocks
    condition_layers = r"(image|single_blocks\.\d+)\.qkv|image\.out"  # for a RAW or LDR LoRA, only attention
    size, patch = 512, 2
    guidance = 3.5  # FLUX.1-dev was trained to imitate guidance: the number is an input, and one pass does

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

    def velocity(
        self, text: Text, condition: Tensor | None, guidance: float, times: list[float] | None = None
    ) -> diffusion.Denoiser:
        """The paper's v(z, t, c_p, c_RAW), as a function of z and t. A solver may name all its `times` ahead."""
        network = self.denoiser
        tokens, pooled = (x.to(self.device, self.dtype) for x in text)
        tokens = network.text_in(tokens)

        def modulations_at(t: Tensor) -> list[Tensor]:
            return network.modulation(t, guidance, pooled)

        modulations = tabulated(modulations_at, times, self.device) if times else modulations_at
        memory = None
        if condition is not None:  # it holds no noise, so its time is 0
            memory = self.condition_reader.remember(condition, modulations(condition.new_zeros(len(condition))))
        return lambda z, t: network(z, tokens, modulations(t), memory)

    def run(self, z: Tensor, text: Text, condition: Tensor | None, steps: int, guidance: float, solver: str) -> Tensor:
        times = diffusion.flow_times(steps, self.mu(z))
        return diffusion.SOLVERS[solver](self.velocity(text, condition, guidance, times), z, times)

    def loss(self, x0: Tensor, noise: Tensor, u: Tensor, text: Text, condition: Tensor | None) -> Tensor:
        if condition is None:  # the sigmoid of a Gaussian number, which favours the middle of the path
            gaussian = 2**0.5 * torch.erfinv(2 * u - 1)
            t = diffusion.shift_time(torch.sigmoid(gaussian), self.mu(x0))
        else:  # any of 0.001, 0.002, ... 1
            t = (1000 * u).ceil() / 1000
        return diffusion.flow_loss(self.velocity(text, condition, guidance=1.0), x0, noise, t)

    def mu(self, latent: Tensor) -> float:
        """How far FLUX shifts its times towards noise: from 0.5 at 256 image tokens to 1.15 at 4096."""
        tokens = latent[0, 0].numel() / self.patch**2
        return 0.5 + 0.65 * (tokens - 256) / (4096 - 256)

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


Modulations = Callable[[Tensor], list[Tensor]]


def tabulated(modulations: Modulations, times: list[float], device: torch.device) -> Modulations:
    """An exact speed-up for one prompt: the modulations of all these times in one pass, and then a look-up."""
    known = torch.tensor(sorted({*times, 0.0}, reverse=True), device=device)  # a condition asks for time 0
    table = modulations(known)

    def look_up(t: Tensor) -> list[Tensor]:
        rows = (known - t[:, None]).abs().argmin(dim=1)
        return [block[rows] for block in table]

    return look_up


class Nano(Flux):
    """FLUX's transformer at a 2,500th of its size, with a bag of words for a text encoder."""

    home = lora_home = str(ASSETS / "nano")
    size, guidance = 64, 2.0

    def encode_text(self, prompts: Iterable[str]) -> Iterator[Text]:
        encoder, unknown = self.load(WORDS, torch.float32), set()
        vocabulary = encoder.config.vocabulary
        for prompt in prompts:
            unknown |= set(tokenizer.words(prompt)) - set(vocabulary)
            ids = tokenizer.word_ids(prompt, vocabulary, encoder.config.length)
            yield Text(*encoder(torch.tensor([ids], device=self.device)))
        if unknown:
            print(f"nano ignores: {', '.join(sorted(unknown))}. It knows: {', '.join(vocabulary)}.", file=sys.stderr)

    def velocity(
        self, text: Text, condition: Tensor | None, guidance: float, times: list[float] | None = None
    ) -> diffusion.Denoiser:
        """It has no guidance input, so it takes two passes, as SD-1.5 does."""
        prompted = super().velocity(text, condition, guidance, times)
        if guidance == 1 or not text.pooled.any():  # a prompt with no known word has nothing to guide towards
            return prompted
        unprompted = super().velocity(self.no_prompt, condition, guidance, times)
        return lambda z, t: diffusion.guide(unprompted(z, t), prompted(z, t), guidance)

    def lora_targets(self) -> dict[str, tuple[nn.Module, list[layouts.Layout]]]:
        return {"transformer": (TRANSFORMER.blank(self.source), [layouts.FLUX, layouts.EASYCONTROL])}


class SD15(Backbone):
    """Sec. D.5. It is a DDPM: its times are whole timesteps from 0 to 999, and its solver is always DDIM."""

    home = "stable-diffusion-v1-5/stable-diffusion-v1-5"
    tasks = ("text",)
    denoiser_part = UNET
    lora_layers = r"\.attentions\."
    size, patch, guidance = 512, 1, 7.5

    def encode_text(self, prompts: Iterable[str]) -> Iterator[Text]:
        return map(self.clip_encoder(), prompts)

    @cached_property
    def alpha_bar(self) -> Tensor:
        config = self.source.config("scheduler", "scheduler_config.json")
        if config.get("prediction_type", "epsilon") != "epsilon" or config["beta_schedule"] != "scaled_linear":
            raise ValueError(f"{self.source.location} does not have SD-1.5's noise schedule and objective")
        return diffusion.scaled_linear_schedule(config["beta_start"], config["beta_end"], config["num_train_timesteps"])

    def run(self, z: Tensor, text: Text, condition: Tensor | None, steps: int, guidance: float, solver: str) -> Tensor:
        both = torch.cat([self.no_prompt.tokens, text.tokens.to(self.device)]).to(self.dtype)

        def predict_noise(z: Tensor, t: Tensor) -> Tensor:
            unconditional, conditional = self.denoiser(z.repeat(2, 1, 1, 1), t.repeat(2), both).chunk(2)
            return diffusion.guide(unconditional, conditional, guidance)

        count = len(self.alpha_bar)
        timesteps = [min(count // steps * i + 1, count - 1) for i in reversed(range(steps))]  # 958, 925, ... 1 for 30
        alpha_bars = self.alpha_bar[[*timesteps, 0]].tolist()
        return diffusion.ddim(predict_noise, z, [float(t) for t in timesteps], alpha_bars)

    def loss(self, x0: Tensor, noise: Tensor, u: Tensor, text: Text, condition: Tensor | None) -> Tensor:
        def predict_noise(z: Tensor, t: Tensor) -> Tensor:
            return self.denoiser(z, t, text.tokens.to(self.dtype))

        timestep = (u * len(self.alpha_bar)).long()
        return diffusion.noise_loss(predict_noise, x0, noise, timestep, self.alpha_bar.to(x0)[timestep])


BACKBONES: dict[str, type[Backbone]] = {"flux": Flux, "sd15": SD15, "nano": Nano}
