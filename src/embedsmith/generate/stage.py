"""The sdg stage: documents in; chunks and questions out, in the record format of NVIDIA's recipe."""

import logging
import random
import uuid
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from embedsmith.artifacts import Summary
from embedsmith.documents.document import Document, Skipped
from embedsmith.documents.folder import Listing, list_corpus
from embedsmith.errors import UserError
from embedsmith.formats.spool import Shelf
from embedsmith.formats.tables import write_jsonl
from embedsmith.generate.bundles import Bundle, Hop, Pair, make_bundles
from embedsmith.generate.config import RESULT_FILE, SKIPPED_FILE, SdgConfig
from embedsmith.hashing import digest
from embedsmith.lazy import Lazy
from embedsmith.models.source import model_digest
from embedsmith.storage import write_json

if TYPE_CHECKING:
    from embedsmith.generate.questions import Questions

__all__ = ["SdgConfig", "sdg"]

log = logging.getLogger(__name__)

PREVIEW_QUESTIONS = 8
_CHUNKS_IN_A_LONE_DOCUMENT = 15  # prep cuts it into three sections at least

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


@dataclass
class _Corpus:
    bundles: Sequence[Bundle]
    chunks: Sequence[tuple[str, str]]  # the title and body of each bundle's segments in turn
    starts: list[int]  # where each bundle's begin
    skipped: list[Skipped]
    summary: Summary


def sdg(config: SdgConfig) -> Summary:
    """Write `<dataset_name>.jsonl` and return the funnel from files to questions."""
    if not config.corpus_dir:
        raise UserError("Name the documents with corpus_dir=FOLDER.")
    with _log_level(config.log_level):
        outputs = [config.folder] if config.output_dir else [config.folder, config.artifact_root]
        listing = list_corpus(config.corpus_dir, config.extensions, config.num_files, outputs)
        if not listing.sources:
            raise _too_few(listing, None, listing.skipped)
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

    corpus = _read(config, listing)
    bundles, summary = _with_questions(corpus, config, llm)
    records = f"{config.name}.jsonl"
    write_jsonl(folder / records, (as_record(bundle, config.num_sections) for bundle in bundles))
    write_json(
        folder / RESULT_FILE, {"schema_version": 1, "dataset_name": config.name, "output_path": records}
    )
    write_json(
        folder / SKIPPED_FILE, {"version": 1, "skipped": [entry._asdict() for entry in corpus.skipped]}
    )
    return summary


def _look_ahead(config: SdgConfig, listing: Listing, llm: "Questions | None") -> Summary:
    corpus = _read(config, listing)
    if llm and config.dry_run:
        return corpus.summary | {"origin": "llm", "estimate": llm.estimate(list(corpus.bundles))}
    bundles, summary = _with_questions(corpus, config, llm)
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


def _read(config: SdgConfig, listing: Listing) -> _Corpus:
    from embedsmith.documents.chunking import MIN_TOKENS, Chunker
    from embedsmith.documents.corpus import Removed, chunk_documents, describe_skipped
    from embedsmith.documents.language import require_english
    from embedsmith.documents.reading import read_documents
    from embedsmith.models.tokenizing import TextTokenizer

    documents, skipped = read_documents(listing, config.min_text_length, config.text_column)
    if not documents:
        raise _too_few(listing, None, skipped)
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
    removed = Removed()
    if any(source.kind != "passages" for source in listing.sources):
        removed = chunk_documents(documents, Chunker(tokenizer.backend, room, config.sentences_per_chunk))
    distinct = list(islice((each for each in documents if each.chunks), 2))
    short = len(distinct) == 1 and len(distinct[0].chunks) < _CHUNKS_IN_A_LONE_DOCUMENT
    if not distinct or (short and not config.preview):
        copies = [Skipped(document.name, "a copy") for document in documents if not document.chunks]
        raise _too_few(listing, distinct[0] if distinct else None, skipped + copies)
    bundles, chunks, starts = make_bundles(documents, config), Shelf[tuple[str, str]](), []
    for bundle in bundles:
        starts.append(len(chunks))
        for segment in bundle.segments:
            chunks.append((segment.chunk.title, segment.chunk.body))
    if "base_model" not in config.model_fields_set:
        require_english(Lazy(lambda chunk: chunk[1], chunks))
    log.info("%d document%s gave %d chunks", len(documents), "s" * (len(documents) != 1), len(chunks))
    summary = {
        "files": len(listing.sources) + len(listing.skipped),
        "skipped": len(skipped),
        "documents": len(documents),
        "chunks": len(chunks),
        **asdict(removed),
    }
    return _Corpus(bundles, chunks, starts, skipped, summary)


def _too_few(listing: Listing, only: Document | None, skipped: list[Skipped]) -> UserError:
    from embedsmith.documents.corpus import describe_skipped

    left_out = f" Skipped: {describe_skipped(skipped)}" if skipped else ""
    if only:
        return UserError(
            f"{listing.root} holds only one document, {only.name}, and it is too short to give both "
            f"training and test questions. Add more documents.{left_out}"
        )
    if skipped:
        return UserError(f"No document could be read in {listing.root}.{left_out}")
    return UserError(f"{listing.root} is empty. Put the documents in it, or name another folder.")


def _with_questions(
    corpus: _Corpus, config: SdgConfig, llm: "Questions | None"
) -> tuple[Sequence[Bundle], Summary]:
    """An LLM's work keeps the corpus in memory. Cut-outs leave it on disk."""
    from embedsmith.generate.cutouts import cut_queries

    if llm:
        bundles = list(corpus.bundles)
        return bundles, corpus.summary | llm.write(bundles)
    queries = cut_queries(corpus.chunks, config.num_cutouts, config.seed)
    pairs = defaultdict(list)
    for index, query, style in queries:
        number = bisect_right(corpus.starts, index) - 1
        pairs[number].append(Pair(query, [Hop([index - corpus.starts[number] + 1])], "cutout", style))

    def asked(number: int) -> Bundle:
        bundle = corpus.bundles[number]
        bundle.pairs = pairs.get(number, [])
        return bundle

    tokens = {"prompt": 0, "completion": 0}
    counts = {"origin": "cutout", "questions": len(queries), "rejects": {}, "tokens": tokens}
    return Lazy(asked, range(len(corpus.bundles))), corpus.summary | counts


@contextmanager
def _log_level(level: str | None) -> Iterator[None]:
    logger = logging.getLogger("embedsmith")
    before = logger.level
    logger.setLevel(level or before)
    try:
        yield
    finally:
        logger.setLevel(before)
