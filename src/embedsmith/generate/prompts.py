"""The requests of each step, from our Jinja templates or the user's. Documents are only values in them."""

import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from embedsmith.documents.language import name_of
from embedsmith.errors import UserError, did_you_mean
from embedsmith.formats import tables
from embedsmith.generate.bundles import Pair, Segment
from embedsmith.generate.config import SdgConfig
from embedsmith.generate.llm import Request
from embedsmith.generate.plan import Slot, Window, shown_text
from embedsmith.generate.record import CONCEPT_TYPES

TEMPLATES = Path(__file__).parent / "templates"
CRITERIA = ("relevance", "accuracy", "context_support", "clarity")

_EXAMPLES_SHOWN = 5
_SIMPLE_REPLY_TOKENS = 64
_QUERY_COLUMNS = ("query", "question", "text")


class Prompts:
    def __init__(self, config: SdgConfig) -> None:
        self.config = config
        self.sources = _templates(config.prompts_dir)
        self.examples = _examples(config.example_queries)
        self._jinja = SandboxedEnvironment(
            loader=jinja2.DictLoader(self.sources),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            auto_reload=False,
        )
        for name in self.sources:
            try:
                self._jinja.get_template(name)
            except jinja2.TemplateSyntaxError as error:
                raise UserError(
                    f"{config.prompts_dir}/{name}, line {error.lineno}: {error.message}"
                ) from None

    def extract(self, window: Window, attempt: int = 0) -> Request:
        values = self._shown(window, window.segments) | {
            "concepts_per_type": self.config.max_artifacts_per_type
        }
        schema = _object(concepts=self._concepts_schema(importance=_text(160)))
        return self._request("extract", values, window, attempt, schema)

    def generate(
        self, window: Window, slots: Sequence[Slot], list_concepts: bool, attempt: int = 0
    ) -> Request:
        config, ids = self.config, [segment.id for segment in window.segments]
        per_type = config.max_artifacts_per_type if list_concepts else 0
        values = self._shown(window, window.segments) | {
            "slots": slots,
            "multi_hop": any(slot.query_type == "multi_hop" for slot in slots),
            "min_hops": config.min_hops,
            "max_hops": min(config.max_hops, len(ids)),
            "min_complexity": config.min_complexity,
            "concepts_per_type": per_type,
            "concepts": [item["text"] for items in window.concepts.values() for item in items],
            "examples": random.Random(window.seed + ids[0]).sample(
                self.examples, min(_EXAMPLES_SHOWN, len(self.examples))
            ),
        }
        hop = _object(segments=_list(_one_of(ids), 1, 2), summary=_text(160))
        question = _object(
            n=_one_of([slot.number for slot in slots]),
            question=_text(300),
            answer=_text(400),
            hops=_list(hop, 1, config.max_hops),
            complexity=_one_of(range(1, 6)),
        )
        concepts = {"concepts": self._concepts_schema()} if per_type else {}
        schema = _object(**concepts, questions=_list(question, 0, len(slots)))
        return self._request("generate", values, window, attempt, schema)

    def judge(self, window: Window, pairs: dict[int, Pair], attempt: int = 0) -> Request:
        cited = {number for pair in pairs.values() for number in pair.segment_ids}
        values = self._shown(window, [segment for segment in window.segments if segment.id in cited])
        values["questions"] = [
            {"number": number, "text": pair.question, "answer": pair.answer, "segment_ids": pair.segment_ids}
            for number, pair in pairs.items()
        ]
        entry = _object(n=_one_of(pairs), note=_text(160), **dict.fromkeys(CRITERIA, _one_of(range(1, 11))))
        schema = _object(scores=_list(entry, len(pairs), len(pairs)))
        return self._request("judge", values, window, attempt, schema)

    def simple_generate(self, window: Window, slot: Slot, attempt: int = 0) -> Request:
        segment = window.bundle.segments[slot.segment_id - 1]
        values = self._shown(window, [segment]) | {"text": shown_text(segment, self.config)}
        return self._request("simple_generate", values, window, attempt, None, slot.number)

    def simple_judge(self, window: Window, pair: Pair, attempt: int = 0) -> Request:
        segments = [window.bundle.segments[number - 1] for number in pair.segment_ids]
        text = "\n\n".join(shown_text(segment, self.config) for segment in segments)
        values = self._shown(window, segments) | {"text": text, "question": pair.question}
        return self._request("simple_judge", values, window, attempt, None)

    def _shown(self, window: Window, segments: Sequence[Segment]) -> dict[str, Any]:
        names = list(dict.fromkeys(segment.document.name for segment in segments))
        return {
            "segments": [
                {
                    "id": segment.id,
                    "document": names.index(segment.document.name) + 1,
                    "text": re.sub(r"<(?=/?segment\b)", "< ", shown_text(segment, self.config)),
                }
                for segment in segments
            ],
            "several_documents": len(names) > 1,
            "language": name_of(window.language) if window.language else "the language of the segments",
            "language_known": window.language is not None,
            "concept_types": CONCEPT_TYPES,
        }

    def _concepts_schema(self, **more: Any) -> dict[str, Any]:
        concept = _object(
            type={"type": "string", "enum": CONCEPT_TYPES}, text=_text(80), description=_text(160), **more
        )
        return _list(concept, 0, len(CONCEPT_TYPES) * self.config.max_artifacts_per_type)

    def _request(
        self, step: str, values: dict[str, Any], window: Window, attempt: int, schema: Any, variant: int = 0
    ) -> Request:
        config = self.config
        try:
            prompt = self._jinja.get_template(f"{step}.jinja").render(values)
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
            raise UserError(
                f"{config.prompts_dir}/{step}.jinja: {error}. Its variables are {', '.join(sorted(values))}."
            ) from None
        # A second try has more room, for a model that thinks before it answers, and is never greedy.
        room = config.llm_context_tokens // 2 if schema else _SIMPLE_REPLY_TOKENS * (8 if attempt else 1)
        temperature = 0.0 if "judge" in step else config.llm_temperature
        return Request(
            prompt,
            room * (attempt + 1 if schema else 1),
            max(temperature, 0.3) if attempt else temperature,
            window.seed + 8 * variant,
            schema,
            attempt,
        )


