"""The page shows what the model is given, and which word is being played."""

import json

import pytest
from playwright.async_api import expect

from tests.clients.playground.driving import enter, expect_state, speak

pytestmark = pytest.mark.clients

WATCH_MARKS = """() => {
  window.marked = [];
  const transcript = document.getElementById("transcript");
  const note = () => marked.push(transcript.querySelector("mark")?.textContent);
  new MutationObserver(note).observe(transcript, { childList: true });
}"""


async def test_the_word_that_is_being_played_is_highlighted(page, demo_server):
    text = "Good morning, my friend. Your table is ready now."
    await enter(page, demo_server)
    await page.evaluate(WATCH_MARKS)
    async with page.expect_request("**/v1/audio/speech") as sent:
        await speak(page, text)
    await expect_state(page, "Finished")
    await expect(page.locator("#transcript")).to_have_text(text)
    await expect(page.locator("mark")).to_have_count(0)
    marked = [word for word in await page.evaluate("marked") if word]
    remaining = iter(text.split())  # a busy browser may skip a word, but never goes back
    assert marked and all(any(word in own for own in remaining) for word in marked)

    lines = demo_server.speak(**(await sent.value).post_data_json).text.splitlines()
    events = [json.loads(line.removeprefix("data:")) for line in lines if line]
    words = [word for event in events for word in event.get("timestamps", [])]
    assert len(words) == 9
    milliseconds = 1000 * await page.evaluate("heard.chunks.reduce((sum, [, s]) => sum + s, 0)")
    for word in words:
        middle = (word["start_ms"] + word["end_ms"]) / 2
        await page.get_by_label("Position").fill(str(round(100 * middle / milliseconds)))
        await expect(page.locator("mark")).to_have_text(word["word"])


async def test_the_preview_follows_the_text_and_shows_it_as_text(page, demo_server):
    await enter(page, demo_server)
    await page.get_by_text("What the model is given").click()
    await page.get_by_label("Text", exact=True).fill("**Hello** there. [pause 1.5s] A `List<Img>`.")
    rows = page.locator("#segments li")
    await expect(rows).to_have_text(["Hello there. 1.5 s pause", "A List<Img>."])
    await page.get_by_label("Text", exact=True).fill("🙂")
    await expect(page.locator("#spoken-note")).to_contain_text("nothing to say")
    await expect(rows).to_have_count(0)
