"""Texts as hashes of their runs of words, by which copies are found without keeping the texts."""

import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from embedsmith.formats.spool import Spool
from embedsmith.lazy import Lazy

RUN = 5

_MIXER = 0x9E3779B97F4A7C15
_POWERS = np.array([pow(_MIXER, power, 1 << 64) for power in range(1, RUN + 1)], np.uint64)
_SORTED_AT_ONCE = 1 << 21


def shingles(words: Sequence[str]) -> np.ndarray:
    """A hash of each run of five words, in order. Fewer words make one run."""
    hashes = np.fromiter(map(zlib.crc32, map(str.encode, words)), np.uint64, len(words))
    return np.convolve(hashes, _POWERS[: len(words)], "valid") if words else hashes


def shingle_sets(texts: Iterable[Sequence[str]]) -> Sequence[np.ndarray]:
    """Each list of words' distinct hashes, sorted, kept on disk."""
    spool, count = Spool(), 0
    for words in texts:
        count = spool.add(np.array(sorted(set(shingles(words).tolist())), np.uint64).tobytes()) + 1
    return Lazy(lambda number: np.frombuffer(spool.get(number), np.uint64), range(count))


def first_holders(sets: Iterable[np.ndarray]) -> Sequence[np.ndarray]:
    """For each hash of each set, the number of the first set that holds it."""
    joined, ends = bytearray(), [0]
    for hashes in sets:
        joined += hashes.tobytes()
        ends.append(len(joined) // 8)
    everything = np.frombuffer(joined, np.uint64)
    holders = np.repeat(np.arange(len(ends) - 1, dtype=np.int32), np.diff(ends))
    # Equal hashes have equal bytes, so sorting a share at a time needs only that share's working memory.
    shares = min(255, 1 + len(everything) // _SORTED_AT_ONCE)
    share_of = np.frombuffer(joined, np.uint8)[3::8] % shares
    for share in range(shares):
        places = np.flatnonzero(share_of == share)
        _, first, slot = np.unique(everything[places], return_index=True, return_inverse=True)
        holders[places] = holders[places[first]][slot]
    return Lazy(lambda number: holders[ends[number] : ends[number + 1]], range(len(ends) - 1))
