"""One YAML file, trained by us and by AutoModel's own data set, collator, model, loss and schedule.

Needs `pip install --no-deps nemo-automodel==0.7.0 torchdata torchao`.
"""

import random
from collections import deque
from functools import partial
from itertools import product
from types import SimpleNamespace

import pytest
import torch

import automodel
import retrieval_files
import tiny
from embedsmith import Embedder
from embedsmith.cli.main import main
from embedsmith.nemo.automodel import read_train_config
from embedsmith.train.batch import Phase, Plan
from embedsmith.train.distill.by_losses import Sides, group_losses, neighbours, new_projection
from embedsmith.train.distill.config import Losses
from embedsmith.train.rates import schedule

pytest.importorskip("nemo_automodel")


def their_recipe(path, distilling=None):
    """Their recipe as its setup() builds it, less the parts that need CUDA."""
    from nemo_automodel._transformers.retrieval import BiEncoderModel, CrossEncoderModel
    from nemo_automodel.components.config.loader import load_yaml_config
    from nemo_automodel.components.distributed.config import DDPConfig
    from nemo_automodel.recipes.retrieval.train_bi_encoder import TrainBiEncoderRecipe
    from nemo_automodel.recipes.retrieval.train_cross_encoder import TrainCrossEncoderRecipe

    raw = load_yaml_config(path)
    cross = "Cross" in raw.recipe
    recipe = distilling or (TrainCrossEncoderRecipe if cross else TrainBiEncoderRecipe)(raw)
    cfg, options = recipe.cfg, raw.model.to_dict()
    del options["_target_"]
    name = options.pop("pretrained_model_name_or_path")
    if not distilling:
        model = (CrossEncoderModel if cross else BiEncoderModel).build(name, **options)
        vars(recipe)["model_parts"] = [model.train()]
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
    "colbert": ("bi", {"model": {"pooling": "colbert"}, "temperature": 1}),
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
    plan = Plan(Phase("", 2, 25, list))
    ours = schedule(read_train_config(automodel.write(tmp_path / "config.yaml", values)), None, plan, 50)
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))], lr=2e-3)
    run = SimpleNamespace(epoch_len=25, num_epochs=2, max_steps=50)
    (theirs,) = LRSchedulerConfig(**values["lr_scheduler"]).build(optimizer, run)
    for step in range(50):
        assert ours(step) == pytest.approx(optimizer.param_groups[0]["lr"], rel=1e-12)
        theirs.step(1)


def their_distillation(path, monkeypatch):
    """Their distillation recipe by its own setup(), on the CPU and from our first projection."""
    import nemo_automodel
    from nemo_automodel._transformers.retrieval import BiEncoderModel
    from nemo_automodel.components.config.loader import load_yaml_config
    from nemo_automodel.recipes.retrieval.distill_bi_encoder import EmbeddingDistillRecipe
    from nemo_automodel.recipes.retrieval.train_bi_encoder import TrainBiEncoderRecipe

    def load(pretrained_model_name_or_path, distributed_setup=None, peft_config=None, **options):
        return BiEncoderModel.build(pretrained_model_name_or_path, **options)

    monkeypatch.setattr(nemo_automodel.NeMoAutoModelBiEncoder, "from_pretrained", load)
    monkeypatch.setattr(TrainBiEncoderRecipe, "setup", lambda _: None)
    recipe = EmbeddingDistillRecipe(load_yaml_config(path))
    student = recipe.cfg.model.instantiate().train()
    student.projection.weight.data = new_projection(32, 48, 7, "cpu")["projection.weight"].data
    vars(recipe).update(model_parts=[student], distributed_setup=None)
    their_recipe(path, recipe).setup()
    return recipe


DISTILLATIONS = {
    "cosine and mse": {"mse_loss_weight": 1.0, "projection_lr": 5e-3},
    "every loss": {
        **{"mse_loss_weight": 0.3, "score_loss_weight": 2, "score_temperature": 0.3},
        **{"nce_loss_weight": 0.5, "nce_distill_loss_weight": 0.7},
        "model": {"l2_normalize": True},
        "teacher_model": {"pooling": "last", "is_causal": True},
    },
    "from a cache": {"teacher_embeddings_cache": True, "nce_distill_loss_weight": 1.0},
}


