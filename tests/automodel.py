"""AutoModel configs for tiny models, and a plain padded trainer written from AutoModel's guide."""

import hashlib
import json
import math
import re

import numpy as np
import yaml

import tiny
from embedsmith.overrides import merged

LLM = "nemo_automodel.components.datasets.llm"
TEMPLATE = "Q: {query} / P: {passage}"
DATASET = f"{LLM}.retrieval_dataset.RetrievalDatasetConfig"


def config(kind="bi", base="some/model", data="rows.jsonl", folder="out", **changes):
    name = {"bi": "BiEncoder", "cross": "CrossEncoder"}[kind]
    texts = {"q_max_len": 9, "p_max_len": 24, "query_prefix": "ask:", "passage_prefix": "text:"}
    pairs = {"rerank_max_length": 40, "prompt_template": TEMPLATE}
    source = {"pretrained_model_name_or_path": str(base)}
    values = {
        "recipe": f"Train{name}Recipe",
        "seed": 7,
        "temperature": 0.1,
        "model": {"_target_": f"nemo_automodel.NeMoAutoModel{name}.from_pretrained", **source},
        "tokenizer": {"_target_": "nemo_automodel.NeMoAutoTokenizer.from_pretrained", **source},
        "dataset": {
            "_target_": DATASET,
            "model_type": f"{kind}_encoder",
            "data_dir_list": [str(data)],
            "n_passages": 3,
        },
        "dataloader": {
            "collate_fn": {"_target_": f"{LLM}.{name}Collator", **(texts if kind == "bi" else pairs)},
        },
        "step_scheduler": {"global_batch_size": 8, "local_batch_size": 2, "num_epochs": 2},
        # A large epsilon keeps Adam from magnifying the rounding error of gradients that are nearly 0.
        "optimizer": {"_target_": "torch.optim.AdamW", "lr": 2e-3, "weight_decay": 0.1, "eps": 1e-4},
        "lr_scheduler": {"lr_warmup_steps": 1},
        "checkpoint": {"checkpoint_dir": str(folder)},
    }
    return merged(values, changes)


def distillation(base="some/model", teacher="some/teacher", *arguments, **changes):
    values = config("bi", base, *arguments)
    retrieval = "nemo_automodel._transformers.retrieval"
    student = {"_target_": f"{retrieval}.RetrieverStudentWithProjection.build", "teacher_hidden_size": 48}
    parts = {
        "recipe": "EmbeddingDistillRecipe",
        "model": student,
        "teacher_model": {
            "_target_": f"{retrieval}.RetrieverTeacherEmbeddingEncoder.build",
            "pretrained_model_name_or_path": str(teacher),
        },
        "dataloader": {"collate_fn": {"_target_": f"{LLM}.BiEncoderDistillCollator"}},
    }
    return merged(merged(values, parts), changes)


def with_processor(values, **options):
    """The config `values` for a vision-language model."""
    kind = values["dataset"]["model_type"].replace("_", "")
    collator = {
        "_target_": f"{LLM}.ProcessorMethodCollator",
        "collator_fn_name": f"process_queries_documents_{kind}",
    }
    processor = (
        "nemo_automodel.components.models.ministral_bidirectional.processor.Mistral3BiEncoderProcessor"
    )
    tokenizer = values["tokenizer"] | {"_target_": f"{processor}.from_pretrained", **options}
    return values | {"tokenizer": tokenizer, "dataloader": {"collate_fn": collator}}


def write(path, values):
    path.write_text(yaml.safe_dump(values))
    return path


def rows(count=14):
    """Rows that share no passage, so that no negative is anyone's positive."""
    texts = iter(tiny.labelled_rows(3 * count, negatives=0))
    return [
        {"query": own["query"], "pos_doc": own["pos_doc"], "neg_doc": first["pos_doc"] + second["pos_doc"]}
        for own, first, second in zip(texts, texts, texts, strict=True)
    ]


def teacher_cache(folder, teacher, rows):
    """The embedder's vectors of inline rows, in the layout of AutoModel's teacher cache."""
    queries = list(dict.fromkeys(row["query"] for row in rows))
    docs = list(dict.fromkeys(text for row in rows for text in row["pos_doc"] + row["neg_doc"]))
    folder.mkdir()
    np.save(folder / "queries.npy", teacher.encode_queries(queries).astype("float16"))
    np.save(folder / "docs.npy", teacher.encode_passages(docs).astype("float16"))
    index = {"dim": teacher.dimension, "num_queries": len(queries), "num_docs": len(docs)}
    for key, texts in {"query_hashes": queries, "doc_hashes": docs}.items():
        index[key] = {hashlib.sha256(text.encode()).hexdigest(): row for row, text in enumerate(texts)}
    (folder / "index.json").write_text(json.dumps(index))
    (folder / "manifest.json").write_text("{}")
    return folder


