"""Save a sample of every stored format, as the importable embedsmith writes it. Run once for each release:

PYTHONPATH=tests python tests/samples/make.py
"""

import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from safetensors import safe_open
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoModel, BertConfig, PreTrainedTokenizerFast

import embedsmith
import tiny
from embedsmith.cli.main import main
from embedsmith.hashing import digest
from embedsmith.search.vectors import VectorCache
from embedsmith.train.checkpoints import Checkpoints
from released import QUESTION, SAMPLES, write_weights
from scripted_llm import ScriptedLLM

TRAIN_YAML = """\
recipe: TrainBiEncoderRecipe
temperature: 0.05
model: {_target_: nemo_automodel.NeMoAutoModelBiEncoder.from_pretrained, pretrained_model_name_or_path: base}
dataset:
  _target_: nemo_automodel.components.datasets.llm.retrieval_dataset.RetrievalDatasetConfig
  data_dir_list: pairs.jsonl
  n_passages: 2
dataloader:
  collate_fn:
    _target_: nemo_automodel.components.datasets.llm.BiEncoderCollator
    q_max_len: 16
    p_max_len: 32
step_scheduler: {num_epochs: 1, global_batch_size: 2, local_batch_size: 2, ckpt_every_steps: 2}
optimizer: {_target_: torch.optim.AdamW, lr: 1.0e-3}
checkpoint: {checkpoint_dir: trained}
"""
shapes = {}


def run(words, status=0):
    assert main(words.split()) == status


def seed_weights(folder):
    for path in Path(folder).rglob("*.safetensors"):
        with safe_open(path, "np") as stored:
            shapes[path.as_posix()] = {name: stored.get_slice(name).get_shape() for name in stored.keys()}  # noqa: SIM118
        path.unlink()
        write_weights(path, shapes[path.as_posix()])
    for path in Path(folder).glob(".embedsmith/finetune.json"):
        manifest = json.loads(path.read_bytes())
        manifest["files"] = {name: [digest(Path(folder, name))] for name in manifest["files"]}
        path.write_text(json.dumps(manifest, indent=2) + "\n")
    for path in Path(folder).rglob("progress.json"):
        progress = json.loads(path.read_bytes())
        progress["digests"] = {name: digest(path.parent / name) for name in progress["digests"]}
        path.write_text(json.dumps(progress, indent=2) + "\n")


def make_base():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *" ".join(tiny.TOPICS.values()).split(), *tiny.FILLER]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]").save_pretrained("base")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=len(words), max_position_embeddings=96, **sizes)
    AutoModel.from_config(config).save_pretrained("base")
    seed_weights("base")


def make():
    make_base()
    tiny.write_documents(Path("docs"), 4)
    tiny.write_jsonl(Path("pairs.jsonl"), tiny.labelled_rows(8, negatives=1))
    Path("train.yaml").write_text(TRAIN_YAML)
    with ScriptedLLM() as server:
        sdg = "embed sdg -o run corpus_dir=docs base_model=base similarity_threshold=1 questions_per_chunk=2"
        run(sdg := f"{sdg} qa_generation_model=scripted nvidia_api_base_url={server.url}")
    run("embed prep -o run base_model=base")
    run("embed finetune -o run base_model=base max_steps=2 keep_best=false")
    data = "train_data_path=run/stage1_data_prep/train_mined.automodel.json"
    run(f"embed finetune -o towers base_model=base max_steps=1 keep_best=false keep_index=true {data}")
    shutil.rmtree("towers/stage2_finetune")
    embedsmith.Embedder.load("base", "cpu", pooling="colbert").save(Path("late"))
    save = Checkpoints.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(Checkpoints, "save", save_and_stop):
        run("train train.yaml --device cpu", 130)
    for folder in ("run", "towers", "late", "trained"):
        seed_weights(folder)
    run("embed eval -o run eval_compact=false k_values=[1,3]")
    for folder in ("run", "towers"):
        run(f"embed export -o {folder} cpu_int8=false check_tokens=200")
    run("data normalize --data-dir-list pairs.jsonl -o bundle")

    models = {name: embedsmith.Embedder.load(name, "cpu") for name in ("run", "towers", "late")}
    hits = embedsmith.Search("run", device="cpu").hits(QUESTION, 3)
    for name in ("run", "late"):
        VectorCache(Path("cache")).encode(models[name], [QUESTION], "query")
    expected = {
        "sdg": sdg,
        "hits": {name: [hit.id for hit in found] for name, found in hits.items()},
        "vectors": {name: model.encode_queries([QUESTION])[0].tolist() for name, model in models.items()},
    }
    for name, values in {"expected": expected, "shapes": shapes}.items():
        Path(f"{name}.json").write_text(json.dumps(values) + "\n")


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    make()
    left_out = shutil.ignore_patterns("*.safetensors", "*.onnx", "*.lock", "report.html", "vectors")
    shutil.copytree(".", SAMPLES / embedsmith.__version__, symlinks=True, ignore=left_out)
