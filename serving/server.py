"""Listens, and runs the routes beside the worker until a signal."""

import contextlib
import socket
import threading
from collections.abc import Iterator
from typing import Any

import uvicorn

from fxlathe.serving.app import Writer, make_app
from fxlathe.serving.embeddings import Embedder
from fxlathe.serving.guard import Policy, is_loopback

_PATIENCE = 60  # Seconds, once the buffers between the server and a client are full.


def listen(host: str, port: int, policy: Policy) -> socket.socket:
    if policy.key is None and "*" in policy.origins:
        raise ValueError("--allow-origin * would let any page call it. Set FXLATHE_API_KEY too.")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if policy.key is None and not is_loopback(str(address[0])):
            raise ValueError(
                f"other machines can reach {host}. Set FXLATHE_API_KEY to a secret that their "
                "requests have to send."
            )
        listener = socket.create_server(address, family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise OSError(f"cannot listen on {host}, port {port}: {cause}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Each token goes out at once.
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Or a client that reads nothing would keep its place.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _PATIENCE)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.contextmanager
def server_for(
    served: Writer | Embedder, names: list[str], policy: Policy
) -> Iterator[uvicorn.Server]:
    """Its `run` returns when `should_exit` is set and the running answers have ended."""
    app = make_app(served, names, policy)
    # uvicorn's own log of requests has their queries.
    quiet: Any = {"log_level": "warning", "access_log": False}
    # Clients reuse a connection for some seconds, and would race with an earlier close.
    config = uvicorn.Config(app, timeout_keep_alive=75, ws="none", lifespan="off", **quiet)
    server = uvicorn.Server(config)
    if isinstance(served, Embedder):
        with contextlib.closing(served):
            yield server
        return

    def work() -> None:
        served.worker.run()
        server.should_exit = True

    (thread := threading.Thread(target=work, name="fxlathe-worker", daemon=True)).start()
    try:
        yield server
    finally:
        served.worker.stop()
        thread.join()
    if served.worker.failure is not None:
        raise served.worker.failure
