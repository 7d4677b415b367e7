"""The loads of the real guest. Each yields once it has its memory, and then after each step."""

import json
import os
import pathlib
import random
import socket
import sys
import time
from collections.abc import Iterator

MIB = 1 << 20


def redis() -> Iterator[None]:
    """Overwrites random keys of a Redis with JSON documents, as fast as it can."""
    keys = 120_000
    sources = (file.read_text(errors="replace") for file in pathlib.Path("/data/net").rglob("*.go"))
    lines = [line.strip() for text in sources for line in text.splitlines() if len(line) > 30]
    os.system("redis-server --port 0 --unixsocket /tmp/redis --save '' >/dev/null &")
    server = socket.socket(socket.AF_UNIX)
    while server.connect_ex("/tmp/redis"):
        time.sleep(0.5)

    def command(key: int) -> bytes:
        document = {"id": key, "at": time.time(), "token": os.urandom(16).hex(), "text": random.choices(lines, k=8)}
        value = json.dumps(document).encode()
        return b"*3\r\n$3\r\nSET\r\n$9\r\nk%08d\r\n$%d\r\n%s\r\n" % (key, len(value), value)

    def put(chosen: list[int]) -> None:
        server.sendall(b"".join(map(command, chosen)))
        assert server.recv(5 * len(chosen), socket.MSG_WAITALL) == b"+OK\r\n" * len(chosen)

    for first in range(0, keys, 200):
        put(list(range(first, first + 200)))
    while True:
        yield
        put(random.choices(range(keys), k=50))


def paced(steps_a_second: int) -> Iterator[None]:
    """Yields at that rate, and does not make up for a time in which the guest was stopped."""
    while True:
        due = time.monotonic() + 1 / steps_a_second
        yield
        time.sleep(max(0, due - time.monotonic()))


def scatter() -> Iterator[None]:
    """Makes 10,000 small changes a second to 80 MiB that does not compress."""
    data = bytearray(random.randbytes(80 * MIB))
    for _ in paced(20):
        yield
        for _ in range(500):
            at = random.randrange(len(data) - 16)
            data[at : at + 16] = random.randbytes(16)


def churn() -> Iterator[None]:
    """Rewrites 16 MiB with noise at 10 MiB a second, so later passes shrink far less than the first."""
    data, step, at = bytearray(16 * MIB), MIB // 2, 0
    for _ in paced(20):
        yield
        data[at : at + step] = random.randbytes(step)
        at = (at + step) % len(data)


if __name__ == "__main__":
    for _ in {"redis": redis, "scatter": scatter, "churn": churn}[sys.argv[1]]():
        print(end=".", flush=True)
