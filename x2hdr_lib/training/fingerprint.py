"""Hashes of the data's content, for the cache's keys and for telling whether a run's data have changed."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from x2hdr_lib.models import checkpoint
from x2hdr_lib.pictures import camera, files
from x2hdr_lib.training.metadata import Scene


def of_files(paths: Iterable[Path], memo: Path) -> dict[Path, str]:
    """`memo` keeps each hash until its file is next written, so that a large data set is read through only once."""
    known = json.loads(memo.read_bytes()) if memo.exists() else {}
    count = len(known)
    hashes = dict.fromkeys(paths, "unreadable")
    for path in hashes:
        with suppress(OSError):  # the recipe names it, when it tries to read it
            stat = path.stat()
            state = f"{path.resolve()} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
            if state not in known:
                with open(path, "rb") as file:
                    known[state] = hashlib.file_digest(file, "sha256").hexdigest()
            hashes[path] = known[state]
    if len(known) > count:
        files.write(memo, json.dumps(known).encode())
    return hashes


def of_scenes(scenes: list[Scene], memo: Path) -> list[str]:
    """For each, one hash of its picture or its bracket's frames, and of its real capture."""
    inputs = []
    for scene in scenes:
        pictures = files.find(scene.path, camera.SUFFIXES) if scene.path.is_dir() else [scene.path]
        inputs.append([*pictures, scene.source] if scene.source else pictures)
    hashes = of_files((path for paths in inputs for path in paths), memo)
    return [checkpoint.digest([hashes[path] for path in paths]) for paths in inputs]


def of_data(scenes: list[Scene], memo: Path) -> list[list[str]]:
    """Each scene's name with a hash that covers its captions too, in the order that decides what is held out."""
    pairs = zip(scenes, of_scenes(scenes, memo), strict=True)
    return [[scene.path.name, checkpoint.digest([key, scene.captions, scene.origin])[:12]] for scene, key in pairs]
