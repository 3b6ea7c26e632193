import asyncio
import contextlib

from scene import play


async def connect():
    raise OSError("refused")


async def serve(inbox):
    async with asyncio.TaskGroup() as outer:
        outer.create_task(connect())
        with contextlib.suppress(Exception):
            async with asyncio.TaskGroup() as inner:
                inner.create_task(connect())
        await inbox.get()


def main():
    with contextlib.suppress(Exception):
        asyncio.run(serve(asyncio.Queue()))


play(main)
