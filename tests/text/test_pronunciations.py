import pytest

from motet.errors import RequestError
from motet.text.pronunciations import Lexicon
from tests.speech.scripted import HIGGS, prompter
from tests.text.reading import heard

ENTRIES = {
    "nginx": "engine x",
    "US": "U S",
    "C#": "C sharp",
    ".NET": "dot net",
    "New": "Nu",
    "New York": "Noo Yawk",
    "don": "Dawn",
    "café": "caffay",
    "重庆": "虫庆",
    "awe": "or",
}


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        (
            "Nginx, **nginx**'s ng\xadinx, nginx2 or xnginx",
            "engine x, engine x's engine x, nginx2 or xnginx",
        ),
        ("Tell us of the US.", "Tell us of the U S."),
        ("C# on .NET, not C or a.NET", "C sharp on dot net, not C or a.NET"),
        ("New  York, New Yorker", "Noo Yawk, Nu Yorker"),
        ("I don't, Don", "I don't, Dawn"),
        ("cafe\u0301 在重庆用nginx吗", "caffay 在虫庆用engine x吗"),
        ("<|emotion:awe|>In awe", "<|emotion:awe|>In or"),
    ],
)
def test_whole_words_are_replaced(written, spoken):
    rules = {"lexicons": (Lexicon(ENTRIES),), "tags": prompter(HIGGS).capabilities.tags}
    assert heard(written, **rules) == heard(list(written), **rules) == [spoken]


def test_the_first_lexicon_wins_and_plain_text_is_pronounced_too():
    lexicons = (Lexicon({"nginx": "N"}), Lexicon(ENTRIES))
    assert heard("*nginx* US", lexicons=lexicons, plain=True) == ["*N* U S"]
    assert heard("nginx", lexicons=lexicons, raw=True) == ["nginx"]


def test_a_sentence_does_not_wait_for_an_entry_that_cannot_follow():
    assert heard("I like New. ", "sentence", flush=False, lexicons=(Lexicon(ENTRIES),)) == [
        "I like Nu."
    ]


def test_pronunciations_cannot_get_round_the_limit_on_text():
    with pytest.raises(RequestError, match="5 times as long"):
        heard("a " * 1000, lexicons=(Lexicon({"a": "word " * 40}),))
