"""A short and a long caption for each exported crop, from a vision-language model (Sec. D.1).

The captions are model-labelled. Each crop's are saved as soon as they are made, so a stopped run goes on from there.
"""

import re
from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image
from tqdm import tqdm

from x2hdr_lib.pictures import files

# Two plain requests, since a small model cannot be trusted to keep to a format. Each has a limit in tokens.
REQUESTS = {
    "Short": ("Say in one sentence what this photograph shows.", 60),
    "Long": ("Describe this photograph in a paragraph: the place, what is in it, the light and the colours.", 160),
}
Captioner = Callable[[Image.Image, str, int], str]


def load(name: str, device: str, dtype: torch.dtype) -> Captioner:
    """`name` is a hub id or a folder."""
    try:
        from transformers import AutoModelForImageTextToText, AutoProcessor

        processor = AutoProcessor.from_pretrained(name)
        model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype).to(device)
    except ImportError as error:
        raise ValueError(
            f"--caption needs `pip install 'x2hdr[caption]'`, and all that {name} uses: {error}"
        ) from error
    if not hasattr(processor, "image_processor"):
        raise ValueError(f"{name} is no vision-language model")
    processor.image_processor.do_image_splitting = False  # SmolVLM would enlarge a crop, and read it in 17 tiles

    def answer(image: Image.Image, request: str, tokens: int) -> str:
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": request}]}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=text, images=[image], return_tensors="pt").to(device, dtype)
        ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, no_repeat_ngram_size=6)
        return processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    return answer


def whole_sentences(text: str) -> str:
    """On one line, and without the last sentence if the limit cut it short."""
    text = " ".join(text.split())
    return match[0] if (match := re.match(r".*\D[.!?](?= |$)", text)) else text


def caption(folder: Path, name: str, device: str, dtype: torch.dtype) -> int:
    """Write NAME.txt for each NAME.png that has none, and return their number."""
    pictures = [path for path in files.find(folder, {".png"}) if not path.with_suffix(".txt").exists()]
    if not pictures:
        return 0
    answer = load(name, device, dtype)
    with open(folder / "captions.log", "a", encoding="utf-8") as log:
        print(f"from {pictures[0].stem} on, new captions are model-labelled by {name}", file=log)
    for path in tqdm(pictures, "captioning", unit="crop", leave=False, disable=None):
        with Image.open(path) as image:
            lines = [f"##{kind}: {whole_sentences(answer(image, *request))}\n" for kind, request in REQUESTS.items()]
        files.write(path.with_suffix(".txt"), "".join(lines).encode())
    return len(pictures)
