"""Tiny real models with random weights, and a small corpus with a vocabulary of its own."""

import json
import random

TOPICS = {
    "tides": "moon ocean gravity coast water wave harbour sailor current shore",
    "bread": "flour yeast oven dough crust baker loaf knead salt grain",
    "chess": "pawn knight bishop rook queen gambit board check player opening",
    "trains": "rail engine station signal track carriage ticket platform steam bridge",
    "bees": "hive honey pollen nectar swarm wax flower drone sting meadow",
    "violins": "string bow maple varnish tune concert peg scroll rosin melody",
}
FILLER = ["the", "a", "of", "and", "with", "near", "makes", "needs", "follows", "under", "every", "some"]


def sentence(rng, topic, words=10):
    pool = TOPICS[topic].split()
    return (
        " ".join(rng.choice(pool if rng.random() < 0.7 else FILLER) for _ in range(words)).capitalize() + "."
    )


def texts(count, seed=0, longest=40):
    """Texts of mixed lengths."""
    rng = random.Random(seed)
    return [sentence(rng, rng.choice(list(TOPICS)), rng.randint(1, longest)) for _ in range(count)]


def make_tokenizer(family):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=700,
        special_tokens=["<s>", "<pad>", "</s>", "<unk>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts(300), trainer)
    decoder = family in DECODERS
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A" if decoder else "<s> $A </s>",
        pair="<s> $A <s> $B" if decoder else "<s> $A </s> $B:1 </s>:1",
        special_tokens=[("<s>", 0), ("</s>", 2)],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        unk_token="<unk>",
        model_max_length=128,
        model_input_names=["input_ids", *["token_type_ids"] * (family == "bert"), "attention_mask"],
    )


DECODERS = ("llama", "qwen3", "ministral3")
FAMILIES = ("bert", "xlm-roberta", "modernbert", "mpnet", *DECODERS)


def make_model(folder, family="bert", classifier=False, **changes):
    """Save a two-layer model of `family` with its tokenizer, and return the folder."""
    import torch
    from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

    tokenizer = make_tokenizer(family)
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 160,
        "initializer_range": 0.1,
        "bos_token_id": 0,
        "pad_token_id": 1,
        "eos_token_id": 2,
    }
    if family in DECODERS:
        settings |= {"num_key_value_heads": 2, "head_dim": 8}
    if family == "modernbert":
        settings |= {
            "local_attention": 8,
            "global_attn_every_n_layers": 2,
            "cls_token_id": 0,
            "sep_token_id": 2,
        }
    if classifier:
        settings["num_labels"] = 1
    torch.manual_seed(0)
    auto = AutoModelForSequenceClassification if classifier else AutoModel
    auto.from_config(AutoConfig.for_model(family, **settings | changes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_two_towers(base_folder, folder):
    """Save a model with other weights and a Dense layer for its queries. Returns the two towers."""
    import torch

    from embedsmith.models.embedder import Embedder
    from embedsmith.models.network import Dense
    from embedsmith.models.spec import DenseSpec
    from embedsmith.models.towers import save_two_towers

    tuned, base = (Embedder.load(base_folder, "cpu", query_prefix="find: ") for _ in range(2))
    torch.manual_seed(0)
    tuned.network.spec = tuned.spec.changed(dense=(DenseSpec(32, 32, bias=False),))
    tuned.network.dense.append(Dense(tuned.spec.dense[0]))
    with torch.no_grad():
        for weight in tuned.network.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.03)
    tuned.save(folder.with_name("tuned"))
    save_two_towers(folder.with_name("tuned"), base, folder)
    return tuned, base


def labelled_rows(count=24, seed=0, negatives=3):
    """Inline training rows: each query takes words from its own passage."""
    rng = random.Random(seed)
    passages = [sentence(rng, rng.choice(list(TOPICS)), rng.randint(8, 30)) for _ in range(count)]
    return [
        {
            "query": " ".join(rng.sample(passage.lower().split(), 5)),
            "pos_doc": [passage],
            "neg_doc": rng.sample([other for other in passages if other != passage], negatives),
        }
        for passage in passages
    ]


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def write_beir(folder, rows, split="test"):
    """A BEIR folder from inline rows. Query n is answered by passage n."""
    write_jsonl(
        folder / "corpus.jsonl", [{"_id": str(n), "text": row["pos_doc"][0]} for n, row in enumerate(rows)]
    )
    write_jsonl(
        folder / "queries.jsonl", [{"_id": str(n), "text": row["query"]} for n, row in enumerate(rows)]
    )
    (folder / "qrels").mkdir(exist_ok=True)
    lines = "".join(f"{n}\t{n}\t1\n" for n in range(len(rows)))
    (folder / "qrels" / f"{split}.tsv").write_text(f"query-id\tcorpus-id\tscore\n{lines}")
    return folder


def write_documents(folder, count=30, seed=0):
    rng = random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        topic = rng.choice(list(TOPICS))
        body = " ".join(sentence(rng, topic, rng.randint(8, 14)) for _ in range(4))
        (folder / f"{number}.md").write_text(f"# {sentence(rng, topic, 3)}\n\n{body}\n")
    return folder
