import hashlib
import json
import subprocess
import sys

import pytest

from embedsmith.errors import UserError
from embedsmith.generate.stage import SdgConfig
from embedsmith.models.tokenizing import TextTokenizer
from scripted_llm import ScriptedLLM


def test_without_an_llm_queries_are_cut_from_the_chunks_they_cite(job):
    summary = job.run(num_cutouts=60)
    assert (summary["documents"], summary["chunks"], summary["questions"]) == (3, 12, 60)
    assert summary["origin"] == "cutout"
    for record in job.records():
        assert record["qa_evaluations"] is None
        for pair in record["deduplicated_qa_pairs"]:
            assert pair["origin"] == "cutout"
            assert pair["question"] in record["chunks"][pair["segment_ids"][0] - 1]["text"]
    manifest = json.loads((job.out / "stage0_sdg/generation_result.json").read_text())
    assert manifest == {"schema_version": 1, "dataset_name": "corpus", "output_path": "corpus.jsonl"}


def test_a_key_and_an_address_in_the_environment_send_nothing(job, monkeypatch):
    with ScriptedLLM() as server:
        monkeypatch.setenv("NVIDIA_API_KEY", "made-up-key")
        monkeypatch.setenv("NVIDIA_API_BASE_URL", server.url)
        assert job.run(num_cutouts=5)["origin"] == "cutout"
        assert not server.calls
        assert job.run(qa_generation_model="scripted", similarity_threshold=1)["origin"] == "llm"
        assert server.calls[0].headers["authorization"] == "Bearer made-up-key"


def test_chunks_fit_the_model_with_its_prefix(job):
    prefix = "Represent this passage: "
    job.run(passage_prefix=prefix, passage_max_length=64, num_cutouts=0)
    backend = TextTokenizer.load(job.model).backend
    sizes = [
        len(backend.encode(prefix + chunk["text"])) for record in job.records() for chunk in record["chunks"]
    ]
    assert 48 < max(sizes) <= 64
    with pytest.raises(UserError, match="Raise chunk_tokens"):
        job.run(chunk_tokens=10)


