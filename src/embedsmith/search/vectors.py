"""Vectors kept on disk, so that a text is embedded once for each model."""

import logging
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from embedsmith import distributed
from embedsmith.artifacts import atomic
from embedsmith.errors import UserError
from embedsmith.progress import progress
from embedsmith.records import Role
from embedsmith.search.token_cache import token_vectors

if TYPE_CHECKING:
    from embedsmith.models.embedder import Embedder

log = logging.getLogger(__name__)

_FORMAT = "v1"
_BYTES_IN_MEMORY = 256 << 20


class VectorCache:
    """Shards of (text hash, vector) in a subfolder for each model and role. A killed run keeps its shards."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def encode(self, embedder: "Embedder", texts: Sequence[str], role: Role) -> np.ndarray:
        """One row for each text, memory-mapped when large. Under torchrun, every rank must make this call."""
        embedder = embedder.tower(role)
        if embedder.spec.by_token:
            return token_vectors(self.folder, embedder, texts, role)
        folder = self.folder / f"{_FORMAT}-{embedder.identity}-{role}"
        folder.mkdir(parents=True, exist_ok=True)
        hashes = np.fromiter((xxhash.xxh3_128_digest(text.encode()) for text in texts), "S16", len(texts))
        distinct, first, slot = np.unique(hashes, return_index=True, return_inverse=True)
        result, missing = self._allocate(len(texts), embedder.dimension), np.ones(len(distinct), bool)
        _fill(result, distinct, first, missing, sorted(folder.glob("[!.]*.npz")))
        if any(distributed.gather(bool(missing.any()))):
            mine = np.sort(first[missing])[distributed.rank() :: distributed.size()]
            shards = []
            size = 2048 if embedder.network.device.type == "cpu" else 32768
            with progress(f"Embedding {len(mine):,} {role} texts", len(mine)) as advance:
                for start in range(0, len(mine), size):
                    rows = mine[start : start + size]
                    vectors = embedder.encode([texts[row] for row in rows.tolist()], role, advance)
                    shards.append(folder / f"{xxhash.xxh3_64_hexdigest(hashes[rows].tobytes())}.npz")
                    with atomic(shards[-1]) as partial:
                        np.savez(partial, hashes=hashes[rows], vectors=vectors)
            written = [shard for each in distributed.gather(shards) for shard in each]
            _fill(result, distinct, first, missing, written)
            if missing.any():
                raise UserError(f"Vectors just written to {folder} cannot be read. Every rank must see it.")
        repeats = np.flatnonzero(first[slot] != np.arange(len(texts)))
        for rows in np.array_split(repeats, 1 + len(repeats) // 4096):
            result[rows] = result[first[slot[rows]]]
        return result

    def _allocate(self, rows: int, width: int) -> np.ndarray:
        if rows * width * 4 <= _BYTES_IN_MEMORY:
            return np.empty((rows, width), np.float32)
        with tempfile.TemporaryFile(dir=self.folder) as file:
            return np.memmap(file, np.float32, "w+", shape=(rows, width))


def _fill(
    result: np.ndarray, distinct: np.ndarray, rows: np.ndarray, missing: np.ndarray, shards: list[Path]
) -> None:
    """Copy what `shards` hold of the sorted hashes `distinct` to their `rows`; strike it from `missing`."""
    for path in shards:
        if not missing.any():
            break
        try:
            with np.load(path) as shard:
                stored = shard["hashes"]
                places = np.minimum(np.searchsorted(distinct, stored), len(distinct) - 1)
                wanted = np.flatnonzero((distinct[places] == stored) & missing[places])
                if len(wanted):
                    result[rows[places[wanted]]] = shard["vectors"][wanted]
                    missing[places[wanted]] = False
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError, OSError):
            log.warning("%s is damaged; its vectors are computed again.", path)
            path.unlink(missing_ok=True)
