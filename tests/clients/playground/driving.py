"""What a user does on the playground's page."""

from playwright.async_api import expect

from tests.servers import FIXTURES

CLIP = FIXTURES / "qwen3-tts/clips/a.wav"
DESIGN = FIXTURES / "qwen3-tts/design-1b7"
ENDLESS = "This goes on and on. " * 900


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def enter(page, server, key=None):
    await page.goto(server.url)
    if key:
        await page.get_by_label("Key", exact=True).fill(key)
        await page.keyboard.press("Enter")
    await expect(page.get_by_label("Text", exact=True)).to_be_focused()


async def speak(page, text):
    await page.get_by_label("Text", exact=True).fill(text)
    await button(page, "Speak").click()


async def expect_state(page, state):
    await expect(page.locator("#state")).to_have_text(state)


async def download(page):
    """Return the name and the contents of the audio's file."""
    async with page.expect_download() as started:
        await button(page, "Download").click()
    file = await started.value
    return file.suggested_filename, (await file.path()).read_bytes()


async def begin_voice(page, name):
    await button(page, "New voice").click()
    await page.get_by_label("Name", exact=True).fill(name)
