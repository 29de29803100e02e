import json
import shutil

import pytest

import tiny
from embedsmith import embed
from embedsmith.artifacts import Output
from embedsmith.layout import Layout

MARKUP = '"><script>document.title="ran"</script><img src=x onerror=alert(1)>{{7*7}}'


@pytest.fixture(scope="session")
def markup():
    return MARKUP


@pytest.fixture(scope="session")
def make_run(tmp_path_factory, tiny_model):
    """A function from changes to the finetune summary to an evaluated run with markup in all of its text."""

    def make(**changes):
        folder = tmp_path_factory.mktemp("run")
        root, data, layout = folder / "out", folder / "<i>beir", Layout(folder / "out")
        rows = list(enumerate(tiny.labelled_rows(40)))
        corpus = [{"_id": f"<u>{n}", "text": f"{row['pos_doc'][0]} {MARKUP}"} for n, row in rows]
        queries = [
            {
                "_id": str(n),
                "text": f"{row['query']} {MARKUP} {'w' * 60}",
                "metadata": {
                    "origin": "llm",
                    "query_type": ["contextual", MARKUP][n % 2],
                    "hop_count": n % 3,
                },
            }
            for n, row in rows
        ]
        tiny.write_jsonl(data / "corpus.jsonl", corpus)
        tiny.write_jsonl(data / "queries.jsonl", queries)
        (data / "qrels").mkdir()
        judged = "".join(f"{n}\t<u>{n}\t1\n" for n, _ in rows)
        (data / "qrels" / "test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{judged}")

        entries = [
            {"name": MARKUP, "ndcg": 0.4, "chosen": False},
            {"name": "blend", "ndcg": 0.5, "chosen": True},
        ]
        summary = {
            "base_model": str(tiny_model("bert")),
            "model_changes": {},
            "selected": "finetuned",
            "verdict": f"Chosen. {MARKUP}",
            "evidence": [f"Words matter. {MARKUP}"],
            "candidates": entries,
            "bases": entries,
            "matryoshka_dims": [32, 24],
            "hybrid_weight": 0.3,
            "keep_index": True,
            "phases": ["cut-outs", MARKUP],
            "steps": 30,
            "seconds": 2.0,
            "tokens": 900,
        } | changes
        counts = {"train": 500, "dev": 50, "test": 40}
        prep = {"passages": 40, "questions": counts, "dropped": {MARKUP: 7}, "mining": None}
        prep["origins"] = {part: {"llm": count} for part, count in counts.items()}
        Output(layout.prep, "prep", []).produce([], lambda _: prep)
        Output(root, "finetune", []).produce([], lambda _: summary)
        shutil.copytree(tiny_model("bert" if summary["selected"] == "base" else "modernbert"), layout.model)
        log = [{"step": n, "phase": n // 20, "loss": 100 ** (n // 20) / (1 + n % 20)} for n in range(30)]
        tiny.write_jsonl(layout.checkpoints / "training.jsonl", log)
        tiny.write_jsonl(layout.checkpoints / "validation.jsonl", [{"step": 29, "phase": 1, "val_loss": 20}])
        (layout.checkpoints / "LATEST").mkdir()
        (layout.checkpoints / "LATEST" / "origin.json").write_text(json.dumps({"settings": {"seed": MARKUP}}))
        return root, embed.eval(artifact_root=root, eval_data_path=data)

    return make


@pytest.fixture(scope="session")
def evaluated(make_run):
    return make_run()
