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
        folder = self.folder / f"{_FORMAT}-{embedder.identity}-{role}"
        folder.mkdir(parents=True, exist_ok=True)
        hashes = np.array([xxhash.xxh3_128_digest(text.encode()) for text in texts], "S16")
        result = self._allocate(len(texts), embedder.dimension)
        missing = _fill(result, hashes, np.ones(len(texts), bool), sorted(folder.glob("[!.]*.npz")))
        if any(distributed.gather(bool(missing.any()))):
            first = np.sort(np.unique(hashes[missing], return_index=True)[1])
            mine = np.flatnonzero(missing)[first][distributed.rank() :: distributed.size()]
            shards = []
            size = 2048 if embedder.network.device.type == "cpu" else 32768
            with progress(f"Embedding {len(mine):,} {role} texts", len(mine)) as advance:
                for start in range(0, len(mine), size):
                    rows = mine[start : start + size]
                    vectors = embedder.encode([texts[row] for row in rows], role, advance)
                    shards.append(folder / f"{xxhash.xxh3_64_hexdigest(hashes[rows].tobytes())}.npz")
                    with atomic(shards[-1]) as partial:
                        np.savez(partial, hashes=hashes[rows], vectors=vectors)
            written = [shard for each in distributed.gather(shards) for shard in each]
            if _fill(result, hashes, missing, written).any():
                raise UserError(f"Vectors just written to {folder} cannot be read. Every rank must see it.")
        return result

    def _allocate(self, rows: int, width: int) -> np.ndarray:
        if rows * width * 4 <= _BYTES_IN_MEMORY:
            return np.empty((rows, width), np.float32)
        with tempfile.TemporaryFile(dir=self.folder) as file:
            return np.memmap(file, np.float32, "w+", shape=(rows, width))


def _fill(result: np.ndarray, hashes: np.ndarray, missing: np.ndarray, shards: list[Path]) -> np.ndarray:
    """Copy what `shards` hold into the missing rows of `result`, and return which rows are still missing."""
    distinct, slot = np.unique(hashes, return_inverse=True)
    for path in shards:
        if not missing.any():
            break
        try:
            with np.load(path) as shard:
                stored = shard["hashes"]
                places = np.minimum(np.searchsorted(distinct, stored), len(distinct) - 1)
                wanted = np.flatnonzero(distinct[places] == stored)
                source = np.full(len(distinct), -1)
                source[places[wanted]] = wanted
                rows = np.flatnonzero(missing & (source[slot] >= 0))
                if len(rows):
                    result[rows] = shard["vectors"][source[slot[rows]]]
                    missing[rows] = False
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError, OSError):
            log.warning("%s is damaged; its vectors are computed again.", path)
            path.unlink(missing_ok=True)
    return missing