@pytest.mark.parametrize("case", DISTILLATIONS)
def test_every_step_of_distillation_equals_automodels(case, tiny_model, tmp_path, monkeypatch):
    teacher, changes = tiny_model("llama", hidden_size=48), dict(DISTILLATIONS[case])
    if changes.pop("teacher_embeddings_cache", None):
        folder = automodel.teacher_cache(tmp_path / "cache", Embedder.load(teacher, "cpu"), automodel.rows())
        changes["dataloader"] = {"collate_fn": {"teacher_embeddings_cache": str(folder)}}
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", automodel.rows())
    values = automodel.distillation(
        tiny_model("llama"), teacher, data, tmp_path / "out", device="cpu", **changes
    )
    path = automodel.write(tmp_path / "config.yaml", values)
    assert main(["train", str(path)]) == 0

    recipe, steps = their_distillation(path, monkeypatch), []
    for epoch in recipe.step_scheduler.epochs:
        recipe.step_scheduler.set_epoch(epoch)
        steps += [recipe._run_train_optim_step(batches, 1.0).metrics for batches in recipe.step_scheduler]
    student = recipe.model_parts[0]
    automodel.assert_same_training(tmp_path / "out", steps, student, recipe.optimizer[0])
    saved = torch.load(tmp_path / "out" / "LATEST" / "projection.pt", weights_only=True)
    torch.testing.assert_close(saved["weight"], student.projection.weight.data, rtol=1e-4, atol=1e-5)
    assert (saved["in_features"], saved["out_features"]) == (32, 48)


@pytest.mark.parametrize("seed", range(40))
def test_the_distillation_losses_equal_automodels_with_any_options_on_two_ranks(seed):
    from nemo_automodel.components.loss import embedding_distill, infonce

    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    flag = partial(rng.choice, [True, False])

    def contrast():
        direction = rng.choice(["q2d", "d2q", "symmetric"])
        options = {"direction": direction, "use_in_batch_negatives": direction != "q2d" or flag()}
        return options | {"temperature": rng.uniform(0.3, 1), "normalize": flag()}

    nce, taught = contrast(), contrast() | {"divergence": rng.choice(["kl", "ce", "mse"])}
    shared = {"weight": 1, "cross_device_negatives": flag()}
    losses = Losses(
        cosine_reduction=rng.choice(["mean", "sum"]),
        mse_reduction=rng.choice(["mean", "sum", "batchmean"]),
        mse_normalize=flag(),
        **{"mse_weight": 1, "score_weight": 1, "score_temperature": 0.5},
        **{"nce": nce | shared, "nce_distill": taught | shared},
    )
    ours, theirs = torch.randn(12, 4, 5, generator=generator), torch.randn(12, 4, 7, generator=generator)
    weight, bias = torch.randn(7, 5, generator=generator), torch.randn(7, generator=generator)
    ours.requires_grad_()

    expected = 0
    for pool, rank in product((slice(0, 6), slice(6, 12)), (0, 1)):
        s, t = ours[pool][rank::2], theirs[pool][rank::2]
        projected = (s[:, 0] @ weight.T + bias, t[:, 0], s[:, 1] @ weight.T + bias, t[:, 1])
        expected += embedding_distill.EmbeddingDistillLoss(losses.cosine_reduction)(*projected)
        expected += embedding_distill.EmbeddingMSELoss(losses.mse_normalize, losses.mse_reduction)(*projected)
        expected += embedding_distill.ScoreDistillLoss(0.5)(s[:, 0], t[:, 0], s[:, 1], t[:, 1])
        if shared["cross_device_negatives"]:
            s, t = ours[pool], theirs[pool]
        expected += infonce.InfoNCELoss(**nce)(s[:, 0], s[:, 1], s[:, 2:])
        expected += infonce.InfoNCEDistillLoss(**taught)(
            s[:, 0], s[:, 1], t[:, 0], t[:, 1], s[:, 2:], t[:, 2:]
        )

    near = neighbours(torch.zeros(12, 14, dtype=torch.bool), local_batch_size=3, ranks=2)
    sides = (Sides(each[:, 0], each[:, 1:]) for each in (ours, theirs))
    loss = group_losses(losses, *sides, (weight, bias), near).mean()
    torch.testing.assert_close(loss, expected / 4)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, ours) for each in (loss, expected / 4)), atol=1e-4, rtol=1e-4
    )
