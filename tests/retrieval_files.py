"""Small training files and sdg records, written without the code under test."""

import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq

import tiny


def jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def corpus(folder, passages, corpus_id="c", **metadata):
    parquet(folder / "train.parquet", [{"id": key, "text": text} for key, text in passages.items()])
    metadata = {"class": "TextQADataset", "corpus_id": corpus_id, **metadata}
    (folder / "merlin_metadata.json").write_text(json.dumps(metadata))


def row(question_id, question, positives, negatives=(), corpus_id="c", **extra):
    pos_doc, neg_doc = (
        [{"id": item} if isinstance(item, str) else item for item in items]
        for items in (positives, negatives)
    )
    fields = {"question_id": question_id, "question": question, "corpus_id": corpus_id}
    return fields | {"pos_doc": pos_doc, "neg_doc": neg_doc, **extra}


def corpus_json(folder, passages, rows, corpus_id="c", header=None, **metadata):
    corpus(folder / "corpus", passages, corpus_id, **metadata)
    content = {"corpus": {"path": "./corpus/"}, **(header or {}), "data": rows}
    (folder / "train.json").write_text(json.dumps(content))
    return folder / "train.json"


def beir(folder, passages, queries, **splits):
    jsonl(
        folder / "corpus.jsonl", [{"_id": key, "title": "", "text": text} for key, text in passages.items()]
    )
    jsonl(folder / "queries.jsonl", [{"_id": key, "text": text} for key, text in queries.items()])
    (folder / "qrels").mkdir()
    for name, judgments in splits.items():
        lines = ["query-id\tcorpus-id\tscore", *("\t".join(map(str, entry)) for entry in judgments)]
        (folder / "qrels" / f"{name}.tsv").write_text("\n".join(lines) + "\n")
    return folder


def rows_of(path):
    return json.loads(path.read_text(encoding="utf-8"))["data"]


def picture(seed, kind="PNG", size=(12, 9)):
    """The file of an image in one colour."""
    from PIL import Image

    rng = random.Random(seed)
    Image.new("RGB", size, tuple(rng.randrange(256) for _ in range(3))).save(file := io.BytesIO(), kind)
    return file.getvalue()


def prose(seed, words=30):
    rng = random.Random(seed)
    return tiny.sentence(rng, rng.choice(list(tiny.TOPICS)), words)


def record(name, chunks=3, questions=3, origin=None, scores=None, **extra):
    """An sdg record. Question i cites chunk i, counted round."""
    texts = [prose(f"{name}/{number}") for number in range(chunks)] if isinstance(chunks, int) else chunks
    if isinstance(questions, int):
        questions = [prose(f"{name}?{number}", 9) for number in range(questions)]
    pairs = [
        {"question": text, "segment_ids": [number % len(texts) + 1], "query_type": "contextual"}
        | ({"origin": origin} if origin else {})
        for number, text in enumerate(questions)
    ]
    verdicts = [{"overall": {"score": score}} for score in scores or [9.0] * len(pairs)]
    return {
        "file_name": [name],
        "chunks": [{"chunk_id": number, "text": text} for number, text in enumerate(texts, 1)],
        "deduplicated_qa_pairs": pairs,
        "qa_evaluations": None if origin == "cutout" else {"evaluations": verdicts},
        **extra,
    }
