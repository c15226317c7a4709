"""Text to token ids, in the two ways that FLUX and SD-1.5 need, and nano's plain words.

CLIP's byte-pair encoding starts from a word's bytes and keeps joining the neighbours that were joined first when it
was trained. T5's unigram model gives every piece a probability, and picks the likeliest way to cut each word.
"""

import base64
import json
import re
import struct
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from pathlib import Path


def pad(ids: list[int], length: int, end: int, filler: int) -> list[int]:
    ids = [*ids[: length - 1], end]
    return ids + [filler] * (length - len(ids))


def split_special(text: str, special: Sequence[str]) -> list[str]:
    """Ordinary text and special tokens in turn."""
    return re.split("(" + "|".join(map(re.escape, special)) + ")", text)


class CLIPTokenizer:
    START, END = "<|startoftext|>", "<|endoftext|>"
    IDEOGRAPHS = re.compile("([\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002ceaf\U0002f800-\U0002fa1f])")

    def __init__(self, vocabulary: Path, merges: Path) -> None:
        self.ids: dict[str, int] = json.loads(vocabulary.read_bytes())
        self.ranks = {tuple(line.split()): i for i, line in enumerate(merges.read_text("utf-8").splitlines()[1:])}
        # The vocabulary spells each byte as a visible character: its own if it has one, or else one from 256 up.
        hidden = [b for b in range(256) if b <= 32 or 127 <= b <= 160 or b == 173]
        self.spelling = [chr(256 + hidden.index(b) if b in hidden else b) for b in range(256)]

    def __call__(self, text: str, length: int = 77) -> list[int]:
        ids = [self.ids[self.START]]
        for i, part in enumerate(split_special(text, (self.START, self.END))):
            pieces = [part] if i % 2 else [piece for word in self.split(part) for piece in self.join_pairs(word)]
            ids += [self.ids[piece] for piece in pieces]
        return pad(ids, length, self.ids[self.END], self.ids[self.END])

    def split(self, text: str) -> Iterator[str]:
        """Lower-case runs of letters, single digits, runs of other marks, and English endings such as 's."""
        visible = [c for c in text if c in "\t\n\r" or unicodedata.category(c) not in ("Cc", "Cf")]
        text = self.IDEOGRAPHS.sub(r" \1 ", "".join(visible).replace("\ufffd", ""))
        text = unicodedata.normalize("NFC", text).lower()

        def stand_in(c: str) -> str:  # `re` has no classes for Unicode's letters and numbers, so match on a copy
            return c if c.isascii() or c.isspace() else {"L": "a", "N": "0"}.get(unicodedata.category(c)[0], "!")

        outline = "".join(map(stand_in, text))
        for match in re.finditer(r"'(?:s|t|re|ve|m|ll|d)|[a-z]+|[0-9]|[^\sa-z0-9]+", outline):
            yield text[match.start() : match.end()]

    def join_pairs(self, word: str) -> list[str]:
        pieces = [self.spelling[b] for b in word.encode()]
        pieces[-1] += "</w>"
        while known := [(self.ranks[pair], i) for i, pair in enumerate(pairwise(pieces)) if pair in self.ranks]:
            _, i = min(known)
            pieces[i : i + 2] = [pieces[i] + pieces[i + 1]]
        return pieces


class CharacterMap:
    """SentencePiece's table of look-alike characters, such as the ligature fi. A first reading can skip it.

    It is stored as a double-array trie. Each 32-bit node packs its byte (bits 0-7), whether an entry ends there (bit 8)
    and the offset of its children (bits 10-30, times 256 if bit 9 is set). A node with bit 31 set holds a value.
    """

    def __init__(self, blob: bytes) -> None:
        (size,) = struct.unpack_from("<I", blob)
        self.nodes, self.replacements = struct.unpack_from(f"<{size // 4}I", blob, 4), blob[4 + size :]

    def children(self, node: int) -> int:
        return node ^ ((self.nodes[node] >> 10) << ((self.nodes[node] & 0x200) >> 6))

    def longest_match(self, text: bytes, start: int) -> tuple[bytes, int]:
        """What to write for the bytes at `start`, and where to go on."""
        node, best = 0, (text[start : start + 1], start + 1)
        for i in range(start, len(text)):
            node = self.children(node) ^ text[i]
            if not text[i] or self.nodes[node] & 0x800000FF != text[i]:
                break
            if self.nodes[node] & 0x100:  # an entry ends here
                at = self.nodes[self.children(node)] & 0x7FFFFFFF
                best = self.replacements[at : self.replacements.index(0, at)], i + 1
        return best

    def __call__(self, text: str) -> str:
        data, out, i = text.encode(), bytearray(), 0
        while i < len(data):
            replacement, i = self.longest_match(data, i)
            out += replacement
        return out.decode()


class T5Tokenizer:
    PAD, END, UNKNOWN = 0, 1, 2

    def __init__(self, path: Path) -> None:
        spec = json.loads(path.read_bytes())
        self.pieces = {piece: (i, score) for i, (piece, score) in enumerate(spec["model"]["vocab"])}
        self.longest = max(map(len, self.pieces))
        self.unknown = (self.UNKNOWN, min(score for _, score in self.pieces.values()) - 10)
        self.special = {token["content"]: token["id"] for token in spec["added_tokens"]}
        normaliser = spec["normalizer"].get("normalizers", [spec["normalizer"]])[0]
        self.normalise = CharacterMap(base64.b64decode(normaliser["precompiled_charsmap"]))

    def __call__(self, text: str, length: int = 512) -> list[int]:
        ids = []
        for i, part in enumerate(split_special(text, list(self.special))):
            if i % 2:
                ids.append(self.special[part])
            elif part := re.sub(" +", "▁", self.normalise(part).rstrip()):  # a word carries the space before it
                ids += [n for word in part.removeprefix("▁").split("▁") for n in self.likeliest_cut("▁" + word)]
        return pad(ids, length, self.END, self.PAD)

    def likeliest_cut(self, word: str) -> list[int]:
        """Viterbi: best[n] is the score and the ids of the best way to cut the first n characters."""
        best: list[tuple[float, list[int]]] = [(0.0, [])]
        for end in range(1, len(word) + 1):
            options = []
            for start in range(max(0, end - self.longest), end):
                if piece := self.pieces.get(word[start:end], self.unknown if start == end - 1 else None):
                    options.append((best[start][0] + piece[1], [*best[start][1], piece[0]]))
            best.append(max(options, key=lambda option: option[0]))
        runs = groupby(best[-1][1])
        return [n for first, run in runs for n in ([first] if first == self.UNKNOWN else run)]  # unknowns merge


FILLER = {"pu21", "a", "an", "the", "and", "at", "by", "in", "of", "on", "over", "under", "with"}


def words(text: str) -> list[str]:
    """The distinct words that carry meaning, in order."""
    return [word for word in dict.fromkeys(re.findall(r"\w+", text.lower())) if word not in FILLER]


def word_ids(text: str, vocabulary: Sequence[str], length: int) -> list[int]:
    """The known words' places in the vocabulary, from 1, sorted since a bag has no order, and padded with 0."""
    ids = sorted([1 + vocabulary.index(word) for word in words(text) if word in vocabulary][:length])
    return ids + [0] * (length - len(ids))
