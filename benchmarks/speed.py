"""Time us beside diffusers with PEFT, in turns, on random weights of the real shapes. Nothing is downloaded.

Each side lives in its own process, so each has its own peak memory. On a GPU FLUX has its full depth; on a CPU, its
full width and 1 double and 2 single blocks. Both sides are loaded at once, so FLUX needs an 80 GB card. It needs torch,
diffusers and peft. With --count nothing is timed and no GPU is needed: a GPU's peak memory is counted at full depth.

    python -m benchmarks.speed
    python -m benchmarks.speed --cases text raw --sizes 1024 --compile
    python -m benchmarks.speed --count --bits 8 --cases text raw train train-raw
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from itertools import product
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor, nn

import diffusion
import flux_model
import lora
import sd15_model
from benchmarks.counting import counting
from x2hdr_lib.models import backbones, checkpoint, devices, layouts, lora_files, memory, speedups

STEPS = 30  # work that is done once for a picture is shared out over this many steps
RANKS = {"text": 32, "raw": 128, "sd15": 8, "vae": 0, "train": 32, "train-raw": 128, "train-sd15": 8}  # by case
FLUX_VAE = sd15_model.VAEConfig(latent_channels=16, use_quant_conv=False, use_post_quant_conv=False)
Run = Callable[[], float]  # does one step, and returns its seconds


def timed(work: Callable[[], object]) -> float:
    wait = torch.accelerator.synchronize if torch.accelerator.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def random_network(build: Callable[[], Any], device: torch.device, dtype: torch.dtype, fill: bool = True) -> Any:
    with torch.device("meta"):
        network = build().to(dtype).requires_grad_(False)
    network.to_empty(device=device)
    block = (0.02 * torch.randn(2**20)).to(device, dtype)  # repeated, since drawing billions of numbers is slow
    for weight in network.parameters() if fill and device.type != "meta" else ():
        for part in weight.view(-1).split(len(block)):
            part.copy_(block[: len(part)] + (weight.ndim == 1) * 0.5)
    return network


def flux_config(device: torch.device) -> flux_model.Config:
    return flux_model.Config(num_layers=1, num_single_layers=2) if device.type == "cpu" else flux_model.Config()


def workload(case: str, size: int, args: argparse.Namespace) -> memory.Workload:
    if "train" not in case:
        return memory.Workload(size**2, conditional=case == "raw")
    return memory.Workload(size**2, args.pictures, case == "train-raw", RANKS[case], args.recompute)


def ours(case: str, size: int, args: argparse.Namespace, device: torch.device, dtype: torch.dtype) -> Run:
    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, device=device)

    work = workload(case, size, args)
    z = randn(work.pictures, 4 if "sd15" in case else 16, size // 8, size // 8)
    if case == "vae":
        coder = speedups.apply(random_network(lambda: sd15_model.VAE(FLUX_VAE), device, torch.float32))
        return lambda: timed(lambda: coder.decode(z))

    # As in sample.py: weights start on the host, and the backbone decides what to merge and what to move.
    backbone: Any
    if "sd15" in case:
        backbone = backbones.SD15(None, device, dtype)
        backbone.objective = diffusion.DDPM(torch.linspace(0.999, 0.005, 1000))
        backbone.no_prompt = text = backbones.Text(torch.randn(1, 77, 768), torch.randn(1, 768))
        build: Callable = partial(sd15_model.UNet, sd15_model.UNetConfig())
    else:
        backbone = backbones.Flux(None, device, dtype, args.bits)
        text = backbones.Text(randn(work.pictures, 512, 4096), randn(work.pictures, 768))
        build = partial(flux_model.Flux, flux_config(device))
    network = speedups.apply(random_network(build, torch.device("cpu"), dtype, fill=device.type != "meta"))
    backbone.read = lambda part: network
    backbone.workload = work
    layers = backbone.condition_layers if work.conditional else backbone.lora_layers
    updates = small_lora(network, layers, RANKS[case], work.conditional, fill=device.type != "meta")
    if not work.rank:
        backbone.adapter = lora_files.Adapter({backbone.denoiser_part.folder: updates}, work.conditional)
    if args.room is not None:
        devices.room = lambda device, reserve=0: int(args.room * devices.GB)
    adapted, _ = backbone.lora_target(work.conditional)
    if args.compile and "sd15" not in case:
        for block in (*network.double_blocks, *network.single_blocks):
            block.compile()
    condition = z if work.conditional else None

    if work.rank:
        updates = {name: u._replace(A=u.A.to(device), B=u.B.to(device)) for name, u in updates.items()}
        optimiser = adamw(list(lora.trainable(adapted, updates)), device)
        t = backbone.objective.training_times(z.new_full((len(z),), 0.5), z)

        def loss() -> Tensor:
            return backbone.objective.loss(backbone.velocity(text, condition, 1), z, z, t).mean()

        return lambda: timed(lambda: train_step(loss, optimiser, z, dtype))

    def run() -> float:
        bound = []
        times = backbone.objective.sampling_times(z, STEPS)
        once = timed(lambda: bound.append(backbone.velocity(text, condition, 3.5, times)))
        return once / STEPS + timed(lambda: bound[0](z, z.new_full((1,), times[0])))

    return run


def small_lora(network: nn.Module, layers: str, rank: int, conditional: bool, fill: bool) -> dict:
    """Updates of under 1% of the weights, too small to be merged in bfloat16."""

    def values(like: Tensor) -> Tensor:
        return 0.005 * torch.randn(like.shape) if fill else torch.empty(like.shape)

    with torch.device("meta"):
        updates = lora.fresh(network, layers, rank, conditional)
    return {name: u._replace(A=values(u.A), B=values(u.B)) for name, u in updates.items()}


def adamw(parameters: list, device: torch.device) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, fused=device.type != "meta")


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

    work = workload(case, size, args)
    side = size // 16
    t = torch.full((work.pictures,), 0.5, device=device)
    if case == "vae":
        blocks: dict = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
        coder = random_network(lambda: diffusers.AutoencoderKL(**asdict(FLUX_VAE), **blocks), device, torch.float32)
        return lambda: timed(lambda: coder.decode(randn(1, 16, 2 * side, 2 * side).float()))
    blank: nn.Module
    if "sd15" in case:
        network = random_network(lambda: diffusers.UNet2DConditionModel(cross_attention_dim=768), device, dtype)
        blank = checkpoint.blank(sd15_model.UNet, sd15_model.UNetConfig())
        layers, layout = backbones.SD15.lora_layers, layouts.UNET
        t = t if work.rank else t.repeat(2)  # guidance
        inputs: tuple = randn(len(t), 4, 2 * side, 2 * side), t, randn(len(t), 77, 768)
    else:
        network = random_network(lambda: diffusers.FluxTransformer2DModel(**asdict(flux_config(device))), device, dtype)
        blank = checkpoint.blank(flux_model.Flux, flux_config(device))
        layers = backbones.Flux.condition_layers if work.conditional else backbones.Flux.lora_layers
        layout = layouts.FLUX
        ids = torch.cartesian_prod(*map(torch.arange, (1, side, side))).repeat(1 + work.conditional, 1)
        ids = ids.to(device, torch.float32)
        tokens = randn(len(t), len(ids), 64), randn(len(t), 512, 4096), randn(len(t), 768)
        inputs = *tokens, t, ids, ids.new_zeros(512, 3), t
    targets = [layouts.rename(name, layout) for name in lora.fresh(blank, layers, 1, False)]
    config = peft.LoraConfig(r=RANKS[case], lora_alpha=RANKS[case], target_modules=targets)
    with torch.device(device):
        network.add_adapter(config)
    if not work.rank:
        return lambda: timed(lambda: network(*inputs))
    if work.recompute:
        network.enable_gradient_checkpointing()
    diffusers.training_utils.cast_training_params(network, torch.float32)
    optimiser = adamw([p for p in network.parameters() if p.requires_grad], device)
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


@torch.no_grad()
def count(side: Callable[..., Run], case: str, size: int, args: argparse.Namespace) -> tuple[float, float]:
    """The GiB that are loaded before the first step, and the GiB at the peak."""
    training = "train" in case
    with counting(torch.bfloat16 if training else None) as counter:
        run = side(case, size, args, torch.device("meta"), torch.bfloat16)
        weights = counter.peak = counter.now
        for _ in range(1 + training):  # Adam's moments exist only after the first step
            run()
    return weights / devices.GB, counter.peak / devices.GB


def flux_flops(config: flux_model.Config, size: int, case: str) -> float:
    """Of one step's matrix products, with the condition cached."""
    tokens, width = 512 + (size // 16) ** 2, config.width
    keys = tokens + (case == "raw") * (size // 16) ** 2
    return (config.num_layers + config.num_single_layers) * tokens * (24 * width**2 + 4 * keys * width)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=RANKS, default=["text", "raw", "sd15", "vae", "train"])
    parser.add_argument("--sizes", nargs="+", type=int, default=[512, 1024])
    parser.add_argument("--repeats", type=int, default=3, help="warm turns; the best counts")
    parser.add_argument(
        "--room", type=float, metavar="GB", help="stream the weights that exceed this, as on a small card"
    )
    parser.add_argument("--compile", action="store_true", help="torch.compile our FLUX blocks")
    parser.add_argument("--bits", type=int, choices=[8, 16], default=16, help="of our FLUX's weights")
    parser.add_argument("--pictures", type=int, default=1, help="in a training pass")
    parser.add_argument("--no-recompute", dest="recompute", action="store_false", help="in training")
    parser.add_argument("--count", action="store_true", help="count memory on the meta device, in bfloat16")
    parser.add_argument("--device")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"])
    return parser


def main() -> None:
    args = make_parser().parse_args()
    if args.count:
        print(
            "| case | size | ours, GiB | diffusers, GiB | ratio | our work, GiB | our reserve, GiB |\n"
            + "|---" * 7
            + "|"
        )
        for size, case in product(args.sizes, args.cases):
            (weights, peak), (_, rival) = (count(side, case, size, args) for side in (ours, theirs))
            config = sd15_model.UNetConfig() if "sd15" in case else flux_model.Config()
            reserve = memory.reserve(config, workload(case, size, args), torch.bfloat16) / devices.GB
            numbers = f"{peak:.1f} | {rival:.1f} | {peak / rival:.2f} | {peak - weights:.1f} | {reserve:.1f}"
            print(f"| {case} | {size} | {numbers} |", flush=True)
        return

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
