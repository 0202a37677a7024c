"""A TCP relay whose links can be cut, while the requests beside them go on."""

import contextlib
import socket
import threading

from spectre.engine_patches.protocol import PATH


class Wire:
    def __init__(self, port):
        self._port, self._links, self._cut = port, [], False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    @contextlib.contextmanager
    def links_cut(self):
        self._cut = True
        try:
            while self._links:
                _shut(self._links.pop())
            yield
        finally:
            self._cut = False

    def close(self):
        _shut(self._listener)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                engine = socket.create_connection(("127.0.0.1", self._port))
                threading.Thread(target=self._join, args=(client, engine), daemon=True).start()

    def _join(self, client, engine):
        """The only place that closes the two, once neither direction uses them."""
        with client, engine:
            for end in (client, engine):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = threading.Thread(target=self._copy, args=(engine, client), daemon=True)
            back.start()
            self._copy(client, engine)
            back.join()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if data.startswith(f"POST {PATH} ".encode()):
                    if self._cut:
                        break
                    self._links.append(source)
                sink.sendall(data)
        _shut(source)
        _shut(sink)


def _shut(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
