"""Running the server in this process until it is told to stop."""

import logging
import os
import signal
import socket
import threading
from typing import TYPE_CHECKING

import uvicorn

from embedsmith.errors import UserError
from embedsmith.serve.app import create_app
from embedsmith.serve.backends import Found, load_backend
from embedsmith.serve.service import Service

if TYPE_CHECKING:
    from embedsmith.serve.stage import DeployConfig

log = logging.getLogger(__name__)


def bind(address: str, port: int) -> socket.socket:
    """A socket that does not listen yet, so that a taken port is found before the model loads."""
    try:
        family, kind, protocol, _, place = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
            listener.bind(place)
        except OSError:
            listener.close()
            raise
    except OSError as error:
        raise UserError(
            f"Cannot listen on {address}, port {port} ({error.strerror}). Change host_port or bind_address."
        ) from None
    return listener


def serve(config: "DeployConfig", found: Found) -> None:
    with bind(config.bind_address, config.host_port) as listener:
        backend = load_backend(config, found)
        if not backend.on_gpu:  # the model has every core already
            os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        service = Service(backend, config)
        app = create_app(service, config.served_name, config.api_key())
        settings = uvicorn.Config(
            app,
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than clients keep an idle connection, or they would meet a reset
            timeout_graceful_shutdown=config.drain_seconds,
        )
        server = uvicorn.Server(settings)
        if threading.current_thread() is threading.main_thread():
            # uvicorn raises the signal again once it has drained, which would end the process as killed.
            signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        listener.listen(settings.backlog)
        url = config.url(listener.getsockname()[1])
        log.info("Serving %s with %s at %s/v1", config.served_name, backend.name, url)
        try:
            server.run([listener])
        except KeyboardInterrupt:
            pass
        finally:
            service.scheduler.close()
