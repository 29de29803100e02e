"""A file that would take a parser hours or all memory costs only that file."""

import functools
import gzip
import io
import os
import zipfile
import zlib

import pytest

import sample_files
from embedsmith.documents import guard
from embedsmith.documents.chunking import Chunker
from embedsmith.documents.document import Block, Document, Unreadable

ENTITIES = "".join(f'<!ENTITY a{n + 1} "{f"&a{n};" * 10}">' for n in range(12))
LAUGHS = f'<!DOCTYPE a [<!ENTITY a0 "lol">{ENTITIES}]><a>&a12;</a>'


def zipped(name, content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


def test_what_unpacks_or_nests_too_far_is_refused_unread(read):
    blank = b" " * (33 << 20)
    bombs = dict.fromkeys(("a.docx", "a.pptx", "a.epub"), zipped("a.xml", blank))
    bombs["a.txt.gz"] = gzip.compress(blank)
    deep = {"a.html": "</div>" * 9000 + "<div>" * 9000, "b.html": "<b>" * 300, "a.md": ">" * 300}
    deep["a.docx.gz"] = gzip.compress(zipped("word/document.xml", "<a>" * 5000 + "</a>" * 5000))
    documents, skipped = read(bombs | deep)
    assert not documents
    assert all("unpacks to more than 32 MB" in skipped[name] for name in bombs)
    assert all("nested" in skipped[name] for name in deep)


def test_xml_entities_cannot_multiply(read):
    files = {
        "a.docx": zipped("word/document.xml", LAUGHS),
        "a.epub": zipped("META-INF/container.xml", LAUGHS),
    }
    assert read(files)[1].keys() == files.keys()


@pytest.mark.parametrize(
    ("name", "content"),
    [("slow.rst", "*a " * 100_000), ("slow.html", "<span>" * 300_000 + "</x>" * 300_000)],
    ids=["in python", "in c"],
)
def test_a_parser_is_stopped_when_its_time_is_up(read, monkeypatch, tmp_path, name, content):
    with monkeypatch.context() as patch:
        patch.setattr(guard, "SECONDS", 0.3)
        patch.setattr(guard, "SECONDS_PER_MB", 0)
        assert "not read within" in read({name: content})[1][name]
    (tmp_path / name).unlink()
    assert read({"a.md": "Good text."})[0]["a.md"].text == "Good text."


def test_a_pdf_that_fills_the_memory_is_skipped_and_the_next_is_read(read, monkeypatch):
    monkeypatch.setattr(guard, "MEMORY_BYTES", 200 << 20)
    monkeypatch.setattr(guard, "MEMORY_PER_BYTE", 0)
    stream = zlib.compress(b"BT /F 11 Tf " + b"(a) Tj " * 3_000_000, 1)
    page = sample_files.pdf([("A", "b")])
    start, end = page.index(b"<</Length"), page.index(b"\nendstream")
    bomb = b"%s<</Filter/FlateDecode/Length %d>>\nstream\n%s%s" % (
        page[:start],
        len(stream),
        stream,
        page[end:],
    )
    documents, skipped = read({"a.pdf": bomb, "b.pdf": page})
    assert "of memory" in skipped["a.pdf"]
    assert list(documents) == ["b.pdf"]


def test_a_parser_that_crashes_takes_only_its_own_process():
    with pytest.raises(Unreadable, match="damaged"):
        guard.guarded(os.abort, kind="pdf", size=0)
    assert guard.guarded(os.getppid, kind="pdf", size=0) == os.getpid()


def test_many_cores_do_not_use_up_a_parsers_memory(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "64")
    monkeypatch.setattr(guard, "_child", functools.cache(guard._child.__wrapped__))
    threads = "__import__('numpy') and __import__('psutil').Process().num_threads()"
    assert guard.guarded(eval, threads, kind="pdf", size=0) == 1


def test_a_giant_title_is_not_tokenized_for_each_section(backend, monkeypatch):
    chunker, counted = Chunker(backend, 60), []
    count = chunker._count
    monkeypatch.setattr(chunker, "_count", lambda text: counted.append(len(text)) or count(text))
    assert chunker.split(Document("a", [Block("Bees", 1), Block("wax")], "honey " * 10_000))
    assert max(counted) < 2000
