"""How a student is judged when all held-out queries are cut from the text.

Finding a cut-out's source takes the memory for exact words that a small model lacks, so a student can gain
much on real questions and nothing there. Its agreement with the teacher there shows what it learnt.
"""

from embedsmith.evaluate.metrics import Run, per_query
from embedsmith.evaluate.runs import Searcher
from embedsmith.train.config import TrainConfig
from embedsmith.train.distill.teacher import load_teacher

_BEST = 10


def teachers_labels(config: TrainConfig, searcher: Searcher, base: Run) -> dict[str, dict[str, int]] | None:
    """The teacher's best hits as the answers. None if it finds the real answers worse than `base` does."""
    run = searcher.search(searcher.vectors(load_teacher(config)))
    teacher, student = (per_query(each, searcher.collection.qrels, [10])["NDCG@10"] for each in (run, base))
    if teacher.mean() < student.mean():
        return None
    return {
        query: dict.fromkeys(sorted(hits, key=hits.__getitem__, reverse=True)[:_BEST], 1)
        for query, hits in run.items()
    }
