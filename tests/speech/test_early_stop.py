import numpy as np
import pytest

from motet.models.prompt import Script
from motet.speech.events import SegmentStart
from tests.speech.scripted import CUSTOM, DESIGN, hear, hush, prompter, scripted, seconds, tone

SENTENCES = ["Done!", "Your table is booked for Friday.", "We will send you a reminder tonight."]
TEXT = " ".join(SENTENCES)


@pytest.fixture
def pace():
    """Here the guard is on."""


def asked_for(service, texts, model=CUSTOM, **script):
    if model == CUSTOM:
        script["voice"] = service.engine.prompter.capabilities.voices[0]
    lengths = [len(prompter(model).prompt(Script(text, **script)).rows) for text in texts]
    return [len(job.prompt.rows) for job in service.engine.jobs] == lengths


async def test_a_file_that_stops_early_is_made_again_sentence_by_sentence():
    service = scripted(tone(0.48, hertz=500), tone(0.48), tone(2))
    heard = await hear(service, TEXT, paced=False)
    assert asked_for(service, [TEXT, *SENTENCES])
    assert heard.pcm == np.concatenate([tone(0.48), tone(2), tone(2)]).tobytes()
    utterance = heard.utterance
    assert (utterance.finish_reason, utterance.guard_stops) == ("stop", ["early_stop"])
    assert utterance.usage.output_tokens == 56


async def test_a_stream_goes_on_with_the_sentences_that_it_did_not_reach():
    service = scripted(np.concatenate([tone(0.48), hush(1.6)]), tone(2))
    heard = await hear(service, TEXT)
    assert asked_for(service, [TEXT, *SENTENCES[1:]])
    assert seconds(heard.pcm) == 6.08
    assert sum(isinstance(event, SegmentStart) for event in heard.events) == 1
    assert (heard.utterance.finish_reason, heard.utterance.lost_text) == ("stop", [])


async def test_a_stream_says_a_sentence_again_that_broke_off():
    service = scripted(tone(0.16), tone(2))
    heard = await hear(service, " ".join(SENTENCES[1:]))
    assert asked_for(service, [" ".join(SENTENCES[1:]), *SENTENCES[1:]])
    assert (heard.utterance.finish_reason, heard.utterance.lost_text) == ("stop", [])
    assert seconds(heard.pcm) == 4.16


async def test_a_stream_that_falls_silent_goes_on_with_the_rest_of_its_segment():
    service = scripted(np.concatenate([tone(0.48), hush(8)]), tone(2))
    heard = await hear(service, TEXT)
    assert asked_for(service, [TEXT, *SENTENCES[1:]])
    assert heard.pcm.endswith(2 * tone(2).tobytes())
    assert (heard.utterance.guard_stops, heard.utterance.lost_text) == (["silence"], [])


@pytest.mark.parametrize("paced", [True, False])
async def test_words_that_are_still_missing_are_named(paced):
    service = scripted(tone(0.16), tone(0.16), tone(2))
    heard = await hear(service, " ".join(SENTENCES[1:]), paced)
    assert (heard.utterance.finish_reason, heard.utterance.lost_text) == ("guard", [SENTENCES[1]])
    assert seconds(heard.pcm) == (2.32 if paced else 2.16)


async def test_a_seed_replays_every_attempt():
    seeds = []
    for _ in range(2):
        service = scripted(tone(0.48), tone(2))
        await hear(service, TEXT, paced=False, seed=7)
        seeds.append([job.sampling.seed for job in service.engine.jobs])
    assert seeds[0] == seeds[1] and len(set(seeds[0])) == 4


async def test_a_designed_voice_says_the_rest_as_one_speaker():
    service = scripted(tone(0.48), tone(4), model=DESIGN)
    await hear(service, TEXT)
    assert asked_for(service, [TEXT, " ".join(SENTENCES[1:])], DESIGN)


async def test_the_attempts_share_the_requests_steps():
    heard = await hear(scripted(tone(0.48), tone(2)), TEXT, max_new_tokens=20)
    assert (heard.utterance.usage.output_tokens, heard.utterance.finish_reason) == (20, "length")


@pytest.mark.parametrize(
    ("text", "length", "fields"),
    [
        ("word " * 100, 18, {}),  # 330 words a minute
        ("あ" * 190, 14, {}),  # 13 morae a second
        ("Yes, of course.", 0.16, {}),
        ("word " * 100, 0.16, {"raw": True}),
    ],
)
async def test_fast_speech_and_raw_requests_do_not_trip_the_guard(text, length, fields):
    service = scripted(tone(length), frames_a_chunk=50)
    heard = await hear(service, text, **fields)
    assert (len(service.engine.jobs), heard.utterance.guard_stops) == (1, [])
