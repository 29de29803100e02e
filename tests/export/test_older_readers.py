"""What transformers 4 and text-embeddings-inference read in a saved folder."""

import json

import pytest

from embedsmith.models.embedder import Embedder
from embedsmith.models.reranker import Reranker

SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_bytes())


@pytest.mark.parametrize(
    ("family", "given", "expected"),
    [
        (
            "llama",
            {"rope_parameters": SCALING | {"rope_theta": 50.0}},
            {"rope_theta": 50.0, "rope_scaling": SCALING},
        ),
        ("qwen3", {"rope_theta": 70.0}, None),
        (
            "modernbert",
            {"global_rope_theta": 50.0, "local_rope_theta": 5.0, "global_attn_every_n_layers": 2},
            None,
        ),
    ],
)
def test_rotary_settings_keep_their_older_names(tiny_model, tmp_path, family, given, expected):
    model = Embedder.load(tiny_model(family, **given), "cpu", pooling="last")
    model.save(tmp_path)
    config = read(tmp_path, "config")
    assert config | (expected or given) == config and config["architectures"]
    assert read(tmp_path, "tokenizer_config")["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert read(tmp_path, "sentence_bert_config") == {"max_seq_length": 128, "do_lower_case": False}
    pooling = read(tmp_path, "1_Pooling/config")
    assert (pooling["pooling_mode_lasttoken"], pooling["pooling_mode_mean_tokens"]) == (True, False)
    again = Embedder.load(tmp_path, "cpu")
    assert again.network.model.config.rope_parameters == model.network.model.config.rope_parameters


def test_a_bidirectional_decoder_cannot_be_run_causally_by_mistake(tiny_model, tmp_path):
    Embedder.load(tiny_model("llama"), "cpu", is_causal=False).save(tmp_path)
    assert read(tmp_path, "config")["use_bidirectional_attention"] is True
    assert read(tmp_path, "tokenizer_config")["tokenizer_class"] == "TokenizersBackend"


def test_a_reranker_is_a_classifier_with_one_label(tiny_reranker, tmp_path):
    Reranker.load(tiny_reranker, "cpu").save(tmp_path)
    config = read(tmp_path, "config")
    assert config["architectures"] == ["BertForSequenceClassification"]
    assert len(config["id2label"]) == len(config["label2id"]) == 1
    assert "token_type_ids" in read(tmp_path, "tokenizer_config")["model_input_names"]
