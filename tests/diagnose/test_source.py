"""Whether a loop shows work or a poll. Work that passes for a poll may get its job ended."""

import textwrap

import pytest

from unstuck._core.frames import Frame
from unstuck._diagnose.probes.source import loops_around

WORK = {
    "adds pages": "while cursor:\n page, cursor = get(cursor)\n rows += page\n sleep(1)",
    "adds a part": "while r.next:\n r = get(r.next)\n new = r.rows\n rows += new\n sleep(1)",
    "stores pages": "while cursor:\n page, cursor = get(cursor)\n pages[cursor] = page\n sleep(1)",
    "yields pages": "while cursor:\n page, cursor = get(cursor)\n yield page\n sleep(1)",
    "until a stop file": "while not exists('STOP'):\n move(next_file())\n sleep(1)",
    "episodes": "for t in count():\n r, done = step()\n n += r\n if done: break\n sleep(1)",
    "updates a model": "while not model.done:\n model.update()\n sleep(1)",
    "reuses a bar's name": "t = tqdm()\nwhile not t.done:\n t.step()\n sleep(1)",
}
POLLS = {
    "over HTTP": "while True:\n r = get(url)\n r.raise_for_status()\n if r.ok: break\n sleep(1)",
    "reloads": "while job.state != 'DONE':\n job.reload()\n sleep(1)",
    "with a bar": "with tqdm() as t:\n while not done():\n  t.update()\n  sleep(1)",
    "counts": "for n in count():\n state = get()\n if state: break\n sleep(1)",
    "spins": "while not exists('DONE'):\n pass",
    "backs off": "while not done():\n gap = min(2 * gap, 9)\n total += gap\n sleep(gap)",
    "times itself": "while not done():\n now = time()\n waited += now - then\n sleep(1)",
}


def loop_at_the_end(folder, source):
    (file := folder / "job.py").write_text(source)
    (loop,) = loops_around(Frame(str(file), len(source.splitlines()), "main"))
    return loop


@pytest.mark.parametrize("name", [*WORK, *POLLS])
def test_only_a_loop_that_keeps_nothing_is_a_poll(tmp_path, name):
    assert loop_at_the_end(tmp_path, (WORK | POLLS)[name]).idles == (name in POLLS)


def test_counters_are_found_in_what_the_loop_calls(tmp_path):
    source = """
        def advance():
            global done
            done += 1
            local += 1
        class Trainer:
            def step(self):
                self.steps += 1
                self.retries += 1
            def never_called(self):
                self.others += 1
            def fit(self):
                while done < 9:
                    advance()
                    self.step()"""
    assert set(loop_at_the_end(tmp_path, textwrap.dedent(source)).counters) == {
        "done",
        "self.steps",
    }
