"""Token vectors kept on disk, so that a text is embedded once for each model and read by memory map."""

import zipfile
from collections.abc import Container, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from embedsmith import distributed
from embedsmith.errors import UserError
from embedsmith.hashing import digest
from embedsmith.models.rows import split_rows
from embedsmith.progress import progress
from embedsmith.records import Role
from embedsmith.search.shards import can_write, dropped_if_damaged, read_array, shards_in
from embedsmith.storage import atomic

if TYPE_CHECKING:
    from embedsmith.models.embedder import Embedder

_FORMAT = "tokens-v1"
_TEXTS_IN_SHARD = 8192  # each mapped shard holds a file open
_TEXTS_IN_MEMORY = 256


def token_vectors(cache: Path, embedder: "Embedder", texts: Sequence[str], role: Role) -> np.ndarray:
    """A read-only `[tokens, size]` array for each text. Under torchrun, every rank must make this call."""
    folder = cache / f"{_FORMAT}-{embedder.identity}-{role}"
    hashes = [xxhash.xxh3_128_digest(text.encode()) for text in texts]
    missing = {key: row for row, key in enumerate(hashes)}
    found: dict[bytes, np.ndarray] = {}

    def take(shards: list[Path]) -> None:
        for shard in shards:
            for key, vectors in _read(shard, embedder.dimension, missing) if missing else ():
                if missing.pop(key, None) is not None:
                    found[key] = vectors

    take(distributed.on_first_rank(lambda: shards_in(folder)))
    if distributed.size() == 1 and not can_write(folder):
        found.update(
            zip(missing, embedder.encode([texts[row] for row in missing.values()], role), strict=True)
        )
    elif any(distributed.gather(bool(missing))):
        mine, shards = list(missing.values())[distributed.rank() :: distributed.size()], []
        with progress(f"Embedding {len(mine):,} {role} texts", len(mine)) as advance:
            for start in range(0, len(mine), _TEXTS_IN_SHARD):
                rows, lengths = mine[start : start + _TEXTS_IN_SHARD], []
                keys = b"".join(hashes[row] for row in rows)
                shards.append(folder / f"{xxhash.xxh3_64_hexdigest(keys)}.npz")
                with atomic(shards[-1].with_suffix(".f32")) as partial, partial.open("wb") as file:
                    for first in range(0, len(rows), _TEXTS_IN_MEMORY):
                        block = [texts[row] for row in rows[first : first + _TEXTS_IN_MEMORY]]
                        for vectors in embedder.encode(block, role, advance):
                            file.write(vectors.astype("<f4").tobytes())
                            lengths.append(len(vectors))
                check = digest(shards[-1].with_suffix(".f32"))
                with atomic(shards[-1]) as partial:
                    np.savez(partial, hashes=np.frombuffer(keys, "V16"), lengths=lengths, digest=check)
        take([shard for each in distributed.gather(shards) for shard in each])
        if missing:
            raise UserError(f"Vectors just written to {folder} cannot be read. Every rank must see it.")
    return np.fromiter(map(found.__getitem__, hashes), object, len(hashes))


def _read(index: Path, size: int, wanted: Container[bytes]) -> list[tuple[bytes, np.ndarray]]:
    """The shards of embedsmith 0.1 have no digest of their vectors."""
    with dropped_if_damaged(index), zipfile.ZipFile(index) as shard:
        hashes, lengths = (read_array(shard, name).tolist() for name in ("hashes", "lengths"))
        if any(key in wanted for key in hashes):
            values = index.with_suffix(".f32")
            if len(shard.namelist()) > 2 and read_array(shard, "digest") != digest(values):
                raise ValueError("the vectors have changed")
            vectors = np.memmap(values, "<f4", "r", shape=(sum(lengths), size))
            return list(zip(hashes, split_rows(np.asarray(vectors), lengths), strict=True))
    return []
