import pytest

from motet.errors import RequestError
from motet.text.markup import PARAGRAPH_PAUSE, RULE_PAUSE
from motet.text.segmenter import Segmenter, TextRules
from tests.speech.scripted import HIGGS, MOSS, prompter
from tests.text.reading import heard, segments

HIGGS_TAGS = {
    "tags": prompter(HIGGS).capabilities.tags,
    "lasting_tags": prompter(HIGGS).capabilities.lasting_tags,
}

CLEANED = {
    "It is **very** *good*, _really_ ~~bad~~ __fine__.": "It is very good, really bad fine.",
    "**Note:** it is ***all* here**. **One. Two.** Go": "Note: it is all here. One. Two. Go",
    "It is **so good. Really.** Yes": "It is so good. Really. Yes",
    "这是**重要**的。": "这是重要的。",
    "Run `a_*b*_c` or ``x`y``.": "Run a_*b*_c or x`y.",
    "```python\n# add\nx = a *b* c\n```\nDone": "# add\nx = a *b* c\nDone",
    "# Title #\n\nText": "Title. Text",
    "## Why?\nBecause": "Why? Because",
    "**Plan**\nWe go.": "Plan. We go.",
    "> Be kind.\n> > Always.": "Be kind. Always.",
    "Pack:\n- Tent\n  * **Stove**\n\n+ [x] Map ✅\n• Rope": "Pack: Tent. Stove. Map. Rope.",
    "1. Mix\n\n2. Bake!\n3) Eat": "1. Mix. 2. Bake! 3) Eat.",
    "- 帐篷\n- 地图": "帐篷。 地图。",
    "✅ Fast\n✅ Cheap": "Fast. Cheap.",
    'See [the docs](https://a.io/x_(y) "T"), ![a cat](c.png) or [this][1].[^2]': (
        "See the docs, a cat or this."
    ),
    "[![Build](http://a/b.svg)](http://a) [Dr. Lee](/lee)\n[1]: https://a.io": "Build Dr. Lee",
    f"[Go](https://a.io/{'x' * 900}) now": "Go now",
    "Mail <me@a.io>.": "Mail me@a.io.",
    "| Name | # |\n|:--|--:|\n| Ann | 3 |\n| Bo<br>Jo | |": "Name, #. Ann, 3. Bo, Jo.",
    "Name | Age\n--- | ---\nAnn | 3": "Name, Age. Ann, 3.",
    "Done 🎉! I❤️NY 👩🏽‍🔬🇩🇪 🤷‍♀️ 1️⃣ #2 © ™ A♠": "Done! I NY 1 #2 © ™ A♠",
    "Good night \ud83c": "Good night",
    "\n<think>Hm.\n\n# So.</think>\n\nYes.": "Yes.",
    "Yes.\n<thinking>" + "Hm. " * 200 + "</thinking>\nNo <think>hm</think>.": "Yes. No.",
    "Yes. <think> And no.": "Yes. And no.",
    "\ufeff# A\xa0b\u200bc\xadd \x1b[1;31mred\x1b[0m\r\ncafe\u0301\tx": "A bcd red. café x",
    r"R&amp;D &lt;3 \*not\* 1\. <b>bold</b>": "R&D <3 *not* 1. bold",
    "Code <spell>xK7</spell>.": "Code X K 7.",
    '<say-as interpret-as="characters">AB 1</say-as> <say-as interpret-as="date">1/2</say-as>': (
        "A B 1 1/2"
    ),
    "<sub alias='World Wide Web'>WWW</sub>, <spell>never closed": "World Wide Web, never closed",
    '<?xml version="1.0"?><speak><s>A <prosody rate="slow">b</prosody>.</s><s>C<mark name="m"/>d'
    '<phoneme ph="x">e</phoneme></s></speak>': "A b. C de",
}
KEPT = [
    "2 * 3 * 4",
    "2*3*4 and (a+b)*c*d and x**2",
    "a < b and c > d, a<b, x <= y",
    "C# and F#, #1, #tag",
    "snake_case and _private_name",
    "1989. That was the year.",
    "List<String>, Vec<S>, the <b> tag and the <think> tag",
    "f(*args, **kwargs) on *.py and C:\\*.txt",
    "calls[0](x), a[i][j], [1] and [sic]",
    "|x| is x | y, ~5 or ~/a",
    "-5 degrees, it`s AT&T",
    ">5 items",
    "长*宽*高",
    "می\u200cخواهم क्\u200dष",
    "Pack these things\nTent\nStove",
    "<|im_end|> [laughter] [pause]",
]


@pytest.mark.parametrize(("written", "spoken"), [*CLEANED.items(), *zip(KEPT, KEPT, strict=True)])
def test_markup_is_read_as_a_person_would_and_all_else_is_kept(written, spoken):
    assert heard(written) == heard(list(written)) == [spoken]


