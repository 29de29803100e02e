"""Vectors kept on disk, so that a text is embedded once for each model."""

import os
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from embedsmith import distributed
from embedsmith.errors import UserError
from embedsmith.progress import progress
from embedsmith.records import Role
from embedsmith.search.shards import can_write, dropped_if_damaged, read_array, shards_in
from embedsmith.search.token_cache import token_vectors
from embedsmith.storage import atomic, writing

if TYPE_CHECKING:
    from embedsmith.models.embedder import Embedder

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
        hashes = np.fromiter((xxhash.xxh3_128_digest(text.encode()) for text in texts), "S16", len(texts))
        distinct, first, slot = np.unique(hashes, return_index=True, return_inverse=True)
        result, missing = self._allocate(len(texts), embedder.dimension), np.ones(len(distinct), bool)
        _fill(result, distinct, first, missing, shards_in(folder))
        if distributed.size() == 1 and not can_write(folder):
            rows = np.sort(first[missing])
            with progress(f"Embedding {len(rows):,} {role} texts", len(rows)) as advance:
                result[rows] = embedder.encode([texts[row] for row in rows.tolist()], role, advance)
        elif any(distributed.gather(bool(missing.any()))):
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
        folder = self.folder if can_write(self.folder) else Path(tempfile.gettempdir())
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                if hasattr(os, "posix_fallocate"):  # or a full disk would end the process with SIGBUS
                    os.posix_fallocate(file.fileno(), 0, rows * width * 4)
                return np.memmap(file, np.float32, "w+", shape=(rows, width))


def _fill(
    result: np.ndarray, distinct: np.ndarray, rows: np.ndarray, missing: np.ndarray, shards: list[Path]
) -> None:
    """Copy what `shards` hold of the sorted hashes `distinct` to their `rows`; strike it from `missing`."""
    for path in shards:
        if not missing.any():
            break
        with dropped_if_damaged(path), zipfile.ZipFile(path) as shard:
            stored = read_array(shard, "hashes")
            places = np.minimum(np.searchsorted(distinct, stored), len(distinct) - 1)
            wanted = np.flatnonzero((distinct[places] == stored) & missing[places])
            if len(wanted):
                result[rows[places[wanted]]] = read_array(shard, "vectors")[wanted]
                missing[places[wanted]] = False
