import random

import pytest

from motet.text.splitter import SEGMENT_SIZE, Splitter, weight
from tests.speech.scripted import HIGGS, MOSS, prompter

PAUSE = prompter(MOSS).capabilities.tags
MODES = ["sentence", "clause", "none", "token"]


def split(pieces, mode="sentence", size=SEGMENT_SIZE, tags=PAUSE, close=True):
    splitter, segments = Splitter(mode, size, tags), []
    for piece in [pieces] if isinstance(pieces, str) else pieces:
        splitter.write(piece)
        segments += iter(splitter.take, None)
    if close:
        splitter.close()
    return segments + list(iter(splitter.take, None))


@pytest.mark.parametrize(
    "marked",
    [
        "It is 98.6 degrees.| Go home.",
        "Ask Dr. Lee or Mrs. Smith.| They know.",
        "Come at 9 a.m. or at 5 p.m. sharp.| Thanks",
        "It is $3.14.| Thanks",
        "J. R. R. Tolkien has a Ph.D. in it, e.g. this.| So it's.| Done",
        "Take No. 5 please.| No.| I won't.| Why",
        "Wait [pause 1.5s] for it.| Now",
        "See https://example.com/a.b?c=1!d now.| Then",
        'He said, "Go."| She went!| (Really?)| Yes…| Fine',
        "Steps:\n|1. Buy milk.| 2. Drink it",
        "你好。|他说：“走吧！”|价格是3.5元？|好",
        "「はい。|そうです。」と言った。|「いいえ。」|終",
        "Der Kurs beginnt am 3. Oktober.| Es sind 12.| Das reicht",
        "Kurz začíná 3. října.| Kurset begynner 3. oktober.| Kurs 3. Ekim günü başlar.| Son",
        "Bu 2. Dünya Savaşı filmi.| Termín: 3. 10. 2024 v Praze.| Konec",
        "The answer is 42.| Boarding at gate 5.| Passengers wait.| I am 25.| Tom too",
        "Steps: 1. Mix it 2. Bake it.| Total: 12.| Thanks",
        "1) Mix it| 2) Bake it (see 3) now",
        '"Is it far?" asked the boy.| "No."| He smiled',
        "(Really?) he thought.| Well… maybe.| Wait... no...| Yes",
        "«Далеко?» — спросил он.| « C'est loin ? » demanda-t-il.| « Non. »| Fin",
        "今日は晴れです．|明日は雨です．|３．１４です｡|終",
        "１．はじめに!|本当?|はい",
        "ሰላም።|ደህና።|यह ठीक है।|हाँ",
        "Great!|🎉 See example.com or a.b!cd.| Bye",
        "So did I.| We left.| Try plan B.| It works in the U.S. Army, etc.| Then Albert I. Jones",
        "안녕하세요.| 반갑습니다.",
        "Das ist z. B. Nr. 3 usw. und mehr.| Gut",
        "Он жил на ул. Ленина.| Да",
        "مرحبا؟| نعم",
        "यह ठीक है।| हाँ",
    ],
)
def test_sentences_end_where_a_reader_would_stop(marked):
    text = marked.replace("|", "")
    assert split(text) == marked.split("|")
    assert split(list(text)) == marked.split("|")


@pytest.mark.parametrize(
    ("pieces", "ready"),
    [
        (["It costs 3."], []),
        (["It costs 3.", "50 today. Shall I"], ["It costs 3.50 today."]),
        (["Hello.", " "], ["Hello."]),
        (["你好。"], ["你好。"]),
        (["“你好。"], []),
        (["It is 3. "], ["It is 3."]),
        (["Am 3. "], []),
        (['"Is it far?" '], []),
        (['"Is it far?" H'], ['"Is it far?"']),
        (["晴れです．"], ["晴れです．"]),
        (["A line\n"], ["A line\n"]),
        (["word " * 121], ["word " * 119 + "word"]),
    ],
)
def test_a_sentence_is_given_as_soon_as_it_is_certain(pieces, ready):
    assert split(pieces, close=False) == ready


def test_a_clause_has_twenty_characters_at_least():
    marked = (
        "Well, if you ask me about it,| 1,000 is a lot of them;| so, no.| 如果你问我的话，|不，好"
    )
    assert split(marked.replace("|", ""), "clause") == marked.split("|")


@pytest.mark.parametrize(
    "marked",
    [
        "One. Two.\n\n|Three. Four, five six seven eight",
        "One. Two\nthree.| Four, five six seven eight nine",
        "One two, three four,| five six seven eight nine",
        "One two three four—|five six seven eight nine",
        "One two three four five six seven eight| nine",
        "One two three four five six seven| Dr. Leeward",
        "One two three four five six seven at| 9 a.m. now",
        "One two three four five six seven| 1 000 000",
        "One two three four five six seven| [pause 1.5s]",
        "One two three four five six| https://example.com/a",
        "一二三四五。六七八。|九十一二三四五六",
        "一二三四五六七八九十一二|123456.78",
        "x" * 40 + "|xx",
        "xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx|👩‍👩‍👧",
    ],
)
def test_long_text_is_cut_at_the_best_place_that_fits(marked):
    assert split(marked.replace("|", ""), "none", size=40) == marked.split("|")


def test_a_text_that_fits_is_not_cut():
    assert split("One. Two.\n\n" * 54 + "Three.", "none") == ["One. Two.\n\n" * 54 + "Three."]
    assert [len(s) for s in split("字" * 201, "none")] == [200, 1]


ATOMS = [
    *["word", "Dr.", "No.", "a.m.", "9", "3", ".50", "1", "000", "かな"],
    *'…!?.,;:—-"“”「」)。！，：漢字한',
    *[" ", " ", " ", " ", "\n", "\n\n", "\r\n", "\t", "\xa0", "e\u0301", "👩‍👩‍👧", "[pause ", "<|"],
    *["[pause 1.5s]", "<|emotion:awe|>", "http://a.b/c?d", "x" * 50, " " * 50, "字" * 20],
]


@pytest.mark.parametrize("mode", MODES)
def test_segments_are_bounded_complete_and_the_same_for_any_division(mode):
    for seed in range(150):
        rng = random.Random(seed)
        tags = rng.choice([None, PAUSE, prompter(HIGGS).capabilities.tags])
        size = rng.choice([20, 45, 120, SEGMENT_SIZE])
        text = "".join(rng.choices(rng.sample(ATOMS, rng.randint(2, 25)), k=rng.randint(0, 90)))
        whole = split(text, mode, size, tags)
        assert "".join(whole) == text, seed
        assert all(0 < weight(segment) <= size for segment in whole), seed
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 12)))
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert split(pieces, mode, size, tags) == whole, seed
        assert split(list(text), mode, size, tags) == whole, seed
        if tags:
            assert [tag for s in whole for tag in tags.findall(s)] == tags.findall(text), seed
