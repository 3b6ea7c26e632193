"""The watchdogs' way to a real TCPStore, through a proxy that counts connections, and is slow."""

import contextlib
import os
import select
import socket
import threading
from types import SimpleNamespace

import pytest
import support

pytest.importorskip("torch")
pytestmark = support.linux_only

from benchmarks.ranks import loopback_store  # noqa: E402
from unstuck._watchdog.ranks.exchange import Exchange  # noqa: E402
from unstuck._watchdog.ranks.others import Others  # noqa: E402
from unstuck._watchdog.ranks.store import Store, connect  # noqa: E402


class Proxy:
    def __init__(self):
        self.store, self.listener = loopback_store(), socket.create_server(("127.0.0.1", 0))
        self.clients, self.is_quick = [], threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self.clients.append(client := self.listener.accept()[0])
                threading.Thread(target=self._pass_on, args=(client,), daemon=True).start()

    def _pass_on(self, client):
        self.is_quick.wait()
        server = socket.create_connection(("127.0.0.1", self.store.port))
        with client, server, contextlib.suppress(OSError):
            while data := (end := select.select([client, server], [], [])[0][0]).recv(1 << 16):
                (server if end is client else client).sendall(data)

    def watchdog(self):
        note = {"store": self.listener.getsockname(), "rank": {"pid": os.getpid()}}
        others = Others(SimpleNamespace(notes={0: note}, timeout=2.0, has_all_ranks=False))
        others.expect_store()
        self.watchdogs.append(others)
        return others


@pytest.fixture
def proxy():
    proxy = Proxy()
    proxy.watchdogs = []
    yield proxy
    for end in (proxy.listener, *proxy.clients):
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
    for others in proxy.watchdogs:
        support.wait_until(lambda others=others: not (others.new_question() or others.is_connected))
    proxy.listener.close()


def ask(proxy):
    with contextlib.closing(Exchange(Store(connect("127.0.0.1", proxy.store.port), 60))) as asker:
        return asker.ask(1, 1)[0]


def test_a_machine_keeps_one_connection_and_listens_on_after_a_slow_start(proxy):
    watchdogs = [proxy.watchdog() for _ in range(3)]
    question = ask(proxy)
    assert [others.new_question() for others in watchdogs for _ in range(5)] == [None] * 15
    proxy.is_quick.set()
    assert [support.wait_until(others.new_question) for others in watchdogs] == [question] * 3
    assert len(proxy.clients) == 1


def test_a_lost_connection_is_made_anew_once_for_all(proxy):
    proxy.is_quick.set()
    watchdogs, question = [proxy.watchdog() for _ in range(3)], ask(proxy)
    for _ in range(2):
        assert [support.wait_until(others.new_question) for others in watchdogs] == [question] * 3
        sharers = [thread for thread in threading.enumerate() if thread.name.endswith("(_share)")]
        proxy.clients[-1].shutdown(socket.SHUT_RDWR)
        support.wait_until(lambda: not (watchdogs[0].new_question() or watchdogs[0].is_connected))
        # We poll faster than a watchdog, and would use up the tries while the old name is held.
        support.wait_until(lambda sharers=sharers: not all(t.is_alive() for t in sharers))
    assert len(proxy.clients) == 2


def test_only_the_last_of_a_group_with_one_digest_is_told_even_after_a_restart(proxy):
    with contextlib.closing(Exchange(Store(connect("127.0.0.1", proxy.store.port), 60))) as each:
        comers = [("a", 0), ("b", 8), ("a", 0), ("a", 8)]
        told = [each.is_last_with(digest, number, [0, 8]) for digest, number in comers]
    assert told == [False, False, False, True]
