import contextlib
import socket
import threading

import pytest


@pytest.fixture(autouse=True)
def _checked(leaves_nothing):
    pass


@pytest.fixture
def connect():
    """Returns what connects to a server on this machine, which sends each byte back."""
    server, opened = socket.create_server(("127.0.0.1", 0)), []

    def echo(connection):
        with connection, contextlib.suppress(OSError):
            while byte := connection.recv(1):
                connection.send(byte)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=echo, args=(server.accept()[0],), daemon=True).start()

    def connect():
        opened.append(socket.create_connection(server.getsockname()))
        return opened[-1]

    threading.Thread(target=accept, daemon=True).start()
    yield connect
    with contextlib.suppress(OSError):
        server.shutdown(socket.SHUT_RDWR)
    for each in [server, *opened]:
        each.close()


@pytest.fixture
def records(tmp_path):
    (tmp_path / "records.bin").write_bytes(bytes(range(256)) * 4)
    return tmp_path / "records.bin"


@pytest.fixture
def hdf5(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file.create_dataset("rows", data=[[n] * 20_000 for n in range(32)], dtype="u8")
    return tmp_path / "rows.h5"
