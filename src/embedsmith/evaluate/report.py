"""The results as one offline page."""

from collections.abc import Mapping
from typing import Any

from jinja2 import Environment

from embedsmith.evaluate.results import table

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>embedsmith report</title>
<style>
  :root { color-scheme: light dark; }
  body { font: 16px/1.5 system-ui, sans-serif; max-width: 52rem; margin: 2rem auto; padding: 0 1rem; }
  table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
  th, td { text-align: right; padding: .2rem .6rem; border-bottom: 1px solid #8884; }
  th:first-child, td:first-child { text-align: left; }
  .headline { font-weight: 700; background: #8882; }
  dd { margin-bottom: .4rem; overflow-wrap: anywhere; }
</style>
<h1>embedsmith report</h1>
{% for sentence in metadata.verdict %}<p>{{ sentence }}</p>
{% endfor %}
<table>
<tr>{% for cell in heading %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in rows %}<tr{% if row[0] == metadata.headline %} class="headline"{% endif %}>
{%- for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table>
<h2>What was compared</h2>
<dl>
{% for key in ("base_model", "finetuned_model_path", "retrieval_model", "eval_data_path") if metadata[key] %}
<dt>{{ key }}</dt><dd><code>{{ metadata[key] }}</code></dd>
{% endfor %}</dl>
</html>
"""


def render(results: Mapping[str, Any]) -> str:
    heading, rows = table(results)
    page = Environment(autoescape=True).from_string(_PAGE)
    return page.render(metadata=results["_metadata"], heading=heading, rows=rows)
