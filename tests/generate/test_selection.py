"""Near-duplicate removal, sampling by cluster, and the parsing of replies."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embedsmith.generate import similar
from embedsmith.generate.llm import Reply
from embedsmith.generate.plan import Window, within_budget
from embedsmith.generate.replies import as_query, objects_with, question_lines


def test_near_duplicates_equal_a_plain_scan(monkeypatch):
    monkeypatch.setattr(similar, "_BLOCK", 37)
    vectors = np.random.default_rng(0).normal(size=(300, 4))
    unit, kept = vectors / np.linalg.norm(vectors, axis=1, keepdims=True), []
    for row, vector in enumerate(unit):
        if all(vector @ unit[other] <= 0.9 for other in kept):
            kept.append(row)
    assert np.flatnonzero(~similar.near_duplicates(vectors, 0.9)).tolist() == kept


def test_a_budget_reaches_small_clusters():
    topics = [0] * 200 + [1, 2, 3]
    windows = [Window(topic, [], [None, None], None, 0) for topic in topics]
    chosen = within_budget(windows, 11, np.eye(4)[topics], seed=1)
    assert {window.bundle for window in chosen} == {0, 1, 2, 3}
    assert sum(len(window.slots) for window in chosen) == 11


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("ab {}[],:\\\n?", max_size=12), max_size=5), st.integers(0, 200))
def test_a_cut_reply_gives_exactly_its_complete_items(questions, cut):
    items = [json.dumps({"question": text}) for text in questions]
    text = '{"questions": [' + ", ".join(items) + "]}"
    complete = sum(15 + len(", ".join(items[: count + 1])) <= cut for count in range(len(items)))
    assert [item["question"] for item in objects_with(Reply(text[:cut]), "question")] == questions[:complete]


@pytest.mark.parametrize("text", ['{"a":' * 50_000, '{"' * 100_000, "[" * 100_000, "1. " * 60_000])
def test_runaway_replies_give_nothing(text):
    assert objects_with(Reply(text), "question") == question_lines(Reply(text)) == []


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ('"How is salt used?"', "How is salt used?"),
        ("Q2: 2) why?", "why?"),
        ("3.5 mm jack wiring", "3.5 mm jack wiring"),
        ("--force flag meaning", "--force flag meaning"),
        ('"access denied" on upload', '"access denied" on upload'),
    ],
)
def test_numbering_goes_but_the_query_stays_whole(text, query):
    assert as_query(text) == query
