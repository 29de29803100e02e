import shutil
from pathlib import Path

import pytest

import tiny
from embedsmith.export import build
from embedsmith.generate import endpoint
from faulty import run

_TRAIN_YAML = """\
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
    q_max_len: 32
    p_max_len: 32
step_scheduler: {num_epochs: 1, global_batch_size: 4, local_batch_size: 4, ckpt_every_steps: 2}
optimizer: {_target_: torch.optim.AdamW, lr: 1.0e-3}
checkpoint: {checkpoint_dir: out/trained, max_recent_checkpoints: 1}
"""


@pytest.fixture(scope="session")
def inputs(tmp_path_factory, tiny_model):
    """Documents, labelled pairs, a model and an AutoModel config, which commands name by relative paths."""
    root = tmp_path_factory.mktemp("inputs")
    shutil.copytree(tiny_model("bert", num_hidden_layers=1), root / "base")
    tiny.write_documents(root / "docs", 12)
    tiny.write_jsonl(root / "pairs.jsonl", tiny.labelled_rows(16))
    (root / "train.yaml").write_text(_TRAIN_YAML)
    return root


@pytest.fixture(scope="session")
def traced_once():
    """Tracing takes seconds and writes nothing. A graph is kept for each set of weights."""
    real, traces = build.trace, {}

    def trace(model, opset):
        if (key := (model.identity, opset)) not in traces:
            traces[key] = real(model, opset)
        return traces[key].clone()

    return trace


@pytest.fixture
def here(inputs, tmp_path, monkeypatch, traced_once):
    """Work in a copy of the inputs. Returns the output folder."""
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "here"))
    monkeypatch.setattr(build, "trace", traced_once)
    monkeypatch.setattr(endpoint, "FIRST_DELAY", 0.0001)
    for name in ("NVIDIA_API_KEY", "NVIDIA_API_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    return Path("out")


@pytest.fixture(scope="session")
def finished_run(inputs, tmp_path_factory):
    root = shutil.copytree(inputs, tmp_path_factory.mktemp("finished") / "here")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        for stage in ("sdg", "prep", "finetune", "eval"):
            assert run(stage) == 0
    return root / "out"


@pytest.fixture
def out(here, finished_run):
    """A run that has finished up to eval."""
    shutil.copytree(finished_run, here, symlinks=True)
    return here
