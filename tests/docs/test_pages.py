"""What the manual says in its text: links, settings, commands and messages."""

import ast
import json
import re
import runpy
import shlex
from itertools import pairwise

import pytest

from embedsmith import pipeline
from embedsmith.cli.main import USAGE, main
from embedsmith.launch.env_file import FILE_VARIABLE, read_profile
from embedsmith.prepare.mine import MineConfig
from manual import PAGES, ROOT, blocks, inline, tokens

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def test_the_settings_page_is_current():
    page = runpy.run_path(str(ROOT / "scripts" / "settings_page.py"))["page"]()
    assert (ROOT / "docs" / "settings.md").read_text(encoding="utf-8") == page + "\n"


@pytest.mark.parametrize("stage", pipeline.STAGES)
def test_every_setting_has_help(stage):
    fields = pipeline.settings_class(stage).model_fields
    assert [name for name, field in fields.items() if not field.description] == []


def anchors(page):
    """As GitHub makes them from headings."""
    headings = [text.content for start, text in pairwise(tokens(page)) if start.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    images = re.findall(r'<img src="([\w/]+\.\w+)"', page.read_text(encoding="utf-8"))
    targets = [link.attrs["href"] for link in inline(page, "link_open")] + images
    return [target for target in targets if not target.startswith("https://")]


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for target in links(page):
        name, _, anchor = target.partition("#")
        file = page.parent / name if name else page
        assert file.exists() and (not anchor or anchor in anchors(file)), target


def test_every_page_is_linked_to_and_every_page_that_code_names_is_there():
    linked = {(page.parent / target.partition("#")[0]).resolve() for page in PAGES for target in links(page)}
    assert [page.name for page in PAGES[1:] if page.resolve() not in linked] == []
    for file in [*ROOT.glob("src/**/*.py"), *ROOT.glob("examples/*.*")]:
        for name in re.findall(r"docs/[a-z-]+\.md", file.read_text(encoding="utf-8")):
            assert (ROOT / name).exists(), file


@each_page
def test_settings_and_commands_in_the_text_exist(page):
    classes = [*map(pipeline.settings_class, pipeline.STAGES), MineConfig]
    known = {"key", "other_key", *pipeline.STAGES, *(key for each in classes for key in each.model_fields)}
    known |= {"check_embedding_ctx_length"}  # LangChain's
    for span in inline(page, "code_inline"):
        if re.match(r"[a-z][\w.]*=|embedsmith ", span.content):
            assert set(re.findall(r"(?:^| )([a-z]\w*)[\w.]*=", span.content)) <= known, span.content
        if command := re.match(r"embedsmith ([a-z]+)(?: ([a-z]+)\b(?![=./]))?", span.content):
            assert set(filter(None, command.groups())) <= set(re.findall(r"\w+", USAGE)), span.content


def test_each_addition_in_the_readme_is_taken_by_run(tmp_path):
    rows = (ROOT / "README.md").read_text(encoding="utf-8").partition("| Add to `run` |")[2].split("\n\n")[0]
    additions = re.findall(r"`([^`]+)`", rows)
    assert len(additions) > 5
    for addition in additions:
        assert main(["run", "DOCS", "-o", str(tmp_path), *shlex.split(addition), "-d"]) == 0, addition


@each_page
def test_json_and_profiles_can_be_read(page, tmp_path, monkeypatch):
    monkeypatch.setenv(FILE_VARIABLE, str(tmp_path / "env.toml"))
    for language, _, text in blocks(page, "json", "toml"):
        if language == "json":
            assert json.loads(text)
        else:
            (tmp_path / "env.toml").write_text(text)
            assert [read_profile(name) for name in re.findall(r"^\[(.+)\]", text, re.MULTILINE)]


def test_troubleshooting_quotes_real_messages():
    trees = (ast.parse(file.read_bytes()) for file in ROOT.glob("src/**/*.py"))
    said = "\n".join(
        str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)
    )
    page = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    quotes = re.findall(r"^\| `([^`]+)` \|", page, re.MULTILINE)
    assert len(quotes) > 20
    assert [quote for quote in quotes if not all(part.strip() in said for part in quote.split("..."))] == []
