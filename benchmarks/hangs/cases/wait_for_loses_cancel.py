import asyncio

from scene import play


async def consume(first, inbox):
    await asyncio.wait_for(first, timeout=60)
    while True:
        await inbox.get()


async def job():
    first = asyncio.get_running_loop().create_future()
    consumer = asyncio.create_task(consume(first, asyncio.Queue()))
    await asyncio.sleep(0.01)
    first.set_result("hello")
    consumer.cancel()
    await asyncio.gather(consumer, return_exceptions=True)


play(lambda: asyncio.run(job()))
