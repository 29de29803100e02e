"""Reading AutoModel's YAML: its defaults, its spellings, and what is refused."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import automodel
from embedsmith.errors import UserError
from embedsmith.nemo import key_tables
from embedsmith.nemo.automodel import read_train_config
from embedsmith.nemo.model_defaults import with_model_defaults
from embedsmith.settings import parse_overrides


@pytest.fixture
def read(tmp_path):
    def translated(flags="", values=None):
        path = automodel.write(tmp_path / "config.yaml", values or automodel.config())
        return read_train_config(path, parse_overrides(flags.split()))

    return translated


def test_what_is_left_out_gets_automodels_default(read):
    bare = {key: automodel.config()[key] for key in ("recipe", "model")}
    config = read("--dataset.data_dir_list rows.jsonl --optimizer._target_ torch.optim.AdamW", bare)
    expected = {
        **{"temperature": 1, "dropout": True, "positives": "first", "seed": 42, "batching": "groups"},
        **{"global_batch_size": 32, "local_batch_size": 1, "train_n_passages": 5, "num_epochs": 10},
        **{"learning_rate": 1e-3, "lr_warmup_steps": 0, "lr_decay_style": "constant", "max_grad_norm": 1},
        **{"query_prefix": "", "passage_max_length": 512, "add_bos_token": False, "add_eos_token": False},
        **{
            "checkpoint_every_steps": 100,
            "save_checkpoint_every_epoch": True,
            "max_recent_checkpoints": None,
        },
        **{"strategy": "fsdp2", "trust_remote_code": False, "lora_dim": None, "wandb": None},
    }
    assert config.model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    ("flags", "setting", "value"),
    [
        ("--optimizer.lr 5e-6", "learning_rate", 5e-6),
        ("--optimizer.betas (0.8,0.9)", "adam_betas", (0.8, 0.9)),
        ("--distributed.dp_size none --distributed.strategy DDP", "strategy", "ddp"),
        ("--distributed.activation_checkpointing selective", "activation_checkpointing", True),
        ("--model.attn_implementation flash_attention_2 --compile.enabled true", "pooling", None),
        ("--model.revision abc", "base_model", "some/model@abc"),
        ("--dataset.cycle_positive_docs True", "positives", "cycle"),
        ("--dataset.do_shuffle true", "shuffle_before_select", False),
        ("--dataloader.collate_fn.use_dataset_instruction true", "query_prefix", ""),
        ("--dataset.use_dataset_instruction true", "use_dataset_instruction", False),
        ("--step_scheduler.num_epochs none --step_scheduler.max_steps 900", "num_epochs", 900),
        ("--step_scheduler.preemption_signal term", "preemption_signal", "SIGTERM"),
        ("--step_scheduler.preemption_signal [2]", "preemption_signal", "SIGINT"),
        ("--peft.dim 4", "lora_target_modules", ["*_proj"]),
        ("--peft.target_modules q_proj", "lora_target_modules", ["q_proj"]),
        ("--wandb.project p --wandb.save_dir d", "wandb", {"project": "p", "dir": "d"}),
        ("--wandb.project p --wandb.enable false", "wandb", None),
        ("--dist_env.timeout_minutes 1", "timeout_minutes", 30),
        ("--max_tokens_in_memory 2048", "max_tokens_in_memory", 2048),
    ],
)
def test_a_flag_reaches_its_setting(read, flags, setting, value):
    assert getattr(read(flags), setting) == value


def test_a_dataset_may_sit_inside_its_loader(read):
    values = automodel.config()
    values["dataloader"]["dataset"] = values.pop("dataset") | {
        "_target_": f"{automodel.LLM}.make_retrieval_dataset"
    }
    assert read("", values) == read()
    assert read("--dataloader.dataset.n_passages 7", values) == read("--dataset.n_passages 7", values)
    with pytest.raises(UserError, match=r"'dataloader\.dataset\.n_passages'"):
        read("--dataloader.dataset.n_passages 0", values)


def test_environment_variables_are_filled_in(read, monkeypatch):
    monkeypatch.setenv("DATA", "/d")
    sources = ["$DATA/a.json", {"path": "${oc.env:DATA}/b.json", "num_samples": "${COUNT,3}"}]
    values = automodel.config(dataset={"data_dir_list": sources})
    assert read("", values).model_dump()["train_data_path"] == [
        "/d/a.json",
        {"path": "/d/b.json", "num_samples": 3},
    ]
    monkeypatch.delenv("DATA")
    with pytest.raises(UserError, match="DATA is not set"):
        read("", values)


def test_a_file_from_windows_reads_the_same(read, tmp_path):
    text = yaml.safe_dump(automodel.config()).replace("\n", "\r\n")
    (tmp_path / "windows.yaml").write_bytes(text.encode("utf-8-sig"))
    assert read_train_config(tmp_path / "windows.yaml") == read()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer.weight_decy 0", "Did you mean 'optimizer.weight_decay'"),
        ("--optimizer.lr fast", "valid number"),
        ("--optimizer 3", "this is a section"),
        ("--optimizer._target_ os.system", "never imported"),
        ("--optimizer.weight_decay 0.1 --optimizer.adam_w_mode false", "coupled decay"),
        ("--optimizer.amsgrad true", "plain AdamW"),
        ("--lr_scheduler.lr_decay_style WSD", "cosine"),
        ("--lr_scheduler.end_wd 0.5", "constant"),
        ("--distributed.tp_size 2", "Set it to 1"),
        ("--recipe EmbeddingDistillRecipe", "Distillation"),
        ("--model.pooling colbert", "ColBERT"),
        ("--model.temperature 2", "unknown key"),
        ("--model.pretrained_model_name_or_path none", "missing"),
        (f"--dataset._target_ {automodel.LLM}.NormalizedRetrievalDatasetConfig", "Normalized Arrow"),
        (f"--dataloader.collate_fn._target_ {automodel.LLM}.ProcessorMethodCollator", "Vision"),
        (f"--dataloader.collate_fn._target_ {automodel.LLM}.CrossEncoderCollator", "bi_encoder"),
        ("--dataset.model_type cross_encoder", "needs bi_encoder"),
        ("--tokenizer.add_bos_token false --tokenizer.force_hf", "never removed"),
        ("--peft.match_all_linear true --peft.target_modules q_proj", "list no modules"),
        (
            "--validation_dataloader.collate_fn.p_max_len 8 --validation_dataset.data_dir_list v",
            "Set it to 24",
        ),
        ("--checkpoint.checkpoint_dir msc://bucket", "Cloud storage"),
        ("--skypilot {cloud:1}", "env.toml"),
    ],
)
def test_a_refusal_names_the_file_and_the_key(read, flags, message):
    with pytest.raises(UserError) as error:
        read(flags)
    assert f"config.yaml, key '{flags.split()[0][2:]}': " in str(error.value)
    assert message in str(error.value)


def test_any_value_is_taken_or_refused_in_words(tmp_path):
    path = automodel.write(tmp_path / "config.yaml", automodel.config())
    keys = [
        *key_tables.RENAMED,
        *key_tables.FIXED,
        *key_tables.LORA,
        *key_tables.SCHEDULE,
        *automodel.config(),
        "wandb",
    ]
    leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text("0a$[(,.\0'", max_size=4)
    values = st.recursive(
        leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=2), inner), max_leaves=3
    )

    @settings(max_examples=150, derandomize=True, deadline=None)
    @given(st.sampled_from(keys), values)
    def check(key, value):
        try:
            assert read_train_config(path, {key: value}).base_model
        except UserError as error:
            assert str(path) in str(error)

    check()


@pytest.fixture
def settled(read, tiny_model, tmp_path):
    def settle(kind, family, flags="", saved=None, modules=()):
        folder = shutil.copytree(tiny_model(family), tmp_path / "model", dirs_exist_ok=True)
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | (saved or {})))
        (folder / "modules.json").write_text(json.dumps([{"type": name, "path": "none"} for name in modules]))
        return with_model_defaults(read(flags, automodel.config(kind, Path(folder))))

    return settle


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("bi", "llama", "", {"architectures": ["LlamaForCausalLM"]}), ("avg", False, 0.1)),
        (("bi", "llama", "", {"pooling": "last", "is_causal": True}), ("last", True, 0.1)),
        (
            ("bi", "llama", "--model.is_causal false --model.pooling cls", {"is_causal": True}),
            ("cls", False, 0.1),
        ),
        (("bi", "bert", "", {"pooling": "cls"}, ["Pooling", "Normalize"]), (None, False, 0.1)),
        (("bi", "bert", "", {}, ["Pooling"]), (None, False, 1)),
        (("cross", "llama"), ("avg", False, 0.1)),
        (("cross", "ministral3", "--model.pooling avg --model.temperature 3"), (None, None, 0.1)),
    ],
)
def test_the_model_settles_what_the_config_leaves_open(settled, arguments, expected):
    config = settled(*arguments)
    assert (config.pooling, config.is_causal, config.temperature) == expected
    assert config.score_temperature in (None, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("cross", "llama", "", {"temperature": 0.2}), "both divide"),
        (("cross", "qwen3", "", {"architectures": ["Qwen3ForCausalLM"]}), "'yes' and 'no'"),
        (("bi", "llama", "", {"model_type": "llama_nemotron_vl"}), "Vision"),
    ],
)
def test_a_model_that_would_train_otherwise_is_refused(settled, arguments, message):
    with pytest.raises(UserError, match=message):
        settled(*arguments)
