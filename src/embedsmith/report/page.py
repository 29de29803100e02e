"""report.html: one offline file, with no script in it."""

import platform
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader

from embedsmith.progress import duration
from embedsmith.report import charts
from embedsmith.report.advice import advice
from embedsmith.report.examples import Example, excerpt
from embedsmith.report.history import History, command
from embedsmith.version import __version__

Results = Mapping[str, Any]

WRITERS = {"user": "from your data", "llm": "written by a language model", "cutout": "cut from the documents"}

_NAMES = {
    "retriever": "Retriever alone",
    "base": "Base",
    "finetuned": "Tuned",
    "hybrid": "Hybrid",
    "nim": "Endpoint",
    "vllm": "Endpoint",
    "openai": "Endpoint",
    "bm25": "BM25",
}


class Headline(NamedTuple):
    tone: str  # good, bad, kept or plain
    text: str


def render(
    results: Results, examples: Sequence[Example], history: History, settings: Mapping[str, Any]
) -> str:
    """`results` is what eval_results.json holds, and `settings` what eval was given."""
    metadata = results["_metadata"]
    same = metadata["finetuned_is_base"]
    systems = {name: label for name, label in _NAMES.items() if name in results}
    if same:
        del systems["finetuned"]
    environment = Environment(
        loader=PackageLoader("embedsmith.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "count": "{:,}".format,
        "score": "{:.3f}".format,
        "signed": lambda value: f"{value:+.3f}".replace("-", "−"),
        "metric": lambda name: (
            name.replace("NDCG", "nDCG").replace("P@", "Precision@") if name[:3] != "MAP" else name
        ),
        "words": lambda name: WRITERS.get(name) or str(name).replace("_", " "),
        "excerpt": excerpt,
        "duration": duration,
    }
    stages = {**history.settings, "eval": settings}
    return environment.get_template("report.html.jinja").render(
        results=results,
        meta=metadata,
        history=history,
        trained=history.finetune,
        systems=systems,
        headline=_headline(results, history),
        advice=advice(results, history),
        helped=[example for example in examples if example.after > example.before],
        hurt=[example for example in examples if example.after < example.before],
        recall=charts.recall_chart(results["_recall"], list(systems)),
        losses=charts.loss_charts(history.training, history.validation),
        round_axis=charts.round_axis,
        commands=[command(metadata["kind"], stage, each) for stage, each in stages.items()],
        facts=[(name, value) for name, value in _facts(metadata, history) if value is not None],
    )


def _headline(results: Results, history: History) -> Headline:
    metadata = results["_metadata"]
    metric = metadata["headline"]
    if history.finetune.get("selected") == "base":
        return Headline("kept", "Tuning did not win, so the base model was kept.")
    after, before = metadata["compared"] or ("", "")
    if after in ("", "hybrid"):
        name = next(name for name in (before, *_NAMES) if name in results)
        subject = {"base": "The base model", "finetuned": "The tuned model"}.get(name, _NAMES[name])
        return Headline("plain", f"{subject} scores {results[name]['NDCG'][metric]:.3f} n{metric[1:]}.")
    change, old = results["_comparisons"][f"{after}_vs_{before}"][metric], results[before]["NDCG"][metric]
    subject = "The tuned model searches" if metadata["kind"] == "embedder" else "The tuned reranker ranks"
    subject, other = (
        (subject, "its base") if before == "base" else ("The reranker ranks", "the retriever alone")
    )
    share = f"{abs(change['delta']) / old:.1%} " if old else ""
    if change["low"] > 0:
        return Headline("good", f"{subject} {share}better than {other}.")
    if change["high"] < 0:
        return Headline("bad", f"{subject} {share}worse than {other}.")
    return Headline("plain", f"{subject} neither clearly better nor clearly worse than {other}.")


def _facts(metadata: Mapping[str, Any], history: History) -> Iterator[tuple[str, Any]]:
    digests, origin = metadata["digests"], history.origin
    yield "Base model", metadata["base_model"]
    yield "Base model digest", digests.get("base")
    yield "Tuned model", metadata["finetuned_model_path"]
    yield "Tuned model digest", digests.get("finetuned")
    yield "Retriever", metadata.get("retrieval_model")
    yield "Retriever digest", digests.get("retriever")
    yield "Endpoint", metadata.get("nim_url") and f"{metadata['nim_model']} at {metadata['nim_url']}"
    yield "Training data digest", origin.get("data_digest")
    yield "Test set", f"{metadata['eval_data_path']} ({metadata['eval_split']})"
    yield "Test set digest", digests["test_set"]
    yield "Training seed", origin.get("settings", {}).get("seed")
    packages = ("torch", "transformers", "tokenizers")
    now = {"embedsmith": __version__, **{name: version(name) for name in packages}}
    then = {name: origin.get(name, each) for name, each in now.items()}
    yield "Trained with", None if then == now else _listed(then)
    yield "Versions", _listed(now | {"Python": platform.python_version()})


def _listed(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {each}" for name, each in versions.items())
