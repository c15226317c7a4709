"""Reserves, 8-bit weights and offloading; and training, resuming and sampling on a pretended GPU."""

from pathlib import Path

import pytest
import torch
from pretend_gpu import pretend

import flux_model
import sd15_model
import train
import x2hdr
from benchmarks import speed
from x2hdr_assets import ASSETS
from x2hdr_lib.evaluation import hdr_metrics
from x2hdr_lib.models import checkpoint, devices, memory

SHALLOW = flux_model.Config(num_layers=1, num_single_layers=2)  # at FLUX's full width


def count(monkeypatch, case, options="", config=SHALLOW, size=1024):
    """The GiB of weights and at the peak, and those that are reserved."""
    monkeypatch.setattr(speed, "flux_config", lambda device: config)
    args = speed.make_parser().parse_args(options.split())
    reserve = memory.reserve(config, speed.workload(case, size, args), torch.bfloat16)
    return *speed.count(speed.ours, case, size, args), reserve / devices.GB


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("vae", ""),
        ("train", "--pictures 8"),
        ("train", "--pictures 4 --no-recompute --bits 16"),
        ("train-raw", "--pictures 8 --bits 8"),
        ("train-raw", "--pictures 4 --no-recompute"),
    ],
)
def test_the_reserve_covers_the_counted_work_and_little_more(monkeypatch, case, options):
    weights, peak, reserve = count(monkeypatch, case, options)
    assert peak - weights < reserve - 1 < 1.4 * (peak - weights)


def test_the_reserve_covers_sd15(monkeypatch):
    weights, peak, reserve = count(monkeypatch, "train-sd15", "--pictures 32", sd15_model.UNetConfig(), 512)
    assert peak - weights < reserve - 1 < 1.4 * (peak - weights)


def test_each_block_of_raw_training_keeps_no_more_than_its_inputs_and_its_cache(monkeypatch):
    """Float32 keys, or gradients that are views of a concatenation's, would each add a fifth or more."""
    (w1, p1, r1), (w2, p2, r2) = (
        count(monkeypatch, "train-raw", "--pictures 8", flux_model.Config(num_layers=1, num_single_layers=n))
        for n in (4, 10)
    )
    assert (p2 - w2) - (p1 - w1) < r2 - r1


def test_eight_bits_halve_the_weights(monkeypatch):
    full, half = (count(monkeypatch, "train", f"--bits {bits}", size=64)[0] for bits in (16, 8))
    assert half < 0.53 * full


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_quantizing_errs_by_half_a_level_of_each_group(dtype):
    groups = torch.randn(40, 2, 128) * torch.logspace(-2, 2, 80).view(2, 40).T[..., None]
    groups[0] = 0
    levels, scale = memory.quantize(groups.flatten(1), dtype)
    restored = memory.Stored(torch.device("cpu"), torch.float32, scale.float())(levels).view_as(groups)
    assert ((restored - groups).abs() <= 0.51 * groups.abs().amax(2, keepdim=True) / 127).all()


def generate(flux, task="text", **choices):
    model = x2hdr.load(task, "flux", weights=str(flux), **{"lora": "none", "dtype": "float32"} | choices)
    if task == "text":
        return x2hdr.text_to_hdr(model, "a lamp", width=32, height=32, steps=2)
    return x2hdr.ldr_to_hdr(model, ASSETS / "example.jpg", width=32, height=32, steps=2, fuse=False)


def test_eight_bits_give_nearly_the_same_picture(flux):
    assert 40 < hdr_metrics.pu21_psnr(generate(flux, bits=8, device="cpu"), generate(flux, device="cpu")) < 90
    with pytest.raises(ValueError, match="8 with model flux"):
        x2hdr.load("text", "sd15", lora="none", bits=8)


