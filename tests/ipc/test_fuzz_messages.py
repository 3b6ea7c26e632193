"""Truncated and damaged bytes give the right messages or `Damaged`, and nothing else."""

import contextlib
import itertools
import pickle
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unstuck._ipc import frames, parcel, protocol

fuzz = settings(max_examples=300, derandomize=True, database=None)
words = st.integers(-(2**63), 2**63 - 1)
messages = st.lists(
    st.tuples(
        st.integers(1, 1 + len(protocol.FREQUENT)),
        st.sampled_from([frames.BYTES, frames.PARCEL]),
        words,
        words,
        st.binary(max_size=60),
        st.lists(words, max_size=3).map(tuple),
    ),
    min_size=1,
    max_size=5,
)
steps = st.lists(st.integers(1, 90), min_size=1, max_size=5)
buffers = st.lists(st.binary(max_size=100), max_size=4)


def encoded(sent):
    return [frames.encode(*message) for message in sent]


def decode(stream, sizes, into):
    decoder, at = frames.Decoder(), 0
    for size in itertools.cycle(sizes):
        if at >= len(stream):
            return into
        into += decoder.feed(stream[at : at + size])
        at += size
    raise AssertionError


@fuzz
@given(messages, steps, st.data())
def test_a_stream_cut_anywhere_gives_exactly_its_whole_messages(sent, sizes, data):
    parts = encoded(sent)
    stream = b"".join(parts)
    cut = data.draw(st.just(len(stream)) | st.integers(0, len(stream)))
    whole = sum(end <= cut for end in itertools.accumulate(map(len, parts)))
    assert decode(stream[:cut], sizes, []) == sent[:whole]


@fuzz
@given(messages, steps, st.data())
def test_damage_spares_the_messages_before_it_and_invents_no_bytes(sent, sizes, data):
    parts = encoded(sent)
    stream = b"".join(parts)
    at = data.draw(st.integers(0, len(stream) - 1))
    stream = stream[:at] + data.draw(st.binary(max_size=9)) + stream[at + 1 :]
    received = []
    with contextlib.suppress(frames.Damaged):
        decode(stream, sizes, received)
    assert stream.startswith(b"".join(encoded(received)))
    whole = sum(end <= at for end in itertools.accumulate(map(len, parts)))
    assert received[:whole] == sent[: min(whole, len(received))]


@fuzz
@given(st.text(st.characters(min_codepoint=32, max_codepoint=126), min_size=28))
def test_text_that_was_printed_into_the_pipe_is_refused(text):
    with pytest.raises(frames.Damaged, match="not a message"):
        frames.Decoder().feed(text.encode())


def body_of(contents):
    wrapped = [pickle.PickleBuffer(bytearray(content)) for content in contents]
    stream = pickle.dumps(wrapped, 5, buffer_callback=lambda _: False)
    spans = [parcel.Span(buffer.raw()) for buffer in wrapped]
    return parcel.flatten(parcel.Packed(stream, spans))


@fuzz
@given(buffers)
def test_a_parcel_arrives_whole_or_is_refused_wherever_it_is_cut(contents):
    body = body_of(contents)
    for cut in range(len(body), 0, -7):
        if cut == len(body):
            assert list(map(bytes, parcel.Parcel(body).load())) == contents
            continue
        with pytest.raises(frames.Damaged):
            parcel.Parcel(body[:cut]).load()


def stays_inside(body):
    with contextlib.suppress(frames.Damaged):
        stream, parts = parcel.Parcel(body).unwrap()
        views = [part[0].view if type(part) is tuple else part for part in parts]
        return all(bytes(view) in body for view in [stream, *views])
    return True


@fuzz
@given(buffers, st.data())
def test_a_parcel_with_a_damaged_table_is_refused_or_stays_inside_itself(contents, data):
    body = bytearray(body_of(contents))
    place = data.draw(st.integers(0, 4 + 4 * len(contents)))
    struct.pack_into("<q", body, 8 * place, data.draw(words | st.integers(-300, 300)))
    assert stays_inside(bytes(body))


@fuzz
@given(
    st.binary(max_size=200)
    | st.lists(st.integers(-3, 9)).map(lambda n: struct.pack(f"<{len(n)}q", *n))
)
def test_noise_is_refused_as_a_parcel_or_stays_inside_itself(body):
    assert stays_inside(body)
