"""Starting NVIDIA's NIM or vLLM container on a model."""

import csv
import io
import logging
import os
import shutil
import signal
import subprocess
import threading
from pathlib import Path

from embedsmith.artifacts import Summary
from embedsmith.errors import UserError
from embedsmith.export.manifest import Manifest
from embedsmith.models.folder import folder_kind, read_spec
from embedsmith.models.source import has_two_towers
from embedsmith.serve.backends import Found
from embedsmith.serve.detached import becomes_healthy, free_port
from embedsmith.serve.stage import DeployConfig

log = logging.getLogger(__name__)

_NIM_IMAGES = {  # by kind, and whether it reads ONNX
    ("embedder", False): "nvcr.io/nim/nvidia/nemotron-3-embed-1b:2.2.0",
    ("embedder", True): "nvcr.io/nim/nvidia/llama-3.2-nv-embedqa-1b-v2:1.10.1",
    ("reranker", True): "nvcr.io/nim/nvidia/llama-nemotron-rerank-1b-v2:1.10.0",
}


class Container:
    """The arguments of `docker run`. Keys go in `secrets`, never in the arguments, which others can see."""

    def __init__(self, config: DeployConfig, found: Found, port: int) -> None:
        if found.model:
            kind = folder_kind(found.model)
            unusual = has_two_towers(found.model) or read_spec(found.model).by_token
        else:
            assert found.export
            manifest = Manifest.read(found.export)
            kind, unusual = manifest.tokenizer["spec"]["kind"], manifest.two_towers
        if unusual:
            raise UserError(
                f"backend={config.backend} cannot serve two towers or token vectors. Leave backend unset, "
                "or start a container for each tower: model/query and model/document."
            )
        nim, variable = config.backend == "nim", config.model_path_env
        onnx = nim and (variable == "NIM_CUSTOM_MODEL" if variable else config.use_onnx or kind == "reranker")
        if (folder := found.export if onnx else found.model) is None:
            needs = "an export of this model. Run the export stage" if onnx else "the model's own folder"
            raise UserError(f"This container needs {needs}.")
        if nim and not onnx and read_spec(folder).dense:
            raise UserError(
                f"NIM would load {folder} without its Dense layer, and so give other vectors. "
                "Set use_onnx=true, or leave backend unset."
            )
        self.name = config.container_name or (
            "nemotron-embed" if kind == "embedder" else "nemotron-rerank-nim"
        )
        self.health = "/v1/health/ready" if nim else "/health"
        self.cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / config.backend
        self.secrets: dict[str, str] = {}
        inside = config.container_model_path or ("/opt/nim/custom_model" if onnx else "/model")

        if nim:
            variable = variable or ("NIM_CUSTOM_MODEL" if onnx else "NIM_MODEL_PATH")
            length = "NIM_PIPELINE_MAX_SEQ_LEN" if variable == "NIM_ENGINE_MODEL_PATH" else "NIM_MAX_SEQ_LEN"
            values = {
                variable: inside,
                length: config.max_seq_len,
                "NIM_PIPELINE_ID": config.pipeline_id,
                "NIM_MODEL_NAME": variable == "NIM_MODEL_PATH" and config.nim_model,
            }
            if config.api_key():
                log.warning("NIM does not ask clients for the key in %s.", config.api_key_env)
            cache = config.container_cache_path or ("/opt/nim/.cache" if onnx else "/opt/cache")
            if onnx if config.forward_ngc_api_key is None else config.forward_ngc_api_key:
                if not os.environ.get(config.ngc_api_key_env):
                    raise UserError(
                        "NIM needs an NGC key. Put it in NGC_API_KEY, or where ngc_api_key_env says."
                    )
                self.secrets["NGC_API_KEY"] = os.environ[config.ngc_api_key_env]
            program = [config.nim_image or _NIM_IMAGES[kind, onnx or kind == "reranker"]]
        else:
            cache = config.vllm_container_cache_path
            # The user may have no name and no home inside the image.
            values = {"HF_HOME": cache, "HOME": cache, "USER": "vllm"}
            self.secrets |= {"VLLM_API_KEY": key} if (key := config.api_key()) else {}
            program = ["--entrypoint", "vllm", config.vllm_image, "serve", inside, "--runner", "pooling"]
            program += ["--served-model-name", config.served_name, "--host", "0.0.0.0"]
            program += ["--port", str(config.container_port)]
            program += ["--max-model-len", str(config.max_seq_len)] * bool(config.max_seq_len)
            program += ["--trust-remote-code"] * config.trust_remote_code

        address = {"localhost": "127.0.0.1"}.get(config.bind_address, config.bind_address)
        user = config.container_user or (hasattr(os, "getuid") and f"{os.getuid()}:{os.getgid()}")
        self.arguments = [
            *("--detach", "--name", self.name, "--gpus", config.gpus, "--shm-size", config.shm_size),
            *("--publish", f"{f'[{address}]' if ':' in address else address}:{port}:{config.container_port}"),
            *(("--user", user) if user else ()),
            *(f"--env={name}={value}" for name, value in values.items() if value),
            *(f"--env={name}" for name in self.secrets),
            *(_mount(source, target, "readonly") for source, target in _model_mounts(folder, inside, onnx)),
            _mount(self.cache, cache),
            *program,
        ]


