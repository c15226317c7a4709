"""What a model hands to the writers: scene light, and what is known of where it came from."""

from dataclasses import dataclass

from torch import Tensor

from x2hdr_lib.pictures.capture import Capture


@dataclass
class Result:
    linear: Tensor  # (3, H, W) Rec.709
    header: dict[str, str]  # the model, prompt and seed that made it
    capture: Capture | None = None  # what it was made from; None for text
    fused: bool = False  # whether 1.0 is a white, as in its capture; a model's own picture has no scale
