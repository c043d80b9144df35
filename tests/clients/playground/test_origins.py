"""The origin rule and the API's reference, as real Chromium meets them."""

import shutil

import pytest
from playwright.async_api import async_playwright, expect

pytestmark = pytest.mark.clients

STATUS = """([url, method]) => fetch(url, { method, referrerPolicy: "no-referrer" })
  .then((response) => response.status, () => "blocked")"""


async def test_the_api_s_reference_is_drawn_from_the_server_s_own_files(page, tiny_server):
    await page.goto(f"{tiny_server.url}/docs")  # `page` fails a test that asks another host
    await expect(page.locator('[data-path="/v1/audio/speech"]')).to_be_visible()


async def test_a_page_on_another_port_cannot_delete_a_voice(page, relay, tiny_server):
    voice = "/v1/audio/voices/mine"
    tiny_server.http.post("/v1/audio/voices", data={"name": "mine", "preset": "ryan"})
    relay.switch_to(tiny_server)
    await page.goto(f"{relay.url}/health")
    assert await page.evaluate(STATUS, [tiny_server.url + voice, "DELETE"]) == "blocked"
    assert await page.evaluate(STATUS, [relay.url + voice, "DELETE"]) == 200


async def test_a_page_whose_name_points_at_the_server_can_neither_read_nor_write(tiny_server):
    flags = ["--host-resolver-rules=MAP rebound.test 127.0.0.1", "--no-proxy-server"]
    async with async_playwright() as playwright:
        chromium = shutil.which("chromium")
        browser = await playwright.chromium.launch(executable_path=chromium, args=flags)
        page = await browser.new_page(user_agent="curl/8")
        await page.goto(f"http://rebound.test:{tiny_server.address[1]}/health")
        for method in ("GET", "POST"):
            assert await page.evaluate(STATUS, ["/v1/audio/voices", method]) == 403
        await browser.close()
