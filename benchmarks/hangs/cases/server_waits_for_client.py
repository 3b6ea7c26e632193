import asyncio

from scene import CONTROL, play


async def job():
    accepted = asyncio.Queue()
    server = await asyncio.start_server(lambda _, out: accepted.put_nowait(out), "127.0.0.1", 0)
    _, client = await asyncio.open_connection(*server.sockets[0].getsockname())
    peer = await accepted.get()
    server.close()
    if CONTROL:
        peer.close()
    await server.wait_closed()
    client.close()


play(lambda: asyncio.run(job()))
