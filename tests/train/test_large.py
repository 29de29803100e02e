"""What changes once the data is too large to embed, or to hold, before the first step."""

from collections import Counter
from types import SimpleNamespace

import numpy as np

import retrieval_files as files
import tiny
from embedsmith.documents import shingles
from embedsmith.formats.copies import question_key
from embedsmith.formats.training import read_training_set
from embedsmith.prepare.normalize import Options, normalize
from embedsmith.records import Question, TrainingSet
from embedsmith.train import by_passage
from embedsmith.train.data import as_collection, hold_out


def test_windows_cover_every_passage_in_batches_of_one_topic_whatever_the_order(monkeypatch):
    monkeypatch.setattr(by_passage, "_WINDOW", 240)
    monkeypatch.setattr(by_passage, "_batch", lambda examples, units, *_: [key for key, _ in units])
    topics = list(tiny.TOPICS) * 80
    passages = {f"{topic} {n}": f"{tiny.TOPICS[topic]} {n}" for n, topic in enumerate(topics)}
    questions = [Question(key, "what?", [key]) for key in passages]
    examples = SimpleNamespace(data=TrainingSet(passages, questions), questions=questions)
    sizes = {"passages_per_batch": 12, "negatives_per_batch": 0}
    phase = by_passage.by_passage(examples, range(480), epochs=2, temperature=1, seed=0, **sizes)
    batches = [step() for step in phase.make_epoch(0)]
    assert len(batches) == phase.steps_per_epoch
    assert sorted(key for batch in batches for key in batch) == sorted(passages)
    assert np.median([max(Counter(key.split()[0] for key in batch).values()) for batch in batches]) == 12
    assert [step() for step in reversed(phase.make_epoch(0))] == batches[::-1]
    assert phase.make_epoch(1)[0]() != batches[0]


def test_a_bundle_is_held_out_as_its_source_is(tmp_path):
    rows = tiny.labelled_rows(60)
    source = files.jsonl(
        tmp_path / "a.jsonl", rows + [each | {"query": each["query"].upper()} for each in rows]
    )
    normalize([source], tmp_path / "bundle", Options(samples_per_shard=7))
    (train, dev), (plain_train, plain_dev) = (
        hold_out(read_training_set(s), 1) for s in (tmp_path / "bundle", source)
    )
    assert (list(train.questions), list(dev.questions)) == (plain_train.questions, plain_dev.questions)
    collection = as_collection(dev, train)
    assert len(collection.queries) == 12 and len(dev.questions) == 24
    assert not collection.queries.keys() & {question_key(question.text) for question in train.questions}
    answers = {each["query"].rstrip("."): each["pos_doc"] for each in rows}
    for query, grades in collection.qrels.items():
        assert [collection.passages[key] for key in grades] == answers[query]


def test_first_holders_found_a_share_at_a_time(monkeypatch):
    monkeypatch.setattr(shingles, "_SORTED_AT_ONCE", 100)
    sets = shingles.shingle_sets(text.split()[:9] for text in [*tiny.texts(80), "", *tiny.texts(120)])
    first = {}
    wanted = [[first.setdefault(each, number) for each in own.tolist()] for number, own in enumerate(sets)]
    assert [holders.tolist() for holders in shingles.first_holders(sets)] == wanted
