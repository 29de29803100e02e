"""Tune, evaluate, export and serve retrieval models. Names load on first use, to keep imports quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from embedsmith.errors import UserError
from embedsmith.version import __version__

if TYPE_CHECKING:
    from embedsmith.models.embedder import Embedder
    from embedsmith.models.reranker import Reranker
    from embedsmith.pipeline import embed, rerank, run
    from embedsmith.records import ImagePassage
    from embedsmith.search.lookup import Search

__all__ = [
    "Embedder",
    "ImagePassage",
    "Reranker",
    "Search",
    "UserError",
    "__version__",
    "embed",
    "rerank",
    "run",
]

_HOMES = {
    "Embedder": "models.embedder",
    "ImagePassage": "records",
    "Reranker": "models.reranker",
    "Search": "search.lookup",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'embedsmith' has no attribute '{name}'")
    return getattr(import_module(f"embedsmith.{_HOMES.get(name, 'pipeline')}"), name)
