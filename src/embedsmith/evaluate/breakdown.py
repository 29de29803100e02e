"""Behind the means: recall at each depth, results by kind of query, and the queries that moved most."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from embedsmith.evaluate.metrics import Run, compare, per_query
from embedsmith.evaluate.results import rounded
from embedsmith.records import Collection
from embedsmith.report.examples import Example, Shown
from embedsmith.search.fusion import best_first

_DEPTHS = (1, 2, 3, 5, 10, 20, 30, 50, 100, 200, 500, 1000)
_FIELDS = ("origin", "query_type", "reasoning_type", "hop_count")
_MOST_GROUPS = 12


def recall_curves(runs: Mapping[str, Run], collection: Collection, depth: int) -> dict[str, list[Any]]:
    depths = [*(k for k in _DEPTHS if k < depth), depth]
    curves: dict[str, list[Any]] = {"k": depths}
    for name, run in runs.items():
        values = per_query(run, collection.qrels, depths)
        curves[name] = [round(float(values[f"Recall@{k}"].mean()), 5) for k in depths]
    return curves


def by_group(results: Mapping[str, Any], collection: Collection) -> dict[str, list[dict[str, Any]]]:
    """For each field that tells queries apart, its values with the headline metric and the main change."""
    ids = results["_per_query"]["query_ids"]
    scores = {name: np.array(each) for name, each in results["_per_query"].items() if name != "query_ids"}
    labels = {field: [collection.metadata.get(query, {}).get(field) for query in ids] for field in _FIELDS}
    labels["length"] = _length_labels([len(collection.queries[query].split()) for query in ids])
    compared = results["_metadata"]["compared"]
    tables: dict[str, list[dict[str, Any]]] = {}
    for field, values in labels.items():
        members = defaultdict(list)
        for row, value in enumerate(values):
            members["not given" if value in (None, "") else str(value)].append(row)
        if not 1 < len(members) <= _MOST_GROUPS:
            continue
        tables[field] = []
        for value in sorted(members, key=_numbers_first):
            rows = members[value]
            group = {"value": value, "queries": len(rows)}
            group["ndcg"] = {name: round(float(each[rows].mean()), 5) for name, each in scores.items()}
            if compared:
                group["change"] = rounded(compare(scores[compared[1]][rows], scores[compared[0]][rows]))
            tables[field].append(group)
    return tables


def _numbers_first(label: str) -> tuple[float, str]:
    head = label.partition(" ")[0]
    return float(head) if head.isdecimal() else np.inf, label


def _length_labels(lengths: list[int]) -> list[Any]:
    """Thirds by the number of words, as far as equal lengths allow."""
    thirds = np.searchsorted(np.quantile(lengths, [1 / 3, 2 / 3]), lengths)
    names = {}
    for third in set(thirds):
        own = np.array(lengths)[thirds == third]
        names[third] = f"{own.min()} to {own.max()} words" if np.ptp(own) else f"{own.min()} words"
    return [names[third] for third in thirds]


def moves(results: Mapping[str, Any]) -> dict[str, int] | None:
    """How many queries the main change helped, hurt and left alone."""
    if not (compared := results["_metadata"]["compared"]):
        return None
    change = np.subtract(*(results["_per_query"][name] for name in compared))
    return {"up": int((change > 0).sum()), "down": int((change < 0).sum()), "same": int((change == 0).sum())}


def movers(
    results: Mapping[str, Any],
    runs: Mapping[str, Run],
    collection: Collection,
    text: Callable[[str, str], str],
    count: int,
) -> Iterator[Example]:
    """The `count` queries that gained most, then those that lost most."""
    if not (compared := results["_metadata"]["compared"]):
        return
    ids = results["_per_query"]["query_ids"]
    after, before = (np.array(results["_per_query"][name]) for name in compared)
    for change in (after - before, before - after):
        for row in np.argsort(-change, kind="stable")[: min(count, int((change > 0).sum()))]:
            query = ids[row]
            new, old = (
                {key: n for n, key in enumerate(best_first(runs[name].get(query, {})), 1)}
                for name in compared
            )
            winner, loser = (new, old) if after[row] > before[row] else (old, new)
            grades = collection.qrels[query]
            answer = next(key for key in winner if grades.get(key, 0) > 0 and winner[key] != loser.get(key))
            wrong = [key for key in loser if grades.get(key, 0) <= 0][:1]
            passages = [
                Shown(key, text(query, key), key == answer, old.get(key), new.get(key))
                for key in (answer, *wrong)
            ]
            yield Example(collection.queries[query], float(before[row]), float(after[row]), passages)