def _object(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def _text(longest: int) -> dict[str, Any]:
    """Under a grammar, a weak model left to itself may never close a string."""
    return {"type": "string", "maxLength": longest}


def _list(item: Any, fewest: int, most: int) -> dict[str, Any]:
    return {"type": "array", "items": item, "minItems": fewest, "maxItems": most}


def _one_of(numbers: Any) -> dict[str, Any]:
    return {"type": "integer", "enum": list(numbers)}


def _templates(folder: Path | None) -> dict[str, str]:
    sources = {path.name: _read(path) for path in sorted(TEMPLATES.glob("*.jinja"))}
    files = sorted(folder.glob("[!.]*[!~]")) if folder else []
    own = [path for path in files if path.name.lower().endswith((".jinja", ".jinja.txt"))]
    if folder and not own:
        raise UserError(f"{folder} holds no template. Copy those that you want to change from {TEMPLATES}.")
    for path in own:
        if path.name not in sources:
            raise UserError(f"{path} replaces no template.{did_you_mean(path.name, sources)}")
        sources[path.name] = _read(path)
    return sources


def _examples(source: list[str] | Path | None) -> list[str]:
    if not isinstance(source, Path):
        lines = source or []
    elif source.suffix.lower() in tables.SUFFIXES:
        lines = [row.text(*_QUERY_COLUMNS) for row in tables.read_rows(source, _QUERY_COLUMNS)]
    else:
        lines = _read(source).splitlines()
    examples = list(dict.fromkeys(" ".join(line.split())[:300] for line in lines if line.strip()))
    if isinstance(source, Path) and not examples:
        raise UserError(
            f"{source} holds no example query. Write one a line, or give a table a 'query' column."
        )
    return examples


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it again with the UTF-8 encoding.") from None
