"""The Audio card keeps its take, says what happened to it, and can repeat it."""

import asyncio
import os
import subprocess

import numpy as np
import pytest
from playwright.async_api import expect

from tests.clients.playground.driving import ENDLESS, button, download, enter, expect_state, speak
from tests.decoding import decode

pytestmark = pytest.mark.clients


async def test_a_refused_request_leaves_the_last_take_and_its_seed(page, relay, demo_server):
    relay.switch_to(demo_server)
    await enter(page, relay)
    await speak(page, "Good morning.")
    await expect_state(page, "Finished")
    before = await download(page), await page.locator("#used-seed").text_content()
    for text in ("  ", "a" * 20_001):
        await speak(page, text)
        assert await page.locator("#input:invalid").count() == 1
    await speak(page, "🙂 ...")
    await expect(page.get_by_role("alert")).to_contain_text("nothing to say")
    relay.switch_to(None)
    await speak(page, "Hello.")
    await expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    await expect_state(page, "Finished")
    assert (await download(page), await page.locator("#used-seed").text_content()) == before


async def test_a_stopped_take_that_is_played_to_its_end_says_so(page, demo_server):
    await enter(page, demo_server)
    await speak(page, ENDLESS)
    await expect(page.locator("#first-audio")).to_contain_text("ms")
    await page.keyboard.press("Escape")
    await expect_state(page, "Stopped")
    await page.get_by_label("Position").fill("90")
    await button(page, "Play").click()
    await expect_state(page, "Finished (cut short)")


async def test_speaking_over_one_s_own_speech_works_with_a_single_slot(page, servers):
    await enter(page, servers("demo", "--max-streams", 1, "--max-queue", 0))
    for _ in range(4):
        seed = await page.locator("#used-seed").text_content()
        await speak(page, ENDLESS)
        await expect(page.locator("#used-seed")).not_to_have_text(seed)
    await expect(page.get_by_role("alert")).to_have_count(0)


async def test_the_command_repeats_the_take_and_stops_without_the_key(
    page, speaking, key, tmp_path
):
    async def run(**variables):
        command = await page.locator("#curl").text_content()
        command = command.replace('{"input"', '{"response_format": "pcm", "input"')
        env = {"PATH": os.environ["PATH"], **variables}
        return await asyncio.to_thread(
            subprocess.run, ["sh", "-c", command], cwd=tmp_path, env=env, capture_output=True
        )

    await enter(page, speaking, key)
    await speak(page, "Good morning. Your table is ready.")
    await expect_state(page, "Finished")
    await expect(page.locator("#key-hint")).to_be_visible()
    assert b"MOTET_API_KEY" in (await run()).stderr and not list(tmp_path.iterdir())
    await run(MOTET_API_KEY=key)
    heard = decode((await download(page))[1], "wav")[0]
    repeated = np.fromfile(tmp_path / "speech.mp3", np.int16) / 32768
    assert np.abs(heard - repeated).max() <= 2 / 32768


async def test_a_seed_is_never_dropped_from_the_command_in_silence(page, demo_server):
    await enter(page, demo_server)
    await page.get_by_text("Sampling").click()
    await page.get_by_label("Seed").fill("42 ")
    await expect(page.locator("#curl")).to_contain_text('"seed": 42')
    await page.get_by_label("Seed").fill("forty-two")
    await expect(page.locator("#curl")).to_contain_text("Seed: Use a whole number")
    await expect(button(page, "Copy as curl")).to_be_disabled()
