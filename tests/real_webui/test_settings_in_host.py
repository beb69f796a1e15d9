"""A real WebUI's Settings page beside the tab, in headless Chromium."""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from trt_ext.webui import settings

PATIENCE_MS = 120_000


def saved(webui):
    options = json.loads((webui.cache.parent / "config.json").read_bytes())
    return {key: value for key, value in options.items() if key.startswith("trt_ext_")}


@pytest.fixture
def open_page(webui):
    names = (os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium on PATH, or named by the variable CHROMIUM")
    webui.set(**{settings.ENABLED: True})
    before = saved(webui)
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"]).new_context()
        context.set_default_timeout(PATIENCE_MS)
        context.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())  # Gradio loads fonts.

        sockets = []

        def open_page():
            page = context.new_page()
            page.on("websocket", lambda socket: sockets.append(socket))
            page.goto(f"http://127.0.0.1:{webui.port}")
            # The page starts with the values of the WebUI's start, and then fetches the present ones.
            manual = page.locator(f'#setting_{settings.PREPARATION} input[value="{settings.MANUAL}"]')
            expect(manual).to_be_checked(timeout=PATIENCE_MS)
            return page

        yield open_page
        # Gradio 3 waits for ever on an event whose page has closed, and a later Reload UI would wait with it.
        context.pages[0].wait_for_timeout(2000)
        for socket in sockets:
            if not socket.is_closed():
                socket.wait_for_event("close", timeout=PATIENCE_MS)
    webui.set(**before)


def open_tab(page, name):
    page.bring_to_front()
    page.locator("#tabs > .tab-nav > button", has_text=name).click()


def test_apply_settings_keeps_what_was_chosen_in_the_tab(webui, open_page):
    earlier, page = open_page(), open_page()
    open_tab(page, "TensorRT")
    page.fill("#trt_ext_step_caching_interval", "3")
    page.fill("#trt_ext_step_caching_start", "0.2")
    page.click("#trt_ext_apply_step_caching")
    expect(page.locator("#trt_ext_step_caching")).to_contain_text("Step caching is on", timeout=PATIENCE_MS)
    page.click("#trt_ext_switch_fp8")
    expect(page.locator("#trt_ext_fp8")).to_contain_text("FP8 is on", timeout=PATIENCE_MS)
    for each in (page, earlier):
        open_tab(each, "Settings")
        each.click("#settings_submit")
        expect(each.locator("#settings_result").first).to_contain_text("settings changed", timeout=PATIENCE_MS)
        assert [saved(webui)[key] for key in (*settings.STEP_CACHING, settings.FP8)] == [3, 0.2, 1, True]
    expect(page.locator("#settings_trt_ext")).to_contain_text(settings.SEE_TAB)
