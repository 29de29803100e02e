"""A bundle as a record in the format of NVIDIA's recipe."""

import hashlib
from typing import Any

from embedsmith.documents.chunking import SENTENCE_END
from embedsmith.formats.images import as_data_url
from embedsmith.generate.bundles import Bundle, Pair, Segment

RECORD_VERSION = 1
CONCEPT_TYPES = (
    "key_concepts",
    "relationships",
    "themes",
    "entities",
    "processes",
    "insights",
    "technical_terms",
    "contextual_factors",
)

_BOUNDARY = "\n\n=== Document Boundary ===\n\n"


def as_record(bundle: Bundle, num_sections: int) -> dict[str, Any]:
    names = [document.name for document in bundle.documents]
    several = len(names) > 1
    joined = "||".join(sorted(names)).encode()
    bundle_id = hashlib.md5(joined, usedforsecurity=False).hexdigest() if several else ""
    unique = [pair for pair in bundle.pairs if not pair.duplicate]
    evaluations = [pair.evaluation for pair in unique if pair.evaluation is not None]
    assert len(evaluations) in (0, len(unique))
    first_ids = {segment.document.name: segment.id for segment in reversed(bundle.segments)}
    record = {
        "embedsmith_version": RECORD_VERSION,
        "file_name": names,
        "source_id": bundle_id[:16] if several else names[0],
        "text": _BOUNDARY.join(document.text for document in bundle.documents),
        "chunks": [_chunk(segment, first_ids[segment.document.name]) for segment in bundle.segments],
        "sections_structured": _sections(bundle.segments, num_sections),
        "bundle_id": bundle_id,
        "bundle_members": names,
        "is_multi_doc": several,
        "document_artifacts": {kind: bundle.concepts.get(kind, []) for kind in CONCEPT_TYPES},
        "qa_generation": {"pairs": [_pair(pair) for pair in bundle.pairs]},
        "deduplicated_qa_pairs": [_pair(pair) for pair in unique],
        "qa_evaluations": {"evaluations": evaluations} if evaluations else None,
    }
    if originals := {name for document in bundle.documents for name in document.duplicate_of} - {*names}:
        record["duplicate_of"] = sorted(originals)
    return record


def _chunk(segment: Segment, first_id: int) -> dict[str, Any]:
    chunk, document = segment.chunk, segment.document
    optional = {
        "page": chunk.page,
        "passage_id": document.passage_id,
        "image": as_data_url(chunk.image) if chunk.image else None,
    }
    return {
        "chunk_id": segment.id,
        "doc_chunk_index": segment.id - first_id + 1,
        "text": chunk.text,
        "title": chunk.title,
        "start": chunk.start,
        "end": chunk.end,
        "sentence_count": len(SENTENCE_END.findall(chunk.body[:-1])) + 1,
        "word_count": chunk.end - chunk.start,
        "doc_id": document.name,
        "doc_path": document.name,
        **{key: value for key, value in optional.items() if value is not None},
    }


def _sections(segments: list[Segment], count: int) -> list[str]:
    size = max(1, -(-len(segments) // count))
    return [
        "\n".join(
            [f"=== Section {start // size + 1} ==="]
            + [f"Segment {segment.id}: {segment.chunk.text}" for segment in segments[start : start + size]]
        )
        for start in range(0, len(segments), size)
    ]


def _pair(pair: Pair) -> dict[str, Any]:
    return {
        "question": pair.question,
        "answer": pair.answer,
        "question_complexity": pair.complexity,
        "query_type": pair.query_type,
        "reasoning_type": pair.reasoning_type,
        "segment_ids": pair.segment_ids,
        "hop_count": len(pair.hops),
        "hop_contexts": [
            {"hop_number": number, "segment_ids": hop.segment_ids, "summary": hop.summary}
            for number, hop in enumerate(pair.hops, 1)
        ],
        "origin": pair.origin,
        "style": pair.style,
    }
