import numpy as np
import pytest

from motet.engine.messages import Feed
from tests.speech.scripted import (
    CUSTOM,
    DESIGN,
    HIGGS,
    MOSS,
    RATE,
    Heard,
    hear,
    hush,
    resolve_for,
    scripted,
    seconds,
    settle,
    tone,
)

TWO_WORDS = np.concatenate([tone(0.4), hush(0.16), tone(0.4)])


def zeros(length):
    return np.zeros(round(length * RATE), np.int16)


def silences(pcm):
    """The start and the length, in seconds, of each long run of exact zeros."""
    edges = np.flatnonzero(np.diff(np.r_[False, np.frombuffer(pcm, np.int16) == 0, False])) / RATE
    return [(start, end - start) for start, end in edges.reshape(-1, 2) if end - start > 0.05]


async def listen(service, granularity, *pieces, resolved=None):
    heard = Heard(service.open(resolved or await resolve_for(service), granularity))
    for piece in pieces:
        heard.utterance.write(piece)
        await settle()
    heard.utterance.end()
    await heard.task
    return heard


@pytest.mark.parametrize("model", [CUSTOM, MOSS, HIGGS])
@pytest.mark.parametrize("paced", [True, False])
async def test_a_pause_is_real_silence_on_every_family(model, paced):
    text = "[pause 0.2s]One <break time='1.5s'/> two.\n\nThree.\n\n"
    heard = await hear(scripted(tone(0.4), model=model), text, paced)
    expected = [zeros(0.2), tone(0.4), zeros(1.5), tone(0.4), zeros(0.5), tone(0.4)]
    assert heard.pcm == np.concatenate(expected).tobytes()


@pytest.mark.parametrize("pieces", [["One[pause 1s] two"], ["One ", "[pause 1s]", " two"]])
async def test_a_pause_ends_a_generation_that_is_fed_by_word(pieces):
    service = scripted(tone(0.4))
    heard = await listen(service, "token", *pieces)
    assert heard.pcm == np.concatenate([tone(0.4), zeros(1), tone(0.4)]).tobytes()
    assert sum(feed.final for feed in service.engine.sent(Feed)) == 2


@pytest.mark.parametrize(("model", "fields"), [(DESIGN, {}), (MOSS, {"duration_tokens": 12})])
@pytest.mark.parametrize("paced", [True, False])
async def test_a_pause_that_may_not_start_a_generation_is_cut_in_between_the_words(
    model, fields, paced
):
    service = scripted(TWO_WORDS, model=model)
    heard = await hear(service, "Moon\n\n[pause 2s] moon [pause 1s]", paced, **fields)
    assert (len(service.engine.jobs), seconds(heard.pcm)) == (1, 3.96)
    (start, length), last = silences(heard.pcm)
    assert 0.4 <= start <= 0.56
    assert (length, *last) == pytest.approx((2, 2.96, 1), abs=0.01)


async def test_a_designed_voice_that_is_fed_by_word_keeps_its_generation_over_a_pause():
    service = scripted(TWO_WORDS, model=DESIGN)
    heard = await listen(service, "token", "Moon ", "[pause 2s] ", "moon [pause 1s]")
    assert (len(service.engine.jobs), seconds(heard.pcm)) == (1, 3.96)
    assert 0.4 <= silences(heard.pcm)[0][0] <= 0.56


@pytest.mark.parametrize("text", [" \n\t", "\ud83c", "<think>Hm.</think>"])
@pytest.mark.parametrize("raw", [False, True])
async def test_a_text_with_nothing_to_say_is_a_moment_of_silence(text, raw):
    heard = await hear(scripted(), text, raw=raw and text.isspace())
    assert heard.pcm == zeros(0.1).tobytes()
