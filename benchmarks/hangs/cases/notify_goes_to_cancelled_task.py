import asyncio

from scene import play


async def take(ready, items):
    async with ready:
        await ready.wait_for(lambda: items)
        return items.pop()


async def job():
    ready, items = asyncio.Condition(), []
    first = asyncio.create_task(take(ready, items))
    second = asyncio.create_task(take(ready, items))
    await asyncio.sleep(0.01)
    async with ready:
        items.append("parcel")
        ready.notify()
        first.cancel()
    await second


play(lambda: asyncio.run(job()))
