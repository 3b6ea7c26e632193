import pytest

from unstuck._loader.backends import request_log


def entry(position):
    return 1, 0, b"%d" % position * 20, position


@pytest.mark.parametrize("on_disk", [1 << 28, 1 << 20])
def test_what_is_still_held_reads_back_whole(monkeypatch, on_disk):
    monkeypatch.setattr(request_log, "_ON_DISK", on_disk)
    record = request_log.RequestLog()
    for position in range(40_000):
        record.add(entry(position))
    assert (record.oldest == 0) == (on_disk == 1 << 28)
    assert record.oldest < 35_000
    for start in (record.oldest, 36_001, 39_999, 40_000):
        assert list(record.since(start)) == [entry(n) for n in range(start, 40_000)]
    record.close()


def test_with_no_room_on_disk_the_recent_past_remains(monkeypatch, tmp_path):
    monkeypatch.setattr(request_log.tempfile, "tempdir", str(tmp_path / "missing"))
    record = request_log.RequestLog()
    for position in range(5000):
        record.add(entry(position))
    assert 0 < record.oldest < 4600
    assert list(record.since(record.oldest)) == [entry(n) for n in range(record.oldest, 5000)]
