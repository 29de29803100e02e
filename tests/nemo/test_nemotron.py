import pytest

from embedsmith import pipeline
from embedsmith.errors import UserError
from embedsmith.nemo.nemotron import profile, translate


@pytest.mark.parametrize("recipe", [pipeline.embed, pipeline.rerank])
def test_the_llama_profile_fits_every_stage_and_names_no_llm(recipe):
    configs = recipe.configure(list(pipeline.STAGES), "llama", {}, chained=True)
    assert configs["finetune"].model == f"nvidia/llama-nemotron-{pipeline.COMMANDS[recipe.kind]}-1b-v2"
    assert configs["finetune"].grouped
    assert configs["prep"].base_model == "nvidia/llama-nemotron-embed-1b-v2"
    assert configs["prep"].query_prefix == configs["eval"].query_prefix == "query: "
    assert not configs["sdg"].uses_llm


def test_other_profiles():
    assert profile("default", "embedder") == {}
    assert profile("mine.yaml", "embedder") is None


def test_their_keys_are_renamed_or_dropped():
    theirs = {"max_length": 64, "normalize": False, "batch_size": 4, "run": {"env": {}}}
    embed = pipeline.embed.configure(["eval"], None, theirs, chained=False)["eval"]
    assert embed.spec_changes() == {"query_max_length": 64, "passage_max_length": 64, "l2_normalize": False}
    shorter = pipeline.embed.configure(["eval"], "llama", {"query_max_length": 8}, chained=False)["eval"]
    assert (shorter.query_max_length, shorter.passage_max_length) == (8, 512)
    rerank = pipeline.rerank.configure(["eval"], None, {"max_length": 64}, chained=False)["eval"]
    assert (rerank.rerank_max_length, rerank.passage_max_length) == (64, None)
    assert translate("finetune", {"optimizer_backend": "auto", "num_labels": 1}) == {}
    with pytest.raises(UserError, match="num_labels"):
        translate("finetune", {"num_labels": 2})


@pytest.mark.parametrize(
    ("model", "allow", "trusted"),
    [("nvidia/x", False, True), ("other/x", False, False), ("other/x", True, True)],
)
def test_untrusted_code_needs_its_own_permission(model, allow, trusted):
    values = {"base_model": model, "trust_remote_code": True, "allow_untrusted_remote_code": allow}
    assert translate("finetune", values)["trust_remote_code"] is trusted


def test_wandb_starts_only_when_enabled(monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "search")
    monkeypatch.setenv("WANDB_TAGS", "a, b")
    assert translate("finetune", {}) == {}
    monkeypatch.setenv("WANDB_ENABLED", "true")
    assert translate("finetune", {}) == {"wandb": {"project": "search", "tags": ["a", "b"]}}
