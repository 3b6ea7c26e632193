import json
import sys
import textwrap

import pytest
import support


@pytest.fixture
def run(tmp_path_factory):
    """Runs a program under `unstuck run`, or with `stock=True` under Python alone."""

    def run(*parts, flags=(), stock=False, files=None, **options):
        folder = tmp_path_factory.mktemp("job")
        for name, text in (files or {}).items():
            (folder / name).write_text(text)
        prefix = () if stock else (sys.executable, "-m", "unstuck", "run", "--log", "log", *flags)
        source = "".join(map(textwrap.dedent, parts))
        # On a loaded machine a worker's start can outlast the usual limit. A flag overrides this.
        options = {"UNSTUCK_NOTICE_AFTER": "3600", **options}
        done = support.run_script(folder, source, prefix=prefix, **options)
        log = (folder / "log").read_text() if (folder / "log").exists() else ""
        done.events, done.folder = [json.loads(line) for line in log.splitlines()], folder
        return done

    tmp_path_factory.getbasetemp()  # Threads must not race to make it.
    return run
