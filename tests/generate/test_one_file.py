from embedsmith.prepare.stage import PrepConfig, prep
from scripted_llm import ScriptedLLM


def test_one_long_file_gives_training_and_test_questions(job):
    job.add("bees", sections=15)
    with ScriptedLLM() as server:
        job.run(server, corpus_dir=job.docs / "bees.md")
    assert any(pair["hop_count"] == 1 for pair in job.pairs())
    sizes = prep(PrepConfig.of({"artifact_root": job.out, "hard_negatives_to_mine": 0}))["questions"]
    assert min(sizes.values()) > 0
