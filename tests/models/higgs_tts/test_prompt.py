"""Higgs's prompts and control tags."""

from dataclasses import replace

import numpy as np
import pytest

from motet.errors import StartupError
from motet.models import registry
from motet.models.higgs_tts.prompt import TAGS
from motet.models.prompt import NONE, EncodedClip, Script
from tests import goldens

CASES = goldens.cases_of("higgs-tts")
SOURCE = CASES[0].checkpoint.source


@pytest.fixture(scope="module")
def prompter():
    return registry.prompter(SOURCE)


def prompter_with(folder, old, new):
    (folder / "config.json").symlink_to(SOURCE.folder / "config.json")
    tokenizer = (SOURCE.folder / "tokenizer.json").read_text("utf-8")
    assert old in tokenizer
    (folder / "tokenizer.json").write_text(tokenizer.replace(old, new), "utf-8")
    return registry.prompter(replace(SOURCE, folder=folder))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_ids_match_and_a_row_is_text_or_codes(case):
    clip = EncodedClip(case.tensors["ref_codes"]) if case.clip_path else None
    rows = registry.prompter(case.checkpoint.source).prompt(case.script(clip)).rows
    expected = case.tensors["prompt_ids"]
    assert rows.dtype == np.int32
    assert rows[:, 0].tolist() == np.where(expected < 0, NONE, expected).tolist()
    assert ((rows[:, 1:] == NONE) == (expected >= 0)[:, None]).all()


def test_each_control_tag_is_one_token_and_other_special_spellings_are_text(prompter):
    assert len(set(TAGS)) == 43
    assert {prompter.count_tokens(tag) for tag in TAGS} == {1}
    for spelling in ("<|audio|>", "<|ref_audio|>", "<|env:music|>", "<|emotion:boredom|>"):
        assert prompter.count_tokens(spelling) > 4
        assert not prompter.capabilities.tags.search(spelling)


def test_an_added_token_that_is_not_marked_special_is_text_too(prompter, tmp_path):
    unmarked = prompter_with(tmp_path, '"special":true', '"special":false')
    assert unmarked.count_tokens("<|audio|>") == prompter.count_tokens("<|audio|>")


def test_sounds_and_pauses_act_where_they_stand_and_other_tags_last(prompter):
    text = "<|style:singing|>La<|prosody:pause|><|sfx:sigh|>la<|prosody:pitch_low|>"
    text += "<|prosody:long_pause|><|prosody:pause|>"
    assert prompter.capabilities.lasting_tags.findall(text) == [
        "<|style:singing|>",
        "<|prosody:pitch_low|>",
    ]
    assert prompter.pause_seconds(text) == pytest.approx(2.9)


def test_the_operator_is_told_of_the_licence(prompter):
    assert "non-commercial" in prompter.capabilities.notice


def test_a_tokenizer_with_no_transcript_marker_takes_no_transcript(tmp_path):
    prompter = prompter_with(tmp_path, "<|ref_text|>", "<|other|>")
    script = Script("Hello.", clip=prompter.blank_clip(24_000))
    assert "ref_text" not in prompter.capabilities.supports
    assert np.array_equal(
        prompter.prompt(replace(script, ref_text="Hi.")).rows, prompter.prompt(script).rows
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("<|tts|>", "<|other|>", r"lacks .*<\|tts\|>"), ("{", "[", "Cannot read .*tokenizer.json")],
)
def test_a_damaged_tokenizer_is_refused(tmp_path, old, new, message):
    with pytest.raises(StartupError, match=message):
        prompter_with(tmp_path, old, new)
