import textwrap
import unicodedata

import pytest

from motet.text.unwrap import unwrap
from tests.text.reading import heard

PARAGRAPHS = [
    "Chapter One",
    "It was a well-known fact that nobody in the café had ever seen Dr. Lee before nine.",
    "“Where is he?” asked the waiter, and I said that I did not know.",
]
CLEAN = "\n\n".join(PARAGRAPHS)


def wrapped(width):
    return "\n\n".join(textwrap.fill(paragraph, width) for paragraph in PARAGRAPHS)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN + "\n",
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\n  "),
        CLEAN.replace(" ", "\xa0"),
        unicodedata.normalize("NFD", CLEAN),
        "\n\n" + CLEAN.replace("\n", "\n \n\n"),
        wrapped(24).replace("\n", "\r\r\n"),
        *map(wrapped, range(15, 80, 3)),
    ],
    ids=lambda _: "",
)
def test_a_text_reads_the_same_however_it_was_saved(saved):
    assert unwrap(saved) == CLEAN


@pytest.mark.parametrize(
    "text",
    [
        "Pack these things:\nTent\nStove\nMap",
        "Buy these things:\ntwo eggs\nsome milk\nfresh bread",
        "Chapter One\nIt was a dark and stormy night, and the rain fell in torrents.",
        "# A heading that is as long as the line which follows\nthe text that it heads, in full.",
        "- the first item of a list, which is rather long\n- the second item, as long as that.",
        "| a table's row that is long enough to be wrapped |\n| and a second row, as long |",
        "```\nthe first line of some code that is long enough\nand the second line of it.\n```",
        "帐篷\n炉子\n地图",
    ],
)
def test_lines_that_were_not_wrapped_stay_apart(text):
    assert unwrap(text) == text


def test_a_wrapped_item_or_quotation_is_one_sentence():
    text = (
        "- Pack the tent, the stove and the map that\n  Ann gave us\n- Leave early\n\n"
        "> It is better to travel well than to arrive, as\n> they say."
    )
    assert heard(unwrap(text))[::2] == [
        "Pack the tent, the stove and the map that Ann gave us. Leave early.",
        "It is better to travel well than to arrive, as they say.",
    ]


def test_a_wrap_adds_no_space_to_chinese_or_japanese_but_does_to_korean():
    text = "今天天\n气很好。\n\nこんに\nちは。\n\n" + "오늘 날씨가 " * 6 + "아주\n좋아요."
    assert (
        unwrap(text) == "今天天气很好。\n\nこんにちは。\n\n" + "오늘 날씨가 " * 6 + "아주 좋아요."
    )
