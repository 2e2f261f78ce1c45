"""The container's health check. It reads the running server's own flags, since the image cannot know them."""

import http.client
import os
import socket
import ssl
import sys
from collections.abc import Sequence

import psutil

from manyslot.server.flags.config import Config
from manyslot.server.flags.parser import parse

LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}
TIMEOUT_S = 5


def server_arguments() -> Sequence[str]:
    """The server is process 1 only if the container has no init."""
    program = os.path.join(sys.prefix, "bin", "manyslot")
    for process in psutil.process_iter(["cmdline"]):
        command: list[str] = process.info["cmdline"] or []
        if command[1:2] == [program]:
            return command[2:]
    sys.exit(f"{program} is not running.")


def health_status(config: Config) -> int:
    host = config.hosts[0].strip("[]")
    connection = http.client.HTTPConnection("localhost")
    if host.endswith(".sock"):
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(TIMEOUT_S)
        connection.sock.connect(host)
    else:
        connection.sock = socket.create_connection((LOOPBACK_OF.get(host, host), config.port), TIMEOUT_S)
    if config.ssl_cert_file:
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # it names the service, not this address
        connection.sock = context.wrap_socket(connection.sock)
    connection.request("GET", f"{config.api_prefix}/health")
    with connection.getresponse() as reply:
        connection.close()
        return reply.status


if __name__ == "__main__":
    try:
        status = health_status(parse(server_arguments(), os.environ).config)
    except (OSError, http.client.HTTPException) as error:
        sys.exit(f"/health does not answer: {error}")
    sys.exit(0 if status == 200 else f"/health answers {status}.")
