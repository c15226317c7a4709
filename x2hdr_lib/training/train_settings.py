"""What one training run is: its settings, and their defaults for each model and task.

A run saves its settings with its state, so that resuming needs no arguments and cannot change the run by accident.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from x2hdr_assets import ASSETS
from x2hdr_lib.models import checkpoint, devices

STATE = "state.safetensors"  # the file in a run's folder from which it resumes


@dataclass(frozen=True)
class Settings:
    """`python train.py --help` says what each is, except the weight decay and the version."""

    task: str
    model: str
    data: str
    out: str
    size: int
    steps: int
    batch: int
    lr: float
    accumulate: int = 1
    weight_decay: float = 0.01
    seed: int = 42
    weights: str | None = None
    encoding: str = "pu21"
    rank: int = 0
    crops: float = 0
    captions: str | None = None
    save_every: int = 0
    recompute: bool = False
    objective: str = "flow"
    losses: str = "all"
    loss_weights: str = ""
    refine: bool = False
    photos: str | None = None
    device: str = "cpu"
    dtype: str = "float32"
    version: int = 2  # of the recipes: a stored run goes on under the one that it began with


NANO = {"size": 64, "steps": 1000, "batch": 16, "lr": 2e-3, "crops": 1000}
LARGE = {"size": 512, "lr": 1e-4, "crops": 1.5, "recompute": True}
FLUX_CONDITIONAL = LARGE | {"steps": 22000, "batch": 8, "rank": 128, "weight_decay": 1e-4}
TUNE_VAE = {"size": 768, "steps": 3800, "batch": 32, "lr": 1e-5}
DEFAULTS: dict[tuple[str, str], dict[str, Any]] = {  # flux and sd15 are after Sec. D.3, D.4 and D.5
    ("flux", "text"): LARGE | {"steps": 3000, "batch": 128, "rank": 32},
    ("flux", "raw"): FLUX_CONDITIONAL,
    ("flux", "ldr"): FLUX_CONDITIONAL,
    ("flux", "vae"): TUNE_VAE,
    ("sd15", "text"): LARGE | {"steps": 1000, "batch": 32, "rank": 8, "lr": 1e-5},
    ("sd15", "vae"): TUNE_VAE,
    ("nano", "text"): NANO | {"rank": 8},
    ("nano", "raw"): NANO | {"rank": 16},
    ("nano", "ldr"): NANO | {"rank": 16},
    ("nano", "vae"): {"size": 64, "steps": 500, "batch": 8, "lr": 2e-4},
    ("nano", "pretrain-vae"): {"size": 64, "steps": 4000, "batch": 8, "lr": 2e-3},
    ("nano", "pretrain"): {"size": 64, "steps": 6000, "batch": 64, "lr": 2e-3, "crops": 700, "weight_decay": 0.05},
    ("pixel", "raw"): {"size": 128, "steps": 8000, "batch": 16, "lr": 2e-3, "weight_decay": 0.1},
    ("pixel", "ldr"): {"size": 128, "steps": 2500, "batch": 16, "lr": 1e-3, "weight_decay": 0.1},
    ("pixel", "noise"): {"size": 128, "steps": 6000, "batch": 8, "lr": 1.5e-3},
    ("pixel", "mosaic"): {"size": 128, "steps": 6000, "batch": 8, "lr": 1.5e-3},
}
FREE_ON_RESUME = {"steps", "out", "device", "accumulate", "save_every", "recompute"}


def choose(given: dict[str, Any], resume: bool = False) -> Settings:
    """The settings given, over those of the stopped run or else the defaults."""
    model, task = given.get("model", "nano"), given.get("task", "text")
    given = {"out": f"runs/{model}-{task}"} | given
    for name in ("data", "captions", "weights", "photos"):  # in full, so that the run can resume from another folder
        if name in given and Path(given[name]).exists():
            given[name] = str(Path(given[name]).resolve())
    chosen = (of_stopped_run(given) if resume else defaults(model, task)) | given

    device, dtype = devices.choose(chosen.get("device"), chosen.get("dtype"))
    chosen |= {"device": str(devices.for_this_process(device)), "dtype": devices.name(dtype)}
    if chosen["model"] in ("flux", "sd15"):  # a pass takes two large pictures, or one for a VAE or an odd share
        share = max(1, chosen["batch"] // devices.world_size())
        chosen.setdefault("accumulate", share if share % 2 or chosen["task"] == "vae" else share // 2)
    settings = Settings(**chosen)
    check(settings, set(given))
    return settings


def defaults(model: str, task: str) -> dict[str, Any]:
    if (model, task) not in DEFAULTS:
        tasks = ", ".join(t for m, t in DEFAULTS if m == model)
        raise ValueError(f"model {model} has no task {task}: choose from {tasks}")
    return {"model": model, "task": task, "data": str(ASSETS / "starter")} | DEFAULTS[model, task]


def of_stopped_run(given: dict[str, Any]) -> dict[str, Any]:
    out = given["out"]
    if not Path(out, STATE).is_file():
        raise ValueError(f"{out} holds no run to resume: start one without --resume")
    saved = asdict(Settings(**{"version": 1} | json.loads(checkpoint.read(Path(out, STATE))[1]["settings"])))
    for name in given.keys() - FREE_ON_RESUME:
        if given[name] != saved[name]:
            raise ValueError(f"the run in {out} has --{name} {saved[name]}, and cannot go on with {given[name]}")
    return saved


def check(settings: Settings, given: set[str]) -> None:
    model, task, pixel = settings.model, settings.task, settings.model == "pixel"
    is_lora = not pixel and task in ("text", "raw", "ldr")
    applies = {  # an option that would be ignored is refused, since its user expects something else
        "rank": is_lora,
        "recompute": is_lora,
        "crops": is_lora or task == "pretrain",
        "encoding": is_lora or task == "vae",
        "weights": task != "pretrain-vae",
        "objective": pixel,
        "refine": pixel and task in ("raw", "ldr"),
        "photos": pixel,
        "losses": settings.objective == "ddpm",
        "loss_weights": settings.objective == "ddpm",
    }
    if ignored := [name for name in applies if name in given and not applies[name]]:
        run = f"model {model}, task {task}" + (f", objective {settings.objective}" if pixel else "")
        raise ValueError(f"--{ignored[0].replace('_', '-')} does not apply to {run}")
    batch, processes, passes = settings.batch, devices.world_size(), settings.accumulate
    if batch % (processes * passes):
        raise ValueError(f"--batch {batch} must be a multiple of {processes} processes times --accumulate {passes}")
    if not 32 <= settings.size <= 4096 or settings.seed < 0:
        raise ValueError("--size must be from 32 to 4096, and --seed must not be negative")


def refuse_used(folder: Path, advice: str) -> None:
    """A run that failed before its first step leaves only a cache, which may be used again."""
    if any(path.name != "cache" and path.suffix != ".partial" for path in folder.glob("*")):
        raise ValueError(f"{folder} is not empty: {advice}")
