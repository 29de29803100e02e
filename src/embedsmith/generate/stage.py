"""The sdg stage: documents in; chunks and questions out, in the record format of NVIDIA's recipe."""

import logging
import random
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from embedsmith.artifacts import Summary, digest, write_json
from embedsmith.documents.document import Document, Skipped
from embedsmith.documents.folder import Listing, list_corpus
from embedsmith.errors import UserError
from embedsmith.formats.tables import write_jsonl
from embedsmith.generate.bundles import Bundle, Hop, Pair, make_bundles
from embedsmith.generate.config import RESULT_FILE, SKIPPED_FILE, SdgConfig
from embedsmith.models.source import model_digest

if TYPE_CHECKING:
    from embedsmith.generate.questions import Questions

__all__ = ["SdgConfig", "sdg"]

log = logging.getLogger(__name__)

PREVIEW_QUESTIONS = 8

# These decide how the work is done or where it goes, not what comes out.
_NOT_IN_FINGERPRINT = (
    "corpus_dir",
    "output_dir",
    "artifact_path",
    "base_model",
    "device",
    "resume",
    "buffer_size",
    "log_level",
    "max_parallel_requests_for_gen",
    "request_timeout",
    "max_llm_tokens",
)


def sdg(config: SdgConfig) -> Summary:
    """Write `<dataset_name>.jsonl` and return the funnel from files to questions."""
    if not config.corpus_dir:
        raise UserError("Name the documents with corpus_dir=FOLDER.")
    with _log_level(config.log_level):
        outputs = [config.folder] if config.output_dir else [config.folder, config.artifact_root]
        listing = list_corpus(config.corpus_dir, config.extensions, config.num_files, outputs)
        if not listing.sources:
            raise _too_few(listing, [], listing.skipped)
        llm = None
        if config.uses_llm:
            from embedsmith.generate.questions import Questions

            llm = Questions(config)
        inputs = _inputs(config, listing) | {"llm": llm and llm.identity()}
        if config.dry_run or config.preview:
            return _look_ahead(config, listing, llm)
        if (config.output.summary() or {}).get("failed_calls"):
            inputs["retry"] = uuid.uuid4().hex  # not finished: build again, from the journal
        return config.output.produce(inputs, lambda folder: _build(config, listing, llm, folder))


def _inputs(config: SdgConfig, listing: Listing) -> dict[str, Any]:
    manifest = config.multi_doc_manifest
    return {
        "settings": config.identity(*_NOT_IN_FINGERPRINT),
        "files": listing.identity(),
        "model": model_digest(config.base_model),
        "bundles": digest(manifest) if manifest and manifest.is_file() else None,
    }


def _build(config: SdgConfig, listing: Listing, llm: "Questions | None", folder: Path) -> Summary:
    from embedsmith.generate.record import as_record

    bundles, skipped, summary = _read(config, listing)
    summary |= llm.write(bundles) if llm else _cut_out(bundles, config.num_cutouts, config.seed)
    records = f"{config.name}.jsonl"
    write_jsonl(folder / records, (as_record(bundle, config.num_sections) for bundle in bundles))
    write_json(
        folder / RESULT_FILE, {"schema_version": 1, "dataset_name": config.name, "output_path": records}
    )
    write_json(folder / SKIPPED_FILE, {"version": 1, "skipped": [entry._asdict() for entry in skipped]})
    return summary


def _look_ahead(config: SdgConfig, listing: Listing, llm: "Questions | None") -> Summary:
    bundles, _, summary = _read(config, listing)
    if llm and config.dry_run:
        return summary | {"origin": "llm", "estimate": llm.estimate(bundles)}
    summary |= llm.write(bundles) if llm else _cut_out(bundles, config.num_cutouts, config.seed)
    if config.dry_run:
        estimate = {"questions": summary["questions"], "calls": 0, "prompt_tokens": 0, "completion_tokens": 0}
        return summary | {"estimate": estimate}
    pairs = [
        (bundle, pair) for bundle in bundles for pair in bundle.pairs if pair.passes(config.quality_threshold)
    ]
    shown = random.Random(config.seed).sample(pairs, min(PREVIEW_QUESTIONS, len(pairs)))
    return summary | {"preview": [_shown(bundle, pair) for bundle, pair in shown]}


