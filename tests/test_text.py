"""Tokenizers, prompt files and captions."""

import json
import random
from pathlib import Path

import pytest

from x2hdr_lib.models import prompts, tokenizer
from x2hdr_lib.training import hdr_data


def random_texts(alphabet, count=200):
    rng = random.Random(0)
    return ["".join(rng.choices(alphabet, k=rng.randrange(30))) for _ in range(count)]


def test_clip_matches_transformers_on_random_text(flux):
    from transformers import CLIPTokenizer

    ours = tokenizer.CLIPTokenizer(flux / "tokenizer/vocab.json", flux / "tokenizer/merges.txt")
    theirs = CLIPTokenizer.from_pretrained(flux / "tokenizer")
    for text in random_texts([*"lampLAMP  12.,!-éßж½🙂", "lamp", "'s", "'re", "\n"]):
        assert ours(text) == theirs(text, padding="max_length", max_length=77, truncation=True).input_ids, text


def test_t5_matches_the_tokenizers_library_on_random_text(flux):
    from tokenizers import Tokenizer, models, pre_tokenizers

    path = flux / "tokenizer_2/tokenizer.json"
    theirs = Tokenizer(models.Unigram([tuple(entry) for entry in json.loads(path.read_text())["model"]["vocab"]], 2))
    theirs.pre_tokenizer = pre_tokenizers.Metaspace()
    ours = tokenizer.T5Tokenizer(path)
    for text in random_texts([*"lamp  ,Z7é", "lamp", " la"]):
        ids = [*theirs.encode(" ".join(text.split())).ids, 1]
        assert ours(text) == ids + [0] * (512 - len(ids)), text


@pytest.mark.parametrize(
    ("given", "sent"),
    [("a lamp", "PU21, a lamp"), ("PU21, a lamp", "PU21, a lamp"), ("[pu21] a lamp", "[pu21] a lamp"), (" ", "PU21")],
)
def test_the_trigger_is_there_once(given, sent):
    assert prompts.with_trigger(given) == sent == prompts.with_trigger(sent)


def test_any_prompt_and_options_come_back():
    rng = random.Random(1)
    for text in random_texts([*"ab é,#/", " -- ", "--x ", "-"]):
        options = dict(rng.sample([("w", 64), ("h", 48), ("d", 7), ("s", 3), ("g", 2.5)], rng.randrange(6)))
        line = f"a{text}z" + "".join(f" --{key} {value}" for key, value in options.items())
        assert prompts.parse(line) == (f"a{text}z", {prompts.OPTIONS[key][0]: value for key, value in options.items()})


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n"), ("\n\n", "\r")])
def test_files_as_people_save_them(start, newline):
    def save(name, *lines):
        Path("set").mkdir(exist_ok=True)
        Path("set", name).write_bytes((start + newline.join(lines) + newline).encode())
        return Path("set", name)

    assert prompts.read(save("p.txt", "# note", "café -- lit --w 32", "", "two ")) == [
        ("café -- lit", {"width": 32}),
        ("two", {}),
    ]
    Path("set/A.EXR").touch()
    Path("set/b.hdr").touch()
    save("A.txt", "##Short: café", "", "##Long: a café", "at night")
    save("metadata.json", '{"C:\\\\x\\\\b.hdr":', '{"caption": "one", "caption_long": "two"}}')
    assert [s.captions for s in hdr_data.catalogue(Path("set"))] == [("café", "a café at night"), ("one", "two")]
    pairs = save("pairs.jsonl", '{"source": "in/a.exr", "target": "b.hdr", "caption": ["x", "y"]}', "")
    assert hdr_data.catalogue(pairs) == [hdr_data.Scene(Path("set/b.hdr"), ("x", "y"), Path("set/in/a.exr"))]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"a\nb --w wide", "line 2: --w wide"), (b"# only", "no prompt"), ("é".encode("utf-16"), "not UTF-8")],
)
def test_a_bad_prompt_file_names_the_cause(content, message):
    Path("p.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        prompts.read(Path("p.txt"))
