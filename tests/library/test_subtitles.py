import random
import re
from itertools import pairwise

import av
import pytest

from motet.errors import MotetError
from motet.library import subtitles
from motet.speech.events import WordTime


def timed(text, pace=0.3, pattern=r"\S+"):
    words = enumerate(re.finditer(pattern, text))
    spaced = " " in text
    return [WordTime(w[0], i * pace, (i + 1) * pace, w.start(), w[0], spaced) for i, w in words]


def read_back(folder, words, format):
    """Let FFmpeg parse the file. Return each cue's start, end and lines."""
    path = folder / f"speech.{format}"
    path.write_text(subtitles.render(words, format), encoding="utf-8")
    with av.open(path) as file:
        packets = [packet for packet in file.demux() if packet.size]
        return [(p.pts, p.pts + p.duration, bytes(p).decode().split("\n")) for p in packets]


def test_a_cue_ends_with_its_sentence_but_not_with_an_abbreviation():
    assert subtitles.render(timed("Dr. Lee is here. Come in!", pace=1.5), "srt") == (
        "1\n00:00:00,000 --> 00:00:06,000\nDr. Lee is here.\n\n"
        "2\n00:00:06,000 --> 00:00:09,500\nCome in!\n\n"
    )


@pytest.mark.parametrize("format", ["srt", "vtt"])
@pytest.mark.parametrize("pace", [0.2, 1.1])
def test_cues_are_short_and_hold_every_word_in_order(tmp_path, format, pace):
    rng = random.Random(0)
    pool = ["a", "the", "river", "extraordinary", "ends.", "well,", "café"]
    text = " ".join(rng.choices(pool, [9, 9, 9, 4, 1, 2, 2], k=400))
    cues = read_back(tmp_path, timed(text, pace), format)
    assert " ".join(line for _, _, lines in cues for line in lines) == text
    assert all(len(lines) <= 2 and max(map(len, lines)) <= 42 for _, _, lines in cues)
    assert all(0 < end - start <= 7500 for start, end, _ in cues)
    assert all(a[1] <= b[0] for a, b in pairwise(cues))


def test_chinese_gets_no_spaces_and_half_as_many_characters_in_a_line(tmp_path):
    text = "今天的天气很好，" * 8
    cues = read_back(tmp_path, timed(text, 0.2, r"\w，?"), "srt")
    lines = [line for _, _, lines in cues for line in lines]
    assert "".join(lines) == text
    assert all(len(line) <= 21 and line.endswith("，") for line in lines)


def test_text_that_looks_like_markup_stays_text():
    words = timed("a --> <i>b & {\\an8}c")
    assert "a --&gt; &lt;i&gt;b &amp; {\\an8}c" in subtitles.render(words, "vtt")
    line = subtitles.render(words, "srt").splitlines()[2]
    assert not re.search(r"-->|<i|\{\\", line)
    assert line.replace("\N{WORD JOINER}", "") == "a --> <i>b & {\\an8}c"


def test_the_format_comes_from_the_file_s_name():
    assert subtitles.format_of("A.VTT") == "vtt"
    with pytest.raises(MotetError, match=r"\.srt or \.vtt"):
        subtitles.format_of("a.txt")
