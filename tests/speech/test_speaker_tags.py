"""MOSS-TTSD: tagged texts, a clip for each speaker, and turns that become tags."""

import random
import re
from base64 import b64encode

import numpy as np
import pytest
from tokenizers import Tokenizer

from motet.engine.messages import Encode
from motet.errors import RequestError
from motet.speech.preview import preview
from motet.speech.request import SpeechRequest
from tests.speech.scripted import (
    MOSS,
    MOSS_DIALOGUE,
    Heard,
    hear,
    resolve_for,
    scripted,
    seconds,
    tone,
    wav,
)

CLIPS = {"ann": wav(tone(1.5)), "bob": wav(tone(2, hertz=120))}
REFERENCES = [
    {"audio_path": b64encode(clip).decode(), "text": f"I am {name}."}
    for name, clip in CLIPS.items()
]
TOKENIZER = Tokenizer.from_file(str(MOSS_DIALOGUE / "tokenizer.json"))


@pytest.fixture
async def service(tmp_path):
    service = scripted(tone(2), model=MOSS_DIALOGUE, folder=tmp_path)
    for name, clip in CLIPS.items():
        await service.voices.add(name, audio_sample=clip, ref_text=f"I am {name}.")
    return service


async def speak(service, **fields):
    request = SpeechRequest.parse(fields)
    service.engine.jobs.clear()
    service.engine.ids.clear()
    heard = Heard(service.speak(await service.resolve(request), request.input))
    await heard.task
    return heard


def texts(service):
    """The text in the prompt of each generation."""
    forms = (TOKENIZER.decode(job.prompt.rows[:, 0].tolist()) for job in service.engine.jobs)
    return [form.partition("- Text:\n")[2].partition("\n</user_inst>")[0] for form in forms]


def turns(*voices, **fields):
    return [{"voice": voice, "input": f"Turn {i}.", **fields} for i, voice in enumerate(voices)]


async def test_turns_give_the_prompt_of_their_tags_and_references(service):
    await speak(service, input="[S1] Turn 0. [S2] Turn 1. [S1] Turn 2.", references=REFERENCES)
    [tagged] = service.engine.jobs
    heard = await speak(service, turns=turns("ann", "bob", "Ann"))
    assert texts(service) == ["[S1]I am ann.[S2]I am bob.[S1]Turn 0.[S2]Turn 1.[S1]Turn 2."]
    np.testing.assert_array_equal(service.engine.jobs[0].prompt.rows, tagged.prompt.rows)
    assert seconds(heard.pcm) == pytest.approx(2)
    assert [len(each.samples) / 24000 for each in service.engine.sent(Encode)] == [2, 2.5, 4]


async def test_voices_without_clips_are_the_last_speakers_and_share_one_generation(service):
    heard = await speak(service, turns=turns("alloy", "bob", "echo", "alloy", pause_after=1))
    assert texts(service) == ["[S1]I am bob.[S2]Turn 0.[S1]Turn 1.[S3]Turn 2.[S2]Turn 3."]
    assert seconds(heard.pcm) == pytest.approx(2 + 4 * 1)


async def test_a_pause_between_cloned_voices_ends_the_generation(service):
    heard = await speak(service, turns=turns("ann", "bob", pause_after=1))
    assert [text.partition("I am bob.")[2] for text in texts(service)] == ["[S1]Turn 0.", "Turn 1."]
    assert seconds(heard.pcm) == pytest.approx(2 * (2 + 1))


async def test_more_voices_than_tags_are_spoken_apart(service):
    await speak(service, turns=turns("alloy", "ash", "coral", "echo", "nova", "sage", input="[S2]"))
    assert texts(service) == ["[S1](S2)"] * 6


async def test_the_preview_shows_each_turn_with_its_voice_and_encodes_nothing(service):
    request = SpeechRequest.parse({"turns": turns("ann", "bob")})
    shown = await preview(await service.resolve(request, for_preview=True), "")
    assert [(each.text, each.voice, each.turn) for each in shown.segments] == [
        ("[S1]Turn 0.", "ann", 0),
        ("[S2]Turn 1.", "bob", 1),
    ]
    assert not service.engine.commands