def test_a_beir_folder_is_taken_as_it_is(job):
    rows = [
        {"_id": "7", "title": "Tides", "text": "moon " * 900},
        {"_id": "twin", "title": "Tides", "text": "moon " * 900},
        {"_id": "empty", "title": "", "text": ""},
    ]
    (job.docs / "corpus.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (job.docs / "queries.jsonl").write_text(json.dumps({"_id": "q", "text": "held out question " * 9}))
    (job.docs / "qrels").mkdir()
    (job.docs / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\nq\t7\t1\n")
    job.run(num_cutouts=5)
    records = job.records()
    assert [[chunk["passage_id"] for chunk in record["chunks"]] for record in records] == [
        ["7"],
        ["twin"],
        ["empty"],
    ]
    assert records[0]["chunks"][0]["text"] == ("Tides " + "moon " * 900).strip()
    assert len({record["file_name"][0] for record in records}) == 3
    assert "held out" not in json.dumps(records)
    (job.docs / "corpus.jsonl").write_text(json.dumps(rows[0]) + "\n{broken\n")
    with pytest.raises(UserError, match=r"corpus\.jsonl, line 2"):
        job.run()


def test_a_second_run_is_reused_without_heavy_imports_and_a_change_is_noticed(job):
    settings = job.settings(artifact_root=str(job.docs / "out"), num_cutouts=20)
    first = job.run(**settings)
    code = (
        "import json, sys; from embedsmith.generate.stage import *; "
        f"print(json.dumps([sdg(SdgConfig.of({settings!r})), [*sys.modules]]))"
    )
    (job.docs / "out/report.html").write_text("<p>" + "Our own report, not a document. " * 9)
    again, modules = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert again == first
    assert not {"torch", "transformers", "sklearn"} & set(modules)
    job.add("tides", sections=5)
    assert job.run(**settings)["chunks"] == first["chunks"] + 1


def test_one_long_document_is_enough(job):
    for path in job.docs.iterdir():
        path.unlink()
    job.add("tides", sections=15)
    assert job.run(num_cutouts=50)["documents"] == 1


def test_too_small_a_corpus_is_named_before_any_call(job):
    with ScriptedLLM() as server:
        (job.docs / "bread.md").unlink()
        (job.docs / "chess.md").write_text((job.docs / "tides.md").read_text())
        with pytest.raises(UserError, match=r"only one document.*a copy"):
            job.run(server)
        (job.docs / "chess.md").write_bytes("café ".encode("cp1252") * 20)
        with pytest.raises(UserError, match=r"only one document, tides\.md.*chess\.md \(unknown encoding"):
            job.run(server)
        (job.docs / "tides.md").unlink()
        with pytest.raises(UserError, match="No document could be read"):
            job.run(server)
        (job.docs / "chess.md").unlink()
        with pytest.raises(UserError, match="is empty"):
            job.run(server)
        assert not server.calls


def test_skipped_files_are_listed_and_a_copy_keeps_its_record(job):
    (job.docs / "logo.png").write_bytes(b"\x89PNG")
    (job.docs / "zz.md").write_text((job.docs / "tides.md").read_text())
    summary = job.run(num_cutouts=5)
    assert (summary["files"], summary["skipped"], summary["duplicate_chunks"]) == (5, 1, 4)
    listed = json.loads((job.out / "stage0_sdg/skipped_files.json").read_text())["skipped"]
    assert [entry["file"] for entry in listed] == ["logo.png"]
    assert (job.records()[-1]["chunks"], job.records()[-1]["duplicate_of"]) == ([], ["tides.md"])


def test_foreign_output_is_not_replaced(job):
    (job.out / "stage0_sdg").mkdir(parents=True)
    (job.out / "stage0_sdg/corpus.jsonl").write_text("mine")
    with pytest.raises(UserError, match="already there"):
        job.run()
    with pytest.raises(UserError, match="both the documents and the output"):
        job.run(output_dir=str(job.docs))


def test_bundles_follow_the_manifest_and_questions_cross_their_documents(job, tmp_path):
    job.add("bees")
    job.add("trains")
    manifest = tmp_path / "bundles.yaml"
    manifest.write_text("bundles:\n  - docs: [tides.md, ./bees.md]\n")
    with ScriptedLLM() as server:
        job.run(server, multi_doc=True, multi_doc_manifest=manifest, min_hops=2, num_sections=2)
    records = job.records()
    assert [record["file_name"] for record in records] == [
        ["tides.md", "bees.md"],
        ["bread.md", "chess.md"],
        ["trains.md"],
    ]
    first = records[0]
    assert first["bundle_id"] == hashlib.md5(b"bees.md||tides.md").hexdigest()
    assert [chunk["chunk_id"] for chunk in first["chunks"]] == list(range(1, 9))
    assert [chunk["doc_chunk_index"] for chunk in first["chunks"]] == [1, 2, 3, 4] * 2
    assert len(first["sections_structured"]) == 2
    assert all(pair["hop_count"] == 2 for pair in job.pairs())
    assert any(
        min(pair["segment_ids"]) <= 4 < max(pair["segment_ids"]) for pair in first["deduplicated_qa_pairs"]
    )
    manifest.write_text("[[tides.md, beez.md]]")
    with pytest.raises(UserError, match=r"bundle 1: 'beez\.md'.*Did you mean 'bees\.md'"):
        job.run(multi_doc=True, multi_doc_manifest=manifest)


def test_every_key_of_nvidias_recipe_is_accepted():
    keys = """corpus_id corpus_dir file_extensions min_text_length num_files sentences_per_chunk num_sections
        multi_doc bundle_size bundle_strategy max_docs_per_bundle multi_doc_manifest max_artifacts_per_type
        num_pairs query_counts reasoning_counts min_hops max_hops min_complexity similarity_threshold
        artifact_extraction_model artifact_extraction_provider qa_generation_model qa_generation_provider
        quality_judge_model quality_judge_provider embed_model embed_provider max_parallel_requests_for_gen
        nvidia_api_key nvidia_api_base_url output_dir artifact_path dataset_name buffer_size resume preview
        log_level"""
    assert set(keys.split()) <= set(SdgConfig.model_fields)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_hops": 3, "max_hops": 2}, "min_hops"),
        ({"dataset_name": "../up"}, "plain name"),
        ({"query_counts": {"contextual": 0}}, "above 0"),
        ({"nvidia_api_base_url": "localhost:8000"}, "http://localhost"),
        ({"nvidia_api_base_url": "http://me:hunter2@localhost/v1"}, "no user name"),
        ({"quality_judge_model": "judge"}, "qa_generation_model"),
        ({"qa_generation_model": "nvidia/some-model"}, "to send the documents to NVIDIA"),
        ({"qa_generation_model": "nvidia/some-model", "qa_generation_provider": "nvidia"}, "needs a key"),
        ({"qa_generation_model": "./no/such/model"}, "nvidia_api_base_url"),
        ({"base_model": "./no/such/model"}, "no model folder"),
        ({"corpus_dir": "./no/such/folder"}, "no file or folder"),
    ],
)
def test_bad_settings_name_the_fix(job, settings, message):
    with pytest.raises(UserError, match=message) as error:
        job.run(**settings)
    assert "hunter2" not in str(error.value)
