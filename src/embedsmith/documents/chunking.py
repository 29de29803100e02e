"""Cut a document at its headings into chunks that fit a token limit."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING

from embedsmith.documents.document import Block, Chunk, Document

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MIN_TOKENS = 16
TITLE_JOINER = " > "
SENTENCE_END = re.compile(r"""(?<=[^\d\s][.!?])["')\]”]?\s+(?![a-z])|(?<=[。！？；।؟])\s*""")

_BOUNDARIES = (
    re.compile(r"(?<![:：])\n\n+"),
    re.compile(r"(?<![:：\n])\n+(?=- )"),
    SENTENCE_END,
    re.compile(r"\n+"),
    re.compile(r"(?<=[,;:])\s+|(?<=[，、：])"),
    re.compile(r"\s+"),
)
# A tokenizer may read any run of unknown characters as one token, so length in characters is bounded too.
_CHARS_PER_TOKEN = 16
_SLICE = 1 << 14
_LONGEST_TITLE = 1000


@dataclass(slots=True)
class _Section:
    path: tuple[str, ...]
    first: int
    """Index of its first block, which is its heading unless it has none."""
    paragraphs: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    """Where each token of its text begins."""


class Chunker:
    """`limit` is the number of tokens left for a chunk after the model's prompt and special tokens."""

    def __init__(self, tokenizer: "Tokenizer", limit: int, max_sentences: int | None = None) -> None:
        assert limit >= MIN_TOKENS
        self.tokenizer, self.limit, self.max_sentences = tokenizer, limit, max_sentences

    def split(self, document: Document) -> list[Chunk]:
        blocks = document.blocks
        sections = _sections(document)
        self._locate_tokens(sections, [_joined(blocks, section.paragraphs) for section in sections])
        words_before = [0, *accumulate(len(block.text.split()) for block in blocks)]
        chunks = []
        for section in self._merged(sections, blocks):
            title = self._title(section.path)
            text = _joined(blocks, section.paragraphs)
            ends = list(accumulate(len(blocks[index].text) + 2 for index in section.paragraphs))
            word, counted = words_before[section.paragraphs[0]], 0
            for start, end in self._spans(title, text, section.starts):
                body = text[start:end].strip()
                if not body:
                    continue
                inside_word = start > 0 and not text[start - 1].isspace() and not text[start].isspace()
                word += len(text[counted:start].split()) - inside_word
                counted = start
                page = blocks[section.paragraphs[bisect_left(ends, start + 1)]].page
                chunks.append(Chunk(_titled(title, body), title, body, word, word + len(body.split()), page))
        return chunks

    def _count(self, text: str) -> int:
        return len(self.tokenizer.encode(text, add_special_tokens=False))

    def _locate_tokens(self, sections: Sequence[_Section], texts: Sequence[str]) -> None:
        slices = [(at, start) for at, text in enumerate(texts) for start in range(0, len(text), _SLICE)]
        for first in range(0, len(slices), 64):
            batch = slices[first : first + 64]
            pieces = [texts[at][start : start + _SLICE] for at, start in batch]
            encodings = self.tokenizer.encode_batch(pieces, add_special_tokens=False)
            for (at, start), encoding in zip(batch, encodings, strict=True):
                sections[at].starts += [start + offset for offset, _ in encoding.offsets]

    def _merged(self, sections: list[_Section], blocks: Sequence[Block]) -> Iterator[_Section]:
        """Join a short section to a neighbour under the same heading; their own headings stay as lines."""
        group: list[_Section] = []
        tokens = 0
        for section in sections:
            size = len(section.starts) + sum(len(block.text) for block in _headings(section, blocks)) // 3
            short = min(tokens, size) < self.limit // 4
            related = group and section.path[: len(group[0].path) - 1] == group[0].path[:-1]
            if group and not (short and related and tokens + size <= self.limit * 0.8):
                yield self._one(group, blocks)
                group, tokens = [], 0
            group.append(section)
            tokens += size
        if group:
            yield self._one(group, blocks)

    def _one(self, group: list[_Section], blocks: Sequence[Block]) -> _Section:
        head = group[0]
        if len(group) == 1:
            return head
        nested = all(section.path[: len(head.path)] == head.path for section in group)
        first = head.paragraphs[0] if nested else max(head.first, head.paragraphs[0] - 1)
        indices = list(range(first, group[-1].paragraphs[-1] + 1))
        joined = _Section(head.path if nested else head.path[:-1], first, indices)
        self._locate_tokens([joined], [_joined(blocks, indices)])
        return joined

    def _title(self, path: tuple[str, ...]) -> str:
        """The title path within a third of the limit: middle headings go first, then the outermost."""
        parts, room = list(path), self.limit // 3
        while len(parts) > 1 and self._count(TITLE_JOINER.join(parts)) > room:
            del parts[1 if len(parts) > 2 else 0]
        title = TITLE_JOINER.join(parts)
        while self._count(title) > room:
            title = title[: len(title) * 3 // 4].rstrip()
        return title

    def _spans(self, title: str, text: str, starts: list[int]) -> Iterator[tuple[int, int]]:
        """Pieces of even size that cover the text, each ending at the strongest boundary in reach."""
        room = self.limit - (self._count(title) + 1 if title else 0)
        start = 0
        while start < len(text):
            first = bisect_left(starts, start)
            left = len(starts) - first
            reach = starts[first + room] if left > room else len(text)
            reach = min(max(reach, start + 1), start + room * _CHARS_PER_TOKEN)
            even = left // -(-left // room) if left else 0
            aim = starts[first + even] if even < left else reach
            end = self._sentence_cap(text, start, _cut(text, start, aim, reach))
            # Tokens may fall differently at a cut, so a piece near the limit is counted as it will be read.
            if bisect_left(starts, end) - first > room - 16:
                while end > start + 1 and self._count(_titled(title, text[start:end].strip())) > self.limit:
                    reach = start + max(1, (end - start) * 9 // 10)
                    end = _cut(text, start, reach, reach)
            yield start, end
            start = end

    def _sentence_cap(self, text: str, start: int, end: int) -> int:
        if self.max_sentences is None:
            return end
        ends = [match.end() for match in SENTENCE_END.finditer(text, start, end) if match.end() > start]
        return ends[self.max_sentences - 1] if len(ends) >= self.max_sentences else end


def _cut(text: str, start: int, aim: int, reach: int) -> int:
    if reach >= len(text):
        return len(text)
    aim = min(aim, reach)
    earliest = start + (aim - start) // 2 + 1
    for boundary in _BOUNDARIES:
        ends = [match.end() for match in boundary.finditer(text, earliest, reach + 2) if match.end() <= reach]
        if ends:
            return min(ends, key=lambda end: abs(end - aim))
    return reach


def _sections(document: Document) -> list[_Section]:
    """Runs of paragraphs with the headings above them. A heading with nothing under it counts as text."""
    blocks, root = document.blocks, (document.title[:_LONGEST_TITLE],) if document.title else ()
    sections: list[_Section] = []
    above: list[Block] = []
    current, first = None, 0
    for index, block in enumerate(blocks):
        following = blocks[index + 1] if index + 1 < len(blocks) else None
        if block.level:
            above = [heading for heading in above if heading.level < block.level]
            current = None
        opens = following is not None and (not following.level or following.level > block.level)
        if block.level and opens and len(block.text) <= 200:
            above.append(block)
            continue
        if index == 0 and following is not None and block.text == document.title:
            continue
        if current is None:
            current = _Section(tuple(dict.fromkeys((*root, *(heading.text for heading in above)))), first)
            sections.append(current)
        current.paragraphs.append(index)
        first = index + 1
    return sections


def _headings(section: _Section, blocks: Sequence[Block]) -> Sequence[Block]:
    return blocks[section.first : section.paragraphs[0]]


def _joined(blocks: Sequence[Block], indices: Sequence[int]) -> str:
    return "\n\n".join(blocks[index].text for index in indices)


def _titled(title: str, body: str) -> str:
    return f"{title}\n{body}" if title else body
