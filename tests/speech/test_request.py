import pytest

from motet.errors import RequestError
from motet.speech.request import Options, SpeechRequest

URI = "data:audio/wav;base64,AAAA"


def parse(**fields):
    return SpeechRequest.parse({"input": "Hi."} | fields)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"speaker": "bob"}, {"voice": "bob"}),
        ({"voice": {"id": "bob"}, "speaker": "bob"}, {"voice": "bob"}),
        ({"instruct": "Softly.", "instructions": ""}, {"instructions": "Softly."}),
        ({"instructions": "You will receive partial sentences. Do not..."}, {}),
        ({"token_count": 5}, {"duration_tokens": 5}),
        ({"response_format": "ulaw"}, {"response_format": "mulaw"}),
        ({"do_sample": False}, {"temperature": 0}),
        ({"do_sample": True, "ssml": False, "voice": None, "speaker_embedding": None}, {}),
        ({"extra_params": {"top_k": 3, "speaker": "bob"}}, {"top_k": 3, "voice": "bob"}),
        ({"references": [{"audio_path": URI, "text": "A."}]}, {"ref_audio": URI, "ref_text": "A."}),
        ({"references": [{"data": "AAAA", "text": None}]}, {"ref_audio": "AAAA"}),
        (
            {"seed": 1.0, "sample_rate": 8e3, "top_k": -1.0},
            {"seed": 1, "sample_rate": 8000, "top_k": -1},
        ),
    ],
)
def test_other_spellings_mean_the_same(given, meant):
    assert parse(**given).model_dump(exclude_unset=True) == {"input": "Hi."} | meant


@pytest.mark.parametrize(
    ("fields", "code", "param"),
    [
        ({"input": None}, "missing_parameter", "input"),
        ({"input": ""}, "invalid_value", "input"),
        ({"text_format": "html"}, "invalid_value", "text_format"),
        ({"pronunciations": {" ": "a"}}, "invalid_value", "pronunciations"),
        ({"pronunciations": {"a": 1}}, "invalid_value", "pronunciations"),
        ({"pronunciations": {"a": "\ud83d"}}, "invalid_value", "pronunciations"),
        ({"pronunciations": {"a": "b"}, "raw": True}, "invalid_value", "pronunciations"),
        ({"turns": [{"input": "Hi."}]}, "invalid_value", "turns"),
        ({"input": None, "turns": []}, "invalid_value", "turns"),
        ({"input": None, "turns": [{"input": "Hi.", "speed": 2}]}, "invalid_value", "turns"),
        ({"input": None, "turns": [{"input": "Hi."}], "raw": True}, "invalid_value", "turns"),
        ({"input": None, "turns": [{"input": "a" * 10_001}] * 2}, "input_too_long", "turns"),
        ({"input": "a" * 20_001}, "input_too_long", "input"),
        ({"speed": "1"}, "invalid_value", "speed"),
        ({"speed": True}, "invalid_value", "speed"),
        ({"speed": 4.01}, "invalid_value", "speed"),
        ({"temperature": float("nan")}, "invalid_value", "temperature"),
        ({"top_p": 0}, "invalid_value", "top_p"),
        ({"top_k": -2}, "invalid_value", "top_k"),
        ({"seed": 2**63}, "invalid_value", "seed"),
        ({"seed": 1.5}, "invalid_value", "seed"),
        ({"raw": 1}, "invalid_value", "raw"),
        ({"voice": {"name": "bob"}}, "invalid_value", "voice"),
        ({"voice": "a", "speaker": "b"}, "invalid_value", "voice"),
        ({"seed": 1, "extra_params": {"seed": 2}}, "invalid_value", "seed"),
        ({"extra_params": []}, "invalid_value", "extra_params"),
        ({"do_sample": False, "temperature": 1}, "invalid_value", "temperature"),
        ({"do_sample": "no"}, "invalid_value", "do_sample"),
        ({"stream": False, "stream_format": "sse"}, "invalid_value", "stream_format"),
        ({"response_format": "opus", "sample_rate": 44100}, "invalid_value", "sample_rate"),
        ({"ref_text": "Hello."}, "invalid_value", "ref_text"),
        ({"references": [{"audio": URI}] * 6}, "invalid_value", "references"),
        ({"references": [{"path": URI}]}, "invalid_value", "references"),
        ({"speaker_embedding": [0.1]}, "unsupported_parameter", "speaker_embedding"),
        ({"extra_params": {"ignore_eos": True}}, "unsupported_parameter", "ignore_eos"),
    ],
)
def test_a_bad_field_is_named(fields, code, param):
    with pytest.raises(RequestError) as refusal:
        parse(**fields)
    assert (refusal.value.code, refusal.value.param) == (code, param)
    assert param in refusal.value.message


def test_unknown_fields_are_noted_and_change_nothing():
    request = parse(rate=1, extra_params={"initial_codec_chunk_frames": 2})
    assert request.unknown_fields == ("rate", "initial_codec_chunk_frames")
    assert request.rate == 24000


def test_defaults_follow_the_transport_and_the_format():
    assert (parse().response_format, Options.parse({}).response_format) == ("mp3", "pcm")
    assert parse(response_format="alaw").rate == 8000


def test_every_field_is_described_for_openapi():
    properties = SpeechRequest.model_json_schema()["properties"]
    assert [name for name, schema in properties.items() if "description" not in schema] == []
