import json
import random
import textwrap

import pytest

from embedsmith.errors import UserError
from embedsmith.prepare.generated import Document
from embedsmith.prepare.grouping import group_documents
from retrieval_files import prose


def grouped(texts, duplicate_of=None, group_files=()):
    documents = [Document(name.split("+"), [], (duplicate_of or {}).get(name, [])) for name in texts]
    groups = group_documents(documents, list(texts.values()), group_files)
    return sorted(sorted("+".join(d.names) for d in group) for group in groups)


def test_formats_and_chapters_of_one_document_are_one_group():
    chapters = [prose(number, 300) for number in range(3)]
    lines = textwrap.wrap(" ".join(chapters).upper(), 60)
    pdf = "\n".join(line if number % 20 else f"Page {number}\n{line}" for number, line in enumerate(lines))
    texts = {
        "book.pdf": pdf,
        "one.md": f"# One\n\n**{chapters[0]}**",
        "two.html": chapters[1],
        "z": prose(9, 300),
    }
    assert grouped(texts) == [["book.pdf", "one.md", "two.html"], ["z"]]


def test_chinese_copies():
    rng = random.Random(0)
    first, second = ("".join(chr(0x4E00 + rng.randrange(500)) for _ in range(400)) for _ in range(2))
    assert grouped({"a": first, "b": "\n".join(textwrap.wrap(first, 37)), "c": second}) == [["a", "b"], ["c"]]


def test_a_shared_footer_joins_nothing_and_many_revisions_join():
    pages = {f"page{n}": prose(n, 100) + prose("footer", 50) for n in range(100)}
    revisions = {f"rev{n}": prose("text", 200) + prose(f"edit{n}", 15) for n in range(100)}
    assert sorted(map(len, grouped(pages | revisions | {"e1": "", "e2": "..."}))) == [1] * 102 + [100]


def test_bundles_declared_duplicates_and_listed_groups(tmp_path):
    texts = {name: prose(name) for name in ("a+b", "b+c", "d", "e", "x/f", "g", "h", "f")}
    listed = {
        "exact": {"groups": {"1": ["/data/x/f", "g"]}},
        "semantic": {"clusters": {"1": ["./g", "h", "no"]}},
    }
    (tmp_path / "groups.json").write_text(json.dumps(listed))
    found = grouped(texts, {"e": ["d"]}, [tmp_path / "groups.json"])
    assert found == [["a+b", "b+c"], ["d", "e"], ["f"], ["g", "h", "x/f"]]


@pytest.mark.parametrize("content", [[1], {"exact": 3}, {"exact": {"groups": {"1": ["elsewhere"]}}}])
def test_unusable_group_files(tmp_path, content):
    (tmp_path / "groups.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=r"groups\.json"):
        grouped({"a": "text"}, group_files=[tmp_path / "groups.json"])
