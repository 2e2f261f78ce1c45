"""Leaves a port that is shared by SO_REUSEPORT without losing a connection.

Linux gives a connection to one listener at its first packet, and resets it if that listener closes before it accepts.
So a small BPF program first steers new connections to the others. It picks a listener by its index in the port's group,
where they stand in the order of joining, and where the last takes the place of one that closes.
"""

import asyncio
import ctypes
import os
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Final, NamedTuple

HANDSHAKE_LIMIT_S: Final = 1.5  # allows for one lost packet
_POLL_S: Final = 0.01
_ATTACH_PROGRAM, _DETACH_PROGRAM = 51, 68  # SO_ATTACH_REUSEPORT_CBPF and SO_DETACH_REUSEPORT_BPF
_LISTENING, _HALF_OPEN = "0A", "03"
# Classic BPF, from linux/filter.h.
_LOAD, _MODULO, _RETURN_CONSTANT, _RETURN_RESULT = 0x20, 0x94, 0x06, 0x16
_RANDOM: Final = 0xFFFFF000 + 56


class _Socket(NamedTuple):
    local: str
    remote: str
    state: str
    inode: int


def join(listener: socket.socket, backlog: int) -> None:
    listener.listen(backlog)
    with suppress(OSError):  # there is a program only if a server has left before
        listener.setsockopt(socket.SOL_SOCKET, _DETACH_PROGRAM, 0)


async def steer_away(listener: socket.socket, accept_waiting: Callable[[], list[Any]]) -> bool:
    """Returns whether other servers listen. If so, nothing waits here any longer, and nothing more will arrive.

    `accept_waiting` takes the connections that wait, and returns their peers' addresses. Nothing else may accept.
    """
    port, inode = listener.getsockname()[1], os.fstat(listener.fileno()).st_ino
    listening = list(_sockets(port, _LISTENING))
    address = next((each.local for each in listening if each.inode == inode), None)
    others = sum(each.local == address and each.inode != inode for each in listening)
    if not others:
        return False
    _attach(listener, (_RETURN_CONSTANT, others))  # the last; once we have gone there is no such index, and all share
    with socket.socket(listener.family) as probe:  # nothing else tells whether we are the last ourselves
        probe.setblocking(False)
        with suppress(TimeoutError):
            async with asyncio.timeout(HANDSHAKE_LIMIT_S):
                await asyncio.get_running_loop().sock_connect(probe, listener.getsockname())
        if probe.getsockname() in await _finish_handshakes(port, accept_waiting):
            _attach(listener, (_LOAD, _RANDOM), (_MODULO, others), (_RETURN_RESULT, 0))
            await _finish_handshakes(port, accept_waiting)
    return True


def _attach(listener: socket.socket, *instructions: tuple[int, int]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", op, 0, 0, value) for op, value in instructions))
    listener.setsockopt(
        socket.SOL_SOCKET, _ATTACH_PROGRAM, struct.pack("HP", len(instructions), ctypes.addressof(code))
    )


async def _finish_handshakes(port: int, accept_waiting: Callable[[], list[Any]]) -> list[Any]:
    """Waits for those that have begun on the port, some of which may be ours."""
    now = asyncio.get_running_loop().time
    deadline, peers = now() + HANDSHAKE_LIMIT_S, accept_waiting()
    await asyncio.sleep(_POLL_S)  # another core may still be handling a first packet
    unfinished = set(_sockets(port, _HALF_OPEN))
    while unfinished and now() < deadline:
        peers += accept_waiting()
        await asyncio.sleep(_POLL_S)
        unfinished &= set(_sockets(port, _HALF_OPEN))
    await asyncio.sleep(_POLL_S)  # or a last one
    return peers + accept_waiting()


def _sockets(port: int, state: str) -> Iterator[_Socket]:
    for table in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6")):
        with open(table) as rows:
            for row in rows:
                if f" {state} " in row and (cells := row.split())[3] == state and cells[1].endswith(f":{port:04X}"):
                    yield _Socket(cells[1], cells[2], state, int(cells[9]))
