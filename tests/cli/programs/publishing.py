"""An owner, a keeper and a worker that publishes its progress, and has no loop to be read."""

import os
import time

from unstuck._wire import slot

published, _ = slot.Slot.create()
fields = published.fields
fields[slot.OWNER], fields[slot.JOB_TOTAL] = os.getpid(), 500_000
if os.fork() or os.fork():
    os.wait()
fields[slot.PID], fields[slot.PHASE] = os.getpid(), slot.WORKING
os.write(1, b"ready\n")
while True:
    fields[slot.TICKS] += 1
    fields[slot.JOB_DONE] = fields[slot.TICKS] // 4
    time.sleep(0.005)