def _model_mounts(folder: Path, inside: str, onnx: bool) -> list[tuple[Path, str]]:
    """File by file where the folder holds other graphs, or links into the Hub's cache."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    if onnx:
        files = [
            path for path in files if path.name.startswith("model.onnx") or path.parent.name == "tokenizer"
        ]
    elif not any(path.is_symlink() for path in files):
        return [(folder, inside)]
    return [(path, f"{inside}/{path.relative_to(folder).as_posix()}") for path in files]


def _mount(source: Path, target: str, *options: str) -> str:
    fields = io.StringIO()  # docker reads this as CSV
    csv.writer(fields).writerow(["type=bind", f"source={source.resolve()}", f"target={target}", *options])
    return f"--mount={fields.getvalue().rstrip()}"


def launch(config: DeployConfig, found: Found) -> Summary:
    if not shutil.which("docker"):
        raise UserError(
            f"backend={config.backend} needs Docker. Leave backend unset for the built-in server."
        )
    port = config.host_port or free_port(config)
    container = Container(config, found, port)
    name = container.name
    if _state(name) is not None:
        if not config.replace_existing:
            raise UserError(f"A container named {name} exists. Set replace_existing=true, or container_name.")
        _docker("rm", "--force", name)
    container.cache.mkdir(parents=True, exist_ok=True)
    # Its errors and its progress in pulling the image go to the terminal.
    started = subprocess.run(
        ["docker", "run", *container.arguments], env=os.environ | container.secrets, stdout=subprocess.DEVNULL
    )
    leave, remove, logs = False, not config.keep_failed_container, None
    if threading.current_thread() is threading.main_thread() and not config.detach:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if started.returncode:
            remove = remove and _state(name) == "created"  # not another launch's, which won the name
            leave = not remove
            raise UserError(f"docker could not start {name}; its reason is above.")
        logs = None if config.detach else subprocess.Popen(["docker", "logs", "--follow", name])
        url = config.url(port)
        healthy = becomes_healthy(config, url + container.health, lambda: _state(name) == "running")
        if config.detach and (healthy or (config.allow_unhealthy_detached and _state(name) == "running")):
            leave = True
            return {"url": url, "healthy": healthy, "stop": f"docker rm --force {name}"}
        if not healthy:
            ending = _docker("logs", "--tail", "20", name).stdout
            raise UserError(f"{name} did not become healthy. Its log ends:\n{ending}")
        remove = config.remove_on_exit
        log.info("%s is serving at %s/v1", name, url)
        if (status := _docker("wait", name).stdout.strip()) != "0":
            raise UserError(f"{name} ended with status {status}.")
    except KeyboardInterrupt:
        remove = config.remove_on_exit
    finally:
        if not leave:
            _docker("stop", "-t", str(config.drain_seconds), name)
            if remove:
                _docker("rm", name)
        if logs:
            logs.terminate()
            logs.wait()
    return {}


def _docker(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        ["docker", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )


def _state(name: str) -> str | None:
    result = _docker("container", "inspect", "--format", "{{.State.Status}}", name)
    return None if result.returncode else result.stdout.strip()
