"""Allocation of free TCP ports on 127.0.0.1."""

import random
import socket

LOOPBACK = "127.0.0.1"

# These are below the ephemeral range, so an outgoing connection cannot take a stopped server's port.
_candidate_ports = iter(random.SystemRandom().sample(range(20_000, 32_000), 12_000))


def is_port_free(port: int) -> bool:
    """Return True if a server can bind to `port` on the loopback address."""
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError:
        return False
    return True


def find_free_port() -> int:
    """Return a free port that this function has not returned before."""
    return next(filter(is_port_free, _candidate_ports))
