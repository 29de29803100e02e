"""Which language a text is in, and whether a question strays from it."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

from embedsmith.documents.document import Document
from embedsmith.documents.repeats import words_of
from embedsmith.errors import UserError
from embedsmith.records import text_of

_NAMES = {
    "ar": "Arabic", "bg": "Bulgarian", "bn": "Bengali", "ca": "Catalan", "cs": "Czech", "da": "Danish",
    "de": "German", "el": "Greek", "en": "English", "es": "Spanish", "fa": "Persian", "fi": "Finnish",
    "fr": "French", "he": "Hebrew", "hi": "Hindi", "hr": "Croatian", "hu": "Hungarian", "id": "Indonesian",
    "it": "Italian", "ja": "Japanese", "ko": "Korean", "ms": "Malay", "nl": "Dutch", "no": "Norwegian",
    "pl": "Polish", "pt": "Portuguese", "ro": "Romanian", "ru": "Russian", "sk": "Slovak", "sr": "Serbian",
    "sv": "Swedish", "ta": "Tamil", "th": "Thai", "tr": "Turkish", "uk": "Ukrainian", "ur": "Urdu",
    "vi": "Vietnamese", "zh": "Chinese",
}  # fmt: skip


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    # Three-letter codes are mostly close kin of a larger language, and would split its probability.
    identifier.set_languages([code for code in identifier.labels if len(code) == 2])
    return identifier


def check_code(code: str) -> None:
    if code not in _identifier().labels:
        raise UserError(f"Setting 'language': '{code}' is not a known code. Use one such as de, en or zh.")


def name_of(code: str) -> str:
    return _NAMES.get(code, f"the language whose ISO 639 code is '{code}'")


def language_of(document: Document) -> str | None:
    """The document's language, or None if that is not clear."""
    sample = document.chunks[:: max(1, len(document.chunks) // 4)][:4]
    code, probability = _identifier().classify("\n".join(chunk.body[:400] for chunk in sample))
    return code if probability >= 0.9 else None


def require_english(texts: Sequence[str]) -> None:
    """Stop a default model, which knows only English, from being tuned on mostly other languages."""
    sample = [text for text in map(text_of, texts[:: max(1, len(texts) // 100)]) if text.strip()]
    guesses = [_identifier().classify(text[:1000]) for text in sample]
    others = Counter(code for code, probability in guesses if probability >= 0.9 and code != "en")
    if others.total() > len(sample) / 2:
        raise UserError(
            f"The documents are mostly in {name_of(others.most_common(1)[0][0])}, and the default "
            "models know only English. Set base_model (for a reranker, retrieval_model too) to one "
            "such as ibm-granite/granite-embedding-97m-multilingual-r2."
        )


def strays(question: str, code: str, source_words: set[str] | None) -> bool:
    """Whether the question is clearly in another language. One made of the source's words never is."""
    words = words_of(question)
    if source_words is not None and sum(word in source_words for word in words) >= 0.7 * len(words):
        return False
    ranked = _identifier().rank(question)
    return ranked[0][1] >= 0.35 and ranked[0][1] > 30 * dict(ranked)[code]
