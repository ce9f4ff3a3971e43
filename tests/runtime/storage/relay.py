"""A TCP relay in front of the test database, which can lose replies or fall silent."""

import asyncio
from contextlib import suppress
from urllib.parse import urlsplit


class Relay:
    def __init__(self, url):
        self._url = url
        self._port = urlsplit(url).port
        self._writers = set()
        self._silenced = set()
        self.bytes_sent = self.bytes_received = 0
        self.cut_off = False  # while set, every connection that is used is dropped
        self.lose_reply_to = None  # the next statement with these bytes runs, and gets no reply

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        port = self._server.sockets[0].getsockname()[1]
        self.url = self._url.replace(f":{self._port}/", f":{port}/") + "?sslmode=disable"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for writer in self._writers:
            writer.close()

    def silence(self):
        """The connections that exist now stay open, and carry nothing."""
        self._silenced |= self._writers

    async def _serve(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers |= {to_client, to_server}
        doomed = False

        async def pump(reader, writer):
            nonlocal doomed
            with suppress(OSError):
                while (data := await reader.read(65536)) and not self.cut_off:
                    self.bytes_sent += len(data) * (writer is to_server)
                    self.bytes_received += len(data) * (writer is to_client)
                    if writer is to_server and self.lose_reply_to and self.lose_reply_to in data:
                        doomed, self.lose_reply_to = True, None
                    elif writer is to_client and doomed:
                        break
                    if writer not in self._silenced:
                        writer.write(data)
            to_client.close()
            to_server.close()

        await asyncio.gather(pump(from_client, to_server), pump(from_server, to_client))
