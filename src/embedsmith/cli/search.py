"""`embedsmith search OUT "a question"`."""

import argparse
import textwrap
from pathlib import Path

from rich.console import Console
from rich.table import Table

from embedsmith.evaluate.lookup import Hit, side_by_side


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser("embedsmith search", description="Base and tuned hits, side by side.")
    parser.add_argument("output", type=Path, metavar="OUT", help="the folder of a finished run")
    parser.add_argument("question")
    parser.add_argument("-k", "--top-k", type=int, default=5, help="hits to show; default: 5")
    parser.add_argument("--device")
    parser.add_argument("--trust-remote-code", action="store_true")
    given = parser.parse_args(words)
    hits = side_by_side(given.output, given.question, given.top_k, given.device, given.trust_remote_code)

    table = Table("", *hits, show_lines=True)
    for place, row in enumerate(zip(*hits.values(), strict=True), 1):
        table.add_row(str(place), *map(_cell, row))
    Console(markup=False, emoji=False, highlight=False).print(table)
    return 0


def _cell(hit: Hit) -> str:
    text = " ".join(hit.text.split())
    shown = f"{hit.score:.3f}  {hit.id}  {textwrap.wrap(text, 240)[0] if text else ''}"
    return "".join(filter(str.isprintable, shown))  # a document must not steer the terminal
