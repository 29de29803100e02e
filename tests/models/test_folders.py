"""Model folders, against sentence-transformers in both directions."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import tiny
from embedsmith.errors import UserError
from embedsmith.models.embedder import Embedder
from embedsmith.models.folder import NEMOTRON_TEMPLATE
from embedsmith.models.reranker import Reranker
from embedsmith.models.source import model_digest, resolve_model
from embedsmith.search.vectors import VectorCache

TEXTS = [*tiny.texts(6), " ".join(tiny.texts(20)), "  Spaces {and} BRACES \n"]
PAIRS = [("{passage} which {0} hive?", text) for text in TEXTS]


def assert_same_vectors(ours, theirs):
    np.testing.assert_allclose(ours.encode_queries(TEXTS), theirs.encode_query(TEXTS), atol=1e-5)
    np.testing.assert_allclose(ours.encode_passages(TEXTS), theirs.encode_document(TEXTS), atol=1e-5)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", ["bert", "mpnet"])
@pytest.mark.parametrize(
    "pooling", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
)
@pytest.mark.parametrize("include_prompt", [True, False])
def test_pooling_prompts_and_dense_layers_survive_both_ways(
    tiny_model, tmp_path, family, pooling, include_prompt
):
    theirs = SentenceTransformer(
        modules=[
            modules.Transformer(str(tiny_model(family)), max_seq_length=48, do_lower_case=include_prompt),
            modules.Pooling(32, pooling, include_prompt=include_prompt),
            modules.Dense(32, 16),
            modules.Dense(16, 8, bias=False, activation_function=torch.nn.Identity()),
            modules.Normalize(),
        ],
        prompts={"query": "find the hive: ", "document": "text: "},
        device="cpu",
    )
    theirs.save(str(tmp_path / "theirs"), create_model_card=False)
    theirs = SentenceTransformer(str(tmp_path / "theirs"), device="cpu")
    ours = Embedder.load(tmp_path / "theirs", device="cpu")
    assert_same_vectors(ours, theirs)
    ours.save(tmp_path / "ours")
    assert_same_vectors(ours, SentenceTransformer(str(tmp_path / "ours"), device="cpu"))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_changed_settings_are_saved_with_the_model(tiny_model, tmp_path, family):
    changes = {"pooling": "last", "query_prefix": "q: ", "add_eos_token": True, "is_causal": False}
    ours = Embedder.load(tiny_model(family), device="cpu", l2_normalize=False, **changes)
    assert list(ours.tokenizer.texts(["bee"], "passage")[0].ids).count(2) == 1
    ours.save(tmp_path)
    assert_same_vectors(ours, SentenceTransformer(str(tmp_path), device="cpu"))
    np.testing.assert_array_equal(
        Embedder.load(tmp_path, "cpu").encode_queries(TEXTS), ours.encode_queries(TEXTS)
    )


def test_what_sentence_transformers_cannot_say_is_kept_too(tiny_embedder, tmp_path):
    ours = Embedder.load(tiny_embedder, pooling="weighted_avg", l2_normalize=False, query_max_length=7)
    ours.save(tmp_path)
    assert Embedder.load(tmp_path).spec == ours.spec
    edit(tmp_path / "embedsmith.json", version=99)
    with pytest.raises(UserError, match="newer embedsmith"):
        Embedder.load(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bert", {}),
        ("modernbert", {"prompt_template": 'say "{{x}}" {% raw %} \\ é {query}\n{passage}'}),
        ("qwen3", {"prompt_template": NEMOTRON_TEMPLATE, "add_eos_token": True}),
        ("llama", {"prompt_template": NEMOTRON_TEMPLATE, "pooling": "avg", "is_causal": False}),
        ("llama", {"prompt_template": NEMOTRON_TEMPLATE, "pooling": "avg", "score_temperature": 0.25}),
    ],
)
def test_a_saved_reranker_scores_the_same_everywhere(tiny_model, tmp_path, family, changes):
    ours = Reranker.load(tiny_model(family, classifier=True), device="cpu", **changes)
    ours.save(tmp_path)
    scores = ours.score(PAIRS)
    np.testing.assert_allclose(CrossEncoder(str(tmp_path), device="cpu").predict(PAIRS), scores, atol=2e-5)
    np.testing.assert_allclose(Reranker.load(tmp_path, "cpu").score(PAIRS), scores, atol=1e-6)
    assert [hit.position for hit in ours.rank(PAIRS[0][0], TEXTS, top_k=3)] == list(np.argsort(-scores)[:3])


def test_braces_in_text_stay_text(tiny_model):
    tokenizer = Reranker.load(
        tiny_model("llama", classifier=True), prompt_template="q:{query} p:{passage}"
    ).tokenizer
    ids = tokenizer.pairs([("{passage}", "{query} {0}")])[0].ids
    assert tokenizer.backend.decode(ids) == "q:{passage} p:{query} {0}"


@pytest.mark.parametrize("model", [Embedder, Reranker])
def test_nvidias_bidirectional_checkpoints_load_without_their_code(tiny_model, tmp_path, model):
    stock = tiny_model("llama", classifier=model is Reranker)
    folder = shutil.copytree(stock, tmp_path / "model")
    (folder / "theirs.py").write_text("raise SystemExit('remote code ran')")
    auto_map = {"AutoConfig": "theirs.Config", "AutoModel": "theirs.Model"}
    edit(
        folder / "config.json", model_type="llama_bidirec", auto_map=auto_map, pooling="avg", temperature=0.5
    )
    loaded = model.load(folder, trust_remote_code=model is Reranker)
    if model is Embedder:
        expected = Embedder.load(stock, is_causal=False).encode_passages(TEXTS)
        np.testing.assert_allclose(loaded.encode_passages(TEXTS), expected, atol=1e-6)
        assert not np.allclose(Embedder.load(stock).encode_passages(TEXTS), expected, atol=1e-2)
    else:
        expected = Reranker.load(stock, is_causal=False, pooling="avg", prompt_template=NEMOTRON_TEMPLATE)
        np.testing.assert_allclose(loaded.score(PAIRS), 2 * expected.score(PAIRS), atol=1e-5)


@pytest.mark.parametrize("model", [Embedder, Reranker])
def test_a_text_model_is_extracted_from_a_composite_one(tiny_model, tmp_path, model):
    from transformers import AutoConfig, AutoModel

    text = tiny_model("ministral3")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "mistral3", text_config=AutoConfig.from_pretrained(text), vision_config=vision
    )
    whole = AutoModel.from_config(config)
    whole.language_model.load_state_dict(AutoModel.from_pretrained(text).state_dict())
    whole.save_pretrained(tmp_path / "whole")
    tiny.make_tokenizer("ministral3").save_pretrained(tmp_path / "whole")
    loaded = model.load(tmp_path / "whole", extract_submodel="language_model", trainable=True)
    loaded.save(tmp_path / "text")
    again = model.load(tmp_path / "text")
    if model is Embedder:
        np.testing.assert_allclose(
            again.encode_queries(TEXTS), Embedder.load(text).encode_queries(TEXTS), atol=1e-6
        )
    else:
        np.testing.assert_allclose(again.score(PAIRS), loaded.score(PAIRS), atol=1e-6)
    with pytest.raises(UserError, match="Its parts are"):
        model.load(tmp_path / "whole", extract_submodel="language", trainable=True)


def test_unusable_models_name_the_cause(tiny_embedder, tiny_reranker, tmp_path):
    def refused(cause, name, model=Embedder, **changes):
        with pytest.raises(UserError, match=cause):
            model.load(name, **changes)

    refused("no model folder", tmp_path / "absent")
    refused("holds no model", tmp_path)
    refused("is a reranker", tiny_reranker)
    refused("no trained scoring head", tiny_embedder, Reranker)
    refused("Set 160 or less", tiny_embedder, passage_max_length=512)
    refused("Did you mean 'pooling'", tiny_embedder, poling="cls")
    refused("must hold", tiny_reranker, Reranker, prompt_template="{query}")
    folder = shutil.copytree(tiny_embedder, tmp_path / "copy")
    edit(folder / "config.json", num_hidden_layers=3)
    refused("do not fit", folder)
    edit(folder / "config.json", model_type="homemade", auto_map={"AutoModel": "code.Model"})
    refused("trust_remote_code", folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    refused("pickled weights are never loaded", folder)


def test_run_folders_and_latest_resolve(tiny_embedder, tmp_path):
    step = shutil.copytree(tiny_embedder, tmp_path / "epoch_0_step_3" / "model" / "consolidated")
    (tmp_path / "LATEST.txt").write_text("epoch_0_step_3\n")
    for name in ("", "LATEST", "LATEST/model", "LATEST/model/consolidated", "epoch_0_step_3"):
        assert resolve_model(tmp_path / name) == step
    assert model_digest(tmp_path) == model_digest(tiny_embedder)
    assert (
        Embedder.load(tiny_embedder, tokenizer=tmp_path / "LATEST").identity == Embedder.load(step).identity
    )
    edit(step / "config.json", layer_norm_eps=0.1)
    assert model_digest(tmp_path) != model_digest(tiny_embedder)


def test_the_vector_cache_is_hit_only_when_nothing_changed(tiny_embedder, tiny_model, tmp_path):
    cache = VectorCache(tmp_path / "cache")

    def embedded(texts, folder=tiny_embedder, role="passage", **changes):
        embedder, seen = Embedder.load(folder, **changes), []
        encode = embedder.encode
        embedder.encode = lambda texts, *rest: seen.extend(texts) or encode(texts, *rest)
        np.testing.assert_allclose(cache.encode(embedder, texts, role), encode(texts, role), atol=1e-5)
        return len(seen)

    assert embedded(TEXTS + TEXTS) == len(TEXTS)
    assert embedded([*TEXTS[::-1], "new"]) == 1
    Embedder.load(tiny_embedder).save(tmp_path / "saved")
    assert embedded(TEXTS, tmp_path / "saved") == 0
    for shard in cache.folder.glob("*/*.npz"):
        data = bytearray(shard.read_bytes())
        data[len(data) // 2] ^= 0xFF
        shard.write_bytes(data)
    assert embedded(TEXTS) == len(TEXTS)
    for changes in (
        {"passage_prefix": "p: "},
        {"passage_max_length": 9},
        {"pooling": "cls"},
        {"role": "query"},
    ):
        assert embedded(TEXTS, **changes) == len(TEXTS)
    assert embedded(TEXTS, tiny_model("bert", initializer_range=0.2)) == len(TEXTS)
