"""The deploy stage: serve a model with the built-in server, or start NVIDIA's NIM or vLLM container."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from embedsmith.addresses import is_loopback
from embedsmith.artifacts import Summary
from embedsmith.errors import UserError
from embedsmith.formats.images import MAX_IMAGE_PIXELS
from embedsmith.models.source import read_json, tower_folder
from embedsmith.settings import LoadSettings, Settings, StageSettings

Port = Annotated[int, Field(ge=0, le=65535)]


class ContainerSettings(Settings):
    """For backend=nim and backend=vllm."""

    nim_image: str | None = None
    """The NIM image. Default: NVIDIA's for the model's kind and for use_onnx."""
    vllm_image: str = "nvcr.io/nvidia/vllm:26.06-py3"
    """The vLLM image."""
    container_name: str | None = None
    """Default: nemotron-embed, or nemotron-rerank-nim for a reranker."""
    model_path_env: Literal["NIM_MODEL_PATH", "NIM_ENGINE_MODEL_PATH", "NIM_CUSTOM_MODEL"] | None = None
    """What tells NIM where the model is. Default: NIM_CUSTOM_MODEL for ONNX, else NIM_MODEL_PATH."""
    container_model_path: str | None = None
    """Where the model is mounted. Default: /opt/nim/custom_model for ONNX, else /model."""
    container_cache_path: str | None = None
    """Where NIM's cache is mounted. Default: /opt/nim/.cache for ONNX, else /opt/cache."""
    vllm_container_cache_path: str = "/opt/cache"
    """Where vLLM's cache is mounted."""
    container_port: Port = 8000
    """The port inside the container."""
    container_user: str | None = None
    """The user inside the container. Default: yours."""
    gpus: str = "all"
    """What docker's --gpus gets."""
    shm_size: str = "16gb"
    """The container's shared memory."""
    pipeline_id: str | None = None
    """NIM_PIPELINE_ID, which picks one of the image's pipelines."""
    remove_on_exit: bool = True
    """Remove the container when it stops."""
    replace_existing: bool = False
    """Remove a container that already has this name."""
    keep_failed_container: bool = False
    """Keep a container that did not become healthy, for its logs."""
    ngc_api_key_env: str = "NGC_API_KEY"
    """The variable that holds the NGC key."""
    forward_ngc_api_key: bool | None = None
    """Give the container that key. Default: only for NIM with ONNX, which needs it."""


class DeployConfig(StageSettings, LoadSettings, ContainerSettings):
    model_dir: str | None = None
    """A run's folder, a model folder, an export folder or a Hub name. Default: the run's folder."""
    backend: Literal["auto", "onnx", "torch", "tensorrt", "nim", "vllm"] = "auto"
    """What runs the model. auto takes the fastest that passed its check; nim and vllm start a container."""
    use_onnx: bool = False
    """Serve the ONNX export: with NIM, or as backend=onnx."""
    allow_quantized: bool = True
    """Serve an 8-bit export that passed its check. Turn off for the checkpoint's own vectors."""
    nim_model: str | None = None
    """The name that /v1/models lists. Default: the folder's. The built-in server answers to any name."""
    expected_model_fingerprint: dict[str, Any] | None = None
    """Values that the model's config.json must have, such as hidden_size."""
    bind_address: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs an API key or allow_unauthenticated."""
    host_port: Port = 8000
    """The port to listen on. 0 takes a free one."""
    api_key_env: str = "EMBEDSMITH_API_KEY"
    """The variable that holds the key which clients must send, if it is set."""
    allow_unauthenticated: bool = False
    """Listen beyond loopback without a key."""
    default_input_type: Literal["query", "passage"] = "passage"
    """The role of texts whose request names none."""
    truncate: Literal["NONE", "END"] = "END"
    """For a request that does not say: cut a long text as training did, or refuse it with NONE."""
    max_seq_len: Annotated[int, Field(ge=8)] | None = None
    """Read fewer tokens of a text than the model could."""
    openai_tokenizer: str | None = None
    """Accept token ids, and decode them with this tiktoken vocabulary, such as cl100k_base."""
    max_body_bytes: PositiveInt = 8 << 20
    """The largest request body."""
    max_inputs: PositiveInt = 2048
    """The most texts in one request."""
    max_text_chars: PositiveInt = 131072
    """The longest text."""
    max_images: PositiveInt = 32
    """The most images in one request."""
    max_image_pixels: Annotated[int, Field(gt=0, le=MAX_IMAGE_PIXELS)] = 16_000_000
    """The largest image, as width times height."""
    max_requests: PositiveInt = 512
    """The most requests being answered at once."""
    max_queued_texts: PositiveInt = 4096
    """The most texts in those requests. A request with one text is let in regardless."""
    batch_tokens: PositiveInt | None = None
    """The token budget of a batch. Default: by the back end."""
    threads: PositiveInt | None = None
    """CPU threads for the model. Default: one for each core."""
    drain_seconds: PositiveInt = 30
    """How long SIGTERM waits for the requests being answered."""
    detach: bool = False
    """Return once the server is healthy, and leave it running."""
    health_check_timeout: PositiveFloat = 600
    """Seconds to wait for a detached server or a container to become healthy."""
    health_check_interval: PositiveFloat = 1
    """Seconds between those checks."""
    allow_unhealthy_detached: bool = False
    """With detach, leave the server running even if that time ran out."""

    @property
    def served_name(self) -> str:
        path = Path(self.model_dir or self.artifact_root).expanduser()
        return self.nim_model or (path.resolve().name if path.exists() else str(self.model_dir))

    def api_key(self) -> str | None:
        return os.environ.get(self.api_key_env, "").strip() or None

    def url(self, port: int) -> str:
        """Where this machine reaches the server."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.bind_address, self.bind_address)
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def deploy(config: DeployConfig) -> Summary:
    """Serve until SIGTERM or Ctrl-C. With `detach`, return when the server is healthy."""
    from embedsmith.serve.backends import locate

    _check_exposure(config)
    found = locate(config)
    _check_fingerprint(config, found.model)
    if config.backend in ("nim", "vllm"):
        from embedsmith.serve.containers import launch

        return launch(config, found)
    if config.detach:
        from embedsmith.serve.detached import detach

        return detach(config)
    from embedsmith.serve.server import serve

    serve(config, found)
    return {}


def _check_exposure(config: DeployConfig) -> None:
    if not config.api_key() and "api_key_env" in config.model_fields_set:
        raise UserError("The variable that api_key_env names is not set. Put the key in it.")
    if is_loopback(config.bind_address) or config.allow_unauthenticated:
        return
    exposed = f"bind_address={config.bind_address} lets other machines use this server"
    if config.backend in ("nim", "vllm"):
        raise UserError(
            f"{exposed}, and {config.backend} has routes that no key guards. Keep it on loopback behind a "
            "proxy, or set allow_unauthenticated=true."
        )
    if not config.api_key():
        raise UserError(f"{exposed}. Put a key in {config.api_key_env}, or set allow_unauthenticated=true.")


def _check_fingerprint(config: DeployConfig, model: Path | None) -> None:
    if not config.expected_model_fingerprint:
        return
    if model is None:
        raise UserError(
            "expected_model_fingerprint needs the model's own folder, and model_dir is an export."
        )
    values = read_json(tower_folder(model) / "config.json")
    for key, expected in config.expected_model_fingerprint.items():
        if values.get(key) != expected:
            raise UserError(
                f"{model / 'config.json'} has {key}={values.get(key)}, and expected_model_fingerprint says "
                f"{expected}. Name the right model, or set expected_model_fingerprint=null."
            )
