"""The model card. Cards get published, so it holds no text of the data and no path."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader

from embedsmith.artifacts import Summary
from embedsmith.models.source import resolve_model
from embedsmith.models.spec import ModelSpec
from embedsmith.progress import duration
from embedsmith.report.page import WRITERS
from embedsmith.version import __version__

CARD = "README.md"

_SETTINGS = ("num_epochs", "learning_rate", "temperature", "global_batch_size", "lora_dim", "seed")


def model_card(
    summary: Summary,
    spec: ModelSpec,
    passages: int,
    origins: Iterable[str],
    settings: Mapping[str, Any] | None = None,
) -> str:
    """README.md for the model that the finetune `summary` describes.

    `origins` has the origin of each training question, and `settings` the training settings by name.
    """
    base, tuned = str(summary["base_model"]), summary["selected"] != "base"
    folder, local = resolve_model(base), _is_local(base)
    licence = {key: value for key, value in _front_matter(folder / CARD).items() if key.startswith("license")}
    reranker = spec.kind == "reranker"
    front = {
        "library_name": "sentence-transformers",
        "pipeline_tag": "text-ranking" if reranker else "sentence-similarity",
        "tags": [
            "sentence-transformers",
            "cross-encoder" if reranker else "feature-extraction",
            "embedsmith",
        ],
        **({} if local else {"base_model": base.partition("@")[0]}),
        **({"base_model_relation": "finetune"} if tuned and not local else {}),
        **licence,
    }
    environment = Environment(loader=PackageLoader("embedsmith.report"), trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"count": "{:,}".format, "score": "{:.3f}".format, "public": _public}
    questions = Counter(origins)
    return environment.get_template("card.md.jinja").render(
        front=yaml.safe_dump(front, sort_keys=False, allow_unicode=True),
        summary=summary,
        spec=spec,
        tuned=tuned,
        reranker=reranker,
        page=None if local else f"https://huggingface.co/{front['base_model']}",
        licence=licence.get("license_name") or licence.get("license"),
        notices=sorted(path.name for path in (*folder.glob("LICENSE*"), *folder.glob("NOTICE*"))),
        passages=passages,
        questions=questions,
        writers=WRITERS | {"user": "from labelled data"},
        time=duration(summary.get("seconds", 0)),
        settings={name: settings[name] for name in _SETTINGS if settings and settings.get(name) is not None},
        version=__version__,
    )


def _is_local(name: str) -> bool:
    return name.startswith((".", "/", "~")) or Path(name).exists()


def _public(name: str) -> str:
    """A Hub model's name, or only the last part of a folder's."""
    return Path(name).expanduser().resolve().name if _is_local(name) else name


def _front_matter(card: Path) -> dict[str, Any]:
    text = card.read_text("utf-8-sig", errors="replace") if card.is_file() else ""
    try:
        values = yaml.safe_load(text[4:].partition("\n---")[0]) if text.startswith("---\n") else {}
    except yaml.YAMLError:
        return {}
    return {str(key): value for key, value in values.items()} if isinstance(values, dict) else {}
