"""Leaving a server running in the background, once it is healthy."""

import logging
import subprocess
import sys
import time
from collections.abc import Callable

import httpx

from embedsmith.artifacts import Summary
from embedsmith.errors import UserError
from embedsmith.serve.server import bind
from embedsmith.serve.stage import DeployConfig, deploy
from embedsmith.storage import STATE_DIR


def becomes_healthy(config: DeployConfig, url: str, running: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + config.health_check_timeout
    while running():
        try:
            if httpx.get(url, timeout=5, trust_env=False).status_code == 200:
                return True
        except httpx.TransportError:
            pass
        if (left := deadline - time.monotonic()) <= 0:
            break
        time.sleep(min(config.health_check_interval, left))
    return False


def free_port(config: DeployConfig) -> int:
    """Refuses a taken port, where another server would answer the health check."""
    with bind(config.bind_address, config.host_port) as listener:
        return listener.getsockname()[1]


def detach(config: DeployConfig) -> Summary:
    port = free_port(config)
    settings = config.model_copy(update={"detach": False, "host_port": port}).model_dump_json(
        exclude_unset=True
    )
    log_path = config.artifact_root / STATE_DIR / f"server-{port}.log"
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with log_path.open("ab") as output:
        command = [sys.executable, "-P", "-m", __name__, settings]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    healthy = becomes_healthy(config, f"{config.url(port)}/health", lambda: process.poll() is None)
    if not healthy and (process.poll() is not None or not config.allow_unhealthy_detached):
        process.terminate()
        last = log_path.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
        raise UserError(f"The server did not become healthy. {log_path} ends with: {last}")
    return {"url": config.url(port), "healthy": healthy, "log": str(log_path), "stop": f"kill {process.pid}"}


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    try:
        deploy(DeployConfig.model_validate_json(sys.argv[1]))
    except UserError as error:
        sys.exit(str(error))
