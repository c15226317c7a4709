"""Time us beside diffusers with PEFT, in turns, on random weights of the real shapes. Nothing is downloaded.

Each side lives in its own process, so each has its own peak memory. On a GPU FLUX has its full depth; on a CPU, its
full width and 1 double and 2 single blocks. Both sides are loaded at once, so FLUX needs an 80 GB card. It needs torch,
diffusers and peft, and no picture library.

    python -m benchmarks.speed
    python -m benchmarks.speed --cases text raw --sizes 1024 --compile
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor, nn

import diffusion
import flux_model
import lora
import sd15_model
from x2hdr_lib.models import backbones, devices, layouts, lora_files, speedups

STEPS = 30  # work that is done once for a picture is shared out over this many steps
CASES = ("text", "raw", "sd15", "vae", "train")
FLUX_VAE = sd15_model.VAEConfig(latent_channels=16, use_quant_conv=False, use_post_quant_conv=False)
Run = Callable[[], float]  # does one step, and returns its seconds


def timed(work: Callable[[], object]) -> float:
    wait = torch.accelerator.synchronize if torch.accelerator.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def random_network(build: Callable[[], Any], device: torch.device, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        network = build().to(dtype)
    network.to_empty(device=device).requires_grad_(False)
    block = (0.02 * torch.randn(2**20)).to(device, dtype)  # repeated, since drawing billions of numbers is slow
    for weight in network.parameters():
        for part in weight.view(-1).split(len(block)):
            part.copy_(block[: len(part)] + (weight.ndim == 1) * 0.5)
    return speedups.apply(network)


def flux_config(device: torch.device) -> flux_model.Config:
    return flux_model.Config() if device.type == "cuda" else flux_model.Config(num_layers=1, num_single_layers=2)


def ours(case: str, size: int, args: argparse.Namespace, device: torch.device, dtype: torch.dtype) -> Run:
    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, device=device)

    z, t = randn(1, 16, size // 8, size // 8), torch.full((1,), 0.5, device=device)
    if case == "vae":
        coder = random_network(lambda: sd15_model.VAE(FLUX_VAE), device, torch.float32)
        return lambda: timed(lambda: coder.decode(z))
    if case == "sd15":
        unet = random_network(lambda: sd15_model.UNet(sd15_model.UNetConfig()), device, dtype)
        inputs = randn(2, 4, *z.shape[2:]), t.repeat(2), randn(2, 77, 768).to(dtype)
        lora.apply(unet, small_lora(unet, backbones.SD15.lora_layers, 8, False, device), dtype)
        devices.place(unet, device, dtype, 0, None)
        return lambda: timed(lambda: unet(*inputs))

    # As in sample.py: weights start off the device, and the backbone decides what to merge and what to move.
    backbone, text = backbones.Flux(None, device, dtype), backbones.Text(randn(1, 512, 4096), randn(1, 768))
    network = random_network(lambda: flux_model.Flux(flux_config(device)), torch.device("cpu"), dtype)
    layers, rank = (backbone.condition_layers, 128) if case == "raw" else (backbone.lora_layers, 32)
    updates = small_lora(network, layers, rank, case == "raw", torch.device("cpu"))
    backbone.adapter = lora_files.Adapter(
        {} if case == "train" else {"transformer": updates}, conditional=case == "raw"
    )
    backbone.workload = devices.Workload(size**2, training=case == "train")
    if args.room is not None:
        devices.room = lambda device, reserve=0: int(args.room * devices.GB)
    backbone.denoiser = backbone.prepare(network, "transformer", dtype)
    if args.compile:
        for block in (*network.double_blocks, *network.single_blocks):
            block.compile()

    if case == "train":
        lora.apply(network, updates).recompute = True
        matrices = nn.ParameterList(network.get_parameter(f"{name}.{m}") for name in updates for m in "AB")
        optimiser = torch.optim.AdamW(matrices.to(device).requires_grad_().parameters(), fused=True)
        return lambda: timed(lambda: train_step(lambda: backbone.loss(z, z, t, text, None).mean(), optimiser, z, dtype))

    def run() -> float:
        bound, times = [], diffusion.flow_times(STEPS)
        once = timed(lambda: bound.append(backbone.velocity(text, z if case == "raw" else None, 3.5, times)))
        return once / STEPS + timed(lambda: bound[0](z, z.new_full((1,), times[0])))

    return run


def small_lora(network: nn.Module, layers: str, rank: int, conditional: bool, device: torch.device) -> dict:
    """Updates of about 1% of the weights, too small to be merged in bfloat16."""
    updates = lora.fresh(network, layers, rank, conditional).items()
    return {name: u._replace(A=u.A.to(device), B=0.003 * torch.randn_like(u.B, device=device)) for name, u in updates}


def train_step(loss: Callable[[], Tensor], optimiser: torch.optim.Optimizer, z: Tensor, dtype: torch.dtype) -> None:
    with torch.enable_grad():
        with devices.autocast(z.device, dtype):
            value = loss()
        value.backward()
    optimiser.step()
    optimiser.zero_grad()


def theirs(case: str, size: int, args: argparse.Namespace, device: torch.device, dtype: torch.dtype) -> Run:
    """The authors' way: the LoRA unmerged, and for RAW the condition's tokens through every layer at every step."""
    import diffusers
    import diffusers.training_utils
    import peft

    diffusers.utils.logging.set_verbosity_error()

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=dtype)

    def add_lora(network: Any, blank: nn.Module, layers: str, layout: layouts.Layout, rank: int) -> None:
        targets = [layouts.rename(name, layout) for name in lora.fresh(blank, layers, 1, False)]
        network.add_adapter(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets))

    t, side = torch.full((1,), 0.5, device=device), size // 16
    if case == "vae":
        blocks: dict = {
            f"{way.lower()}_block_types": [f"{way}{part}Block2D"] * 4
            for way, part in (("Down", "Encoder"), ("Up", "Decoder"))
        }
        coder = random_network(lambda: diffusers.AutoencoderKL(**asdict(FLUX_VAE), **blocks), device, torch.float32)
        return lambda: timed(lambda: coder.decode(randn(1, 16, 2 * side, 2 * side).float()))
    if case == "sd15":
        unet = random_network(lambda: diffusers.UNet2DConditionModel(cross_attention_dim=768), device, dtype)
        with torch.device("meta"):
            blank: nn.Module = sd15_model.UNet(sd15_model.UNetConfig())
        add_lora(unet, blank, backbones.SD15.lora_layers, layouts.UNET, 8)
        return lambda: timed(lambda: unet(randn(2, 4, 2 * side, 2 * side), t.repeat(2), randn(2, 77, 768)))

    network = random_network(lambda: diffusers.FluxTransformer2DModel(**asdict(flux_config(device))), device, dtype)
    with torch.device("meta"):
        blank = flux_model.Flux(flux_config(device))
    layers, rank = (backbones.Flux.condition_layers, 128) if case == "raw" else (backbones.Flux.lora_layers, 32)
    add_lora(network, blank, layers, layouts.FLUX, rank)
    ids = (
        torch.cartesian_prod(*map(torch.arange, (1, side, side)))
        .repeat(1 + (case == "raw"), 1)
        .to(device, torch.float32)
    )
    inputs = randn(1, len(ids), 64), randn(1, 512, 4096), randn(1, 768), t, ids, ids.new_zeros(512, 3), t
    if case != "train":
        return lambda: timed(lambda: network(*inputs))
    network.enable_gradient_checkpointing()
    diffusers.training_utils.cast_training_params(network, torch.float32)
    optimiser = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], fused=True)
    return lambda: timed(
        lambda: train_step(lambda: network(*inputs).sample.float().square().mean(), optimiser, t, dtype)
    )


def worker(pipe: Connection, side: Callable[..., Run], case: str, size: int, args: argparse.Namespace) -> None:
    device, dtype = devices.choose(args.device, args.dtype)
    torch.set_grad_enabled(False)
    run = side(case, size, args, device, dtype)
    pipe.send("ready")
    while pipe.recv():
        pipe.send(run())
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    pipe.send((torch.cuda.max_memory_allocated() if device.type == "cuda" else host) / 1e9)


def race(case: str, size: int, args: argparse.Namespace) -> list[tuple[list[float], float]]:
    """For us and for diffusers: the seconds of each turn, and the peak GB."""
    context, pipes = multiprocessing.get_context("spawn"), []
    for side in (ours, theirs):
        near, far = context.Pipe()
        context.Process(target=worker, args=(far, side, case, size, args), daemon=True).start()
        far.close()
        pipes.append(near)
    for pipe in pipes:
        pipe.recv()

    def ask(pipe: Any, more: bool) -> float:
        pipe.send(more)
        return pipe.recv()

    turns = [[ask(pipe, True) for pipe in pipes] for _ in range(1 + args.repeats)]
    return [([turn[i] for turn in turns], ask(pipe, False)) for i, pipe in enumerate(pipes)]


def flux_flops(config: flux_model.Config, size: int, case: str) -> float:
    """Of one step's matrix products, with the condition cached."""
    tokens, width = 512 + (size // 16) ** 2, config.width
    keys = tokens + (case == "raw") * (size // 16) ** 2
    return (config.num_layers + config.num_single_layers) * tokens * (24 * width**2 + 4 * keys * width)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--sizes", nargs="+", type=int, default=[512, 1024])
    parser.add_argument("--repeats", type=int, default=3, help="warm turns; the best counts")
    parser.add_argument(
        "--room", type=float, metavar="GB", help="stream the weights that exceed this, as on a small card"
    )
    parser.add_argument("--compile", action="store_true", help="torch.compile our FLUX blocks")
    parser.add_argument("--device")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"])
    args = parser.parse_args()

    device, dtype = devices.choose(args.device, args.dtype)
    x, w = (torch.randn(rows, 3072, device=device, dtype=dtype) for rows in (1536, 12288))
    rate = 2 * 1536 * 3072 * 12288 / min(timed(lambda: x @ w.T) for _ in range(8))
    print(f"{device}, {dtype}, {torch.get_num_threads()} threads, matmul rate {rate / 1e12:.2f} TFLOP/s\n")
    print(
        "| case | size | ours, s (cold) | diffusers, s (cold) | speed-up | ours, GB | diffusers, GB | of matmul rate |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for size in args.sizes:
        for case in args.cases:
            (a, a_memory), (b, b_memory) = race(case, size, args)
            best, rival = min(a[1:]), min(b[1:])
            share = (
                f"{flux_flops(flux_config(device), size, case) / rate / best:.0%}" if case in ("text", "raw") else ""
            )
            times = f"{best:.2f} ({a[0]:.2f}) | {rival:.2f} ({b[0]:.2f}) | {rival / best:.2f}x"
            print(f"| {case} | {size} | {times} | {a_memory:.1f} | {b_memory:.1f} | {share} |", flush=True)


if __name__ == "__main__":
    main()
