import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpcloader.cli.terminal import byte_rate, table
from rpcloader.system.text import plain
from tests.cli.helpers import ESCAPED, HOSTILE


def test_control_and_bidi_characters_are_escaped_and_letters_kept():
    assert plain(HOSTILE) == ESCAPED
    assert plain("Zoë 訓練.py") == "Zoë 訓練.py"


@given(st.text(st.characters(exclude_categories=())))
def test_no_text_keeps_a_character_that_a_terminal_acts_on(text):
    categories = {unicodedata.category(character) for character in plain(text)}
    assert not categories & {"Cc", "Cf", "Cs", "Zl", "Zp"}


def test_columns_line_up_after_wide_and_combining_characters():
    lines = table([["NAME", "N"], ["訓練", "1"], ["e\u0301", "22"], ["short"]], right_aligned=[1])
    assert lines == ["NAME    N", "訓練    1", "e\u0301      22", "short"]


def test_one_huge_cell_does_not_stretch_the_table():
    assert max(map(len, table([["NAME", "N"], ["x" * 10_000, "1"]]))) < 120


@pytest.mark.parametrize(
    ("rate", "text"),
    [(0, "0 B/s"), (1234, "1.23 kB/s"), (999.4e6, "999 MB/s"), (999.9e6, "1 GB/s")],
)
def test_rates_take_the_nearest_unit(rate, text):
    assert byte_rate(rate) == text
