"""A loopback relay in front of a test's Redis, which counts round trips and can slow the replies down."""

import select
import socket
import threading
import time
from contextlib import suppress


class Relay:
    def __init__(self, server):
        self.round_trips = 0  # times that a client spoke after being answered, or for the first time
        self.delay_s = 0.0  # before each reply
        self.drip = None  # (bytes, seconds): replies come that much at a time
        self._port = server.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        self._open = True
        self._threads = [threading.Thread(target=self._accept)]
        self._threads[0].start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._open = False
        for thread in self._threads:
            thread.join()
        self._listener.close()

    def _accept(self):
        while self._open:
            if select.select([self._listener], [], [], 0.05)[0]:
                thread = threading.Thread(target=self._carry, args=(self._listener.accept()[0],))
                thread.start()
                self._threads.append(thread)

    def _carry(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._port)) as server:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answered = True
            while self._open:
                for ready in select.select([client, server], [], [], 0.05)[0]:
                    if not (data := ready.recv(1 << 20)):
                        return
                    if ready is client:
                        self.round_trips += answered
                        server.sendall(data)
                    else:
                        self._reply(client, data)
                    answered = ready is server

    def _reply(self, client, data):
        time.sleep(self.delay_s)
        while data and self._open:
            size, pause_s = self.drip or (len(data), 0)
            client.sendall(data[:size])
            if data := data[size:]:
                time.sleep(pause_s)
