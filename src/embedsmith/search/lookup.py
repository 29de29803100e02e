"""Questions put to a finished run's corpus."""

from pathlib import Path
from typing import Any, NamedTuple

from embedsmith.artifacts import Output
from embedsmith.errors import UserError
from embedsmith.formats.training import read_training_set
from embedsmith.layout import Layout
from embedsmith.models.source import resolve_model
from embedsmith.records import text_of
from embedsmith.search import fusion

RERANKED = 20


class Hit(NamedTuple):
    id: str
    score: float
    text: str  # of a long document, its best chunk


class Search:
    """A finished run's models and corpus, loaded once for any number of questions.

    `rerank` is a reranker's name, folder or run. It orders the first `candidates` hybrid hits.
    """

    def __init__(
        self,
        output: str | Path,
        *,
        rerank: str | Path | None = None,
        candidates: int = RERANKED,
        hybrid_weight: float | None = None,
        device: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        root = Path(output).expanduser()
        layout, trained = Layout(root), Output(root, "finetune", []).summary()
        if not trained or not layout.train_data.is_file():
            raise UserError(f"{root} holds no finished run. Name the OUT of `embedsmith run DOCS -o OUT`.")
        if hybrid_weight is not None and not 0 <= hybrid_weight <= 1:
            raise UserError(f"The hybrid weight is BM25's share, from 0 to 1. Got {hybrid_weight}.")
        if candidates < 1:
            raise UserError("Give the reranker one candidate or more.")
        _check_kinds(layout, rerank)

        from embedsmith.models.embedder import Embedder
        from embedsmith.models.reranker import Reranker
        from embedsmith.search.vectors import VectorCache
        from embedsmith.search.windows import windows
        from embedsmith.search.words import Words

        self.hybrid_weight = fusion.weight_for(hybrid_weight, trained)[0]
        self._candidates, self._device = candidates, device
        self._reranker = Reranker.load(rerank, device, trust_remote_code) if rerank else None
        self._passages = read_training_set(layout.train_data).passages
        base = Embedder.load(trained["base_model"], device, trust_remote_code, **trained["model_changes"])
        tuned = Embedder.load(resolve_model(layout.model), device, trust_remote_code)
        self._windows = windows(self._passages, base.tokenizer)
        self._models = {
            name: (model, VectorCache(layout.vectors).encode(model, self._windows.texts, "passage"))
            for name, model in {"base": base, "finetuned": tuned}.items()
        }
        self._words = Words(self._passages, layout.vectors)

    def hits(self, question: str, count: int = 5) -> dict[str, list[Hit]]:
        """The best passages under "base", "finetuned", "hybrid" and, with a reranker, "reranked"."""
        from embedsmith.search.late import Vectors, best_rows

        _check_question(question, count)
        depth, windows = max(count, self._candidates, fusion.DEPTH), self._windows
        runs: dict[str, fusion.Hits] = {}
        rows = {}
        for name, (model, passages) in self._models.items():
            vectors = Vectors(model.encode_queries([question]), passages, self._device)
            found = best_rows(vectors, [0], windows.owners, depth)[0]
            runs[name] = {key: score for key, (score, _) in found.items()}
            rows[name] = {key: row for key, (_, row) in found.items()}
        lexical = self._words.hits([question], depth)[0]
        runs["hybrid"] = fusion.fuse_hits(runs["finetuned"], lexical, self.hybrid_weight)

        def passage(name: str, key: str) -> str:
            row = rows.get(name, rows["finetuned"]).get(key)
            return self._passages[key] if row is None else windows.texts[row]

        if self._reranker:
            keys = list(runs["hybrid"])[: max(count, self._candidates)]
            scores = self._reranker.score([(question, passage("hybrid", key)) for key in keys])
            runs["reranked"] = dict(zip(keys, scores.tolist(), strict=True))
        return {
            name: [
                Hit(key, score, text_of(passage(name, key)))
                for key, score in fusion.best_first(run, count).items()
            ]
            for name, run in runs.items()
        }


def side_by_side(output: str | Path, question: str, count: int = 5, **options: Any) -> dict[str, list[Hit]]:
    """One question, which is checked before any model is loaded. `options` are those of `Search`."""
    _check_question(question, count)
    return Search(output, **options).hits(question, count)


def _check_question(question: str, count: int) -> None:
    if not question.strip() or count < 1:
        raise UserError("Give a question, and ask for one hit or more.")
    if any("\ud800" <= letter <= "\udfff" for letter in question):
        raise UserError("The question is not valid Unicode. Set the terminal's encoding to UTF-8.")


def _check_kinds(layout: Layout, rerank: str | Path | None) -> None:
    from embedsmith.models.folder import folder_kind

    if folder_kind(resolve_model(layout.model)) == "reranker":
        raise UserError(
            f"{layout.root} holds a reranker. Name an embedding run as OUT, and add --rerank {layout.root}."
        )
    if rerank:
        resolve_model(rerank)
