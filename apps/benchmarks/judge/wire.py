"""Messages between the judge's processes: length-prefixed MessagePack, checked against a type. Never a pickle."""

import socket
from typing import Any

import msgspec
from msgspec import Struct

from apps.benchmarks.judge.verdict import Job

MAX_MESSAGE_BYTES = 16 << 20
HEADER_BYTES = 4


class Question(Struct, tag=True, kw_only=True):
    last_try: bool = False  # A sandbox that is killed now is blamed for it.


class ListDevices(Question):
    pass


class Evaluate(Question):
    job: Job


class Execute(Question):
    function: str
    argument: Any
    device: str
    timeout: float


Request = ListDevices | Evaluate | Execute


class Executed(Struct):
    value: Any = None
    error: str = ""


class Reply(Struct):
    value: msgspec.Raw = msgspec.Raw(msgspec.msgpack.encode(None))
    error: str = ""
    out_of_memory: bool = False
    killed: bool = False  # A sandbox was, from outside. Ask again.


def reply(value: object) -> Reply:
    return Reply(msgspec.Raw(msgspec.msgpack.encode(value)))


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(HEADER_BYTES) + body


def unframe(received: bytearray) -> bytes | None:
    """The body of a message, once all of it has arrived."""
    size = int.from_bytes(received[:HEADER_BYTES])
    if size > MAX_MESSAGE_BYTES:
        raise msgspec.DecodeError(f"a message of {size:,} bytes is over the limit of {MAX_MESSAGE_BYTES:,}")
    return bytes(received[HEADER_BYTES:]) if len(received) >= HEADER_BYTES + size else None


def send(channel: socket.socket, message: object) -> None:
    channel.sendall(frame(message))


def receive(channel: socket.socket, kind: Any) -> Any:
    """Wait for one message. The two ends take turns, so nothing follows it."""
    received = bytearray()
    while (body := unframe(received)) is None:
        if not (piece := channel.recv(1 << 16)):
            raise EOFError("the channel closed")
        received += piece
    return msgspec.msgpack.decode(body, type=kind)
