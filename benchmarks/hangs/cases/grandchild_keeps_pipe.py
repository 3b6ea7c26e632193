import asyncio
import os
import signal

from scene import CONTROL, play


async def job():
    tool = await asyncio.create_subprocess_shell(
        "sleep 9999 & echo $!; wait", stdout=asyncio.subprocess.PIPE
    )
    helper = int(await tool.stdout.readline())
    tool.kill()
    if CONTROL:
        os.kill(helper, signal.SIGKILL)
    await tool.wait()


play(lambda: asyncio.run(job()))
