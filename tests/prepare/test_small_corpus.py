import sys

import retrieval_files as files
from embedsmith.formats.training import read_training_set
from embedsmith.prepare.mine import MineConfig, mine


def test_fifteen_inline_passages_are_mined_without_faiss_or_a_known_answer(
    tmp_path, tiny_embedder, monkeypatch
):
    monkeypatch.setitem(sys.modules, "faiss", None)
    texts = [files.prose(number) for number in range(14)]
    rows = [{"query": f"question {number // 2}", "pos_doc": text} for number, text in enumerate(texts)]
    rows.append({"query": "another question", "pos_doc": texts[0].upper()})
    settings = {"train_qa_file_path": files.jsonl(tmp_path / "a.jsonl", rows), "hard_neg_margin": None}
    output = tmp_path / "mined.json"
    mine(MineConfig.of(settings | {"model_name_or_path": tiny_embedder, "train_file_output_path": output}))
    data = read_training_set(output)
    for question in data.questions:
        known = {row["pos_doc"].lower() for row in rows if row["query"] == question.text}
        found = sorted(data.passages[key].lower() for key in question.negatives)
        assert found == sorted({text.lower() for text in texts} - known)
