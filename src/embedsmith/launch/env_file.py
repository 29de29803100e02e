"""`env.toml`: named profiles that say where a command runs. The file and its keys are Nemotron's."""

import os
import tomllib
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from embedsmith.errors import UserError, did_you_mean
from embedsmith.overrides import merged
from embedsmith.settings import Settings

FILE_VARIABLE = "NEMOTRON_ENV_FILE"

_EXECUTORS = ("local", "docker", "slurm")
_RESERVED = ("wandb", "cli", "cache", "artifacts")
# For building images and for Ray jobs, neither of which a command of ours does.
_UNUSED = ("build_", "ray_")


class Profile(Settings):
    executor: Literal["local", "docker", "slurm"] = "local"
    nodes: PositiveInt = 1
    gpus_per_node: NonNegativeInt | None = None
    nproc_per_node: PositiveInt | None = None
    ntasks_per_node: PositiveInt | None = None
    env_vars: dict[str, str] = Field(default_factory=dict)
    startup_commands: list[str] = Field(default_factory=list)
    remote_job_dir: str | None = None

    container_image: str | None = None
    mounts: list[str] = Field(default_factory=list)
    runtime: str | None = None
    ipc_mode: str | None = None
    shm_size: str = "8g"
    network: str = "host"

    account: str | None = None
    partition: str | None = None
    run_partition: str | None = None
    batch_partition: str | None = None
    time: str = Field("04:00:00", pattern=r"^(\d+-)?\d+(:\d+){0,2}$")
    job_name: str = "embedsmith"
    cpus_per_task: PositiveInt | None = None
    mem: str | None = None
    exclusive: bool = False
    qos: str | None = None
    constraint: str | None = None
    gres: str | None = None
    exclude: str | None = None
    reservation: str | None = None
    comment: str | None = None

    tunnel: Literal["ssh", "local"] | None = None
    host: str | None = None
    user: str | None = None
    identity_file: str | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.nodes > 1 and self.executor != "slurm":
            raise ValueError("Several nodes need the slurm executor, or torchrun started on each")
        if self.executor == "docker" and not self.container_image:
            raise ValueError("The docker executor needs container_image, an image with embedsmith in it")
        if self.tunnel == "ssh" and not (self.host and self.remote_job_dir):
            raise ValueError("tunnel = 'ssh' needs host and remote_job_dir")
        return self

    @property
    def ranks_per_node(self) -> int:
        return self.nproc_per_node or self.gpus_per_node or self.ntasks_per_node or 1

    @property
    def log_folder(self) -> Path:
        return Path(self.remote_job_dir or "output").expanduser().absolute() / "jobs"


def read_profile(name: str) -> Profile:
    path = _find()
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    values = _inherited(path, tables, name, ())
    place = f"{path}, profile '{name}'"
    if values.get("executor", "local") not in _EXECUTORS:
        raise UserError(
            f"{place}: the executor '{values['executor']}' is not supported. Use {', '.join(_EXECUTORS)}, "
            "or let your platform start `torchrun -m embedsmith ...`."
        )
    wandb = tables.get("wandb")
    if isinstance(wandb, dict):
        named = {f"WANDB_{key.upper()}": wandb[key] for key in ("project", "entity") if key in wandb}
        values = merged({"env_vars": named}, values)
    try:
        return Profile.of({key: value for key, value in values.items() if not key.startswith(_UNUSED)})
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def _find() -> Path:
    if named := os.environ.get(FILE_VARIABLE):
        return Path(named).expanduser()
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / "env.toml").is_file():
            return folder / "env.toml"
        if (folder / "pyproject.toml").is_file():
            break
    raise UserError(f"There is no env.toml in {Path.cwd()} or above it. Write one, or set {FILE_VARIABLE}.")


def _inherited(path: Path, tables: dict[str, Any], name: str, children: tuple[str, ...]) -> dict[str, Any]:
    profiles = [key for key, table in tables.items() if isinstance(table, dict) and key not in _RESERVED]
    if name not in profiles:
        hint = did_you_mean(name, profiles) or f" It has: {', '.join(profiles) or 'none'}."
        raise UserError(f"{path} has no profile '{name}'.{hint}")
    if name in children:
        raise UserError(f"{path}: the profile '{name}' extends itself. Remove the loop.")
    values = dict(tables[name])
    for theirs, ours in {"container": "container_image", "identity": "identity_file"}.items():
        if theirs in values:
            values.setdefault(ours, values.pop(theirs))
    parent = values.pop("extends", None)
    return merged(_inherited(path, tables, str(parent), (*children, name)), values) if parent else values
