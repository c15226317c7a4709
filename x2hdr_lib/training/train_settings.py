"""What one training run is: its settings, and their defaults for each model and task.

A run saves its settings with its state, so that resuming needs no arguments and cannot change the run by accident.
"""

import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from x2hdr_assets import ASSETS
from x2hdr_lib.models import checkpoint, devices, lora_files

STATE = "state.safetensors"  # the file in a run's folder from which it resumes
TRAINED_FOR = ("model", "task", "encoding", "weights", "vae")  # the settings that a LoRA's header records


@dataclass(frozen=True)
class Settings:
    """`python train.py --help` says what each is, except the weight decay and the last two."""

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
    larger_sizes: tuple[int, ...] = ()  # the rest of --size
    rank: int = 0
    alpha: float | None = None
    layers: str | None = None
    lora: str | None = None
    vae: str | None = None
    bits: int = 16
    cache: str | None = None
    preview_prompts: tuple[str, ...] = ()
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
    version: int = 2  # a stored run keeps the network and the held-out scenes of the version that it began with
    processes: int = 0  # that shared its last step; 0 if a stored run does not say

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.size, *self.larger_sizes

    @property
    def cache_folder(self) -> Path:
        return Path(self.cache or Path(self.out, "cache"))

    def batch_at(self, size: int) -> int:
        """The pictures in a step: a quarter as many at twice the size, as in Sec. D.3."""
        return max(1, self.batch * self.size**2 // size**2)

    def pass_at(self, size: int) -> int:
        """The most pictures in one pass."""
        return math.ceil(self.batch_at(size) / (max(1, self.processes) * self.accumulate))


NANO = {"size": 64, "steps": 1000, "batch": 16, "lr": 2e-3, "crops": 1000}
LARGE = {"size": 512, "lr": 1e-4, "crops": 1.5, "recompute": True}
FLUX_CONDITIONAL = LARGE | {"steps": 22000, "batch": 8, "rank": 128, "weight_decay": 1e-4}
TUNE_VAE = {"size": 768, "steps": 3800, "batch": 32, "lr": 1e-5}
DEFAULTS: dict[tuple[str, str], dict[str, Any]] = {  # flux and sd15 are after Sec. D.3, D.4 and D.5
    ("flux", "text"): LARGE | {"steps": 3000, "batch": 128, "rank": 32, "larger_sizes": (1024,)},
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
    ("pixel", "raw"): {"size": 128, "steps": 8000, "batch": 16, "lr": 1.5e-3, "weight_decay": 0.05},
    ("pixel", "ldr"): {"size": 96, "steps": 8000, "batch": 16, "lr": 2e-3, "weight_decay": 0.05, "objective": "curves"},
    ("pixel", "noise"): {"size": 128, "steps": 6000, "batch": 8, "lr": 1.5e-3},
    ("pixel", "mosaic"): {"size": 80, "steps": 20000, "batch": 16, "lr": 2e-3},
}
DDPM = {"size": 32, "steps": 2000, "batch": 8, "lr": 4e-3, "weight_decay": 0.1}  # the second paper's model
FREE_ON_RESUME = {"steps", "out", "cache", "device", "accumulate", "save_every", "recompute"}


def choose(given: dict[str, Any], resume: bool = False) -> Settings:
    """The settings given, over those of the stopped run or else the defaults. `size` may be a list."""
    given = normalised(given)
    model, task = given.get("model", "nano"), given.get("task", "text")
    given = {"out": f"runs/{model}-{task}"} | given
    chosen = of_stopped_run(given) if resume else defaults(model, task)
    chosen |= (DDPM if given.get("objective") == "ddpm" and not resume else {}) | given

    device, dtype = devices.choose(chosen.get("device"), chosen.get("dtype"))
    chosen |= {"device": str(devices.for_this_process(device)), "dtype": devices.name(dtype)}
    processes, former = devices.world_size(), chosen.get("processes")
    if "accumulate" not in given and former not in (None, 0, processes):  # a pass stays as large as it was
        chosen["accumulate"] = math.ceil(chosen["batch"] / (processes * Settings(**chosen).pass_at(chosen["size"])))
    if chosen["model"] in ("flux", "sd15"):  # a pass takes two large pictures, or one for a VAE
        chosen.setdefault("accumulate", math.ceil(chosen["batch"] / (processes * (1 if task == "vae" else 2))))
    settings = replace(Settings(**chosen), processes=processes)
    check(settings, set(given))
    return settings


def normalised(given: dict[str, Any]) -> dict[str, Any]:
    """As fields of Settings. A LoRA to start from supplies what it was trained for."""
    given = dict(given)
    if "size" in given:
        sizes = sorted(set(given["size"])) if isinstance(given["size"], list) else [given["size"]]
        given |= {"size": sizes[0], "larger_sizes": tuple(sizes[1:])}
    if "lora" in given:
        given["lora"] = str(lora_files.find(Path(given["lora"])))
        header = {"model": "flux"} | checkpoint.read(Path(given["lora"]))[1]
        given = {name: header[name] for name in TRAINED_FOR if name in header} | given
    if "vae" in given and Path(given["vae"]).is_dir():
        given["vae"] = str(Path(given["vae"], "vae.safetensors"))
    for name in given.keys() & {"data", "captions", "weights", "photos", "lora", "vae", "cache"}:
        if name == "cache" or Path(given[name]).exists():  # in full, so that the run can resume from another folder
            given[name] = str(Path(given[name]).resolve())
    return given


def defaults(model: str, task: str) -> dict[str, Any]:
    if (model, task) not in DEFAULTS:
        tasks = ", ".join(t for m, t in DEFAULTS if m == model)
        raise ValueError(f"model {model} has no task {task}: choose from {tasks}")
    return {"model": model, "task": task, "data": str(ASSETS / "starter")} | DEFAULTS[model, task]


def of_stopped_run(given: dict[str, Any]) -> dict[str, Any]:
    out = given["out"]
    if not Path(out, STATE).is_file():
        raise ValueError(f"{out} holds no run to resume: start one without --resume")
    stored = {"version": 1} | json.loads(checkpoint.read(Path(out, STATE))[1]["settings"])
    saved = asdict(checkpoint.to_config(Settings, stored))
    for name in given.keys() - FREE_ON_RESUME:
        if given[name] != saved[name]:
            raise ValueError(f"the run in {out} has {option(name)} {saved[name]}, and cannot go on with {given[name]}")
    return saved


def option(name: str) -> str:
    return "a further --size" if name == "larger_sizes" else f"--{name.replace('_', '-')}"


def check(settings: Settings, given: set[str]) -> None:
    model, task, pixel = settings.model, settings.task, settings.model == "pixel"
    is_lora = not pixel and task in ("text", "raw", "ldr")
    applies = {  # an option that would be ignored is refused, since its user expects something else
        **dict.fromkeys(("rank", "alpha", "layers"), is_lora and not settings.lora),
        **dict.fromkeys(("lora", "recompute", "bits"), is_lora),
        **dict.fromkeys(("crops", "captions", "cache", "preview_prompts"), is_lora or task == "pretrain"),
        "larger_sizes": is_lora or not settings.larger_sizes,
        "vae": is_lora or task == "vae",
        "encoding": is_lora or task == "vae",
        "weights": task != "pretrain-vae",
        "objective": pixel and (task == "ldr" or settings.objective == "flow"),
        "refine": pixel and task in ("raw", "ldr") and settings.objective != "ddpm",
        "photos": pixel,
        "losses": settings.objective == "ddpm",
        "loss_weights": settings.objective == "ddpm",
    }
    if ignored := [name for name in applies if name in given and not applies[name]]:
        run = f"model {model}, task {task}" + (f", objective {settings.objective}" if pixel else "")
        raise ValueError(f"{option(ignored[0])} does not apply to {run}" + (", from a --lora" if settings.lora else ""))
    if not 32 <= settings.size <= settings.sizes[-1] <= 4096 or settings.seed < 0:
        raise ValueError("--size must be from 32 to 4096, and --seed must not be negative")
