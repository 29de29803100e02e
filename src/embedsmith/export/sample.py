"""The few texts on which an export is calibrated and checked."""

import random
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from embedsmith.formats import beir
from embedsmith.formats.tables import read_rows
from embedsmith.models.tokenizing import Encoded, TextTokenizer
from embedsmith.records import Collection, text_of

_LARGEST_CORPUS_READ_WHOLE = 32 << 20
_ROWS_OF_A_LARGER_ONE = 5000
_CANDIDATES_OF_A_RERANKER = 4


@dataclass
class Sample:
    """Query `i` is answered by passage `i`, and the other passages compete with it."""

    queries: list[str]
    passages: list[str]
    relevant: list[dict[int, int]]  # for each query, the grades of the passages by position
    spare: list[str]  # further passages, for calibration
    origin: str

    def candidates(self, kind: str) -> np.ndarray:
        """For each query, the positions of the passages that it ranks."""
        count = len(self.passages)
        ranked = min(count, _CANDIDATES_OF_A_RERANKER) if kind == "reranker" else count
        return (np.arange(count)[:, None] + np.arange(ranked)) % count

    def encode(self, tokenizer: TextTokenizer) -> list[Encoded]:
        if tokenizer.spec.kind == "embedder":
            return tokenizer.texts(self.queries, "query") + tokenizer.texts(self.passages, "passage")
        rows = zip(self.queries, self.candidates("reranker"), strict=True)
        return tokenizer.pairs([(query, self.passages[index]) for query, row in rows for index in row])

    def scores(self, outputs: np.ndarray, kind: str) -> np.ndarray:
        """From the results for `encode`, a score for each of `candidates`."""
        count = len(self.queries)
        if kind == "reranker":
            return outputs.reshape(count, -1)
        return np.take_along_axis(outputs[:count] @ outputs[count:].T, self.candidates(kind), 1)

    def calibration(
        self, tokenizer: TextTokenizer, count: int, tokens: int, query: str | None
    ) -> list[Encoded]:
        """Passages, and queries cut from them: judged queries must not shape the model."""
        texts: list[Encoded] = []
        for index, passage in enumerate(self.spare[:count]):
            if tokenizer.spec.kind == "reranker":  # every other pair is a mismatch
                texts += tokenizer.pairs([(query or _cutout(self.spare[index - index % 2]), passage)])
            else:
                texts += tokenizer.texts([passage], "passage") + tokenizer.texts([_cutout(passage)], "query")
            if sum(len(text.ids) for text in texts) >= tokens:
                break
        return texts


def data_files(folder: Path) -> list[Path]:
    return beir.collection_files(folder, _split(folder))


def draw_sample(folder: Path | None, tokenizer: TextTokenizer, tokens: int) -> Sample:
    """About `tokens` tokens of a BEIR folder, or of Python's reference manual when there is none."""
    if folder is None:
        collection, origin = _with_cutouts(_reference_manual()), "built-in texts"
    elif (corpus := data_files(folder)[0]).stat().st_size > _LARGEST_CORPUS_READ_WHOLE:
        rows = islice(read_rows(corpus, ("text", "image")), _ROWS_OF_A_LARGER_ONE)
        texts = [f"{row.text('title')} {row.text('text')}".strip() for row in rows]
        collection, origin = _with_cutouts(texts), "queries cut from the corpus"
    else:
        collection, origin = beir.read_collection(folder, _split(folder)), "judged queries"

    def text(key: str) -> str:
        """A graph reads no images."""
        return text_of(collection.passages.get(key, ""))

    rng, chosen, used = random.Random(0), dict[str, str](), 0
    uses = _CANDIDATES_OF_A_RERANKER if tokenizer.spec.kind == "reranker" else 1
    for query in rng.sample(sorted(collection.qrels), len(collection.qrels)):
        grades = collection.qrels[query]
        free = [key for key, grade in grades.items() if grade > 0 and text(key)]
        if best := max((key for key in free if key not in chosen), key=grades.__getitem__, default=None):
            chosen[best] = query
            texts = [collection.queries[query], text(best)]
            used += uses * sum(len(text.ids) for text in tokenizer.texts(texts, "passage"))
        if used >= tokens and len(chosen) >= _CANDIDATES_OF_A_RERANKER:
            break
    if len(chosen) < 2:  # nothing to rank
        return draw_sample(None, tokenizer, tokens)
    others = sorted(collection.passages.keys() - chosen.keys()) or list(chosen)
    return Sample(
        [collection.queries[query] for query in chosen.values()],
        [text(key) for key in chosen],
        [
            {
                index: collection.qrels[query][key]
                for index, key in enumerate(chosen)
                if key in collection.qrels[query]
            }
            for query in chosen.values()
        ],
        [text(key) for key in rng.sample(others, min(len(others), 4096))],
        origin,
    )


def _split(folder: Path) -> str:
    """Dev queries where there are some, since the check decides what is served."""
    found = beir.splits(folder)
    return next((split for split in ("dev", "test", *found) if split in found), "test")


def _reference_manual() -> list[str]:
    from pydoc_data.topics import topics

    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    return sorted({paragraph for paragraph in paragraphs if len(paragraph) > 200})


def _cutout(passage: str) -> str:
    return passage[len(passage) // 3 :][:70].split(" ", 1)[-1].rsplit(" ", 1)[0]


def _with_cutouts(texts: list[str]) -> Collection:
    passages = {str(index): text for index, text in enumerate(texts)}
    queries = {key: _cutout(text) for key, text in passages.items()}
    return Collection(passages, queries, {key: {key: 1} for key in passages})
