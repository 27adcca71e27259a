"""Bytes become settings, or are refused with the cause."""

import pytest

from tflite_tac import UsageError
from tflite_tac.settings import checked_number, read_toml

PIN = 'pin = ["größe=CPU"]\n'


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "s.toml").write_bytes(data)
        return read_toml(tmp_path / "s.toml")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_each_way_of_saving_gives_the_same_values(read, encoding, line_end):
    text = f"# ours\n{PIN}".replace("\n", line_end)
    assert read(text.encode(encoding)) == {"pin": ["größe=CPU"]}


def test_a_latin1_byte_in_a_comment_leaves_the_values_whole(read):
    assert read(b"# caf\xe9\n" + PIN.encode()) == {"pin": ["größe=CPU"]}


@pytest.mark.parametrize("text", [PIN, '"größe" = 1', "[a]\nb = { c = 'größe' }"])
def test_a_latin1_byte_in_a_key_or_a_value_is_refused(read, text):
    with pytest.raises(UsageError, match=r"s.toml: 'gr\\xf6' is not UTF-8; save the file as UTF-8"):
        read(text.encode("latin-1"))


def test_utf16_that_is_cut_short_is_refused(read):
    with pytest.raises(UsageError, match=r"cannot read it: .*truncated"):
        read(PIN.encode("utf-16")[:-1])


@pytest.mark.parametrize("value", [0, -1, 1.5, 9, True, "2", None, float("nan"), float("inf")])
def test_a_wrong_number_is_refused(value):
    with pytest.raises(UsageError, match="n must be a whole number above 0 and at most 8, not"):
        checked_number("n", value, positive=True, whole=True, most=8)
