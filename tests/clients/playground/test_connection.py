"""The page stays true to a server that dies, freezes, restarts or asks for a key."""

import pytest
from playwright.async_api import expect

from tests.clients.playground.driving import (
    ENDLESS,
    begin_voice,
    button,
    download,
    enter,
    expect_state,
    speak,
)

pytestmark = pytest.mark.clients

LOADING = {"error": {"code": "not_ready", "message": "The model is still loading."}}


async def test_it_follows_a_restart_with_another_model_and_a_key(
    page, relay, demo_server, cloning, key
):
    relay.switch_to(demo_server)
    await enter(page, relay)
    relay.switch_to(None)
    await expect(page.locator("#model:not(.ready)")).to_have_text("The server cannot be reached.")
    await speak(page, "Hello.")
    await expect(page.locator("#problem")).to_contain_text("cannot be reached")

    relay.switch_to(cloning)
    await page.get_by_label("Key", exact=True).fill(key)
    await button(page, "Connect").click()
    await expect(page.locator("#model.ready")).to_have_text("base-0b6")
    await expect(page.get_by_role("alert")).to_have_count(0)
    await expect(page.get_by_role("radio", name="ada")).to_have_count(0)
    await begin_voice(page, "anna")
    await expect(page.get_by_label("Clip", exact=True)).to_be_visible()


async def test_the_right_key_is_not_shown_as_refused_while_the_model_loads(page, speaking, key):
    async def still_loading(route):
        answer = await route.fetch()
        await (
            route.fulfill(status=503, json=LOADING) if answer.ok else route.fulfill(response=answer)
        )

    await page.route("**/v1/models", still_loading)
    await page.goto(speaking.url)
    await page.get_by_label("Key", exact=True).fill("clé à molette")
    await button(page, "Connect").click()
    await expect(page.get_by_role("alert")).to_contain_text("did not accept")
    await page.get_by_label("Key", exact=True).fill(key)
    await button(page, "Connect").click()
    await expect(page.get_by_role("dialog")).to_have_count(0)
    await expect(page.locator("#model")).to_contain_text("still loading")
    await page.unroute_all(behavior="wait")
    await expect(page.locator("#model.ready")).to_have_text("demo")
    await button(page, "Key").click()
    await expect(page.get_by_role("alert")).to_have_count(0)


async def test_connecting_again_keeps_the_chosen_voice_and_language(page, speaking, key):
    speaking.http.post("/v1/audio/voices", data={"name": "bob", "preset": "ada"})
    await enter(page, speaking, key)
    await page.get_by_role("radio", name="bob").check()
    await page.get_by_label("Language").select_option("english")
    await button(page, "Key").click()
    old_row = await page.get_by_role("radio", name="bob").element_handle()
    await button(page, "Connect").click()
    await page.wait_for_function("row => !row.isConnected", arg=old_row)
    await expect(page.get_by_role("radio", name="bob")).to_be_checked()
    await expect(page.get_by_label("Language")).to_have_value("english")
    speaking.http.delete("/v1/audio/voices/bob").raise_for_status()


async def test_a_stream_that_freezes_and_then_breaks_is_called_so(page, relay, demo_server):
    relay.switch_to(demo_server)
    await enter(page, relay)
    await speak(page, ENDLESS)
    await expect(page.locator("#first-audio")).to_contain_text("ms")
    relay.flowing.clear()
    await page.get_by_label("Position").fill("100")
    await expect_state(page, "Waiting for audio…")
    relay.switch_to(None)
    await expect_state(page, "Broken off")
    assert (await download(page))[0] == "speech-incomplete.wav"


async def test_the_api_s_reference_opens_in_a_new_tab_and_needs_no_other_host(page, demo_server):
    await enter(page, demo_server)
    async with page.expect_popup() as opening:
        await page.get_by_role("link", name="API").click()
    tab = await opening.value
    await expect(tab.get_by_text("/v1/audio/speech", exact=True)).to_be_visible()
    loaded = await tab.evaluate("performance.getEntriesByType('resource').map(r => r.name)")
    assert all(url.startswith((demo_server.url, "data:")) for url in loaded)
