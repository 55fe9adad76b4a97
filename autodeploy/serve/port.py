"""Takes the server's port. It imports little, so that a taken port is reported at once."""

import errno
import socket
from contextlib import suppress

from autodeploy.errors import OptionError

STALLED_READER_S = 120


def reserve_port(host: str, port: int) -> socket.socket:
    """Bound and not yet listening: nobody else can take the port, and clients are refused rather than kept waiting."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        try:
            listener.bind(address)  # Linux lets others share a port whose first socket had SO_REUSEADDR
        except OSError:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # past an ended server's connections
            listener.bind(address)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise OptionError(f"Port {port} on {host} is taken. Stop what uses it, or choose another --port.") from None
        raise OptionError(f"Cannot listen on {host!r}, port {port}: {error}. Check --host and --port.") from None
    return listener


def prepare_to_listen(listener: socket.socket) -> None:
    """Connections inherit these options."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    with suppress(AttributeError, OSError):  # Linux drops a client that has stopped taking its data
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * STALLED_READER_S))
