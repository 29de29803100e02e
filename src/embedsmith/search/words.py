"""BM25's hits in a corpus, from an index that is built once and kept beside the vectors."""

import logging
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import Stemmer
import xxhash

from embedsmith.errors import UserError
from embedsmith.records import text_of
from embedsmith.search.lexical import Bm25, terms
from embedsmith.search.shards import dropped_if_damaged, read_array
from embedsmith.search.windows import whole
from embedsmith.storage import atomic

log = logging.getLogger(__name__)

_FORMAT = "v1"  # a change to `terms` or to the weights needs a new one
_FEWEST_STORED = 2000  # passages; a smaller index is built in a moment


class Words:
    """Over whole passages, however long. The index is kept in `cache`, if that is given."""

    def __init__(self, passages: Mapping[str, str], cache: Path | None = None) -> None:
        corpus = whole(passages)
        self._keys = corpus.owners
        if cache and len(passages) >= _FEWEST_STORED:
            self._index = _cached(corpus.texts, cache)
        else:
            self._index = Bm25(terms(corpus.texts))

    def hits(self, queries: Sequence[str], k: int) -> list[dict[str, float]]:
        found = []
        for words in terms(queries):
            scores = self._index.scores(words)
            best = np.argpartition(-scores, min(k, len(scores)) - 1)[:k]
            found.append({self._keys[row]: float(scores[row]) for row in best if scores[row] > 0})
        return found


def _cached(texts: Sequence[str], folder: Path) -> Bm25:
    hasher = xxhash.xxh3_128(Stemmer.version().encode())
    for text in texts:
        hasher.update(text_of(text).encode() + b"\xff")  # a byte that UTF-8 never has
    path = folder / f"bm25-{_FORMAT}-{hasher.hexdigest()}.npz"
    if path.is_file():
        with dropped_if_damaged(path), zipfile.ZipFile(path) as file:
            names = [name.removesuffix(".npy") for name in file.namelist()]
            return Bm25.from_arrays({name: read_array(file, name) for name in names})
    log.info("Indexing the words of %s passages", f"{len(texts):,}")
    index = Bm25(terms(texts))
    with suppress(OSError, UserError), atomic(path) as partial:  # a read-only folder can still be searched
        np.savez(partial, **index.arrays())
    return index