def history(folder, name="training"):
    return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]


def assert_same_training(folder, steps, model, optimizer):
    """The run in `folder` has these steps' metrics, these weights and this running mean of gradients."""
    import pytest
    import torch
    from safetensors.torch import load_file

    assert len(history(folder)) == len(steps)
    for ours, theirs in zip(history(folder), steps, strict=True):
        for key in ("loss", "grad_norm", "lr"):
            assert ours[key] == pytest.approx(float(theirs[key]), rel=1e-4), (ours["step"], key)
    saved = load_file(folder / "LATEST/optim/state.safetensors")
    saved = {re.sub(r"/(model\.)+", "/", key).replace("dense.0.linear", "score"): saved[key] for key in saved}
    for name, weight in model.named_parameters():
        name = re.sub(r"^(student\.|model\.)+", "", name)
        torch.testing.assert_close(saved[f"weight/{name}"], weight, rtol=1e-4, atol=1e-5)
        gradients = optimizer.state[weight]["exp_avg"]
        assert (saved[f"exp_avg/{name}"] - gradients).norm() <= 1e-4 * gradients.norm(), name


def train_plainly(values, data, ranks=1):
    """Train `config`'s Llama on padded batches, each rank's in turn. Returns steps, model and optimizer."""
    import torch
    from torch.nn import functional
    from torch.utils.data import DistributedSampler
    from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

    cross, options = "Cross" in values["recipe"], values["model"]
    name = options["pretrained_model_name_or_path"]
    model = (AutoModelForSequenceClassification if cross else AutoModel).from_pretrained(name)
    model.config.is_causal = False
    tokenizer = AutoTokenizer.from_pretrained(name)

    def pooled(texts, length):
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="pt")
        mask = inputs["attention_mask"].unsqueeze(-1)
        return (model.base_model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)

    def rank_losses(shares):
        pairs = [
            [(row["query"], text) for row in share for text in row["pos_doc"] + row["neg_doc"]]
            for share in shares
        ]
        if not cross:
            passages = [
                functional.normalize(pooled([f"text: {text}" for _, text in own], 24)) for own in pairs
            ]
        for rank, share in enumerate(shares):
            labels = torch.zeros(len(share), dtype=torch.long)
            if cross:
                texts = [TEMPLATE.format(query=query, passage=text) for query, text in pairs[rank]]
                scores = model.score(pooled(texts, 40)).view(-1, 3) / options.get("temperature", 1)
            else:
                queries = functional.normalize(pooled([f"ask: {row['query']}" for row in share], 9))
                scores = (queries.unsqueeze(1) * passages[rank].view(len(share), 3, -1)).sum(-1)
            if options.get("do_distributed_inbatch_negative"):
                detach = options.get("detach_distributed_inbatch_negatives", True)
                everyone = [
                    each.detach() if detach and other != rank else each for other, each in enumerate(passages)
                ]
                scores = queries @ torch.cat(everyone).T
                labels = (rank * len(share) + torch.arange(len(share))) * 3
            yield functional.cross_entropy(scores / values["temperature"], labels, reduction="none")

    weights = dict(model.named_parameters())
    decayed = [{"params": [weights[key]], "weight_decay": 0 if "norm" in key else 0.1} for key in weights]
    optimizer = torch.optim.AdamW(decayed, eps=1e-4)
    accumulated, steps = 8 // (2 * ranks), []
    last = 2 * math.ceil(len(data) / 8)
    for epoch in range(2):
        loaders = []
        for rank in range(ranks):
            sampler = DistributedSampler(data, ranks, rank, seed=7, drop_last=True)
            sampler.set_epoch(epoch)
            loaders.append(torch.utils.data.DataLoader(data, 2, sampler=sampler, collate_fn=list))
        batches = list(zip(*loaders, strict=True))
        for start in range(0, len(batches), accumulated):
            losses = [loss for shares in batches[start : start + accumulated] for loss in rank_losses(shares)]
            loss = torch.cat(losses).mean()  # unlike in AutoModel, a short local batch weighs less
            optimizer.zero_grad()
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            cosine = (1 + math.cos(math.pi * (len(steps) - 1) / (last - 1))) / 2
            rate = 2e-5 + (2e-3 - 2e-5) * cosine if steps else 2e-4
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
            steps.append({"loss": loss.item(), "grad_norm": norm, "lr": rate})
    return steps, model, optimizer
