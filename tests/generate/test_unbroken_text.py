from embedsmith.models.tokenizing import TextTokenizer

TEXTS = {
    "chinese.txt": "".join(f"第{number}条：员工可以休假{number}天。" for number in range(40)),
    "unpunctuated.txt": "".join(f"没有标点的长句子{number}" for number in range(60)),
    "line.txt": " ".join(f"moon {number} ocean" for number in range(300)),
}


def test_files_without_breaks_fit_the_model_with_its_prefix_and_lose_nothing(job):
    for name, text in TEXTS.items():
        (job.docs / name).write_text(text, encoding="utf-8")
    prefix = "Represent this passage: "
    job.run(passage_prefix=prefix, passage_max_length=64, num_cutouts=0)
    backend = TextTokenizer.load(job.model).backend
    chunks = {record["file_name"][0]: [each["text"] for each in record["chunks"]] for record in job.records()}
    for name, text in TEXTS.items():
        assert max(len(backend.encode(prefix + chunk)) for chunk in chunks[name]) <= 64
        bodies = "".join(chunk.rpartition("\n")[2] for chunk in chunks[name])
        assert bodies.replace(" ", "") == text.replace(" ", "")
