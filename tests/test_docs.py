import re
import runpy
from pathlib import Path

import pytest

from embedsmith import pipeline

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])


def test_the_settings_page_is_current():
    page = runpy.run_path(str(ROOT / "scripts" / "settings_page.py"))["page"]()
    assert (ROOT / "docs" / "settings.md").read_text(encoding="utf-8") == page + "\n"


@pytest.mark.parametrize("stage", pipeline.STAGES)
def test_every_setting_has_help(stage):
    assert [
        name for name, field in pipeline.settings_class(stage).model_fields.items() if not field.description
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
