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
from embedsmith.overrides import parse_overrides

NORMALIZED = f"{automodel.LLM}.retrieval_dataset_normalized.NormalizedRetrievalDatasetConfig"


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
        ("--model.attn_implementation flash_attention_2", "pooling", None),
        ("--compile.enabled true --compile.mode default", "compile", True),
        ("--compile false", "compile", False),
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
        ("--model.pooling multi_vector", "pooling", "multi_vector"),
        ("--matryoshka_dims [16,8]", "matryoshka_dims", [16, 8]),
        (
            "--freeze_config.freeze_audio_tower false",
            "frozen_modules",
            ["*vision*", "*visual*", "*image_encoder*"],
        ),
        ("--freeze_config.freeze_modules [{'glob':'*.mlp'}]", "frozen_modules", ["*.mlp"]),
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


def test_a_normalized_bundle_is_named_by_either_key(read):
    values = automodel.config(dataset={"_target_": NORMALIZED})
    assert read("", values) == read()
    values["dataset"]["data_path"] = values["dataset"].pop("data_dir_list")
    values["validation_dataset"] = {"_target_": NORMALIZED, "data_path": "held", "data_type": "eval"}
    assert (read("", values).train_data_path, read("", values).val_data_path) == (["rows.jsonl"], "held")


def test_a_processor_holds_the_lengths_prefixes_and_image_sizes(read):
    options = {"q_max_length": 9, "p_max_len": 70, "query_prefix": "ask: ", "passage_prefix": ""}
    options |= {"max_input_tiles": 2, "image_longest_edge": 64, "pad_to_multiple_of": 8}
    config = read("", automodel.with_processor(automodel.config(), **options))
    assert config.spec_changes() == {
        **{"query_max_length": 9, "passage_max_length": 70, "query_prefix": "ask: ", "passage_prefix": ""},
        **{"max_input_tiles": 2, "image_longest_edge": 64, "use_text_in_document": False},
        **{"add_bos_token": False, "add_eos_token": False},
    }
    cross = automodel.with_processor(
        automodel.config("cross"), rerank_max_length=50, use_prompt_template=True
    )
    assert read("", cross).pair_changes() == {
        "prompt_template": "query: {query}\n\npassage: {passage}",
        "passage_max_length": 50,
    }
    with pytest.raises(UserError, match="needs process_queries_documents_crossencoder"):
        read("--dataloader.collate_fn.collator_fn_name process_queries", cross)


def test_a_teacher_reads_texts_as_its_student_does(read):
    config = read("--teacher_model.revision abc --projection_lr 0.01", automodel.distillation())
    options = config.teacher_options
    assert (config.teacher_model, config.pooling, config.l2_normalize) == ("some/teacher@abc", "avg", False)
    assert (options.pooling, options.l2_normalize, options.trust_remote_code) == ("avg", False, False)
    assert (options.query_prefix, options.passage_max_length) == ("ask: ", 24)
    assert config.distill_losses.projection_lr_factor == 5
    cached = read("--dataloader.collate_fn.teacher_embeddings_cache stored", automodel.distillation())
    assert (cached.teacher_model, cached.teacher_vectors) == (None, Path("stored"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--intermediate_loss_weight 0.5", "not supported"),
        ("--distill_loss_weight 0", "nothing would be learnt"),
        ("--mse_loss.reduction max", "batchmean"),
        ("--infonce_distill_loss.temperature 0", "greater than 0"),
        ("--infonce_loss._target_ os.system", "never imported"),
        ("--teacher_model.pretrained_model_name_or_path none", "missing"),
        ("--teacher_model.pooling top", "Input should be"),
        ("--projection_lr fast", "numbers"),
        ("--model._target_ nemo_automodel.NeMoAutoModelBiEncoder.from_pretrained", "distilled student"),
    ],
)
def test_a_refusal_in_distillation_names_the_key(read, flags, message):
    with pytest.raises(UserError, match=f"key '{flags.split()[0][2:]}': .*{message}"):
        read(flags, automodel.distillation())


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
        ("--freeze_config.unfreeze_modules [a]", "cannot be unfrozen"),
        ("--freeze_config.freeze_modules [a]", "glob: PATTERN"),
        ("--tokenizer.max_input_tiles 2", "unknown key"),
        ("--mse_loss_weight 1", "unknown key"),
        ("--model.temperature 2", "unknown key"),
        ("--model.pretrained_model_name_or_path none", "missing"),
        (f"--dataset.data_path b --dataset._target_ {NORMALIZED}", "not both"),
        (f"--dataloader.collate_fn._target_ {automodel.LLM}.ProcessorMethodCollator", "need each other"),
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


@pytest.mark.parametrize("base", [automodel.config(), automodel.with_processor(automodel.distillation())])
def test_any_value_is_taken_or_refused_in_words(tmp_path, base):
    path = automodel.write(tmp_path / "config.yaml", base)
    keys = [
        *key_tables.RENAMED,
        *key_tables.FIXED,
        *key_tables.LORA,
        *key_tables.SCHEDULE,
        *base,
        *(f"tokenizer.{key}" for key in key_tables.PROCESSORS["embedder"]),
        *("projection_lr", "teacher_embeddings_cache", "freeze_config.freeze_modules", "nce_loss_weight"),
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
    ],
)
def test_a_model_that_would_train_otherwise_is_refused(settled, arguments, message):
    with pytest.raises(UserError, match=message):
        settled(*arguments)
