import gzip
import json
import os
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sample_files
import tiny
from embedsmith.documents.folder import list_corpus
from embedsmith.documents.repeats import words_of

RNG = random.Random(0)
OUTLINE = [(topic.title(), " ".join(tiny.sentence(RNG, topic) for _ in range(5))) for topic in tiny.TOPICS]


def outline_of(document):
    return [(bool(block.level), " ".join(block.text.split())) for block in document.blocks]


@pytest.mark.parametrize("extension", sample_files.WRITERS)
def test_every_format_gives_the_same_headings_and_text(read, extension):
    name = f"guide.{extension.upper()}"
    documents, skipped = read({name: sample_files.WRITERS[extension](OUTLINE)})
    assert not skipped
    assert outline_of(documents[name]) == [
        part for heading, text in OUTLINE for part in ((1, heading), (0, text))
    ]


@pytest.mark.parametrize("extension", ["md", "txt", "rst", "html"])
def test_a_byte_order_mark_line_ends_and_gzip_change_nothing(read, extension):
    text = sample_files.WRITERS[extension](OUTLINE)
    saved = {"a": text, "b": "\ufeff" + text.replace("\n", "\r\n"), "c": text.replace("\n", "\r")}
    files = {f"{name}.{extension}": content for name, content in saved.items()}
    documents, _ = read(files | {f"d.{extension}.gz": gzip.compress(text.encode())})
    assert [document.blocks for document in documents.values()] == [documents[f"a.{extension}"].blocks] * 4


def test_each_bad_file_is_listed_and_the_rest_are_read(read, tmp_path):
    (tmp_path / "gone.txt").symlink_to(tmp_path / "nowhere")
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    bad = {
        "scan.pdf": (sample_files.pdf([("", "")]), "scanned"),
        "torn.pdf": (b"%PDF-1.4 and no more", "damaged PDF"),
        "torn.docx": (b"PK and no more", "not really DOCX"),
        "locked.pptx": (b"\xd0\xcf\x11\xe0", "password"),
        "latin.txt": ("ok\ncafé".encode("cp1252"), "line 2 is not UTF-8"),
        "latin.html": ("<p>café au lait".encode("cp1252"), "unknown encoding"),
        "program": (b"ELF\0\0\0", "binary"),
        "deep.html": ("<div>" * 400 + "text", "nested"),
        "empty.md": ("", "no text"),
        "old.doc": (b"x", "save it as DOCX"),
        "prices.csv": ("item,price\nsalt,1\n", "text"),
        "rows.jsonl": ('{"text": "fine"}\n{oops\n', "rows.jsonl, line 2"),
        "package.json": ('{"name": "x"}', "set text_column"),
    }
    documents, skipped = read(
        {name: data for name, (data, _) in bad.items()} | {"llama-3.1-8b": "Good text."}
    )
    assert list(documents) == ["llama-3.1-8b"]
    expected = {name: reason for name, (_, reason) in bad.items()}
    expected |= {"gone.txt": "broken link", "loop": "not followed", "pipe": "not a regular file"}
    assert skipped.keys() == expected.keys()
    assert not {name: skipped[name] for name in expected if expected[name] not in skipped[name]}


def test_hidden_files_our_outputs_and_nested_queries_are_not_documents(read):
    row = json.dumps({"_id": "1", "text": "Some words."})
    files = {
        ".git/config": "x",
        "out/.embedsmith/sdg.json": "{}",
        "out/report.html": "<p>Ours",
        "a.txt": "Text.",
    }
    documents, skipped = read(files | {"eval/corpus.jsonl": row, "eval/queries.jsonl": row})
    assert list(documents) == ["a.txt", "eval/corpus.jsonl#1"]
    assert list(skipped) == ["eval/queries.jsonl"]


def test_extensions_and_a_file_limit_choose_the_files(read):
    files = dict.fromkeys(["a.log", "b.md", "c.log", "d.log"], "Some words.")
    documents, skipped = read(files, extensions={".log"}, limit=2)
    assert list(documents) == ["a.log", "c.log"]
    assert skipped == {"b.md": "not among file_extensions", "d.log": "beyond num_files=2"}


def test_a_hub_folder_is_read_from_its_download(tmp_path, monkeypatch):
    (tmp_path / "pages").mkdir()
    (tmp_path / "pages/a.md").write_text("Some words.")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: str(tmp_path))
    assert [source.name for source in list_corpus("hf://org/data@main/pages").sources] == ["a.md"]


