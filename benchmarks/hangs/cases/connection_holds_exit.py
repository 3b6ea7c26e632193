import asyncio

import aiosqlite
from scene import CONTROL, play

connections = []


async def job():
    database = await aiosqlite.connect(":memory:")
    connections.append(database)
    await database.execute("select 1")
    if CONTROL:
        await database.close()


play(lambda: asyncio.run(job()), once=not CONTROL)
