"""Which scenes a folder or a metadata file holds, and their captions. Whatever is not used is named in a note."""

import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from x2hdr_lib.models import prompts
from x2hdr_lib.pictures import brackets, camera, files, hdr_io

CAPTION_KEYS = ("caption", "captions", "caption_short", "caption_long", "prompt", "text")
CAPTION_FILES = {".txt", ".caption"}


@dataclass(frozen=True)
class Scene:
    path: Path  # an HDR picture, or a folder with one RAW bracket
    captions: tuple[str, ...] = ()
    source: Path | None = None  # a real capture of the same view
    origin: str = field(default="", compare=False)  # what it was cut from, if it is a crop

    def read(self) -> Tensor:
        if self.path.is_dir():
            return brackets.merge(self.path)[0].clamp(min=0)
        return hdr_io.read(self.path).clamp(min=0)


def some(things: Sequence[object]) -> str:
    return ", ".join(map(str, things[:3])) + (f" and {len(things) - 3} more" if len(things) > 3 else "")


def survey(data: Path, captions: Path | None = None) -> tuple[list[Scene], list[str]]:
    """The scenes, and notes. A scene's captions are those of NAME.txt, or else of `captions`, or of the metadata."""
    if not data.exists():
        raise FileNotFoundError(f"{data}: no such file or folder")
    notes: list[str] = []
    own = [data]
    if data.is_dir():
        own = [path for path in files.find(data, {".json", ".jsonl"}) if path.stem.lower() == "metadata"]
    listed = [scene for path in own for scene in read_metadata(path, notes)]
    given = read_metadata(captions, notes) if captions else []
    if data.is_dir() and any(scene.source for scene in given):
        scenes = given
    elif not data.is_dir() or any(scene.source for scene in listed):
        scenes = labelled(listed, given, notes)
    else:
        folders = [path for path in sorted(data.iterdir()) if path.is_dir() and files.find(path, camera.SUFFIXES)]
        found = [Scene(path) for path in files.find(data, hdr_io.SUFFIXES) + folders]
        scenes = labelled(labelled(found, listed, notes), given, notes)
        used = {loosely(scene.path) for scene in scenes}  # a PNG of a scene's name is a view of it
        others = [p for p in sorted(data.glob("[!.]*")) if loosely(p) not in used and p not in (*own, captions)]
        if passed_over := [path.name for path in others if path.suffix.lower() not in (*CAPTION_FILES, ".log")]:
            notes.append(f"passed over, as no HDR picture or RAW bracket: {some(passed_over)}")

    folders = sorted({scene.path.parent for scene in scenes if scene.path.parent.is_dir()})
    texts = [path for folder in folders for path in files.find(folder, CAPTION_FILES)]
    return labelled(scenes, [Scene(path) for path in texts], notes), notes


def loosely(path: Path) -> str:
    return unicodedata.normalize("NFC", path.name if path.is_dir() else path.stem).casefold()


def labelled(scenes: list[Scene], labels: list[Scene], notes: list[str]) -> list[Scene]:
    """Give each label's captions and origin to the scenes whose name is closest to its own. A text file is a label."""

    def names(path: Path) -> list[str]:
        return [str(path), str(path if path.is_dir() else path.parent / path.stem), path.name, loosely(path)]

    called: dict[str, set[int]] = {}
    for i, scene in enumerate(scenes):
        for name in names(scene.path):
            called.setdefault(name, set()).add(i)
    scenes = list(scenes)
    unused = []
    replaced = []
    for label in labels:
        is_text = label.path.suffix.lower() in CAPTION_FILES
        matches = next((called[name] for name in names(label.path) if name in called), set())
        if len({scenes[i].path.parent for i in matches}) != 1:  # no picture has that name, or those of two folders do
            unused += [label.path.name] if label.captions or is_text else []
            continue
        captions = prompts.captions(files.read_text(label.path)) if is_text else label.captions
        for i in matches:
            scene = scenes[i]
            if scene.captions and captions not in ((), scene.captions):
                replaced.append(scene.path.name)
            scenes[i] = replace(scene, captions=captions or scene.captions, origin=label.origin or scene.origin)
    notes += [f"captions that match no one picture: {some(unused)}"] if unused else []
    notes += [f"captioned twice, and only the later is used: {some(replaced)}"] if replaced else []
    return scenes


def read_metadata(path: Path, notes: list[str] | None = None) -> list[Scene]:
    """The authors' formats: one object of path -> captions, or one {source, target, caption} object on each line."""
    text = files.read_text(path)
    unknown: set[str] = set()

    def beside(name: str) -> Path:
        return path.parent / name.replace("\\", "/")

    def scene(row: dict[str, Any]) -> Scene:
        row = {key.strip().lower(): value for key, value in row.items() if value is not None}
        target = row.pop("file_name") if "file_name" in row else row.pop("target")
        source, origin = row.pop("source", None), row.pop("scene", "")
        captions: list[str] = []
        for key in CAPTION_KEYS:
            value = row.pop(key, [])
            for caption in value if isinstance(value, list) else [value]:
                captions += prompts.captions(caption)
        unknown.update(row)
        return Scene(beside(target), tuple(captions), beside(source) if source else None, str(origin))

    scenes = []
    place = str(path)
    try:
        if path.suffix.lower() == ".jsonl":
            for number, line in enumerate(text.split("\n"), 1):
                place = f"{path}, line {number}"
                scenes += [scene(json.loads(line))] if line.strip() else []
        else:
            if isinstance(rows := json.loads(text), dict):
                rows = [{"target": name, **(x if isinstance(x, dict) else {"caption": x})} for name, x in rows.items()]
            scenes = [scene(row) for row in rows]
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise ValueError(f"{place} cannot be read as .json or .jsonl metadata: {error!r}") from error
    if unknown and notes is not None:
        notes.append(f"keys of {path.name} that are not read: {some(sorted(unknown))}")
    return scenes
