import tiny
from embedsmith import embed


def test_unjudged_queries_are_listed_and_the_order_of_queries_changes_nothing(
    tmp_path, tiny_embedder, caplog
):
    data = tiny.write_beir(tmp_path / "beir", tiny.labelled_rows(20))

    def scores():
        results = embed.eval(base_model=tiny_embedder, eval_data_path=data, artifact_root=tmp_path / "out")
        return results["base"], results["bm25"]

    before = scores()
    for name, header in {"queries.jsonl": '{"_id": "lone", "text": "wax"}', "qrels/test.tsv": ""}.items():
        lines = [line for line in (data / name).read_text().splitlines() if "corpus-id" not in line]
        (data / name).write_text("\n".join([header, *reversed(lines)]))
    assert scores() == before
    assert "which are left out: lone" in caplog.text
