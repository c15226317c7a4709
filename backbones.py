"""FLUX, SD-1.5 and nano behind one interface: encode a prompt, sample a latent, score a training batch.

Each network loads when it is first needed, and the text encoders are let go when their prompts are done, so the largest
one alone decides the memory. Nothing here knows of HDR: that comes from the pictures that x2hdr.py passes through.

    python sample.py --model nano --prompt "a street at night"
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import checkpoint
import devices
import diffusion
import flux_model
import layouts
import lora
import sd15_model
import text_encoder
import tokenizer
import vae
from x2hdr_assets import ASSETS

Tick = Callable[[], object]  # called once a step, for a progress bar


class Text(NamedTuple):
    tokens: Tensor  # (B, N, width)
    pooled: Tensor  # (B, width)


class Part(NamedTuple):
    """One network of a checkpoint."""

    folder: str
    stem: str
    network: Callable[[Any], nn.Module]
    config: Callable[..., Any]
    layout: layouts.Layout


DIFFUSION = "diffusion_pytorch_model"
VAE = Part("vae", DIFFUSION, vae.VAE, vae.Config, layouts.VAE)
TRANSFORMER = Part("transformer", DIFFUSION, flux_model.Flux, flux_model.Config, layouts.FLUX)
UNET = Part("unet", DIFFUSION, sd15_model.UNet, sd15_model.Config, layouts.UNET)
CLIP = Part("text_encoder", "model", text_encoder.CLIP, text_encoder.CLIPConfig, layouts.CLIP)
T5 = Part("text_encoder_2", "model", text_encoder.T5, text_encoder.T5Config, layouts.T5)
WORDS = Part("text_encoder", "model", text_encoder.Words, text_encoder.WordsConfig, [])


class Backbone:
    home: str  # where its weights are by default
    part: Part  # its denoiser
    vae_part = VAE
    lora_layers: str  # a pattern for the layers that a text LoRA trains
    tasks: tuple[str, ...] = ("text",)
    size, steps, guidance, patch = 512, 30, 3.5, 1

    def __init__(self, weights: str | None, device: torch.device, dtype: torch.dtype) -> None:
        self.source = checkpoint.Source(weights or self.home)
        self.device, self.dtype = device, dtype
        self.adapter = lora.Adapter()
        self.pixels, self.training = self.size**2, False  # what the denoiser must leave memory for when it loads
        self.vae_file: Path | None = None  # a fine-tuned VAE, to use in place of the checkpoint's

    def blank(self, part: Part) -> Any:
        return checkpoint.blank(part.network, checkpoint.to_config(part.config, self.source.config(part.folder)))

    def read(self, part: Part) -> Any:
        """The network, on its memory-mapped file."""
        return checkpoint.fill(self.blank(part), self.source.tensors(part.folder, part.stem), part.layout)

    def load(self, part: Part, dtype: torch.dtype) -> Any:
        return self.prepare(self.read(part), part, dtype)

    def prepare(self, network: nn.Module, part: Part, dtype: torch.dtype) -> Any:
        """Give a network its share of the LoRA, and put it where it will run."""
        if not self.adapter.conditional:
            merge_as = dtype if devices.can_copy(network, dtype) else None  # merging copies each weight
            lora.apply(network, self.adapter.updates.get(part.folder, {}), merge_as)
        # In sampling, FLUX's modulation runs once for a picture, so it need not stay on a GPU.
        seldom = getattr(network, "modulation", None) if self.device.type != "cpu" and not self.training else None
        reserve = (6 if self.training else 2) * devices.GB + 7000 * self.pixels  # an estimate, on the safe side
        devices.place(network, self.device, dtype, reserve, seldom)
        return network

    def lora_targets(self) -> dict[str, tuple[nn.Module, list[layouts.Layout]]]:
        """The networks that a LoRA file may adapt, and the names that it may use."""
        return {part.folder: (self.blank(part), [part.layout]) for part in (self.part, CLIP)}

    @cached_property
    def vae(self) -> vae.VAE:
        """Always float32: in bfloat16 its output has too few levels, and shadows band (D.10)."""
        if self.vae_file:
            network = checkpoint.fill(self.blank(self.vae_part), checkpoint.read(self.vae_file)[0], VAE.layout)
        else:
            network = self.read(self.vae_part)
        return network.to(self.device, torch.float32)

    @cached_property
    def denoiser(self) -> Any:
        return self.load(self.part, self.dtype)

    def clip(self) -> Callable[[str], Text]:
        split = tokenizer.CLIPTokenizer(
            self.source.file("tokenizer/vocab.json"), self.source.file("tokenizer/merges.txt")
        )
        encoder = self.load(CLIP, torch.float32)
        length = encoder.config.max_position_embeddings
        return lambda prompt: Text(*encoder(torch.tensor([split(prompt, length)], device=self.device)))

    def encode_text(self, prompts: Iterable[str]) -> Iterator[Text]:
        """The encoders live only as long as this iterator."""
        return map(self.clip(), prompts)

    @cached_property
    def no_prompt(self) -> Text:
        return next(self.encode_text([""]))

    def sample(
        self, noise: Tensor, text: Text, condition: Tensor | None, steps: int, guidance: float, solver: str, tick: Tick
    ) -> Tensor:
        """From (1, C, H, W) noise to a latent."""
        raise NotImplementedError

    def loss(self, x0: Tensor, noise: Tensor, u: Tensor, text: Text, condition: Tensor | None) -> Tensor:
        """One loss for each picture. `u` is uniform in (0, 1), and each model makes its training times of it."""
        raise NotImplementedError


class Flux(Backbone):
    home, part, patch = "black-forest-labs/FLUX.1-dev", TRANSFORMER, 2
    tasks = ("text", "raw", "ldr")
    lora_layers = r"^(double_blocks|single_blocks|modulation\.(text|image|single))\."
    condition_layers = r"(image|single_blocks\.\d+)\.qkv|image\.out"

    def __init__(self, weights: str | None, device: torch.device, dtype: torch.dtype) -> None:
        self.single_file = Path(weights) if weights and weights.endswith(".safetensors") else None
        if self.single_file:  # it holds only the transformer: the rest lies beside it, or comes from the hub
            checkpoint.read(self.single_file)  # a missing or cut-off file is told before anything is downloaded
            weights = str(self.single_file.parent) if (self.single_file.parent / "vae").is_dir() else None
        super().__init__(weights, device, dtype)

    def read(self, part: Part) -> Any:
        if part is not TRANSFORMER or not self.single_file:
            return super().read(part)
        tensors = {k.removeprefix("model.diffusion_model."): v for k, v in checkpoint.read(self.single_file)[0].items()}
        return checkpoint.fill(self.blank(part), tensors, layouts.FLUX_SINGLE_FILE)

    def lora_targets(self) -> dict[str, tuple[nn.Module, list[layouts.Layout]]]:
        targets = super().lora_targets()
        targets[self.part.folder][1].extend([layouts.FLUX_SINGLE_FILE, layouts.EASYCONTROL])
        return targets

    @cached_property
    def condition_reader(self) -> flux_model.Flux:
        """The denoiser again, with the LoRA that acts on condition tokens only."""
        return lora.apply(lora.twin(self.denoiser), self.adapter.updates.get(self.part.folder, {}))

    def encode_text(self, prompts: Iterable[str]) -> Iterator[Text]:
        clip, split = self.clip(), tokenizer.T5Tokenizer(self.source.file("tokenizer_2/tokenizer.json"))
        t5 = self.load(T5, torch.bfloat16 if self.dtype == torch.float16 else self.dtype)  # T5 overflows float16
        for prompt in prompts:
            yield Text(t5(torch.tensor([split(prompt)], device=self.device)), clip(prompt).pooled)

    def mu(self, latent: Tensor) -> float:
        """The shift of the times: from 0.5 at 256 image tokens to 1.15 at 4096."""
        return 0.5 + 0.65 * (latent[0, 0].numel() / 4 - 256) / 3840

    def bind(self, text: Text, condition: Tensor | None, guidance: float, times: Tensor) -> diffusion.Denoiser:
        """The velocity for this text and condition, with all that does not depend on z worked out ahead.

        That includes the modulations of every row of (steps, B) `times`. So the result must be called once for each
        row, in order: it takes the next row's modulations, and does not look at its argument t.
        """
        network, (steps, batch) = self.denoiser, times.shape
        tokens, pooled = (x.to(self.device, self.dtype) for x in text)
        tokens, memory = network.text_in(tokens), None
        if condition is not None:  # one more row, at time 0, since the condition holds no noise
            times = torch.cat([times, torch.zeros_like(times[:1])])
        modulations = network.modulation(times.flatten(), guidance, pooled.repeat(len(times), 1))
        by_step = [list(step) for step in zip(*(m.split(batch) for m in modulations), strict=True)]
        if condition is not None:
            memory = self.condition_reader.remember(condition, by_step[steps])
        remaining = iter(by_step)
        return lambda z, t: network(z, tokens, next(remaining), memory)

    def sample(
        self, noise: Tensor, text: Text, condition: Tensor | None, steps: int, guidance: float, solver: str, tick: Tick
    ) -> Tensor:
        times = diffusion.flow_times(steps, self.mu(noise))
        velocity = self.bind(text, condition, guidance, noise.new_tensor(times[:-1])[:, None])
        return diffusion.SOLVERS[solver](ticking(velocity, tick), noise, times)

    def loss(self, x0: Tensor, noise: Tensor, u: Tensor, text: Text, condition: Tensor | None) -> Tensor:
        if condition is None:  # logit-normal, which favours the middle of the path
            t = diffusion.shift_time(torch.sigmoid(2**0.5 * torch.erfinv(2 * u - 1)), self.mu(x0))
        else:
            t = (1000 * u).ceil() / 1000
        return diffusion.flow_loss(self.bind(text, condition, 1.0, t[None]), x0, noise, t)


class Nano(Flux):
    """FLUX's transformer at a 2,500th of its size. It has no guidance input, so it is guided as SD-1.5 is."""

    home, size, guidance = str(ASSETS / "nano"), 64, 2.0

    def bind(self, text: Text, condition: Tensor | None, guidance: float, times: Tensor) -> diffusion.Denoiser:
        prompted = super().bind(text, condition, guidance, times)
        if guidance == 1 or not text.pooled.any():
            return prompted
        unprompted = super().bind(self.no_prompt, condition, guidance, times)
        return lambda z, t: diffusion.guide(unprompted(z, t), prompted(z, t), guidance)

    def lora_targets(self) -> dict[str, tuple[nn.Module, list[layouts.Layout]]]:
        return {self.part.folder: (self.blank(self.part), [layouts.FLUX, layouts.EASYCONTROL])}

    def encode_text(self, prompts: Iterable[str]) -> Iterator[Text]:
        encoder, unknown = self.load(WORDS, torch.float32), set()
        vocabulary = encoder.config.vocabulary
        for prompt in prompts:
            unknown |= set(tokenizer.words(prompt)) - set(vocabulary)
            ids = tokenizer.word_ids(prompt, vocabulary, encoder.config.length)
            yield Text(*encoder(torch.tensor([ids], device=self.device)))
        if unknown:
            print(f"nano ignores: {', '.join(sorted(unknown))}. It knows: {', '.join(vocabulary)}.", file=sys.stderr)


