import shlex

import numpy as np
import pytest
from hypothesis import given as for_any
from hypothesis import settings, strategies
from scipy import stats
from selectolax.lexbor import LexborHTMLParser

import tiny
from embedsmith import embed, rerank
from embedsmith.generate.config import SdgConfig
from embedsmith.overrides import parse_overrides
from embedsmith.report import history
from embedsmith.report.charts import round_axis


def page_of(root):
    return LexborHTMLParser((root / "report.html").read_text(encoding="utf-8"))


def text(page, selector):
    return " ".join(page.css_first(selector).text().split())


def test_users_text_stays_text(evaluated, markup):
    page = page_of(evaluated[0])
    assert page.css("script, img, i, u, a, link, [onerror], [src]") == []
    for section in ("curves", "groups", "examples", "choice", "data", "repeat"):
        assert markup[:50] in text(page, f"#{section}")
    assert markup in text(page, ".passage") and "<u>" in text(page, ".passage code")


def test_the_page_shows_the_results(evaluated):
    root, results = evaluated
    page = page_of(root)
    assert "a language model wrote" in text(page, ".writers.weak")
    assert "Test on queries that people wrote" in text(page, "#next")
    shown = [node.text() for node in page.css("#systems .value")]
    assert shown == [
        f"{results[name]['NDCG']['NDCG@10']:.3f}" for name in ("base", "finetuned", "hybrid", "bm25")
    ]
    assert "weight 0.3" in text(page, "#systems")
    captions = [node.text() for node in page.css("figcaption")]
    assert captions[1:] == ["Training loss, phase 1", "Training loss, phase 2"]
    assert [len(figure.css("circle.validation")) for figure in page.css("figure")] == [0, 0, 1]
    assert [node.text() for node in page.css(".sizes tbody th")] == ["32dimensions", "24dimensions"] * 2
    assert "stays valid" in text(page, "#choice") and len(page.css("#choice .tag")) == 2
    assert results["_metadata"]["digests"]["test_set"] in text(page, "#repeat")


def test_intervals_groups_and_examples_follow_from_each_querys_score(evaluated):
    root, results = evaluated
    base, tuned = (np.array(results["_per_query"][name]) for name in ("base", "finetuned"))
    expected = stats.ttest_1samp(tuned, 0).confidence_interval()
    assert results["_intervals"]["finetuned"]["NDCG@10"] == pytest.approx(list(expected), abs=1e-4)
    for hops, group in enumerate(results["_groups"]["hop_count"]):
        low, high = stats.ttest_rel(tuned[hops::3], base[hops::3]).confidence_interval()
        assert (group["value"], group["queries"]) == (str(hops), len(base[hops::3]))
        assert (group["change"]["low"], group["change"]["high"]) == pytest.approx((low, high), abs=1e-4)
    curves = results["_recall"]
    assert curves["base"][curves["k"].index(5)] == results["base"]["Recall"]["Recall@5"]
    for tone, row in {"good": (tuned - base).argmax(), "bad": (tuned - base).argmin()}.items():
        assert text(page_of(root), f".example .change.{tone}") == f"{base[row]:.2f} → {tuned[row]:.2f}"


def test_a_kept_base_comes_first_with_its_reason(make_run):
    root, results = make_run(selected="base", verdict="The labels look shuffled.")
    page = page_of(root)
    assert "base model was kept" in text(page, "h1")
    assert text(page, "header .reason") == "The labels look shuffled."
    assert "Tuned" not in text(page, "#systems")
    assert "tuned model" not in " ".join(results["_metadata"]["verdict"])


@pytest.mark.parametrize("count", [1, 12])
def test_a_lone_eval_and_a_reranker_have_reports(tmp_path, tiny_embedder, tiny_reranker, count):
    rows = tiny.labelled_rows(12)[:count]
    common = {"eval_data_path": tiny.write_beir(tmp_path / "beir", rows), "artifact_root": tmp_path}
    embed.eval(base_model=tiny_embedder, report_examples=0, **common)
    page = page_of(tmp_path)
    assert text(page, "h1").startswith("The base model scores")
    assert "Tune the model" in text(page, "#next") and not page.css("#choice, #examples")
    rerank.eval(base_model=tiny_reranker, retrieval_model=tiny_embedder, top_k=count, **common)
    page = page_of(tmp_path)
    assert text(page, "h1").endswith("than the retriever alone.")
    assert "embedsmith rerank eval -o OUT" in text(page, "pre") and f"top_k={count}" in text(page, "pre")
    assert not page.css("#compact")


def test_recorded_commands_give_the_same_settings_and_no_key(tmp_path):
    values = {"corpus_dir": "my docs/$HOME's", "passage_prefix": "null", "seed": 3, "multi_doc": True}
    values["query_counts"] = {"multi_hop": 1, "structural": 2, "contextual": 4}
    config = SdgConfig.of(values | {"nvidia_api_key": "s3cret", "llm_extra_body": {"key": "s3cret"}})
    history.record_settings("sdg", config.model_copy(update={"artifact_root": tmp_path}))
    assert not any(b"s3cret" in path.read_bytes() for path in tmp_path.rglob("*.json"))
    stored = history.read_history(tmp_path, {"selected": "base"}).settings["sdg"]
    words = shlex.split(" ".join(history.command("embedder", "sdg", stored)))
    assert words[:5] == ["embedsmith", "embed", "sdg", "-o", "OUT"]
    assert parse_overrides(words[5:]) == values | {"llm_extra_body": "OMITTED"}


@settings(derandomize=True, deadline=None, database=None)
@for_any(strategies.integers(-(10**6), 10**6), strategies.integers(0, 10**6), strategies.integers(-6, 2))
def test_an_axis_covers_its_range_with_a_few_ticks(start, length, power):
    low, high = start * 10.0**power, (start + length) * 10.0**power
    axis = round_axis(low, high)
    assert axis.low <= low + 1e-7 and high <= axis.high + 1e-7
    assert 2 <= len(axis.ticks) <= 7
