"""Runs a program in a fork of an interpreter that has done its slow imports already.

`python("torch")` gives a command that stands for `sys.executable`. The program gets that command's
folder, variables and streams, ends with its exit code, and dies with it. But it has another pid,
and nothing happens at its start, so a test of signals or of start-up needs a real interpreter.
"""

import _socket
import marshal
import os
import sys

_servers = {}


def python(*modules):
    import _thread

    if sys.platform != "linux":
        return [sys.executable]
    with _servers.setdefault("lock", _thread.allocate_lock()):
        if modules not in _servers:
            _servers[modules] = _start(modules)
    return [sys.executable, "-S", __file__, "ask", _servers[modules]]


def _start(modules):
    """The server is no child of ours, which a check for leaks would find. It ends when we do."""
    import subprocess

    import support

    lifeline, _ = os.pipe()
    command = [sys.executable, __file__, "serve", *modules]
    options = {"stdin": lifeline, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=support.script_environment(), **options) as starter:
        os.close(lifeline)
        said = []
        for line in starter.stdout:
            if line.startswith(b"address "):
                return os.fsdecode(line[8:-1])
            said.append(line.decode())
    raise AssertionError("".join(said))


def _ask(address, *words):
    """It imports little, since it runs for each program."""
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    connection.connect(address)
    streams = b"".join(number.to_bytes(4, sys.byteorder) for number in range(3))
    request = marshal.dumps((os.getcwd(), dict(os.environ), list(words)))
    connection.sendmsg([request], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)])
    if (code := int(connection.recv(16))) < 0:
        import signal

        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code)


def _serve(modules):
    """Returns only in a process that is to run a program, with the words of its command."""
    import gc
    import select
    import shutil
    import signal
    import socket
    import tempfile

    gc.disable()
    for name in modules:
        __import__(name)
    gc.freeze()
    gc.enable()
    folder, listener = tempfile.mkdtemp(), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(f"{folder}/socket")
    listener.listen(128)
    print(f"\naddress {folder}/socket", flush=True)
    if os.fork():
        os._exit(0)
    os.setsid()
    running = {}  # each program's pid, by the connection of its asker
    signal.signal(signal.SIGCHLD, lambda *_: None)
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    while 0 not in (ready := select.select([0, woken, listener, *running], [], [])[0]):
        for connection in running.keys() & ready:  # Its asker was killed.
            _kill(running.pop(connection))
            connection.close()
        if woken in ready:
            os.read(woken, 4096)
            _report_exits(running)
        if listener not in ready:
            continue
        connection = listener.accept()[0]
        request, streams, _, _ = socket.recv_fds(connection, 1 << 20, 3)
        if not request:
            continue
        if pid := os.fork():
            running[connection] = pid
            list(map(os.close, streams))
            continue
        os.setsid()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        list(map(os.close, [*streams, woken, wake]))
        for each in (listener, connection, *running):
            each.close()
        where, variables, words = marshal.loads(request)
        os.chdir(where)
        os.environ.clear()
        os.environ.update(variables)
        tempfile.tempdir = None
        return words
    list(map(_kill, running.values()))
    shutil.rmtree(folder)
    os._exit(0)


def _kill(pid):
    import contextlib

    for kill in (os.kill, os.killpg):  # It may not have its own group yet.
        with contextlib.suppress(ProcessLookupError):
            kill(pid, 9)


def _report_exits(running):
    import contextlib

    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            for connection in [c for c, pid in running.items() if pid == ended[0]]:
                del running[connection]
                with connection, contextlib.suppress(BrokenPipeError):
                    connection.send(b"%d" % os.waitstatus_to_exitcode(ended[1]))


def _run(first, *words):
    """`first` is a script, -c or -m."""
    main = sys.modules["__main__"] = type(sys)("__main__")
    if first == "-m":
        import runpy

        sys.argv, sys.path[0] = list(words), os.getcwd()
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
        return
    if first == "-c":
        source, name, sys.argv, sys.path[0] = words[0], "<string>", ["-c", *words[1:]], ""
    else:
        name = main.__file__ = os.path.abspath(first)
        sys.argv, sys.path[0] = [first, *words], os.path.dirname(name)
        with open(name, "rb") as file:
            source = file.read()
    exec(compile(source, name, "exec"), vars(main))


if __name__ == "__main__":
    _ask(*sys.argv[2:]) if sys.argv[1] == "ask" else _run(*_serve(sys.argv[2:]))
