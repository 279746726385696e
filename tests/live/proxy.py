"""A TCP proxy on loopback with a bandwidth limit."""

import socket
import threading
import time
from contextlib import suppress

CHUNK_BYTES = 2048


class ThrottlingProxy:
    """Forwards connections from `port` to `target`. `bytes_per_second` limits all replies together."""

    def __init__(self, target, bytes_per_second=float("inf")):
        self.bytes_per_second, self.connection_count, self.forwarded_bytes = bytes_per_second, 0, 0
        self._target, self._lock, self._free_at = target, threading.Lock(), 0.0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port, self._sockets = self._listener.getsockname()[1], [self._listener]
        self._threads = []

    def __enter__(self):
        self._spawn(self._accept)
        return self

    def __exit__(self, *error):
        _shutdown_sockets(self._listener)
        self._threads[0].join()
        _shutdown_sockets(*self._sockets)
        for thread in self._threads:
            thread.join()
        for connection in self._sockets:
            connection.close()

    def _spawn(self, target, *arguments):
        self._threads.append(threading.Thread(target=target, args=arguments))
        self._threads[-1].start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.socket()
                self._sockets += [client, server]
                self.connection_count += 1
                server.connect(("127.0.0.1", self._target))
                self._spawn(self._copy_stream, client, server, False)
                self._spawn(self._copy_stream, server, client, True)

    def _copy_stream(self, source, sink, is_throttled):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while chunk := source.recv(CHUNK_BYTES):
                if is_throttled:
                    with self._lock:
                        self.forwarded_bytes += len(chunk)
                        self._free_at = max(self._free_at, time.monotonic() - 0.05)
                        self._free_at = due = self._free_at + len(chunk) / self.bytes_per_second
                    time.sleep(max(due - time.monotonic(), 0))
                sink.sendall(chunk)
        _shutdown_sockets(source, sink)


def _shutdown_sockets(*sockets):
    for connection in sockets:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