def test_rows_of_tables_are_documents(read, tmp_path):
    rows = [
        {"id": 4, "title": "Salt", "Content": "Add salt; stir."},
        {"id": 4, "title": "", "Content": "Bake."},
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    csv = '\ufeffExport of May\r\n\r\nID;Title;Content\r\n4;Salt;"Add salt; stir."\r\n4;;Bake.\r\n'
    documents, _ = read({"b.csv": csv, "c.jsonl": "\n".join(map(json.dumps, rows))})
    assert [(each.title, each.text) for each in documents.values()] == [
        ("Salt", "Add salt; stir."),
        ("", "Bake."),
    ] * 3
    assert list(documents)[:2] == ["a.parquet#4", "a.parquet#4#2"]
    documents, _ = read({}, text_column="Title")
    assert [each.text for each in documents.values()] == ["Salt"] * 3


def test_a_web_page_loses_its_menus_and_keeps_its_content(read):
    links = "".join(f'<li><a href="/{n}">Page {n}</a>' for n in range(5))
    page = f"""<meta charset=windows-1252><title>Café - Site</title><nav>Home</nav><ul>{links}</ul>
        <h1>Café<a class=headerlink>#</a></h1><script>track()</script><p>One <b>bo</b>ld<br>word.
        <table><tr><th>Size<th>Price<tr><td><p>Large<td>3</table><ol><li>Grind<li>See <a href=x>this</a></ol>
        <pre>a\n  b</pre><dl><dt>Crema<dd>The foam.</dl><footer>Imprint</footer>"""
    document = read({"a.html": page.encode("cp1252")})[0]["a.html"]
    assert document.title == "Café"
    assert [block.text for block in document.blocks] == [
        *(
            "Café",
            "One bold\nword.",
            "Size | Price\nLarge | 3",
            "- Grind\n- See this",
            "a\n  b",
            "Crema\nThe foam.",
        )
    ]


def test_a_list_of_links_that_a_sentence_introduces_is_content(read):
    links = "".join(f'<li><a href="/{n}">Region {n}</a>' for n in range(5))
    assert "Region 4" in read({"a.html": f"<p>It runs in:</p>\n<ul>{links}</ul>"})[0]["a.html"].text


def test_markdown_loses_its_markup_and_no_words(read):
    text = (
        "---\ntitle: 'Buckets'\nlayout: page\n---\n## Copy\n\nOpen **s3://<bucket-name>/key** as "
        "[shown](http://x.example/long).<br>Use List<String>.\n\n```sh\n# not a heading\n```\n"
    )
    document = read({"a.md": text})[0]["a.md"]
    assert document.title == "Buckets"
    assert outline_of(document) == [
        *((1, "Copy"), (0, "Open s3://<bucket-name>/key as shown. Use List<String>."), (0, "# not a heading"))
    ]


def test_rest_keeps_the_text_of_sphinx_markup_and_includes_no_file(read, tmp_path):
    (tmp_path / ".private").write_text("not part of the corpus")
    text = (
        f"Use :func:`~open` and :ref:`the guide <label>`.\n\n.. include:: {tmp_path}/.private\n\n"
        ".. versionadded:: 3.2\n   It is faster.\n\n.. code-block:: python\n   :linenos:\n\n   x = 1\n\n"
        ".. toctree::\n\n   other-page\n"
    )
    document = read({"a.rst": text})[0]["a.rst"]
    assert document.text == "Use open and the guide.\n\n3.2\n\nIt is faster.\n\nx = 1"


def test_malformed_rest_keeps_its_words_and_shows_no_complaint(read):
    text = "See missing_ and *this.\n\n===  ===\nsalt and pepper\n===  ===\n"
    assert words_of(read({"a.rst": text})[0]["a.rst"].text) == words_of(text)


def test_running_headers_and_page_numbers_leave_a_pdf(read):
    document = read({"a.pdf": sample_files.pdf(OUTLINE, header="Example Ltd, internal")})[0]["a.pdf"]
    assert document.text.split() == " ".join(map(" ".join, OUTLINE)).split()
    assert [block.page for block in document.blocks if block.level] == [1, 2, 3, 4, 5, 6]


def test_terminal_colours_and_soft_hyphens_go(read):
    assert read({"a.txt": "\x1b[32mAll pass\xaded.\x1b[0m"})[0]["a.txt"].text == "All passed."


def test_speaker_notes_are_read(read):
    assert (
        "Mention the tide"
        in read({"a.pptx": sample_files.pptx(OUTLINE[:1], "Mention the tide")})[0]["a.pptx"].text
    )


def test_what_programs_leave_beside_documents_is_passed_over(read):
    litter = ["~$guide.docx", "a.md~", "#a.md#", "Thumbs.db", "Desktop.ini", "._a.md", "__MACOSX/a.md"]
    documents, skipped = read(dict.fromkeys(["a.md", *litter], "Some words.") | {"more.zip": "PK"})
    assert (list(documents), skipped) == (["a.md"], {"more.zip": "no reader for .zip: unpack it"})


def test_test_queries_are_not_documents_in_any_letter_case(read):
    row = json.dumps({"_id": "1", "text": "Some words."})
    assert list(read({"Corpus.JSONL": row, "Queries.JSONL": row})[0]) == ["Corpus.JSONL#1"]


def test_accents_as_macos_stores_them_and_a_page_in_utf_16(read):
    documents, _ = read({"cafe\u0301.txt": "Un cafe\u0301.", "a.html": "<p>Un café.".encode("utf-16")})
    assert [(each.title, each.text) for each in documents.values()] == [
        ("", "Un café."),
        ("café", "Un café."),
    ]
