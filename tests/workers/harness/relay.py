"""Stands between a client and a shared server, so that a test can freeze it or read along."""

import socket
import threading
from collections import defaultdict
from contextlib import suppress
from select import select
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit


class Relay(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.is_frozen = urlsplit(url), False
        self.era = 0
        self.sent = defaultdict(bytearray)  # By each client.
        address = f"{self.target.hostname}:{self.target.port}"
        self.url = url.replace(address, f"127.0.0.1:{self.server_address[1]}")
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def forget_clients(self):
        """Those who are connected hear nothing more, not even a reset. New ones get through."""
        self.era += 1

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseRequestHandler):
    def handle(self):
        target, era = self.server.target, self.server.era
        with suppress(OSError), socket.create_connection((target.hostname, target.port)) as server:
            peer_of = {self.request: server, server: self.request}
            while True:
                for source in select(list(peer_of), [], [])[0]:
                    if not (data := source.recv(65536)):
                        return
                    if source is self.request:
                        self.server.sent[self.client_address] += data
                    if not self.server.is_frozen and era == self.server.era:
                        peer_of[source].sendall(data)
