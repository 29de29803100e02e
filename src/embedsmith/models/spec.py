"""Everything besides the weights that decides what a model makes of a text."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any, Literal

from embedsmith.errors import UserError, did_you_mean
from embedsmith.records import Role

Kind = Literal["embedder", "reranker"]

POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", "sum", "colbert")
# AutoModel's names. Its "weighted_avg" has no weights and does not average.
_POOLING_ALIASES = {"avg": "mean", "last": "lasttoken", "weighted_avg": "sum", "multi_vector": "colbert"}
IMAGE_FIELDS = ("use_text_in_document", "max_input_tiles", "image_longest_edge")
_FIELD = re.compile(r"\{(query|passage)\}")


@dataclass(frozen=True)
class DenseSpec:
    """A linear layer after pooling."""

    in_features: int
    out_features: int
    bias: bool = True
    activation: str = "Identity"  # a class of torch.nn
    path: str | None = None  # the subfolder with its weights


@dataclass(frozen=True)
class ModelSpec:
    kind: Kind
    query_max_length: int
    passage_max_length: int  # for a reranker, the length of the pair
    position_limit: int
    pooling: str = "mean"
    l2_normalize: bool = True
    query_prefix: str = ""
    passage_prefix: str = ""
    include_prompt: bool = True  # whether the prefix's tokens are pooled
    lower_case: bool = False
    add_bos_token: bool = False
    add_eos_token: bool = False
    is_causal: bool | None = None  # None: as the architecture has it
    dense: tuple[DenseSpec, ...] = ()
    prompt_template: str | None = None  # a reranker's pair as one text; None: a sentence pair
    score_temperature: float = 1.0  # a reranker's scores are divided by it
    # A model's identity holds the repr, and these must not change that of a text model.
    use_text_in_document: bool = dataclasses.field(default=True, repr=False)
    max_input_tiles: int | None = dataclasses.field(default=None, repr=False)
    image_longest_edge: int | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "pooling", _POOLING_ALIASES.get(self.pooling, self.pooling))
        if self.pooling not in POOLINGS:
            known = (*POOLINGS, *_POOLING_ALIASES)
            raise UserError(f"Pooling '{self.pooling}' is not supported.{did_you_mean(self.pooling, known)}")
        if self.by_token and self.kind == "reranker":
            raise UserError("A reranker gives one score for a pair, so it cannot pool with colbert.")
        longest = max(self.query_max_length, self.passage_max_length)
        if longest > self.position_limit:
            raise UserError(f"This model cannot read {longest} tokens. Set {self.position_limit} or less.")
        if self.prompt_template is not None:
            parts = split_template(self.prompt_template)
            if set(parts[1::2]) != {"query", "passage"} or parts[-1]:
                raise UserError(
                    "prompt_template must hold {query} and {passage} and end with one of them, "
                    f"as a long pair is cut at the end. Got {self.prompt_template!r}."
                )

    @property
    def by_token(self) -> bool:
        """Whether a text has a vector for each token, and is scored by MaxSim."""
        return self.pooling == "colbert"

    def changed(self, **changes: Any) -> "ModelSpec":
        """A copy with the given changes; None changes nothing."""
        known = [field.name for field in dataclasses.fields(self)]
        for key in changes.keys() - known:
            raise UserError(f"Unknown model setting '{key}'.{did_you_mean(key, known)}")
        return dataclasses.replace(
            self, **{key: value for key, value in changes.items() if value is not None}
        )

    def prefix(self, role: Role) -> str:
        return self.query_prefix if role == "query" else self.passage_prefix

    def max_length(self, role: Role) -> int:
        return self.query_max_length if role == "query" else self.passage_max_length


def split_template(template: str) -> list[str]:
    """Literal text at the even places, "query" or "passage" at the odd ones."""
    parts = _FIELD.split(template)
    parts[::2] = [text.replace("{{", "{").replace("}}", "}") for text in parts[::2]]
    return parts
