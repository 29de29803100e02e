"""One question put to a finished run's base and tuned models."""

from pathlib import Path
from typing import NamedTuple

from embedsmith.artifacts import Output
from embedsmith.errors import UserError
from embedsmith.formats.training import read_training_set
from embedsmith.layout import Layout
from embedsmith.models.source import resolve_model


class Hit(NamedTuple):
    id: str
    score: float
    text: str


def side_by_side(
    root: Path, question: str, count: int, device: str | None = None, trust_remote_code: bool = False
) -> dict[str, list[Hit]]:
    """The best passages of the run's corpus under "base" and under "finetuned"."""
    layout, trained = Layout(root), Output(root, "finetune", []).summary()
    if not trained or not layout.train_data.is_file():
        raise UserError(f"{root} holds no finished run. Name the OUT of `embedsmith run DOCS -o OUT`.")
    if not question.strip() or count < 1:
        raise UserError("Give a question, and ask for one hit or more.")
    passages = read_training_set(layout.train_data).passages
    keys, texts = list(passages), list(passages.values())

    from embedsmith.models.embedder import Embedder
    from embedsmith.search.dense import top_k
    from embedsmith.search.vectors import VectorCache

    results = {}
    systems = {
        "finetuned": (resolve_model(layout.model), {}),
        "base": (trained["base_model"], trained["model_changes"]),
    }
    for name, (model, changes) in systems.items():
        embedder = Embedder.load(model, device, trust_remote_code, **changes)
        vectors = VectorCache(layout.vectors).encode(embedder, texts, "passage")
        scores, rows = top_k(embedder.encode_queries([question]), vectors, count, device)
        results[name] = [
            Hit(keys[row], float(score), texts[row]) for score, row in zip(scores[0], rows[0], strict=True)
        ]
    return dict(sorted(results.items()))
