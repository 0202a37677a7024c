from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from spectre.gateway.proxy.wire import ChunkedBody, WireError, split_head
from tests.proxy.scripted import END, STREAM, chunk

quick = settings(max_examples=300, derandomize=True, database=None, deadline=None)


def made_of(*words):
    return st.lists(st.sampled_from(words) | st.binary(max_size=3), max_size=12).map(b"".join)


FRAMING = made_of(b"\r\n", b"0", b"1", b"a", b";", END, b"Content-Length: ", b"A: b\r\n")


@quick
@given(st.lists(FRAMING.filter(bool), max_size=5), st.sets(st.integers(1, 120)), FRAMING)
def test_chunks_are_read_the_same_wherever_the_reads_split(pieces, cuts, after):
    wire = b"".join(map(chunk, pieces)) + END
    body, content = ChunkedBody(), b""
    for start, stop in pairwise([0, *sorted(c for c in cuts if c < len(wire)), None]):
        assert not body.done
        content += body.feed((wire + after)[start:stop])
    assert (content, body.done, body.excess) == (b"".join(pieces), True, len(after))


@quick
@given(FRAMING)
def test_no_header_that_is_passed_on_can_start_another(noise):
    try:
        head, rest = split_head(STREAM[:-2] + noise + b"\r\n\r\n")
        ChunkedBody().feed(rest)
    except WireError:
        return
    assert not any(set(name + value) & set(b"\r\n\0") for name, value in head.headers)
    assert head.length is None
