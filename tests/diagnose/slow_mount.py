"""A FUSE server with two files, which can be slow or fall silent: `slow_mount.py FOLDER DELAY`.

It prints "ready". Once FOLDER-silent exists, it takes requests and answers none.
"""

import ctypes
import errno
import os
import stat
import struct
import sys
import time

LOOKUP, FORGET, GETATTR, OPEN, READ, INIT, INTERRUPT, BATCH_FORGET = 1, 2, 3, 14, 15, 26, 36, 42
SCRIPT = b"import os, sys\nos.write(1, b'ready\\n')\nsys.stdin.read(1)\nos.stat(__file__)\n"
NODES = {b"job.py": 2, b"rows": 3}
SIZES = {1: 0, 2: len(SCRIPT), 3: 1 << 32}


def attributes(node):
    mode = 0o555 | (stat.S_IFDIR if node == 1 else stat.S_IFREG)
    return struct.pack("6Q10I", node, SIZES[node], 0, 0, 0, 0, 0, 0, 0, mode, 1, 0, 0, 0, 0, 0)


def answer(operation, node, body):
    if operation == INIT:
        return struct.pack("4I2HI", 7, 22, 4096, 0, 0, 0, 4096)
    if operation == LOOKUP and (found := NODES.get(body.rstrip(b"\0"))):
        return struct.pack("4Q2I", found, 0, 0, 0, 0, 0) + attributes(found)
    if operation == GETATTR:
        return bytes(16) + attributes(node)
    if operation == OPEN:
        return bytes(16)
    if operation == READ:
        offset, size = struct.unpack_from("8xQI", body)
        time.sleep(float(sys.argv[2]))
        return SCRIPT[offset : offset + size] if node == 2 else bytes(size)
    return errno.ENOENT if operation == LOOKUP else errno.ENOSYS


folder, device = sys.argv[1], os.open("/dev/fuse", os.O_RDWR)
options = f"fd={device},rootmode=40000,user_id=0,group_id=0".encode()
if ctypes.CDLL(None).mount(b"slow", folder.encode(), b"fuse", 0, options):
    sys.exit("cannot mount")
os.write(1, b"ready\n")
while True:
    request = os.read(device, 1 << 20)
    operation, unique, node = struct.unpack_from("4xIQQ", request)
    if operation in (FORGET, INTERRUPT, BATCH_FORGET) or os.path.exists(f"{folder}-silent"):
        continue
    found = answer(operation, node, request[40:])
    error, data = (-found, b"") if isinstance(found, int) else (0, found)
    os.write(device, struct.pack("IiQ", 16 + len(data), error, unique) + data)
