"""Rendered pages from training to the server, with an image-text model that starts from random weights."""

import base64
import json

import numpy as np
import pytest

import exported
import tiny
import tiny_images
from embedsmith import embed
from embedsmith.formats.images import as_data_url
from embedsmith.models.embedder import Embedder
from embedsmith.prepare.mine import MineConfig, mine
from embedsmith.records import ImagePassage
from tiny_images import page

WORD_LISTS = tiny_images.word_lists(64)
TRAINED, HELD_OUT = WORD_LISTS[:44], WORD_LISTS[44:]


def url(passage):
    return as_data_url(passage.read())


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("pages")
    rows = [
        {"query": " ".join(words), "pos_doc": [{"text": "", "image": url(page(words))}], "neg_doc": []}
        for words in TRAINED
    ]
    tiny.write_beir(root / "beir", [{"query": " ".join(words), "pos_doc": [""]} for words in HELD_OUT])
    pages = [{"_id": str(n), "image": url(page(words))} for n, words in enumerate(HELD_OUT)]
    tiny.write_jsonl(root / "beir" / "corpus.jsonl", pages)
    embed.finetune(
        artifact_root=root / "out",
        base_model=tiny_images.make_model(root / "base"),
        train_data_path=tiny.write_jsonl(root / "rows.jsonl", rows),
        is_causal=False,
        passages_per_batch=22,
        num_epochs=40,
        learning_rate=3e-3,
        embedding_lr_factor=1,
        temperature=0.1,
        keep_best=False,
        device="cpu",
    )
    return root


@pytest.fixture(scope="module")
def client(root):
    with exported.serving(exported.backend_of(root / "out"), max_images=3, max_image_pixels=5000) as client:
        yield client


def test_pages_that_were_never_seen_are_found(root):
    embed.eval(artifact_root=root / "out", eval_data_path=root / "beir", device="cpu")
    results = json.loads((root / "out" / "eval_results.json").read_text())
    assert results["base"]["Recall"]["Recall@1"] < 0.3  # chance is 0.05
    assert results["finetuned"]["Recall"]["Recall@1"] >= 0.7


@pytest.mark.parametrize("family", ["llava", "clip"])
def test_adapters_train_with_recomputed_activations_and_are_merged(root, tmp_path, family):
    base = tiny_images.make_model(tmp_path / "base", family)
    values = {"lora_dim": 2, "activation_checkpointing": True, "max_steps": 2, "learning_rate": 1e-2}
    data = {"train_data_path": root / "rows.jsonl", "keep_best": False}
    embed.finetune(artifact_root=tmp_path, base_model=base, device="cpu", **data, **values)
    before, after = (
        Embedder.load(each, "cpu").encode_passages([page(["moon"])]) for each in (base, tmp_path)
    )
    assert np.abs(after - before).max() > 1e-3


def test_mining_finds_pages_that_share_words(root):
    output = root / "mined" / "mined.json"
    paths = {"train_qa_file_path": str(root / "rows.jsonl"), "train_file_output_path": output}
    mine(MineConfig(model_name_or_path=str(root / "out"), hard_negatives_to_mine=1, device="cpu", **paths))
    rows = json.loads(output.read_text())["data"]
    words = {row["pos_doc"][0]["id"]: set(row["question"].split()) for row in rows}
    shared = [len(words[row["pos_doc"][0]["id"]] & words[row["neg_doc"][0]["id"]]) for row in rows]
    assert np.mean(shared) > 1.4  # two pages taken by chance share 0.7


def test_the_server_embeds_images_with_and_without_text(root, client):
    image = page(HELD_OUT[0])
    captioned = ImagePassage.of(image.read(), "hive honey")
    expected = Embedder.load(root / "out", "cpu").encode_passages([image, "rail", captioned, captioned])
    inputs = [url(image), "rail", f"hive honey {url(image)}", f'hive honey <img src="{url(image)}" />']
    for modality in (None, ["image", "text", "text_image", "text_image"]):
        answer = client.post("/v1/embeddings", json={"input": inputs, "modality": modality})
        np.testing.assert_allclose([row["embedding"] for row in answer.json()["data"]], expected, atol=1e-5)
    assert "image" in client.get("/v1/models").json()["data"][0]["modalities"]


IMAGE = url(page(["moon"]))
HALF = "data:image/png;base64," + base64.b64encode(page(["moon"]).read()[:70]).decode()


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"input": "pages/1.png", "modality": "image"}, 400, "No address is fetched"),
        ({"input": IMAGE, "input_type": "query"}, 400, "only be a passage"),
        ({"input": [IMAGE], "modality": ["image", "image"]}, 400, "one for each"),
        ({"input": f"{IMAGE} {IMAGE}"}, 400, "more than one image"),
        ({"input": f"moon {IMAGE}", "modality": "image"}, 400, "text_image"),
        ({"input": ["moon", "data:image/png;base64,AAAA"]}, 400, "input 1 is damaged"),
        ({"input": HALF}, 400, "damaged"),
        ({"input": [IMAGE] * 4}, 413, "the most is 3"),
        ({"input": url(page(["moon"], (100, 51)))}, 413, "5,000 pixels"),
    ],
    ids=range(9),
)
def test_the_server_refuses_bad_images(client, body, status, cause):
    answer = client.post("/v1/embeddings", json=body)
    assert answer.status_code == status
    assert cause in answer.json()["error"]["message"]
