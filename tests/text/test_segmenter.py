import random
import re

import pytest

from motet.text import rewriter
from motet.text.pronunciations import Lexicon
from motet.text.segment import join
from tests.speech.scripted import HIGGS, prompter
from tests.text.reading import segments

LEXICON = Lexicon({"nginx": "engine x", "New York": "Gotham", "a.m": "in the. Morning"})


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("It is $40, Ann.", [("It", "It"), ("is", "is"), ("$40,", "$40,"), ("Ann.", "Ann.")]),
        ("# **Big** [a b](u) 🎉", [("**Big**", "Big"), ("[a", "a"), ("b](u)", "b.")]),
        (
            "<spell>AB c</spell>. x\u200by",
            [("AB", "A B"), ("c</spell>.", "C."), ("x\u200by", "xy")],
        ),
        ('<sub alias="a b c d">X Y</sub> z', [("X", "a b"), ("Y", "c d"), ("z", "z")]),
        ("nginx, New York", [("nginx,", "engine x,"), ("New", "Gotham"), ("York", "")]),
        (
            "<|emotion:awe|>Oh <|sfx:sigh|> a<mark name='m'/>b",
            [("Oh", "Oh"), ("a", "a"), ("b", "b")],
        ),
        ("他说「好」，GPU很快。", [(w, w) for w in ["他", "说", "「好」，", "GPU", "很", "快。"]]),
        ("ที่นี่ 안녕 ok", [(w, w) for w in ["ที่", "นี่", "안녕", "ok"]]),
    ],
)
def test_words_have_the_callers_spelling_and_what_is_spoken_for_it(written, words):
    rules = {"lexicons": (LEXICON,), "tags": prompter(HIGGS).capabilities.tags}
    (whole,) = segments(written, **rules)
    assert [(word.text, word.spoken) for word in whole.words()] == words
    fed = join(segments(list(written), "token", **rules))
    assert fed.text == whole.text
    assert [written[word.start : word.end] for word in fed.words()] == [text for text, _ in words]


def test_a_word_can_be_had_without_the_tag_inside_it():
    (word,) = segments("<spell>ABC</spell>.")[0].words()
    assert (word.text, word.untagged, word.spoken) == ("ABC</spell>.", "ABC.", "A B C.")


def test_a_span_holds_a_sentence_with_its_own_marks():
    text = " **Done.** Next [pause 1s] step.\n\n# Last"
    spans = [text[s.start : s.end] for s in segments(text, "sentence") if s.text]
    assert spans == ["**Done.**", "Next", "step.", "Last"]


WORD = "word"
ATOMS = [
    *[f" {WORD} "] * 6,
    *[
        "Dr.",
        "I.",
        " We ",
        "a.m.",
        "3.",
        "1)",
        " 2) ",
        "am ",
        "Oktober",
        "nginx",
        "New",
        " York",
        "'t",
    ],
    *'…!?.,:-"“”«»「」()。．！，漢と한*_~`#>|[]<&\\•=',
    *[
        " ",
        " ",
        " ",
        "\n",
        "\n",
        "\n\n",
        "\r\n",
        "\r",
        "\xa0",
        "\u200b",
        "\x1b[1m",
        "e\u0301",
        "👩‍👩‍👧",
        "\ud83c",
    ],
    *["**", "```", "- ", "# ", "---", "| ", "|--|", "](u)", "][1]", "![", "&amp;", "[x] ", "[^1]"],
    *[
        "[pause 1s]",
        "<break/>",
        "<spell>",
        "</spell>",
        '<sub alias="p q">',
        "</sub>",
        "<p>",
        "<br>",
    ],
    *["<b>", "</b>", "<think>", "</think>", "<|emotion:awe|>", "<|sfx:sigh|>", "[laughs]"],
    *["x" * 70, " " * 50, "字" * 20],
]


def random_case(rng):
    atoms = rng.sample(ATOMS, rng.randint(2, 30))
    higgs = prompter(HIGGS).capabilities
    return "".join(rng.choices(atoms, k=rng.randint(0, 60))), {
        "mode": rng.choice(["sentence", "clause", "none", "token"]),
        "size": rng.choice([45, 120, 600]),
        "plain": rng.random() < 0.1,
        "pauses_split": rng.random() < 0.7,
        "lexicons": rng.choice([(), (LEXICON,)]),
        "silent_tags": frozenset({"laughs"}),
        **rng.choice([{}, {"tags": higgs.tags, "lasting_tags": higgs.lasting_tags}]),
    }


def check_case(seed):
    rng = random.Random(seed)
    text, rules = random_case(rng)
    whole = segments(text, **rules)
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 12)))
    for pieces in (list(text), [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]):
        divided = segments(pieces, **rules)
        assert divided == whole, seed
        assert [s.words() for s in divided] == [s.words() for s in whole], seed

    edges = [edge for segment in whole for edge in (segment.start, segment.end)]
    assert edges == sorted(edges), seed
    assert all(s.written == text[s.start : s.end].replace("\ud83c", "\uffff") for s in whole), seed
    if not re.search("<think>|<sub|<spell>", text):  # These replace the words in them.
        timed = [w.start for s in whole if s.text for w in s.words() if WORD in w.spoken]
        assert timed == [word.start() for word in re.finditer(WORD, text)], seed


def test_no_division_changes_the_segments_and_their_spans_cover_every_word_in_order():
    for seed in range(400):
        check_case(seed)


@pytest.mark.slow
@pytest.mark.parametrize(
    "run",
    [
        "word. ",
        "*a ",
        "[",
        "<s ",
        "<think>a. ",
        "`",
        "* ",
        "| ",
        "\n",
        " ",
        "\u200b",
        "🎉",
        "J. ",
        "New ",
    ],
    ids=ascii,
)
def test_the_work_is_linear_at_ten_times_the_limit(run, monkeypatch):
    """The work is counted as the text that the passes hold, summed over all their calls."""
    work = 0
    feed = rewriter.Rewriter.feed

    def counted(self, text, flush=False):
        nonlocal work
        output = feed(self, text, flush)
        work += len(self._text)
        return output

    monkeypatch.setattr(rewriter.Rewriter, "feed", counted)
    costs = []
    for length in (20_000, 200_000):
        work = 0
        segments("Go " + run * (length // len(run)), "sentence")
        costs.append(work)
    assert costs[1] < 15 * costs[0]
