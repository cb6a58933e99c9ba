"""An echo server and its client, from the websockets library, with permessage-deflate.

    websocket_peer.py SERVER_PORT PROXY_URL

The client sends text, binary and fragmented messages and pings until the proxy closes the
connection. It then prints what both ends observed, as JSON.
"""

import asyncio
import json
import ssl
import sys
from typing import Any

from websockets.client import connect
from websockets.exceptions import ConnectionClosed
from websockets.server import serve

TIMEOUT_SECONDS = 30
MAX_MESSAGE_COUNT = 100


async def send_message(connection: Any, index: int) -> str | bytes:
    """Sends one message, and returns the reply that is expected."""
    text = f"message {index} " * (1 + index % 4 * 3000)
    if index % 3 == 0:
        await connection.send(text)
        return text
    if index % 3 == 1:
        await connection.send(text.encode())
        return text.encode()
    await connection.send([text, text, "end"])
    return text + text + "end"


async def run_peers(server_port: int, proxy_url: str) -> dict[str, Any]:
    result: dict[str, Any] = {"received": 0, "echoed": 0}
    server_closed = asyncio.Event()

    async def echo_messages(connection: Any) -> None:
        try:
            async for message in connection:
                result["received"] += 1
                await connection.send(message)
        except ConnectionClosed:
            pass
        await connection.wait_closed()
        result["server_close_code"] = connection.close_code
        server_closed.set()

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    async with serve(echo_messages, "127.0.0.1", server_port):
        async with connect(proxy_url, ssl=context) as connection:
            extensions = getattr(connection, "protocol", connection).extensions
            result["extensions"] = [extension.name for extension in extensions]
            try:
                for index in range(MAX_MESSAGE_COUNT):
                    await (await connection.ping())
                    expected = await send_message(connection, index)
                    result["echoed"] += await connection.recv() == expected
            except ConnectionClosed:
                await connection.wait_closed()
                result["client_close_code"] = connection.close_code
        await server_closed.wait()
    return result


if __name__ == "__main__":
    coroutine = asyncio.wait_for(run_peers(int(sys.argv[1]), sys.argv[2]), TIMEOUT_SECONDS)
    print(json.dumps(asyncio.run(coroutine)))
