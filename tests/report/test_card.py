import re
import shutil

import numpy as np
import pytest
from huggingface_hub import ModelCard

from embedsmith import Embedder, Reranker
from embedsmith.models import source
from embedsmith.report.card import model_card

DEV = {"base": 0.4, "finetuned": 0.5, "delta": 0.1, "low": 0.05, "high": 0.15}
SUMMARY = {"selected": "finetuned", "steps": 1200, "seconds": 61.0, "tokens": 5000, "dev": DEV}


def test_a_hub_base_is_named_with_its_licence(tmp_path, tiny_embedder, monkeypatch):
    base = shutil.copytree(tiny_embedder, tmp_path / "base")
    (base / "README.md").write_text("---\nlicense: mit\ntags: [theirs]\n---\n# Theirs\n")
    monkeypatch.setattr(source, "_download", lambda name: base)
    summary = SUMMARY | {"base_model": "org/small@v2", "matryoshka_dims": [32, 16], "phases": ["3 queries"]}
    card = ModelCard(model_card(summary, Embedder.load(base).spec, 40, ["cutout"] * 3, {"seed": 7}))
    assert (card.data.base_model, card.data.license) == ("org/small", "mit")
    assert card.data.pipeline_tag == "sentence-similarity"
    for part in (
        "| tuned (this one) | 0.500 |",
        "documents | 3 |",
        "| `seed` | 7 |",
        "32, 16",
        "1. Trained on 3 queries.\n\n|",
        "by a person",
    ):
        assert part in card.text


def test_a_kept_local_base_shows_no_path(tiny_embedder):
    candidates = [{"name": str(tiny_embedder), "ndcg": 0.4, "chosen": True}]
    summary = SUMMARY | {"base_model": str(tiny_embedder), "selected": "base", "candidates": candidates}
    summary |= {"verdict": f"{tiny_embedder} is kept", "checkpoint_dir": str(tiny_embedder)}
    text = model_card(
        summary, Embedder.load(tiny_embedder).spec, 4, ["user"], {"tokenizer": str(tiny_embedder)}
    )
    assert str(tiny_embedder.parent) not in text and "base model was kept" in text
    assert ModelCard(text).data.base_model is None


@pytest.mark.parametrize(("kind", "pooling"), [(Embedder, None), (Embedder, "colbert"), (Reranker, None)])
def test_the_cards_code_runs_and_agrees(tmp_path, tiny_embedder, tiny_reranker, kind, pooling):
    base = tiny_embedder if kind is Embedder else tiny_reranker
    (model := kind.load(base, pooling=pooling)).save(tmp_path)
    text = model_card(SUMMARY | {"base_model": str(base)}, model.spec, 4, ["user"])
    ours, theirs = re.findall(r"```python\n(.*?)```", text.replace("MODEL_FOLDER", str(tmp_path)), re.DOTALL)
    exec(ours, names := {})
    expected = names["scores"] if kind is Embedder else [hit.score for hit in sorted(names["hits"])]
    exec(theirs, names)
    np.testing.assert_allclose(names["scores"], expected, atol=1e-4)
