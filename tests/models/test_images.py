"""Images against each family's own processor and model, one input at a time. Runs on a GPU too."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoProcessor

import tiny_images
from embedsmith.errors import UserError
from embedsmith.formats.images import decode_image
from embedsmith.models.embedder import Embedder
from embedsmith.models.reranker import Reranker
from embedsmith.records import ImagePassage, text_of
from tiny_images import page

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
MIXED = [
    page(["moon"]),
    "hive honey",
    page(["oven", "wax"], (90, 40), "flour and yeast"),
    "rail",
    page(["peg"]),
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: tiny_images.make_model(tmp_path_factory.mktemp(family), family))


@torch.no_grad()
def plain_vector(model, processor, passage):
    text = text_of(passage)
    image = decode_image(passage.read()) if isinstance(passage, ImagePassage) else None
    if model.config.model_type not in ("clip", "siglip"):
        mark = str(processor.image_token).replace(
            "<|image_pad|>", "<|vision_start|><|image_pad|><|vision_end|>"
        )
        text = f"doc: {mark} {text}".strip() if image else f"doc: {text}"
        inputs = processor(text=[text], images=image and [[image]], return_tensors="pt")
        return torch.nn.functional.normalize(model(**inputs).last_hidden_state.mean(1))[0]
    padding = "max_length" if model.config.model_type == "siglip" else False
    ids = processor.tokenizer([f"doc: {text}"], padding=padding, return_tensors="pt").input_ids
    pixels = processor(images=image or decode_image(MIXED[0].read()), return_tensors="pt").pixel_values
    both = model(input_ids=ids, pixel_values=pixels)
    return torch.nn.functional.normalize(both.text_embeds * bool(text) + both.image_embeds * bool(image))[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", tiny_images.FAMILIES)
def test_vectors_equal_the_plain_models_before_and_after_saving(folder_of, tmp_path, device, family):
    folder = folder_of(family)
    model, processor = AutoModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    expected = torch.stack([plain_vector(model, processor, passage) for passage in MIXED])
    assert (expected[0] - expected[4]).abs().max() > 1e-4
    embedder, tolerance = (
        Embedder.load(folder, device, passage_prefix="doc: "),
        1e-5 if device == "cpu" else 0.05,
    )
    np.testing.assert_allclose(embedder.encode_passages(["rail"]), expected[3:4], atol=tolerance)
    np.testing.assert_allclose(embedder.encode_passages(MIXED), expected, atol=tolerance)
    embedder.save(tmp_path)
    again = Embedder.load(tmp_path, device)
    np.testing.assert_allclose(again.encode_passages(MIXED), expected, atol=tolerance)
    assert again.identity == embedder.identity


@pytest.mark.parametrize("family", ["llava", "clip", "siglip"])
def test_sentence_transformers_opens_the_saved_model(folder_of, tmp_path, family):
    embedder = Embedder.load(folder_of(family), "cpu")
    embedder.save(tmp_path)
    peer, image = SentenceTransformer(str(tmp_path), device="cpu"), decode_image(MIXED[0].read())
    image = {"image": image, "text": "<image>"} if family == "llava" else image
    found = np.concatenate([peer.encode([image]), peer.encode(["hive honey", "rail"])])
    np.testing.assert_allclose(found, embedder.encode_passages([MIXED[0], "hive honey", "rail"]), atol=1e-5)


def first_state(embedder, text):
    embedder.network.spec = embedder.spec.changed(pooling="cls")
    return embedder.run([text])[0]


@pytest.mark.parametrize("family", ["llava", "mistral3"])
def test_is_causal_reaches_only_the_language_tower(folder_of, family):
    first_states, features = {}, {}
    for causal in (True, False):
        embedder = Embedder.load(folder_of(family), "cpu", is_causal=causal)
        embedder.network.model.multi_modal_projector.register_forward_hook(
            lambda _, __, output, causal=causal: features.update({causal: output})
        )
        texts = embedder.tokenizer.texts([MIXED[0], MIXED[4]], "passage")
        first_states[causal] = [first_state(embedder, text) for text in texts]
    assert torch.equal(*features.values())
    assert torch.equal(*first_states[True])
    assert not torch.allclose(*first_states[False], atol=1e-5)


def test_automodels_bidirectional_type_loads_as_the_stock_one(folder_of, tmp_path):
    expected = Embedder.load(folder_of("mistral3"), "cpu", is_causal=False)
    for path in folder_of("mistral3").iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    config = json.loads((tmp_path / "config.json").read_text())
    for part in (config, config["text_config"]):
        part["model_type"] += "_bidirec"
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = Embedder.load(tmp_path, "cpu").encode_passages(MIXED)
    np.testing.assert_allclose(found, expected.encode_passages(MIXED), atol=1e-5)


def test_text_is_cut_and_stays_text_and_the_image_is_whole(folder_of):
    tokenizer = Embedder.load(folder_of("llava"), "cpu", passage_max_length=8).tokenizer
    image_id = tokenizer.backend.token_to_id("<image>")
    (text,) = tokenizer.texts(
        [page(["moon"], text="an <image> tag " + "hive " * 50)], "passage", cut_side="left"
    )
    assert text.cut
    assert (text.ids == image_id).sum() == 16
    assert len(text.ids) <= 16 + 8


@pytest.mark.parametrize("family", ["idefics3", "mistral3", "qwen2_vl"])
def test_image_settings_change_the_input_and_are_saved(folder_of, tmp_path, family):
    own = Embedder.load(folder_of(family), "cpu")
    Embedder.load(folder_of(family), "cpu", use_text_in_document=False, image_longest_edge=32).save(tmp_path)
    changed, bare = Embedder.load(tmp_path, "cpu"), ImagePassage.of(MIXED[2].read())
    np.testing.assert_allclose(*changed.encode_passages([MIXED[2], bare]), atol=1e-6)
    before, after = (len(each.tokenizer.texts([bare], "passage")[0].ids) for each in (own, changed))
    assert after < before
    assert own.identity != changed.identity


@pytest.mark.parametrize("family", ["llava", "mistral3", "gemma3"])  # without and with a stock classifier
def test_a_reranker_reads_images(folder_of, tmp_path, family):
    reranker = Reranker.load(folder_of(family), "cpu", new_head=True, prompt_template="{query}\n{passage}")
    pairs = [("which moon?", passage) for passage in MIXED]
    scores = reranker.score(pairs)
    assert abs(scores[0] - scores[4]) > 1e-6
    reranker.save(tmp_path)
    again = Reranker.load(tmp_path, "cpu")
    np.testing.assert_allclose([again.score([pair])[0] for pair in pairs], scores, atol=1e-5)


def test_nemotron_runs_its_own_code_only_when_allowed(folder_of, tmp_path):
    folder = folder_of("nemotron")
    with pytest.raises(UserError, match="trust_remote_code"):
        Embedder.load(folder, "cpu")
    plain = AutoModel.from_pretrained(folder, trust_remote_code=True)
    plain.processor.max_input_tiles = 2
    images = [decode_image(each.read()) if isinstance(each, ImagePassage) else "" for each in MIXED]
    with torch.no_grad():
        passages = plain.encode_documents(images, [*map(text_of, MIXED)])
        expected = torch.nn.functional.normalize(torch.cat([plain.encode_queries(["moon"]), passages]))
    Embedder.load(folder, "cpu", True, max_input_tiles=2).save(tmp_path)
    embedder = Embedder.load(tmp_path, "cpu", True)
    found = np.concatenate([embedder.encode_queries(["moon"]), embedder.encode_passages(MIXED)])
    np.testing.assert_allclose(found, expected, atol=1e-5)

    causal = Embedder.load(folder, "cpu", True, is_causal=True)
    texts = causal.tokenizer.texts([MIXED[0], MIXED[4]], "passage")
    assert torch.equal(*(first_state(causal, text) for text in texts))
    assert not torch.equal(*(first_state(embedder, text) for text in texts))


def test_refusals(folder_of, tiny_embedder, tiny_reranker):
    with pytest.raises(UserError, match="reads only text"):
        Embedder.load(tiny_embedder, "cpu").encode_passages(MIXED)
    with pytest.raises(UserError, match="reads only text"):
        Reranker.load(tiny_reranker, "cpu").rank("moon", MIXED)
    with pytest.raises(UserError, match="too thin"):
        Embedder.load(folder_of("clip"), "cpu").encode_passages([page(["moon"], (1, 5000))])
    with pytest.raises(UserError, match="no token vectors"):
        Embedder.load(folder_of("clip"), "cpu", pooling="colbert")
    with pytest.raises(UserError, match="Use image_longest_edge"):
        Embedder.load(folder_of("llava"), "cpu", max_input_tiles=2)
