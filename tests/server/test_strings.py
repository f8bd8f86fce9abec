from hypothesis import given, settings
from hypothesis import strategies as st

from sharded_tbe.server.strings import decode_strings


def packed(words):
    return b"".join(len(word).to_bytes(4, "little") + word for word in words)


def one_by_one(data, count):
    words = []
    while len(data) >= 4 and (end := 4 + int.from_bytes(data[:4], "little")) <= len(data):
        words.append(data[4:end])
        data = data[end:]
    return words if len(words) == count and not data else None


def decoded(blobs, counts):
    strings = decode_strings([memoryview(blob) for blob in blobs], counts)
    return None if strings is None else strings.to_pylist()


WORDS = st.lists(st.binary(max_size=300) | st.sampled_from([b"", b"\0" * 4, b"\1\0\0\0"]))


@given(st.lists(WORDS, max_size=5))
def test_any_bytes_come_back(tensors):
    expected = [word for words in tensors for word in words]
    assert decoded([packed(words) for words in tensors], [len(w) for w in tensors]) == expected


@settings(max_examples=300)
@given(st.lists(st.sampled_from([0, 0, 0, 0, 0, 0, 1, 2, 255]), max_size=16), st.integers(1, 4))
def test_damaged_bytes_are_read_as_a_loop_reads_them(data, count):
    assert decoded([bytes(data)], [count]) == one_by_one(bytes(data), count)


def test_no_string_reaches_into_the_next_tensor():
    whole = packed([b"abcd", b"efgh"])
    assert decoded([whole[:8], whole[8:]], [1, 1]) == [b"abcd", b"efgh"]
    assert decoded([whole[:6], whole[6:]], [1, 1]) is None
    assert decoded([whole, packed([b"x"])], [1, 2]) is None


def test_many_strings_and_a_long_one():
    words = [str(number).encode() for number in range(200_000)] + [b"x" * 3_000_000]
    assert decoded([packed(words)], [len(words)]) == words
