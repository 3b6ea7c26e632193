"""Pipes against each system's refusals. Those of macOS are acted by a stand-in socket."""

import errno
import os
import signal
import socket
import threading

import pytest
import support

from unstuck._os.native import pipes

posix_only = pytest.mark.skipif(support.WINDOWS, reason="needs Unix sockets")


class Refusing:
    """A socket whose `call` fails once with `code`."""

    def __init__(self, real, call, code):
        self.real, self.call, self.code = real, call, code

    def __getattr__(self, name):
        if name != self.call:
            return getattr(self.real, name)
        self.call = None
        raise OSError(self.code, os.strerror(self.code))


@pytest.fixture
def ends():
    near, handle = pipes.pair()
    far = pipes.Pipe(handle, blocking=True)
    yield near, far
    near.close()
    far.close()


def test_a_write_outlives_the_thread_that_began_it(ends):
    near, far = ends
    data = os.urandom(3 << 20)
    thread = threading.Thread(target=near.send, args=[data])
    thread.start()
    thread.join()
    near.send(b"end")
    received = b""
    while not received.endswith(data[-16:] + b"end"):
        near.flush()
        assert far.wait(support.PATIENCE)
        received += far.receive() or b""
        assert received == (data + b"end")[: len(received)]


def test_a_read_outlives_the_thread_that_began_it(ends):
    near, far = ends
    thread = threading.Thread(target=near.wait, args=[0])
    thread.start()
    thread.join()
    far.send(b"hello")
    assert support.wait_until(near.receive) == b"hello"


@pytest.mark.parametrize("peer_leaves", [False, True])
def test_closing_does_not_wait_for_writes_that_nobody_reads(ends, peer_leaves):
    near, far = ends
    near.send(bytes(3 << 20))
    if peer_leaves:
        far.close()
        near.send(b"more")
        assert near.receive() == b""
    near.close()


def test_a_wait_survives_a_ctrl_c_handler_that_returns(ends):
    near, far = ends
    poller = pipes.Poller(wakeable=True)
    poller.add(near)
    before = signal.signal(signal.SIGINT, lambda *_: far.send(b"handled"))
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    try:
        timer.start()
        support.wait_until(lambda: poller.wait(1.0, []))
    finally:
        timer.join()
        signal.signal(signal.SIGINT, before)
        poller.close()
    assert near.receive() == b"handled"


@support.linux_only
def test_more_descriptors_in_flight_than_linux_allows_a_user(tmp_path):
    source = """
        import os, resource
        from unstuck._os.native import pipes

        if os.getuid() == 0:  # root is exempt
            os.setuid(65534)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        near, handle = pipes.pair()
        far = pipes.Pipe(handle, blocking=True)
        for _ in range(5):
            near.export([0] * 20)
            near.send(b".")
        print(bool(near.unsent))
        for _ in range(5):
            while not far.wait(0.01):
                near.flush()
            far.receive()
            for _ in range(20):
                os.close(far.claim(0))
    """
    if support.run_script(tmp_path, source).stdout.strip() != "True":
        pytest.skip("this kernel does not count descriptors in flight")


@posix_only
@pytest.mark.parametrize("blocking", [False, True])
def test_descriptors_that_find_the_buffer_full_are_sent_later(ends, blocking):
    sender, receiver = ends[::-1] if blocking else ends
    sender._socket = Refusing(sender._socket, "sendmsg", errno.EMSGSIZE)
    sender.export([sender.handle])
    sender.send(b"hello")
    assert sender._socket.call is None and bool(sender.unsent) is not blocking
    sender.flush()
    assert receiver.receive() == b"hello"
    os.close(receiver.claim(0))


@posix_only
def test_a_peer_that_leaves_during_a_send_is_no_error(ends):
    near, _ = ends
    near._socket = Refusing(near._socket, "send", errno.ENOTCONN)
    near.send(b"hello")
    assert near._socket.call is None and not near.unsent


@posix_only
def test_descriptors_that_do_not_fit_are_called_too_many(ends):
    near, _ = ends
    near._socket = Refusing(near._socket, "recvmsg", errno.EMSGSIZE)
    with pytest.raises(OSError) as caught:
        near.receive()
    assert caught.value.errno == errno.EMFILE


@posix_only
def test_an_end_whose_peer_has_gone_is_taken_up_without_setting_options(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    near, handle = pipes.pair()
    near.close()
    monkeypatch.setattr(socket.socket, "setsockopt", refuse)
    far = pipes.Pipe(handle, blocking=True)
    assert far.receive() == b""
    far.hang_up()


@posix_only
def test_a_far_end_in_flight_stays_open_until_it_is_heard_from(monkeypatch):
    monkeypatch.setattr(pipes, "_DROPS_SOCKETS_IN_FLIGHT", True)
    near, handle = pipes.pair()
    near.hold_far_end(handle)
    far = pipes.Pipe(handle, blocking=True)
    far.send(b"ready")
    far.close()
    near.send(b".")
    assert near.wait(0) and near._socket.send(b".") == 1  # a closed peer would refuse it
    assert [near.receive(), near.receive()] == [b"ready", b""]
    near.close()
