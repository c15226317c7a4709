"""Prompts and captions as people write them: the trigger, the authors' prompt files, the paper's caption form.

A trigger is a rare word that starts every caption in training, so that the LoRA ties what it learns to that word.
"""

import re
from pathlib import Path
from typing import Any

from x2hdr_lib.pictures import files

TRIGGER = "PU21"
EMPTY = " "  # what the RAW and LDR LoRAs were trained to take for no prompt
OPTIONS = {"w": ("width", int), "h": ("height", int), "d": ("seed", int), "s": ("steps", int), "g": ("guidance", float)}


def with_trigger(prompt: str, trigger: str = TRIGGER) -> str:
    """The prompt, with the trigger in front unless it is already there."""
    if re.search(rf"\b{re.escape(trigger)}\b", prompt, re.IGNORECASE):
        return prompt
    return f"{trigger}, {prompt}" if prompt.strip() else trigger


def parse(line: str) -> tuple[str, dict[str, Any]]:
    """A prompt and the options at its end, as --d 7, --d=7 or --seed 7. Other dashes belong to the prompt."""
    known = OPTIONS | {name: (name, kind) for name, kind in OPTIONS.values()}
    options: dict[str, Any] = {}
    while match := re.search(rf"(?<!\S)--({'|'.join(known)})(?:[\s=]+|(?=\d))(\S+)\s*$", line, re.IGNORECASE):
        name, kind = known[match[1].lower()]
        try:
            options.setdefault(name, kind(match[2]))
        except ValueError:
            raise ValueError(f"--{match[1]} {match[2]} is not a valid {name}") from None
        line = line[: match.start()]
    # What still looks like an option is unknown, misplaced or lacks its value, or an editor has joined its two dashes.
    if stray := re.search(rf"(?<!\S)(--[a-z-]*[a-z][\s=]+\d|(--|[–—])({'|'.join(known)})([\s=]+\d|\s*$))\S*", line):
        names = ", ".join(f"--{name}" for name, _ in OPTIONS.values())
        raise ValueError(f"cannot use {stray[0].strip()}: a line may end in {names}, each with a number")
    return line.strip(), options


def read(path: Path) -> list[tuple[str, dict[str, Any]]]:
    """One prompt on each line. Blank lines, and lines that start with #, are passed over."""
    found = []
    for number, line in enumerate(files.read_text(path).replace("\N{NO-BREAK SPACE}", " ").split("\n"), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            try:
                found.append(parse(line))
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
    if not found:
        raise ValueError(f"{path} holds no prompt")
    return found


def captions(text: str) -> tuple[str, ...]:
    """One caption, or two in the paper's form "##Short: ... ##Long: ..."."""
    parts = re.split(r"##\s*(?:short|long)\s*:", text, flags=re.IGNORECASE)
    return tuple(" ".join(part.split()) for part in parts if part.strip())
