"""Weights on disk: find them in a folder or on the hub, map them into memory, and account for every key.

A model is built on torch's meta device, where tensors have shapes but no memory, and then pointed at the file's
bytes. Nothing is initialised, copied or unpickled, so a 24 GB model "loads" in a second.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from lora import Network
from x2hdr_lib.models import hub, layouts
from x2hdr_lib.pictures import files

FORMAT_VERSION = 1
Config = TypeVar("Config")


def write(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, str]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    files.write(path, safetensors.torch.save(plain, {"format": "pt", "x2hdr_format": str(FORMAT_VERSION), **header}))


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors, memory-mapped, and its header."""
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors, header = {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata() or {}
    except safetensors.SafetensorError as error:
        advice = f"delete {path.resolve()} and fetch it again"  # in the hub's cache, `path` is only a link to it
        raise ValueError(f"{path.name} is cut off or is no safetensors file ({error}): {advice}") from error
    if int(header.get("x2hdr_format", 0)) > FORMAT_VERSION:
        raise ValueError(f"{path} was written by a newer X2HDR: upgrade to read it")
    return tensors, header


class Source:
    """A folder in the hub's layout, or a hub repository, of which only the files asked for are downloaded."""

    def __init__(self, location: str | Path, known: Mapping[str, dict[str, Any]] | None = None) -> None:
        self.location = str(location)
        self.is_local = Path(location).is_dir()
        self.known = known or {}  # configs by folder, with which a user's file is checked before any download
        if not self.is_local and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.location):
            raise ValueError(f"{location} is neither a folder nor a hub id such as owner/name")

    def file(self, name: str) -> Path:
        if self.is_local:
            if not (path := Path(self.location, name)).is_file():
                raise FileNotFoundError(f"{self.location} has no {name}")
            return path
        return hub.download(self.location, name)

    def config(self, folder: str, name: str = "config.json") -> dict[str, Any]:
        if folder in self.known:
            return self.known[folder]
        return json.loads(self.file(Path(folder, name).as_posix()).read_bytes())

    def tensors(self, folder: str, stem: str) -> dict[str, Tensor]:
        """From one file, from shards, or from a half-precision twin."""
        failure: OSError = FileNotFoundError(f"{self.location} has no {Path(folder, stem)}.safetensors")
        for suffix in (".safetensors", ".safetensors.index.json", ".fp16.safetensors"):
            try:
                path = self.file(Path(folder, stem + suffix).as_posix())
            except (FileNotFoundError, ConnectionError) as error:  # offline, another form may still be in the cache
                failure = error if isinstance(error, ConnectionError) else failure
                continue
            if suffix.endswith(".safetensors"):
                return read(path)[0]
            shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
            return {k: v for shard in shards for k, v in read(self.file(Path(folder, shard).as_posix()))[0].items()}
        raise failure


def to_config(kind: Callable[..., Config], values: Mapping[str, Any]) -> Config:
    """A config dataclass from JSON. What the file leaves out or sets to null keeps its default."""
    known = {f.name: values[f.name] for f in fields(kind) if values.get(f.name) is not None}  # type: ignore[arg-type]
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in known.items()})


class SkipInit(torch.overrides.TorchFunctionMode):
    """Initialising on the meta device does nothing, but would import torch's compiler, which takes seconds."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return None if getattr(func, "__module__", "") == "torch.nn.init" else func(*args, **kwargs or {})


def blank(kind: Callable[[Config], Network], config: Config) -> Network:
    with torch.device("meta"), SkipInit():
        return kind(config).requires_grad_(False)


def unstack(name: str, tensor: Tensor, rows: list[int]) -> tuple[Tensor, ...]:
    """One tensor of a file as the one or more of ours that it holds."""
    if tensor.shape[:1] != (sum(rows),):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but this model needs {sum(rows)} rows")
    return (tensor.roll(len(tensor) // 2, 0) if name.startswith(layouts.SWAPPED) else tensor).split(rows)


def fill(model: Network, tensors: Mapping[str, Tensor], layout: layouts.Layout) -> Network:
    """Point a blank model at a file's tensors. A key that is missing, left over or of another shape is an error."""
    tensors = {layouts.rename(k, layouts.SPELLINGS): v for k, v in tensors.items() if not k.endswith(layouts.UNUSED)}
    wanted = model.state_dict()
    groups = layouts.group(wanted, layout)
    for problem, keys in (("lack", groups.keys() - tensors.keys()), ("have unknown", tensors.keys() - groups.keys())):
        if keys:
            raise ValueError(f"the {type(model).__name__} weights {problem} {len(keys)} key(s), such as {min(keys)}")
    state: dict[str, Tensor] = {}
    for theirs, ours in groups.items():
        if wanted[ours[0]].is_floating_point() and not tensors[theirs].is_floating_point():
            raise ValueError(f"{theirs} is quantized to {tensors[theirs].dtype}, and only floats can be read")
        state.update(zip(ours, unstack(theirs, tensors[theirs], [len(wanted[name]) for name in ours]), strict=True))
        if tensors[theirs].shape[1:] != wanted[ours[0]].shape[1:]:
            raise ValueError(f"{theirs} has shape {tuple(tensors[theirs].shape)}, which does not fit the config")
    model.load_state_dict(state, assign=True)
    return model


def write_network(
    path: Path, model: nn.Module, layout: layouts.Layout, dtype: torch.dtype, header: Mapping[str, str]
) -> None:
    write(path, {layouts.rename(name, layout): tensor.to(dtype) for name, tensor in model.state_dict().items()}, header)


def digest(things: Iterable[object]) -> str:
    """A hash of the bytes of each tensor, and of the text of anything else."""
    hasher = hashlib.sha256()
    for thing in things:
        if isinstance(thing, Tensor):
            hasher.update(thing.cpu().flatten().view(torch.uint8).numpy().data)
        else:
            hasher.update(repr(thing).encode())
    return hasher.hexdigest()
