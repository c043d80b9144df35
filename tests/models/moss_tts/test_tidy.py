import json
import random
import re

import pytest

from motet.models.moss_tts.tidy import tidy
from tests.goldens import FIXTURES

OFFICIAL = json.loads((FIXTURES / "moss-tts/tidy.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("case", OFFICIAL, ids=range(len(OFFICIAL)))
def test_gives_what_the_official_processor_gives(case):
    assert tidy(case["input"]) == case["output"]


@pytest.mark.parametrize("text", ["#@name", "a/@b/c", "a.b ___PROT0___ c", "#.a-@b--c!!"])
def test_a_shield_never_shows_and_cannot_be_typed(text):
    assert tidy(text) == text


@pytest.mark.parametrize(
    "text", ["1989. That was the year.", "2 * 3 * 4", "a < b <= c", "C# snake_case", "> 5", "- 5"]
)
def test_text_without_markup_keeps_every_character(text):
    assert tidy(text, markup_free=True) == text


def test_private_use_characters_do_not_pass_for_shields():
    assert tidy("v2.3 \U000f0000then") == "v2.3 then"


@pytest.mark.parametrize(
    ("text", "tidied"),
    [
        ("[a](http://x[b c](http://y)", "[a](http://xb c http://y"),
        ("。《a。《b》c。《d》", "。《a。《b》c。d"),
        ("%%a@b--c.de", "%%a@b--c.de"),
        ("1--2 a--b", "1。2 a--b"),
    ],
)
def test_stepping_over_a_failed_match_hides_no_later_one(text, tidied):
    assert tidy(text) == tidied


def test_no_letter_is_lost_or_added():
    pieces = [
        *"ab好の 1._/+:-@#%[]()<>=\n\t\xa0。！?，【】《》…→",
        "http://",
        "a@b.co",
        "](http://",
    ]
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 20)))
        tidied = tidy(text)
        assert re.findall("[a-z好の]", tidied) == re.findall("[a-z好の]", text)
        assert all(c.isprintable() or c == "\xa0" for c in tidied)


@pytest.mark.slow
@pytest.mark.parametrize(
    "run", [*"%.-=1a\xa0", "1.", "a._", "。【", "。《", "[a](http://", "a@b.", "好1"], ids=ascii
)
def test_a_long_run_of_anything_keeps_its_letters(run):
    """At this length, a pattern that rescanned its run would hold the test up for minutes."""
    text = "x " + run * (200_000 // len(run)) + "_"
    assert re.findall(r"\w", tidy(text)) == re.findall(r"\w", text)