@pytest.mark.parametrize("text_format", ["markdown", "plain"])
async def test_the_text_of_a_turn_never_switches_the_voice(service, text_format):
    pieces = ["[S2]", "[2]", "[S-2]", "[S_2]", "[", "S", "2", "]", "&#91;S2&#93;", "\\[S2\\]"]
    pieces += ["[S\u200b2]", "[**S2**]", " two ", "\n```\n", "<think>", "[S9]", "[laugh]"]
    rng = random.Random(0)
    for _ in range(25):
        text = "Hi " + "".join(rng.choices(pieces, k=6))
        dialogue = [{"voice": "alloy", "input": text}, {"voice": "echo", "input": "Bye."}]
        await speak(service, turns=dialogue, text_format=text_format, pronunciations={"two": "[2]"})
        [spoken] = texts(service)
        assert re.findall(r"\[S?\d+\]", spoken) == ["[S1]", "[S2]"], text
        assert spoken.endswith("[S2]Bye."), text


async def test_each_segment_of_a_long_text_opens_with_the_speaker_in_force(service):
    text = "[S1](sighs) See [2]. [laugh][S2] " + "This goes on for a while. " * 40 + "[S1] Done."
    request = SpeechRequest.parse({"input": text, "references": REFERENCES})
    first, second = (await preview(await service.resolve(request), text)).segments
    assert first.text.startswith("[S1](sighs) See (2). [laugh][S2] This")
    assert second.text.startswith("[S2]This")


async def test_a_text_is_kept_whole_while_a_speaker_has_no_clip(service):
    await speak(service, input="[S3] " + "This goes on for a while. " * 40, references=REFERENCES)
    assert len(service.engine.jobs) == 1


async def test_clips_without_transcripts_are_cloned_and_not_continued(service):
    references = [{"audio_path": each["audio_path"]} for each in REFERENCES]
    await speak(service, input="[S2] Hi.", references=references)
    assert texts(service) == ["[S2]Hi."]
    assert service.engine.jobs[0].prompt.primer is None
    assert len(service.engine.sent(Encode)) == 2


@pytest.mark.parametrize(
    ("model", "fields", "param"),
    [
        (MOSS, {"references": REFERENCES}, "references"),
        (MOSS_DIALOGUE, {"input": "[S1] Hi. [S6] Hello."}, "input"),
        (MOSS_DIALOGUE, {"duration_tokens": 20}, "duration_tokens"),
        (
            MOSS_DIALOGUE,
            {"references": [REFERENCES[0], REFERENCES[1] | {"text": ""}]},
            "references",
        ),
        (MOSS_DIALOGUE, {"references": [REFERENCES[0], {"data": "a", "text": "A."}]}, "references"),
    ],
)
async def test_a_refusal_names_its_field(model, fields, param):
    with pytest.raises(RequestError) as refusal:
        await scripted(model=model).resolve(SpeechRequest.parse({"input": "Hi.", **fields}))
    assert refusal.value.param == param


async def test_signs_ranges_and_apostrophes_outlast_the_normaliser(service):
    await speak(service, input="We’ll have -5 for 3-5 days.")
    assert texts(service) == ["[S1]We'll have \N{MINUS SIGN}5 for 3\N{EN DASH}5 days."]
    await speak(service, input="Note: re-sign my_file at 3:30.")
    assert texts(service) == ["[S1]Note, re sign my file at 3:30."]


async def test_a_transcript_that_cannot_be_used_is_named(service):
    await service.voices.add("cy", audio_sample=wav(tone(1.2)))
    for voices, ignored in [(("ann", "bob"), ()), (("ann", "cy"), ("voice.ref_text",))]:
        heard = await speak(service, turns=turns(*voices))
        assert heard.utterance.resolved.ignored == ignored


async def test_a_text_that_comes_after_its_options_is_kept_whole_too(service):
    await hear(service, "[S2] " + "This goes on for a while. " * 40, voice="ann")
    assert len(service.engine.jobs) == 1


async def test_a_lone_speaker_with_no_clip_is_cloned_from_the_first_generation(service):
    resolved = await resolve_for(service)
    for text in ("One.", "[S1] Two. [S2] Three."):
        await Heard(service.speak(resolved, text)).task
    first, second = (job.prompt.rows[:, 1:] for job in service.engine.jobs)
    assert (1 in first, 1 in second) == (False, True)  # the first generation's codes are all 1


@pytest.mark.parametrize("voice", ["default", "ann"])
async def test_a_speaker_who_cannot_be_kept_is_refused_and_not_replaced(service, voice):
    resolved = await resolve_for(service, voice=voice)
    await Heard(service.speak(resolved, "[S1] One. [S2] Two.")).task
    await Heard(service.speak(resolved, "[S3] Three.")).task
    again = Heard(service.speak(resolved, "[S2] Four."))
    with pytest.raises(RequestError, match="Speaker 2 has no clip"):
        await again.task
    assert not again.pcm
