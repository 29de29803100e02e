"""The arguments that run a command in a container, which sees this folder and the model cache in place."""

import os
import shutil
from pathlib import Path

from embedsmith.launch.env_file import Profile

_PASSED_ON = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", "NVIDIA_API_", "WANDB_")


def hub_cache() -> Path:
    from huggingface_hub.constants import HF_HOME

    return Path(HF_HOME)


def docker_command(profile: Profile, command: list[str], detached: bool) -> list[str]:
    """Variables are passed by name, so that no secret stands in a command line."""
    gpus = profile.gpus_per_node
    options = {
        "user": f"{os.getuid()}:{os.getgid()}",  # so that the user owns what is written
        "workdir": Path.cwd(),
        "network": profile.network,
        "runtime": profile.runtime,
        "gpus": "all" if gpus is None and shutil.which("nvidia-smi") else gpus,
        "ipc": profile.ipc_mode,
        "shm-size": profile.shm_size,
        "stop-timeout": 600,  # time to save a checkpoint
        "entrypoint": command[0],
    }
    inherited = [name for name in sorted(os.environ) if name.startswith(_PASSED_ON)]
    # That user has no account in the image, and libraries want a name and a home.
    variables = ["HOME=/tmp", "USER=embedsmith", f"HF_HOME={hub_cache()}", *inherited, *profile.env_vars]
    return [
        *("docker", "run", "--init", "--detach" if detached else "--rm"),
        *(f"--{name}={value}" for name, value in options.items() if value),
        *(f"--volume={mount}" for mount in _mounts(profile)),
        *(f"--env={variable}" for variable in dict.fromkeys(variables)),
        *("--", str(profile.container_image), *command[1:]),
    ]


def pyxis_arguments(profile: Profile) -> list[str]:
    """srun's arguments for Slurm's container plug-in."""
    mounts = dict.fromkeys([*_mounts(profile), f"{profile.log_folder}:{profile.log_folder}"])
    return [
        f"--container-image={profile.container_image}",
        f"--container-mounts={','.join(mounts)}",
        f"--container-workdir={Path.cwd()}",
    ]


def _mounts(profile: Profile) -> list[str]:
    named = []
    for mount in profile.mounts:
        host, _, inside = os.path.expandvars(mount).partition(":")
        host = str(Path(host).expanduser().absolute()) if "/" in host or host in (".", "~") else host
        named.append(f"{host}:{inside or host}")
    taken = {mount.split(":")[1] for mount in named}
    return [*(f"{path}:{path}" for path in (Path.cwd(), hub_cache()) if str(path) not in taken), *named]
