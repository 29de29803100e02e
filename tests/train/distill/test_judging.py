"""A teacher's hits stand for labels only when it is the better model."""

import tiny
from embedsmith.evaluate.runs import Searcher
from embedsmith.records import Collection
from embedsmith.train.config import TrainConfig
from embedsmith.train.distill.judging import teachers_labels


def test_only_a_teacher_that_finds_the_answers_may_judge(tiny_model, tiny_embedder, tmp_path):
    teacher = tiny_model("llama", hidden_size=48)
    config = TrainConfig.of({"teacher_model": teacher, "artifact_root": tmp_path, "device": "cpu"})
    passages, queries = ({str(n): text for n, text in enumerate(tiny.texts(30, seed))} for seed in (1, 2))

    def searcher(answers):
        return Searcher(Collection(passages, queries, {q: {p: 1} for q, p in answers.items()}), config, 20)

    taught, base = (searcher({}).run(name, {}) for name in (teacher, tiny_embedder))
    of_teacher, of_base = ({q: max(hits, key=hits.get) for q, hits in run.items()} for run in (taught, base))
    assert teachers_labels(config, searcher(of_base), base) is None
    labels = teachers_labels(config, searcher(of_teacher), base)
    for query, hits in taught.items():
        assert sorted(hits[key] for key in labels[query]) == sorted(hits.values())[-10:]