@pytest.mark.parametrize(("kind", "bits"), [("cuda", 16), ("cuda", 8), ("mps", 16)])
def test_streamed_weights_give_the_same_picture_and_the_run_says_so(flux, capsys, kind, bits):
    with pretend(kind):
        resident = generate(flux, "ldr", bits=bits)
    assert "stream" not in capsys.readouterr().err
    with pretend(kind, room=100_000) as gpu:
        streamed = generate(flux, "ldr", bits=bits)
    assert torch.equal(resident, streamed)
    assert ("--bits 8" in capsys.readouterr().err) == (bits == 16)
    assert all(gpu.background_copies) and bool(gpu.background_copies) == (kind == "cuda")


def test_a_weight_is_on_its_way_before_it_is_asked_for():
    weights = [torch.full((2, 2), float(i)) for i in range(3)]
    with pretend("cuda"):
        fetch = memory.Prefetcher(torch.device("cuda"))
        assert [float(fetch(weights[i]).sum()) for i in (0, 1, 2, 0)] == [0, 4, 8, 0]
        early = fetch.ahead[weights[1]]
        assert fetch(weights[1]) is early
        assert float(fetch(weights[0]).sum()) == 0  # out of the expected order


@pytest.mark.parametrize("bits", [16, 8])
def test_running_out_of_memory_offloads_more_and_then_gives_up(flux, monkeypatch, capsys, bits):
    forward = flux_model.SingleBlock.forward
    failures = []

    def failing(block, *inputs):
        if failures:
            raise failures.pop()
        return forward(block, *inputs)

    monkeypatch.setattr(flux_model.SingleBlock, "forward", failing)
    with pretend("cuda") as gpu:
        expected = generate(flux, "ldr", bits=bits)
        failures += [torch.OutOfMemoryError()]
        assert torch.equal(generate(flux, "ldr", bits=bits), expected)
        assert gpu.background_copies and "stream" in capsys.readouterr().err
        failures += [torch.OutOfMemoryError()] * 2
        with pytest.raises(torch.OutOfMemoryError):
            generate(flux, bits=bits)


@pytest.mark.parametrize(
    ("kind", "model", "task", "more"),
    [("cuda", "flux", "ldr", ["--bits=8"]), ("mps", "flux", "text", []), ("cuda", "sd15", "text", [])],
)
def test_training_resuming_and_sampling_on_a_gpu(request, scenes, kind, model, task, more):
    arguments = [f"--model={model}", f"--task={task}", f"--weights={request.getfixturevalue(model)}", *more]
    arguments += [f"--data={scenes}", "--size=32", "--batch=2", "--crops=30", "--rank=2", "--dtype=float32"]
    with pretend(kind, room=100_000), pytest.MonkeyPatch.context() as patch:
        patch.setattr(train.LoRA, "preview", lambda self: torch.zeros(3, 8, 8))  # 20 steps of sampling at each save
        assert train.main([*arguments, "--steps=1", "--out=run"]) == 0
        assert train.main(["--resume", "--steps=2", "--out=run"]) == 0
        loaded = x2hdr.load(task, lora="run", dtype="float32")
        size = {"width": 32, "height": 32, "steps": 1}
        if task == "text":
            assert x2hdr.text_to_hdr(loaded, "a lamp", **size).isfinite().all()
        else:
            assert x2hdr.ldr_to_hdr(loaded, ASSETS / "example.jpg", **size).isfinite().all()
    assert any(B.any() for B in checkpoint.read(Path("run/lora.safetensors"))[0].values() if B.shape[1] == 2)


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_the_default_model_runs_on_a_gpu(kind):
    with pretend(kind):
        assert x2hdr.raw_to_hdr(x2hdr.load("raw", dtype="float32"), ASSETS / "example.dng", width=64).isfinite().all()


def test_the_pretended_gpu_refuses_mixed_devices():
    with pretend("cuda"), pytest.raises(AssertionError, match="both the GPU and the CPU"):
        torch.ones(2).to("cuda") + torch.ones(2)


def test_only_a_command_changes_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    devices.set_tf32(torch.float32)
    devices.choose("cuda", "bfloat16")
    assert not torch.backends.cudnn.allow_tf32
