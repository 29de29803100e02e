import random

import pytest

import sample_files
import tiny
from embedsmith.documents.chunking import Chunker
from embedsmith.documents.corpus import chunk_documents


def paragraph(topic, seed=0):
    rng = random.Random(f"{topic}{seed}")
    return " ".join(tiny.sentence(rng, topic) for _ in range(6))


OUTLINE = [(topic.title(), paragraph(topic)) for topic in tiny.TOPICS]


@pytest.fixture
def chunked(read, backend):
    def run(files):
        documents, _ = read(files)
        chunk_documents(list(documents.values()), Chunker(backend, 120))
        return documents

    return run


def text_of(document):
    return "\n".join(chunk.text for chunk in document.chunks)


def test_a_document_saved_in_every_format_is_kept_once_and_linked(chunked):
    files = {f"guide.{extension}": write(OUTLINE) for extension, write in sample_files.WRITERS.items()}
    documents = chunked(files | {"other.txt": paragraph("bees", 1)})
    assert [name for name, document in documents.items() if document.chunks] == ["guide.md", "other.txt"]
    assert all(documents[name].duplicate_of == ["guide.md"] for name in files.keys() - {"guide.md"})
    assert documents["other.txt"].duplicate_of == []


@pytest.mark.parametrize("extension", ["md", "pdf"])
def test_a_version_that_differs_in_one_figure_keeps_that_chunk(chunked, extension):
    def version(days):
        return [("Leave", f"{paragraph('bees', 1)} Staff get {days} days of leave a year."), *OUTLINE]

    name = f"new.{extension}"
    documents = chunked(
        {"a.md": sample_files.markdown(version(25)), name: sample_files.WRITERS[extension](version(30))}
    )
    assert "get 25 days" in text_of(documents["a.md"])
    assert "get 30 days" in " ".join(text_of(documents[name]).split())
    assert (len(documents[name].chunks), documents[name].duplicate_of) == (1, ["a.md"])


def test_what_opens_and_closes_every_page_is_kept_once(chunked):
    pages = {
        f"{topic}.txt": f"Home | Sign in.\n\n{paragraph(topic)}\n\nIn stock: yes\n\nAll rights reserved."
        for topic in tiny.TOPICS
    }
    texts = [text_of(document) for document in chunked(pages).values()]
    assert [sum(line in text for text in texts) for line in ("Sign in", "rights", "In stock")] == [1, 1, 6]


def test_a_short_answer_under_two_titles_stays_twice(chunked):
    documents = chunked(
        {f"{name}.md": f"# {name}\n\nThe warranty lasts two years." for name in ("Oven", "Violin")}
    )
    assert [len(document.chunks) for document in documents.values()] == [1, 1]


def test_a_table_of_contents_goes(chunked):
    contents = "".join(f"  * {heading}\n\n" for heading, _ in OUTLINE)
    assert "*" not in text_of(chunked({"a.txt": contents + sample_files.underlined(OUTLINE)})["a.txt"])