class SD15(Backbone):
    home, part, guidance = "stable-diffusion-v1-5/stable-diffusion-v1-5", UNET, 7.5
    lora_layers = r"\.attentions\."

    @cached_property
    def alpha_bar(self) -> Tensor:
        config = self.source.config("scheduler", "scheduler_config.json")
        if config.get("prediction_type", "epsilon") != "epsilon" or config["beta_schedule"] != "scaled_linear":
            raise ValueError(f"{self.source.location} does not have SD-1.5's noise schedule and objective")
        return diffusion.scaled_linear_schedule(config["beta_start"], config["beta_end"], config["num_train_timesteps"])

    def sample(
        self, noise: Tensor, text: Text, condition: Tensor | None, steps: int, guidance: float, solver: str, tick: Tick
    ) -> Tensor:
        both = torch.cat([self.no_prompt.tokens, text.tokens.to(self.device)]).to(self.dtype)

        def predict_noise(z: Tensor, t: Tensor) -> Tensor:
            unconditional, conditional = self.denoiser(z.repeat(2, 1, 1, 1), t.repeat(2), both).chunk(2)
            return diffusion.guide(unconditional, conditional, guidance)

        count = len(self.alpha_bar)
        timesteps = [min(count // steps * i + 1, count - 1) for i in reversed(range(steps))]
        alpha_bars = self.alpha_bar[[*timesteps, 0]].tolist()
        return diffusion.ddim(ticking(predict_noise, tick), noise, [float(t) for t in timesteps], alpha_bars)

    def loss(self, x0: Tensor, noise: Tensor, u: Tensor, text: Text, condition: Tensor | None) -> Tensor:
        timestep, tokens = (u * len(self.alpha_bar)).long(), text.tokens.to(self.dtype)
        return diffusion.noise_loss(
            lambda z, t: self.denoiser(z, t, tokens), x0, noise, timestep, self.alpha_bar.to(x0)[timestep]
        )


def ticking(denoiser: diffusion.Denoiser, tick: Tick) -> diffusion.Denoiser:
    def step(z: Tensor, t: Tensor) -> Tensor:
        result = denoiser(z, t)
        tick()
        return result

    return step


BACKBONES: dict[str, type[Backbone]] = {"flux": Flux, "sd15": SD15, "nano": Nano}
