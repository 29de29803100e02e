"""The settings of the sdg stage."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)

from embedsmith.artifacts import Output
from embedsmith.settings import DEFAULT_EMBEDDER, FreeForm, LocalPath, StageSettings, Url, split_endpoint

RESULT_FILE = "generation_result.json"
SKIPPED_FILE = "skipped_files.json"

Provider = Literal["nvidia", "local"]
QueryType = Literal["multi_hop", "structural", "contextual"]
ReasoningType = Literal["factual", "relational", "inferential", "temporal", "procedural", "causal", "visual"]
Style = Literal["question", "keywords", "statement"]
Hops = Annotated[int, Field(ge=1, le=5)]


class SdgConfig(StageSettings):
    """Read documents, cut them into chunks, and write questions that the chunks answer."""

    corpus_dir: str | None = None
    """The documents: a folder, a table, a BEIR corpus.jsonl or folder, or hf://org/dataset[@rev][/folder]."""
    corpus_id: str = "corpus"
    """A name for the corpus."""
    file_extensions: str | list[str] | None = None
    """Read only these, as in '.md,.pdf'. One that has no reader is read as plain text. Default: all known."""
    text_column: str | None = None
    """The column of a table that holds the documents. Default: text, content, body or the like."""
    min_text_length: NonNegativeInt = 50
    """Skip a document with fewer characters."""
    num_files: PositiveInt | None = None
    """Read only the first files, in order of name."""

    base_model: str = DEFAULT_EMBEDDER
    """The embedding model to be tuned. Its tokenizer bounds the chunks."""
    passage_prefix: str | None = None
    """Text put directly before each passage. Default: the model's own."""
    passage_max_length: PositiveInt | None = None
    """Tokens read of a passage. Default: the model's own."""
    trust_remote_code: bool = False
    """Run Python code that comes with a model. Off, such a model is refused."""
    device: str | None = None
    """A torch device such as cpu or cuda:1, for models run in this process. Default: CUDA if there is one."""
    chunk_tokens: PositiveInt = 256
    """The most tokens in a chunk, with its title, prefix and special tokens. The model's limit caps it."""
    sentences_per_chunk: PositiveInt | None = None
    """Also end a chunk after this many sentences."""
    num_sections: PositiveInt = 1
    """Into how many groups a record's `sections_structured` divides its chunks."""

    multi_doc: bool = False
    """Bundle documents, so that one question can join several."""
    bundle_size: PositiveInt = 2
    """Documents in a bundle that the manifest does not list."""
    bundle_strategy: Literal["sequential", "doc_balanced", "interleaved"] = "doc_balanced"
    """How a bundle fills prompts: document after document, a share of each, or one chunk of each in turn."""
    max_docs_per_bundle: PositiveInt = 3
    """The most documents in any bundle."""
    multi_doc_manifest: LocalPath | None = None
    """A JSON or YAML list of bundles, each a list of paths in the corpus."""

    num_cutouts: NonNegativeInt = 40_000
    """How many queries to cut from the text when no LLM is named."""

    qa_generation_model: str | None = None
    """The LLM that writes questions. With no LLM and no endpoint named, queries are cut from the text."""
    qa_generation_provider: Provider | None = None
    """nvidia: the endpoint, which is NVIDIA's unless another is named. local: a Hugging Face model run in
    this process. Default: the endpoint if one is named, else local."""
    artifact_extraction_model: str | None = None
    """Another LLM to list a text's concepts first. Default: the writer does so in the same call."""
    artifact_extraction_provider: Provider | None = None
    """Where that model runs. Default: where the writer does."""
    quality_judge_model: str | None = None
    """The LLM that scores the questions. Default: the one that wrote them."""
    quality_judge_provider: Provider | None = None
    """Where the judge runs. Default: where the writer does."""
    embed_model: str | None = None
    """The embedding model that finds near-duplicate questions. Default: base_model, in this process."""
    embed_provider: Provider | None = None
    """Where embed_model runs. Default: where the writer does."""
    nvidia_api_base_url: Url | None = None
    """Any OpenAI-compatible endpoint, such as http://localhost:11434/v1. Default: $NVIDIA_API_BASE_URL."""
    nvidia_api_key: SecretStr | None = Field(None, exclude=True)
    """The endpoint's key. Default: $NVIDIA_API_KEY. A local server needs none."""
    max_parallel_requests_for_gen: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Calls in flight, or the batch size of a local model. Default: 8."""
    request_timeout: PositiveFloat = 300
    """Seconds to wait for one reply."""
    llm_context_tokens: Annotated[int, Field(ge=2048)] = 4096
    """The LLM's context window. Long documents are shown in windows that leave half of it for the reply."""
    llm_temperature: NonNegativeFloat = 0.6
    """The sampling temperature for writing. The judge runs at 0."""
    llm_extra_body: FreeForm = Field(default_factory=dict)
    """More fields for each request, such as {chat_template_kwargs: {enable_thinking: false}}."""
    max_llm_tokens: PositiveInt | None = None
    """Stop once the job has used this many prompt and reply tokens. Raise it and run again to go on."""

    questions_per_chunk: Annotated[float, Field(gt=0, le=15)] = 3
    """How many questions to ask for, so that their number follows a document's length."""
    num_pairs: PositiveInt | None = None
    """Ask for this many questions from each document or bundle, whatever its length."""
    max_questions: PositiveInt | None = None
    """Ask for at most this many in all, from a sample of the corpus that covers its clusters."""
    query_counts: dict[QueryType, NonNegativeInt] = Field({"multi_hop": 2, "structural": 2, "contextual": 3})
    """The proportions of the query types."""
    reasoning_counts: dict[ReasoningType, NonNegativeInt] = Field(
        {"factual": 3, "relational": 1, "inferential": 1, "temporal": 1, "procedural": 2, "causal": 1}
    )
    """The proportions of the kinds of reasoning. `visual` is known too."""
    style_counts: dict[Style, NonNegativeInt] = Field({"question": 3, "keywords": 1, "statement": 1})
    """The proportions of the ways in which people type a search."""
    example_queries: list[str] | LocalPath | None = None
    """Real queries whose manner to imitate: a list, a file of one a line, or a table. Not test queries."""
    language: str | None = Field(None, pattern=r"^[a-z]{2,3}$")
    """The language of the questions, as a code such as de or zh. Default: each document's own."""
    min_hops: Hops = 1
    """The fewest steps, each in another chunk, that a question takes."""
    max_hops: Hops = 3
    """The most steps that a question takes."""
    min_complexity: Annotated[int, Field(ge=1, le=5)] = 2
    """Drop a question that the writer rates lower, on a scale of 1 to 5."""
    max_artifacts_per_type: NonNegativeInt = 2
    """Concepts of each of the eight types to list before writing. 0 skips the step."""
    similarity_threshold: Annotated[float, Field(gt=0, le=1)] = 0.9
    """Drop a question whose cosine with an earlier one, from any document, is higher."""
    judge: bool = True
    """Score the questions. Off, prep keeps them all."""
    judge_alone: bool = False
    """Share a call to the judge only among questions that cite the same chunks. Stricter, and dearer."""
    quality_threshold: Annotated[float, Field(ge=0, le=10)] = 7.0
    """The score at which a question counts as kept. Lower ones are stored with their scores, for prep."""
    prompt_style: Literal["full", "simple"] = "full"
    """simple asks for one plain question a call and a yes or no on it, which suits very small models."""
    prompts_dir: LocalPath | None = None
    """A folder of Jinja templates that replace ours of the same name."""
    seed: NonNegativeInt = 42
    """The seed of every random choice."""

    output_dir: LocalPath | None = None
    """Where the records go. Default: stage0_sdg under artifact_root."""
    dataset_name: str | None = None
    """The records' file name, less .jsonl. Default: corpus_id."""
    artifact_path: LocalPath | None = None
    """The folder that keeps the journal of LLM replies. Default: output_dir."""
    resume: Literal["never", "always", "if_possible"] = "if_possible"
    """never asks the LLM afresh. Otherwise no call in the journal is made again."""
    buffer_size: PositiveInt = 200
    """Replies between two syncs of the journal to disk. Each is written at once, so a kill loses none."""
    preview: bool = False
    """Show a few questions and write no records."""
    dry_run: bool = False
    """Estimate the calls and tokens without contacting the LLM."""
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"] | None = None
    """How much this stage logs."""

    @field_validator("log_level", mode="before")
    @classmethod
    def _any_case(cls, level: Any) -> Any:
        return level.upper() if isinstance(level, str) else level

    @field_validator("query_counts", "reasoning_counts", "style_counts")
    @classmethod
    def _not_all_zero(cls, counts: dict[str, int]) -> dict[str, int]:
        if not any(counts.values()):
            raise ValueError("at least one count must be above 0")
        return counts

    @field_validator("nvidia_api_base_url")
    @classmethod
    def _usable_url(cls, url: str | None) -> str | None:
        return checked_url(url) if url else None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.min_hops > self.max_hops:
            raise ValueError(f"min_hops ({self.min_hops}) must not exceed max_hops ({self.max_hops})")
        if self.min_hops > 1 and self.prompt_style == "simple":
            raise ValueError("prompt_style=simple writes only one-hop questions, so min_hops must be 1")
        if self.multi_doc and self.bundle_size > self.max_docs_per_bundle:
            raise ValueError(f"bundle_size must not exceed max_docs_per_bundle ({self.max_docs_per_bundle})")
        if not self.uses_llm and (self.artifact_extraction_model or self.quality_judge_model):
            raise ValueError("name the LLM that writes the questions with qa_generation_model")
        if self.multi_doc_manifest and not self.multi_doc:
            raise ValueError("multi_doc_manifest needs multi_doc=true")
        if not re.fullmatch(r"[^./\\\0][^/\\\0]{0,200}", self.name):
            raise ValueError(f"'{self.name}' cannot be a file name. Set dataset_name to a plain name")
        return self

    @property
    def name(self) -> str:
        return self.dataset_name or self.corpus_id

    @property
    def folder(self) -> Path:
        return self.output_dir or self.layout.sdg

    @property
    def output(self) -> Output:
        return Output(self.folder, "sdg", [f"{self.name}.jsonl", RESULT_FILE, SKIPPED_FILE], self.overwrite)

    @property
    def extensions(self) -> set[str] | None:
        """With their dots. An empty entry stands for files with no extension."""
        if not self.file_extensions:
            return None
        names = self.file_extensions
        bare = {name.strip(" *.").lower() for name in (names.split(",") if isinstance(names, str) else names)}
        return {f".{name}" if name else "" for name in bare}

    @property
    def spec_changes(self) -> dict[str, Any]:
        return self.model_dump(include={"passage_prefix", "passage_max_length"}, exclude_none=True)

    @property
    def uses_llm(self) -> bool:
        """Only a setting decides this. A key or an address in the environment does not."""
        return bool(self.qa_generation_model or self.nvidia_api_base_url)


def checked_url(url: str) -> str:
    """An endpoint's base."""
    parts = split_endpoint(url, "http://localhost:8000/v1", "NVIDIA_API_KEY")
    path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return f"{parts.scheme}://{parts.netloc}{path}"