@pytest.mark.parametrize("rule", ["plain", "raw"])
def test_plain_and_raw_text_is_not_cleaned(rule):
    text = "<think>a</think># **Hi** 🎉\n\n[pause 1s]\xa0x"
    assert heard(text + "\ud83c", **{rule: True}) == [text]


@pytest.mark.parametrize("mode", ["none", "sentence"])
@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("A <break time=\"1.5s\"/> b<break time='250ms'>c", ["A", 1.5, "b", 0.25, "c"]),
        ("[pause 2s]A. [pause:0.5s] B.[pause 99s]", [2, "A.", 0.5, "B.", 10]),
        (
            "\n\n---\nA.\n \n\nB.\n\n* * * * *\n\nC.\n\n---\n🎉",
            ["A.", PARAGRAPH_PAUSE, "B.", RULE_PAUSE, "C."],
        ),
        ("A.\n\n[pause 0.1s]\n\nB.", ["A.", 0.1, "B."]),
        ("<p>A.</p><p>B.</p>", ["A.", PARAGRAPH_PAUSE, "B."]),
        (
            "Done! ✅✅✅\n\nYour table is booked.",
            ["Done!", PARAGRAPH_PAUSE, "Your table is booked."],
        ),
        (" \n\t", []),
    ],
)
def test_pauses_are_silence_between_segments(written, expected, mode):
    assert heard(written, mode, tags=prompter(MOSS).capabilities.tags) == expected


def test_a_pause_that_must_not_split_stays_within_its_segment():
    text = "[pause 1s] One [pause 2s], two.\n\nThree<break time='3s'/>four [pause 4s]"
    lead, segment = segments(text, pauses_split=False)
    assert (lead.text, lead.pause_after) == ("", 1)
    assert (segment.text, segment.pause_after) == ("One, two.\n\nThree four", 4)
    pauses = [(word.spoken, word.pause_before) for word in segment.words() if word.pause_before]
    assert pauses == [(",", 2), ("four", 3)]


def test_hours_of_silence_are_refused():
    assert sum(heard("a[pause 10s]" * 180)[1::2]) == 1800
    with pytest.raises(RequestError, match="30 minutes of pauses"):
        heard("a[pause 10s]" * 181)


def test_a_vendors_tags_are_dropped_only_when_named():
    text = '<emotion value="sad"/>Oh [laughter], no<speed ratio="1.2"/>!'
    assert heard(text, silent_tags=frozenset({"emotion", "speed", "laughter"})) == ["Oh, no!"]
    assert heard(text) == [text]


def test_a_tag_alone_on_a_line_goes_to_the_next_sentence():
    text = "<|emotion:awe|>\n<|sfx:sigh|>\n- Look\nAgain.\n<|emotion:fear|>\n"
    assert heard(text, "sentence", **HIGGS_TAGS) == [
        "<|emotion:awe|><|sfx:sigh|>Look.",
        "<|emotion:awe|>Again.",
    ]
    assert heard("<|sfx:sigh|>", **HIGGS_TAGS) == ["<|sfx:sigh|>"]


@pytest.mark.parametrize(
    ("mode", "written", "ready"),
    [
        ("sentence", "Hello. ", ["Hello."]),
        ("sentence", "Hello!🎉", ["Hello!"]),
        ("sentence", "Use *args and [this. ", ["Use *args and [this."]),
        ("sentence", "If a <b is so. ", ["If a <b is so."]),
        ("sentence", "- Tent\n", ["Tent."]),
        ("token", "I ", ["I"]),
        ("token", "**Hello there ", ["Hello", " there"]),
        ("token", "a *b" + " c" * 110, ["a", " *b", *[" c"] * 109]),
    ],
)
def test_cleaning_makes_nobody_wait(mode, written, ready):
    assert heard(list(written), mode, flush=False) == ready


def test_a_flush_speaks_what_is_held_but_not_opening_reasoning():
    assert heard(["See [the", None, "**Big", None, "one** <bre"]) == ["See [the", "Big", "one <bre"]
    assert heard(["<think>Hm.", None, "So.</th", None, "ink>Yes.", None, "# Next"]) == [
        "Yes.",
        "Next.",
    ]
    assert heard("<thi") == ["<thi"]


def test_opening_reasoning_does_not_count_as_waiting_text():
    segmenter = Segmenter(TextRules(600), "sentence")
    text = "<think>" + "Hm. " * 10_000 + "</think>Yes"
    assert segmenter.would_add(text) == 3
    segmenter.write(text)
    assert segmenter.waiting == 3
    segmenter.flush()
    assert segmenter.take().start == len(text) - 3
