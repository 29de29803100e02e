"""One YAML file, trained by us and by AutoModel's own data set, collator, model, loss and schedule.

Needs `pip install --no-deps nemo-automodel==0.7.0 torchdata torchao`.
"""

from collections import deque
from types import SimpleNamespace

import pytest
import torch

import automodel
import retrieval_files
import tiny
from embedsmith.cli.main import main
from embedsmith.nemo.automodel import read_train_config
from embedsmith.train.recipe import schedule

pytest.importorskip("nemo_automodel")


def their_recipe(path):
    """Their recipe as its setup() builds it, less the parts that need CUDA."""
    from nemo_automodel._transformers.retrieval import BiEncoderModel, CrossEncoderModel
    from nemo_automodel.components.config.loader import load_yaml_config
    from nemo_automodel.components.distributed.config import DDPConfig
    from nemo_automodel.recipes.retrieval.train_bi_encoder import TrainBiEncoderRecipe
    from nemo_automodel.recipes.retrieval.train_cross_encoder import TrainCrossEncoderRecipe

    raw = load_yaml_config(path)
    cross = "Cross" in raw.recipe
    recipe = (TrainCrossEncoderRecipe if cross else TrainBiEncoderRecipe)(raw)
    cfg, options = recipe.cfg, raw.model.to_dict()
    del options["_target_"]
    name = options.pop("pretrained_model_name_or_path")
    vars(recipe)["model_parts"] = [
        (CrossEncoderModel if cross else BiEncoderModel).build(name, **options).train()
    ]
    optimizer = cfg.optimizer.build_from_param_groups(recipe._build_optimizer_param_groups())
    loader = cfg.dataloader.build(tokenizer=cfg.tokenizer.instantiate(), dp_rank=0, dp_world_size=1)
    cfg.step_scheduler.preemption_signal = None  # or their handler would outlive the test
    steps = cfg.step_scheduler.build(loader, 1, raw.step_scheduler.local_batch_size)
    vars(recipe).update(
        optimizer=[optimizer],
        dataloader=loader,
        step_scheduler=steps,
        lr_scheduler=cfg.lr_scheduler and cfg.lr_scheduler.build(optimizer, steps),
        train_n_passages=raw.dataset.n_passages,
        dist_env=SimpleNamespace(device="cpu"),
        distributed_config=DDPConfig(),
        checkpointer=SimpleNamespace(maybe_wait_for_staging=lambda: None),
        loss_average_window=deque(),
        timestamp=0,
        _acc_buffer=[],
        **dict.fromkeys(("device_mesh", "moe_mesh", "pp_enabled")),
    )
    return recipe


@pytest.fixture
def data(tmp_path):
    """Rows with two positives and too few negatives. They fill whole local batches, but not whole steps."""
    passages = {f"d{number}": text for number, text in enumerate(tiny.texts(80, longest=30))}
    rows = [
        retrieval_files.row(
            f"q{n}", row["query"], [f"d{n}", f"d{n + 20}"], [f"d{n + 40}", f"d{n + 60}"][: 1 + n % 2]
        )
        for n, row in enumerate(tiny.labelled_rows(14))
    ]
    instructions = {"query_instruction": "Find it.", "passage_instruction": "Here:"}
    return retrieval_files.corpus_json(tmp_path, passages, rows, **instructions)


INSTRUCTED = {"use_dataset_instruction": True}
CASES = {
    "bi-encoder": ("bi", {}),
    "in-batch negatives": ("bi", {"model": {"do_distributed_inbatch_negative": True}}),
    "causal, last token, forced end": (
        "bi",
        {
            "model": {"is_causal": True, "pooling": "last"},
            "tokenizer": {"add_bos_token": True, "add_eos_token": True},
            "lr_scheduler": None,
        },
    ),
    "not normalised": ("bi", {"model": {"l2_normalize": False}}),
    "odd row dropped": ("bi", {"dataset": {"max_train_samples": 13}, "dataloader": {"drop_last": True}}),
    "sampled, cycled, instructed": (
        "bi",
        {
            "dataset": INSTRUCTED
            | {"cycle_positive_docs": True, "do_shuffle": True, "max_train_samples": 9, "seed": 3}
            | {"train_data_select_offset": 2},
            "dataloader": {"collate_fn": INSTRUCTED},
        },
    ),
    "cross-encoder": ("cross", {"model": {"num_labels": 1}}),
    "cross-encoder's own temperature": (
        "cross",
        {"temperature": 1, "model": {"temperature": 0.5, "pooling": "last"}},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_every_step_equals_automodels(case, tiny_model, data, tmp_path):
    kind, changes = CASES[case]
    model = tiny_model("llama", classifier=kind == "cross")
    values = automodel.config(kind, model, data, tmp_path / "out", device="cpu", **changes)
    path = automodel.write(tmp_path / "config.yaml", values)
    assert main(["train", str(path)]) == 0

    from nemo_automodel.recipes.retrieval.train_bi_encoder import TrainBiEncoderRecipe

    step = TrainBiEncoderRecipe._run_train_optim_step  # the cross-encoder's adds only a logged accuracy
    recipe, steps = their_recipe(path), []
    for epoch in recipe.step_scheduler.epochs:
        recipe.step_scheduler.set_epoch(epoch)
        getattr(recipe.dataloader.dataset, "set_epoch", int)(epoch)
        steps += [step(recipe, batches, 1.0).metrics for batches in recipe.step_scheduler]
    automodel.assert_same_training(tmp_path / "out", steps, recipe.model_parts[0], recipe.optimizer[0])


@pytest.mark.parametrize("style", ["cosine", "linear", "constant", "inverse-square-root"])
@pytest.mark.parametrize(
    "section",
    [{}, {"lr_warmup_steps": 0}, {"lr_decay_steps": 30, "max_lr": 5e-3}, {"init_lr": 0.0, "min_lr": 1e-3}],
)
def test_the_schedule_equals_automodels(style, section, tmp_path):
    from nemo_automodel.components.optim.optimizer import LRSchedulerConfig

    values = automodel.config() | {"lr_scheduler": section | {"lr_decay_style": style}}
    ours = schedule(read_train_config(automodel.write(tmp_path / "config.yaml", values)), None, 50)
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))], lr=2e-3)
    run = SimpleNamespace(epoch_len=25, num_epochs=2, max_steps=50)
    (theirs,) = LRSchedulerConfig(**values["lr_scheduler"]).build(optimizer, run)
    for step in range(50):
        assert ours(step) == pytest.approx(optimizer.param_groups[0]["lr"], rel=1e-12)
        theirs.step(1)
