"""Reading an event loop whose tasks switch faster than they can be read."""

from why_targets import linux_only, needs_ptrace, running, wait_until

from unstuck._diagnose.collect.job import Collector

SWITCHES = """
import asyncio
async def turn(number):
    await asyncio.sleep(0.0001)
    return sum(range(number))
async def switch():
    while True:
        await turn(1000)
async def main():
    tasks = [asyncio.create_task(switch()) for _ in range(3)]
    parked = asyncio.create_task(asyncio.Event().wait())
    await asyncio.sleep(0)
    print("ready", flush=True)
    await asyncio.gather(*tasks, parked)
asyncio.run(main())
"""


@needs_ptrace
@linux_only
def test_a_task_that_is_resumed_while_it_is_read_costs_no_other_its_history(tmp_path):
    script = tmp_path / "switches.py"
    script.write_text(SWITCHES)
    with running("switches.main", script=script) as target:
        collector = Collector(target.pid)

        def parked_since():
            assert collector.read([])
            strands = collector.snapshot(0, closely=False).processes[0].strands
            return [strand.since for strand in strands if strand.name == "wait"]

        first = wait_until(parked_since)
        assert all(parked_since() == first for _ in range(100))
