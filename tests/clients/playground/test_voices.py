"""Making, choosing and deleting voices on the page loses nothing and hides nothing."""

import asyncio
import shutil

import pytest
from playwright.async_api import expect

from tests.clients.playground.driving import (
    CLIP,
    DESIGN,
    begin_voice,
    button,
    download,
    enter,
    speak,
)
from tests.servers import FIXTURES

pytestmark = pytest.mark.clients

VOICES = "/v1/audio/voices"


@pytest.fixture
def designing(servers):
    server = servers(DESIGN)
    server.voices_dir.mkdir(exist_ok=True)
    yield server
    shutil.rmtree(server.voices_dir)


def store(server, *names):
    for name in names:
        server.http.post(VOICES, data={"name": name, "prompt": name}).raise_for_status()


async def describe(page, name, description):
    await begin_voice(page, name)
    await page.get_by_label("How it sounds").fill(description)
    await button(page, "Save voice").click()


async def test_a_voice_that_is_not_listed_is_replaced_only_after_a_question(page, designing):
    file = designing.voices_dir / "anna.voice"
    file.write_bytes(recording := (FIXTURES / "voices-format-1/anna.voice").read_bytes())
    await enter(page, designing)
    async with page.expect_event("dialog") as asking:
        page.once("dialog", lambda dialog: dialog.dismiss())
        await describe(page, "Anna", "Low.")
    assert "Replace" in (await asking.value).message
    await expect(button(page, "Save voice")).to_be_enabled()
    assert file.read_bytes() == recording
    page.once("dialog", lambda dialog: dialog.accept())
    await button(page, "Save voice").click()
    await expect(page.get_by_role("radio", name="anna")).to_be_checked()


async def test_instructions_do_not_replace_the_chosen_voice(page, designing):
    store(designing, "an old sailor", "a small child")
    await enter(page, designing)
    await expect(page.get_by_text("Describe the speaker.")).to_be_visible()
    await page.get_by_label("Instructions").fill("Warm and unhurried")
    await page.get_by_text("Sampling").click()
    await page.get_by_label("Seed").fill("5")
    takes = set()
    for name in ("default", "an old sailor", "a small child"):
        await page.get_by_role("radio", name=name).check()
        await speak(page, "Hello there, how are you?")
        await expect(page.locator("#state")).not_to_have_text("Waiting for audio…")
        takes.add((await download(page))[1])
    assert len(takes) == 3
    await expect(page.get_by_text("Added to the voice’s description.")).to_be_visible()


async def test_a_save_under_way_says_so_and_cannot_seem_to_be_cancelled(page, designing):
    await enter(page, designing)
    release = asyncio.Event()

    async def delay(route):
        await release.wait()
        await route.continue_()

    await page.route(f"**{VOICES}", delay, times=1)
    await describe(page, "小雨", "Soft.")
    await expect(button(page, "Saving…")).to_be_disabled()
    await expect(button(page, "Cancel")).to_be_disabled()
    for _ in range(2):
        await page.keyboard.press("Escape")
    await expect(page.get_by_role("dialog")).to_be_visible()
    release.set()
    await expect(page.get_by_role("radio", name="小雨")).to_be_checked()
    await expect(page.get_by_role("dialog")).to_have_count(0)


async def test_a_voice_that_was_deleted_elsewhere_leaves_the_list(page, designing):
    store(designing, "bob", "eve")
    await enter(page, designing)
    await page.get_by_role("radio", name="bob").check()
    designing.http.delete(f"{VOICES}/bob")
    await speak(page, "Hi.")
    await expect(page.get_by_role("alert")).to_contain_text("Unknown voice 'bob'")
    await expect(page.get_by_role("radio", name="bob")).to_have_count(0)
    await page.get_by_role("radio", name="eve").check()
    designing.http.delete(f"{VOICES}/eve")
    page.once("dialog", lambda dialog: dialog.accept())
    await button(page, "Delete").click()
    await expect(page.get_by_role("radio", name="eve")).to_have_count(0)
    await expect(button(page, "New voice")).to_be_focused()


async def test_a_new_voice_is_scrolled_into_sight(page, designing):
    store(designing, *"abcdefghij")
    await enter(page, designing)
    await describe(page, "zoe", "Bright.")
    await expect(page.get_by_role("radio", name="zoe")).to_be_in_viewport(ratio=0.9)


async def test_the_slider_shows_a_voice_s_own_speed_and_can_override_it(page, designing):
    designing.http.post(VOICES, data={"name": "quick", "prompt": "Low.", "speed": "1.5"})
    await enter(page, designing)
    await page.get_by_role("radio", name="quick").check()
    await expect(page.locator("#speed-shown")).to_have_text("1.50×")
    await page.get_by_label("Speed").fill("1")
    await expect(page.locator("#curl")).to_contain_text('"speed": 1')


async def test_a_blank_description_is_explained_in_the_page_s_terms(page, designing):
    await enter(page, designing)
    await describe(page, "zoe", "  ")
    await expect(page.get_by_role("alert")).to_have_text("Describe how the voice sounds.")


async def test_cloning_explains_itself_on_a_narrow_phone_and_clears_old_errors(page, cloning, key):
    await page.set_viewport_size({"width": 320, "height": 700})
    await page.add_init_script("""navigator.mediaDevices.getUserMedia = () =>
        Promise.reject(new DOMException("Permission denied", "NotAllowedError"))""")
    await enter(page, cloning, key)
    await speak(page, "Hi.")
    await expect(page.get_by_role("alert")).to_contain_text("only in cloned voices")
    await begin_voice(page, "zoe")
    clip, problem = page.get_by_label("Clip", exact=True), page.locator("#voice-problem")
    assert (await clip.bounding_box())["width"] > 220
    await button(page, "Record").click()
    await expect(problem).to_contain_text("site settings")
    for size, message in [(17 << 20, "The clip is larger than 10 MiB"), (9, "The clip cannot be")]:
        await clip.set_input_files(
            {"name": "a.wav", "mimeType": "audio/wav", "buffer": bytes(size)}
        )
        await button(page, "Save voice").click()
        await expect(problem).to_contain_text(message)
    await clip.set_input_files(CLIP)
    await button(page, "Save voice").click()
    await expect(page.get_by_role("radio", name="zoe")).to_be_checked()
    await expect(page.get_by_role("alert")).to_have_count(0)
    cloning.http.delete(f"{VOICES}/zoe").raise_for_status()


async def test_with_several_models_the_chosen_one_sets_the_voices_and_the_request(page, servers):
    await enter(page, servers("demo", DESIGN))
    await expect(page.get_by_role("radio", name="ada")).to_be_checked()
    await page.get_by_role("combobox", name="Model").select_option(DESIGN.name)
    await expect(page.get_by_role("radio", name="ada")).to_have_count(0)
    await expect(page.locator("#curl")).to_contain_text(DESIGN.name)
