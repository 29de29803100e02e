"""A training set as the model reads it. A text is tokenized when it is first needed, and kept for a while."""

from collections.abc import Sequence
from itertools import groupby

from embedsmith.formats.copies import known_positives
from embedsmith.models.tokenizing import Encoded, TextTokenizer
from embedsmith.records import Question, Role, TrainingSet

_MOST_TEXTS_KEPT = 50_000


class Examples:
    def __init__(
        self,
        data: TrainingSet,
        tokenizer: TextTokenizer,
        query_length: int | None = None,
        passage_length: int | None = None,
        use_instructions: bool = False,
    ) -> None:
        self.data, self.questions, self.tokenizer = data, data.questions, tokenizer
        self.known = known_positives(data)  # for each question, all that must never be its negative
        self._lengths = {"query": query_length, "passage": passage_length}
        self._use_instructions = use_instructions
        self._tokens: dict[tuple[str, ...], Encoded] = {}

    def queries(self, questions: Sequence[Question]) -> list[Encoded]:
        return self._texts("query", [(question, question.text) for question in questions])

    def passages(self, wanted: Sequence[tuple[Question, str]]) -> list[Encoded]:
        """Passages by id, each with the question that brought it. Equal texts are the same object."""
        return self._texts("passage", [(question, self.data.passages[key]) for question, key in wanted])

    def pairs(self, wanted: Sequence[tuple[Question, str]]) -> list[Encoded]:
        self._forget_if_full()
        keys = [(question.text, self.data.passages[key]) for question, key in wanted]
        new = [key for key in dict.fromkeys(keys) if key not in self._tokens]
        self._tokens.update(zip(new, self.tokenizer.pairs(new, self._lengths["passage"]), strict=True))
        return [self._tokens[key] for key in keys]

    def _texts(self, role: Role, texts: list[tuple[Question, str]]) -> list[Encoded]:
        self._forget_if_full()
        keys = [(role, self.prefix(role, question), text) for question, text in texts]
        for prefix, group in groupby(
            sorted({key for key in keys if key not in self._tokens}), lambda key: key[1]
        ):
            new = list(group)
            tokens = self.tokenizer.texts([key[2] for key in new], role, self._lengths[role], prefix)
            self._tokens.update(zip(new, tokens, strict=True))
        return [self._tokens[key] for key in keys]

    def _forget_if_full(self) -> None:
        if len(self._tokens) > _MOST_TEXTS_KEPT:
            self._tokens.clear()

    def prefix(self, role: Role, question: Question) -> str:
        if not self._use_instructions:
            return self.tokenizer.spec.prefix(role)
        instruction = getattr(self.data.instructions.get(question.corpus_id), role, "")
        return f"{instruction} " if instruction else ""
