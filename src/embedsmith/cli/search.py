"""`embedsmith search OUT "a question"`."""

import argparse
import json
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from embedsmith.report.examples import excerpt
from embedsmith.search.lookup import RERANKED, Hit, side_by_side

_COLUMN = 36  # the least width at which hits stand side by side
_EXCERPT = 200


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser("embedsmith search", description="Base, tuned and hybrid hits.")
    parser.add_argument("output", type=Path, metavar="OUT", help="the folder of a finished run")
    parser.add_argument("question")
    parser.add_argument("-k", "--top-k", dest="count", type=int, default=5, help="hits to show; default: 5")
    parser.add_argument("--rerank", metavar="MODEL|OUT", help="a reranker, to order the hybrid hits")
    parser.add_argument(
        "--candidates", type=int, default=RERANKED, help="hits to rerank; default: %(default)s"
    )
    parser.add_argument("--hybrid-weight", type=float, help="BM25's share; default: the run's, else 0.5")
    parser.add_argument("--json", action="store_true", help="print each system's hits with their whole text")
    parser.add_argument("--device")
    parser.add_argument("--trust-remote-code", action="store_true")
    given = vars(parser.parse_args(words))
    as_json, hits = given.pop("json"), side_by_side(**given)
    if as_json:
        print(json.dumps({name: [hit._asdict() for hit in each] for name, each in hits.items()}, indent=2))
        return 0

    console = Console(markup=False, emoji=False, highlight=False)
    side_by_side_fits = console.width >= _COLUMN * len(hits)
    for names in [list(hits)] if side_by_side_fits else [[name] for name in hits]:
        table = Table(show_lines=True, expand=True)
        table.add_column("#", justify="right")
        for name in names:
            table.add_column(name, ratio=1, overflow="fold")
        for place in range(max(len(hits[name]) for name in names)):
            table.add_row(str(place + 1), *(_cell(hits[name][place : place + 1]) for name in names))
        console.print(table)
    return 0


def _cell(one_or_none: list[Hit]) -> Text:
    cell = Text()
    for hit in one_or_none:
        cell.append(f"{hit.score:.3f}", "bold").append(f"  {excerpt(hit.id)}\n", "cyan")
        cell.append(excerpt(hit.text, _EXCERPT))
    return cell
