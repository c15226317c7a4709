"""A pixel network's file, whose header says which class opens it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from x2hdr_lib.models import checkpoint
from x2hdr_lib.restore import curves, demosaic, highlights, ldr_diffusion, pixel_model

PIXEL_NETWORKS: dict[str, tuple[Any, Any]] = {  # each kind's class, and its config's
    "flow": (highlights.Flow, pixel_model.Config),
    "ddpm": (ldr_diffusion.DDPM, ldr_diffusion.Config),
    "curves": (curves.Curves, pixel_model.Config),
    "mosaic": (demosaic.Demosaic, demosaic.Config),
    "noise": (pixel_model.UNet, pixel_model.Config),
}


def read(path: Path) -> Any:
    tensors, header = checkpoint.read(path)
    if header.get("model") != "pixel":
        raise ValueError(f"{path} does not hold a pixel model")
    kind, config = PIXEL_NETWORKS[header["task"] if header["task"] in PIXEL_NETWORKS else header["objective"]]
    network = checkpoint.blank(kind, checkpoint.to_config(config, json.loads(header["config"])))
    return checkpoint.fill(network, tensors, []).to(torch.float32, memory_format=torch.channels_last)


def write(path: Path, network: Any, task: str, objective: str) -> None:
    header = {"model": "pixel", "task": task, "objective": objective, "config": json.dumps(asdict(network.config))}
    checkpoint.write_network(path, network, [], torch.float16, header)
