"""Near-duplicate questions, across the whole corpus."""

import numpy as np

_BLOCK = 2048


def near_duplicates(vectors: np.ndarray, threshold: float) -> np.ndarray:
    """For each row, whether its cosine with an earlier row that was kept is above the threshold."""
    duplicate = np.zeros(len(vectors), bool)
    kept: list[np.ndarray] = []
    for start in range(0, len(vectors), _BLOCK):
        block = np.asarray(vectors[start : start + _BLOCK], np.float32)
        block = block / np.linalg.norm(block, axis=1, keepdims=True).clip(1e-12)
        dropped = duplicate[start : start + _BLOCK]
        for earlier in kept:
            dropped |= (block @ earlier.T).max(1, initial=-1) > threshold
        close = np.triu(block @ block.T > threshold, 1)
        for row in np.flatnonzero(close.any(1)):
            if not dropped[row]:
                dropped |= close[row]
        kept.append(block[~dropped])
    return duplicate
