"""Smaller vectors: fewer dimensions, and whole numbers or bits in place of floats."""

from typing import Literal

import numpy as np

EmbeddingType = Literal["float", "int8", "uint8", "binary", "ubinary"]


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


def shortened(vectors: np.ndarray, size: int, normalize: bool = True) -> np.ndarray:
    """The first `size` dimensions, as Matryoshka training orders them."""
    return unit(vectors[:, :size]) if normalize else vectors[:, :size]


def as_type(vectors: np.ndarray, kind: EmbeddingType) -> np.ndarray:
    """Whole numbers on one scale for all vectors, so that their dot products still rank."""
    if kind == "float":
        return np.ascontiguousarray(vectors, "<f4")
    if kind in ("binary", "ubinary"):
        unsigned = np.packbits(vectors > 0, axis=1)
    else:
        unsigned = (np.rint(unit(vectors) * 127) + 128).astype(np.uint8)
    return unsigned if kind.startswith("u") else (unsigned.astype(np.int16) - 128).astype(np.int8)
