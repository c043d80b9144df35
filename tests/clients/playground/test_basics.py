"""The playground in real Chromium, against real servers."""

import asyncio
import itertools
import os
import re
import subprocess

import pytest
import soundfile
from playwright.async_api import expect

from tests.clients.playground.driving import CLIP, ENDLESS, button, enter
from tests.servers import FIXTURES

pytestmark = pytest.mark.clients

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> & "quoted"'


async def test_a_sentence_is_typed_played_and_saved(page, speaking, key, check_says, tmp_path):
    text = "I will call you back as soon as the meeting is over."
    await enter(page, speaking, key)
    await page.keyboard.press("Control+A")
    await page.keyboard.type(text)
    await page.keyboard.press("Control+Enter")
    await expect(page.locator("#state")).to_have_text("Finished")
    await expect(page.locator("#first-audio")).to_have_text(re.compile(r"\d+ ms"))
    async with page.expect_download() as download:
        await button(page, "Download").click()
    file = tmp_path / "speech.wav"
    await (await download.value).save_as(file)
    check_says(file, text)

    streamed = await page.evaluate("heard.chunks.splice(0)")
    assert sum(seconds for _, seconds in streamed) == pytest.approx(soundfile.info(file).duration)
    assert all(gap > -1e-6 for gap in gaps(streamed))
    await button(page, "Play").click()
    replayed = await page.evaluate("heard.chunks")
    assert gaps(replayed) == pytest.approx([0] * (len(streamed) - 1), abs=1e-6)


def gaps(chunks):
    return [after - when - seconds for (when, seconds), (after, _) in itertools.pairwise(chunks)]


async def test_it_plays_while_it_streams_and_stop_cancels_the_request(page, speaking, key):
    await enter(page, speaking, key)
    await page.get_by_label("Text", exact=True).fill(ENDLESS)
    before = speaking.metric("requests_total", outcome="cancelled")
    await button(page, "Speak").click()
    await expect(page.locator("#state")).to_have_text("Playing")
    await expect(page.get_by_label("Position")).not_to_have_value("0")
    await button(page, "Stop").click()
    await expect(page.locator("#state")).to_have_text("Stopped")
    await page.wait_for_function("() => heard.sounding === 0", timeout=30_000)
    await expect(page.get_by_role("alert")).to_have_count(0)
    speaking.wait_idle()
    assert speaking.metric("requests_total", outcome="cancelled") == before + 1


async def test_a_wrong_key_is_refused_and_the_right_one_is_kept(page, speaking, key):
    await page.goto(speaking.url)
    await page.get_by_label("Key", exact=True).fill("wrong")
    await button(page, "Connect").click()
    await expect(page.get_by_role("alert")).to_contain_text("did not accept")
    await enter(page, speaking, key)
    await enter(page, speaking)


async def test_the_copied_command_runs_whatever_the_text_holds(page, speaking, key, tmp_path):
    text, seed = 'It\'s `id` "$HOME" \\ ok!\né', 2**63 - 1
    await enter(page, speaking, key)
    await page.get_by_label("Text", exact=True).fill(text)
    await page.get_by_text("Sampling").click()
    await page.get_by_label("Seed").fill(str(seed))
    await page.get_by_label("Speed").fill("1.5")
    await button(page, "Copy as curl").click()
    command = await page.evaluate("navigator.clipboard.readText()")
    assert key not in command
    env = {"PATH": os.environ["PATH"], "MOTET_API_KEY": key}
    await asyncio.to_thread(
        subprocess.run, ["sh", "-c", command], cwd=tmp_path, env=env, check=True
    )
    expected = speaking.speak(text, seed=seed, speed=1.5, response_format="mp3").content
    assert (tmp_path / "speech.mp3").read_bytes() == expected


async def test_a_voice_is_uploaded_shown_as_text_used_and_deleted(page, cloning, key):
    await enter(page, cloning, key)
    await button(page, "Speak").click()
    await expect(page.get_by_role("alert")).to_contain_text("cloned voices")

    await button(page, "New voice").click()
    await page.get_by_label("Name", exact=True).fill("Anna")
    await page.get_by_label("Description").fill(MARKUP)
    broken = {"name": "a.wav", "mimeType": "audio/wav", "buffer": b"not audio"}
    await page.get_by_label("Clip", exact=True).set_input_files(broken)
    await button(page, "Save voice").click()
    await expect(page.locator("#voice-problem")).not_to_be_empty()
    await page.get_by_label("Clip", exact=True).set_input_files(CLIP)
    await button(page, "Save voice").click()
    await expect(page.get_by_role("radio", name="anna")).to_be_checked()
    await expect(page.locator("#voices small")).to_have_text(MARKUP)
    await expect(page.locator("#voices :is(img, b)")).to_have_count(0)

    await button(page, "Speak").click()
    await expect(page.locator("#first-audio")).to_contain_text("ms")
    await page.keyboard.press("Escape")
    cloning.wait_for_log("voice=anna")
    page.once("dialog", lambda dialog: dialog.accept())
    await button(page, "Delete").click()
    await expect(page.get_by_text("No voices are stored yet.")).to_be_visible()


async def test_a_voice_is_recorded(page, cloning, key):
    await enter(page, cloning, key)
    await button(page, "New voice").click()
    await page.get_by_label("Name", exact=True).fill("beeps")
    await button(page, "Record").click()
    await expect(button(page, "Stop recording")).to_be_visible()
    await page.wait_for_timeout(4000)  # the length of the clip
    await button(page, "Stop recording").click()
    await expect(page.locator("#preview")).to_be_visible()
    await button(page, "Save voice").click()
    await expect(page.get_by_role("radio", name="beeps")).to_be_checked()
    assert cloning.http.get("/v1/audio/voices/beeps").json()["type"] == "audio_sample"
    cloning.http.delete("/v1/audio/voices/beeps").raise_for_status()


@pytest.mark.parametrize(
    ("model", "offered", "source"),
    [
        ("demo", {"Language"}, "Another name for"),
        ("qwen3-tts/design-1b7", {"Language", "Instructions"}, "How it sounds"),
        ("higgs-tts/tiny-tied", set(), "Clip"),
    ],
)
async def test_it_offers_what_the_model_supports_at_a_phones_width(
    page, servers, model, offered, source
):
    await page.set_viewport_size({"width": 340, "height": 700})
    server = servers(model if model == "demo" else FIXTURES / model)
    await enter(page, server)
    assert await page.evaluate("document.documentElement.scrollWidth") == 340
    assert await visible(page, "Language", "Instructions") == offered
    await expect(page.get_by_role("radio", checked=True)).to_have_count(1)
    await expect(button(page, "Delete")).to_be_hidden()
    await button(page, "New voice").click()
    assert await visible(page, "Another name for", "How it sounds", "Clip") == {source}


async def visible(page, *labels):
    found = [page.locator("label", has_text=re.compile(rf"^{label}")) for label in labels]
    return {label for label, it in zip(labels, found, strict=True) if await it.is_visible()}