def _shown(bundle: Bundle, pair: Pair) -> dict[str, str]:
    cited = [bundle.segments[number - 1] for number in pair.segment_ids]
    return {
        "question": pair.question,
        "passage": "\n\n".join(segment.chunk.text for segment in cited),
        "source": ", ".join(dict.fromkeys(segment.document.name for segment in cited)),
    }


def _read(config: SdgConfig, listing: Listing) -> tuple[list[Bundle], list[Skipped], Summary]:
    from embedsmith.documents.chunking import MIN_TOKENS, Chunker
    from embedsmith.documents.corpus import chunk_documents, describe_skipped
    from embedsmith.documents.language import require_english
    from embedsmith.documents.reading import read_documents
    from embedsmith.models.tokenizing import TextTokenizer

    documents, skipped = read_documents(listing, config.min_text_length, config.text_column)
    fewest = 1 if config.preview else 2
    if len(documents) < fewest:
        raise _too_few(listing, documents, skipped)
    if skipped:
        level = logging.INFO if documents[0].passage_id is not None else logging.WARNING
        log.log(level, "Skipped %d (see %s): %s", len(skipped), SKIPPED_FILE, describe_skipped(skipped))
    tokenizer = TextTokenizer.load(
        config.base_model, trust_remote_code=config.trust_remote_code, **config.spec_changes
    )
    room = min(config.chunk_tokens, tokenizer.spec.passage_max_length) - tokenizer.overhead("passage")
    if room < MIN_TOKENS:
        raise UserError(
            f"A chunk would have {max(room, 0)} tokens beside its prefix, and needs {MIN_TOKENS}. "
            "Raise chunk_tokens and passage_max_length, or shorten passage_prefix."
        )
    removed = chunk_documents(documents, Chunker(tokenizer.backend, room, config.sentences_per_chunk))
    if len(distinct := [document for document in documents if document.chunks]) < fewest:
        raise _too_few(
            listing, distinct, [Skipped(doc.name, "a copy") for doc in documents if not doc.chunks]
        )
    if "base_model" not in config.model_fields_set:
        require_english([chunk.body for document in distinct for chunk in document.chunks])
    chunks = sum(len(document.chunks) for document in documents)
    log.info("%d documents gave %d chunks", len(documents), chunks)
    summary = {
        "files": len(listing.sources) + len(listing.skipped),
        "skipped": len(skipped),
        "documents": len(documents),
        "chunks": chunks,
        **asdict(removed),
    }
    return make_bundles(documents, config), skipped, summary


def _too_few(listing: Listing, documents: list[Document], skipped: list[Skipped]) -> UserError:
    from embedsmith.documents.corpus import describe_skipped

    left_out = f" Skipped: {describe_skipped(skipped)}" if skipped else ""
    if documents:
        return UserError(
            f"{listing.root} holds only one document, {documents[0].name}. Training and test questions must "
            f"come from different documents: add more, or split this one into a file a chapter.{left_out}"
        )
    if skipped:
        return UserError(f"No document could be read in {listing.root}.{left_out}")
    return UserError(f"{listing.root} is empty. Put the documents in it, or name another folder.")


def _cut_out(bundles: list[Bundle], total: int, seed: int) -> Summary:
    from embedsmith.generate.cutouts import cut_queries

    places = [(bundle, segment) for bundle in bundles for segment in bundle.segments]
    queries = cut_queries([(segment.chunk.title, segment.chunk.body) for _, segment in places], total, seed)
    for index, query, style in queries:
        bundle, segment = places[index]
        bundle.pairs.append(Pair(query, [Hop([segment.id])], "cutout", style))
    tokens = {"prompt": 0, "completion": 0}
    return {"origin": "cutout", "questions": len(queries), "rejects": {}, "tokens": tokens}


@contextmanager
def _log_level(level: str | None) -> Iterator[None]:
    logger = logging.getLogger("embedsmith")
    before = logger.level
    logger.setLevel(level or before)
    try:
        yield
    finally:
        logger.setLevel(before)
