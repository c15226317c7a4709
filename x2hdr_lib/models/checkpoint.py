"""Weights on disk: find them in a folder or on the hub, map them into memory, and account for every key.

A model is built on torch's meta device, where tensors have shapes but no memory, and then pointed at the file's
bytes. Nothing is initialised, copied or unpickled, so a 24 GB model "loads" in a second.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from lora import Network
from x2hdr_lib.models import layouts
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
        raise ValueError(f"{path} is cut off or is no safetensors file: delete and fetch it again ({error})") from error
    if int(header.get("x2hdr_format", 0)) > FORMAT_VERSION:
        raise ValueError(f"{path} was written by a newer X2HDR: upgrade to read it")
    return tensors, header


class Source:
    """A folder in the hub's layout, or a hub repository, of which only the files asked for are downloaded."""

    def __init__(self, location: str | Path) -> None:
        self.location, self.is_local = str(location), Path(location).is_dir()
        if not self.is_local and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.location):
            raise ValueError(f"{location} is neither a folder nor a hub id such as owner/name")

    def file(self, name: str) -> Path:
        if self.is_local:
            if not (path := Path(self.location, name)).is_file():
                raise FileNotFoundError(f"{self.location} has no {name}")
            return path
        from huggingface_hub import errors, hf_hub_download  # slow to import, and most runs need no hub

        try:
            return Path(hf_hub_download(self.location, name))
        except errors.GatedRepoError as error:
            advice = f"accept its licence at https://huggingface.co/{self.location}, then run `hf auth login`"
            raise PermissionError(f"{self.location} is gated: {advice}") from error
        except errors.LocalEntryNotFoundError as error:
            raise ConnectionError(f"cannot download {self.location}: check the network, or use a local copy") from error
        except errors.EntryNotFoundError as error:
            raise FileNotFoundError(f"{self.location} has no {name}") from error
        except errors.HfHubHTTPError as error:
            advice = "check the name, or run `hf auth login`"
            raise OSError(f"the hub refused {self.location} (HTTP {error.response.status_code}): {advice}") from error
        except OSError:
            raise
        except Exception as error:  # the hub's transports have error types of their own
            raise OSError(f"the download of {name} broke off ({error}): run again to go on with it") from error

    def config(self, folder: str, name: str = "config.json") -> dict[str, Any]:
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
        state.update(zip(ours, unstack(theirs, tensors[theirs], [len(wanted[name]) for name in ours]), strict=True))
        if tensors[theirs].shape[1:] != wanted[ours[0]].shape[1:]:
            raise ValueError(f"{theirs} has shape {tuple(tensors[theirs].shape)}, which does not fit the config")
    model.load_state_dict(state, assign=True)
    return model


def export(model: nn.Module, layout: layouts.Layout, dtype: torch.dtype) -> dict[str, Tensor]:
    return {layouts.rename(name, layout): tensor.to(dtype) for name, tensor in model.state_dict().items()}


def write_network(
    path: Path, model: nn.Module, layout: layouts.Layout, dtype: torch.dtype, header: Mapping[str, str]
) -> None:
    write(path, {layouts.rename(name, layout): tensor.to(dtype) for name, tensor in model.state_dict().items()}, header)
