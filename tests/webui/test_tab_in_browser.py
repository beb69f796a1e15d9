"""The tab in headless Chromium, under each Gradio that the hosts pin."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from filelock import FileLock
from old_extension import STATIC, leave
from playwright.sync_api import Error, expect, sync_playwright
from stand_in import FLUX, SECOND, write_checkpoints, write_transformer

from trt_ext.engines.choices import Choices
from trt_ext.engines.unlisted import Lack
from trt_ext.runtime.problems import MESSAGES
from trt_ext.swap.reasons import Why
from trt_ext.webui import settings
from trt_ext.webui.inputs import Rule
from trt_ext.webui.refusals import Refusal
from trt_ext.webui.service import NOT_MENDED

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
REFERENCE = "ONNX Runtime (reference)"
CHINESE = json.loads((ROOT / "localizations/zh_CN.json").read_bytes())
RELEASED = ROOT / "tests/released/0.1.0"
OLD_SHARED, OLD_BAKED, OLD_VAE = "b98f6b50680a", "d641c0cf6739", "b8515ed5d8dd"
KEY = re.compile(r'data-key=\\?"[\w-]{32}')
PATIENCE_MS = 120_000
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    names = (os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium on PATH, or named by the variable CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module", params=["3.41", "4.40"])
def gradio(request, browser):
    """A folder with that Gradio and the web stack that the hosts run it on, installed once."""
    if request.param == "3.41" and sys.version_info >= (3, 13):
        pytest.skip("Gradio 3.41 needs numpy 1, which has no wheels for this Python")
    requirements, folder = HERE / f"gradio-{request.param}.txt", request.config.cache.mkdir(f"gradio-{request.param}")
    stamp = folder / "installed"
    if not stamp.exists() or stamp.read_bytes() != requirements.read_bytes():
        shutil.rmtree(folder)
        options = ["--quiet", "--no-compile", "--target", folder, "--requirement", requirements]
        subprocess.run([sys.executable, "-m", "pip", "install", *options], check=True)
        for older in folder.glob("numpy*"):  # onnx and torch keep the one that they were installed with
            shutil.rmtree(older)
        stamp.write_bytes(requirements.read_bytes())
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_checkpoints(tmp_path_factory.mktemp("host") / "models")


@contextmanager
def serving(gradio, models, cache, *flags, path=(), **variables):
    search = os.pathsep.join(map(str, [*path, ROOT, ROOT / "tests"]))
    environment = {**os.environ, "PYTHONPATH": search, "GRADIO_ANALYTICS_ENABLED": "False", **variables}
    command = [sys.executable, HERE / "stand_in_page.py", gradio, models, cache, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as server:
        started = json.loads(next(line for line in server.stdout if line.startswith(b"{")))
        assert gradio.name.endswith(started["gradio"].rpartition(".")[0])
        yield f"http://127.0.0.1:{started['port']}"


@pytest.fixture(scope="module")
def site(gradio, models, tmp_path_factory):
    """Behind --api-auth, of which the browser knows nothing."""
    cache = tmp_path_factory.mktemp("models") / "TensorRT"
    with serving(gradio, models, cache, "--api-auth", TRT_EXT_RUNNER="onnxruntime") as address:
        yield address, cache


@pytest.fixture
def page(browser):
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(PATIENCE_MS)
    context.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())  # Gradio's fonts
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: "/assets/" in (error.stack or "") or faults.append(error.stack))  # not Gradio's
    page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog.message))
    yield page
    context.close()
    assert not faults


@pytest.fixture
def tab(page, site):
    address, cache = site
    for file in cache.glob("*.*"):
        file.unlink()
    options = {settings.ENABLED: True} | dict(zip(settings.STEP_CACHING, (1, 0, 1), strict=True))
    order(page, address, host={"selected": "a.safetensors"}, options=options, files={})
    page.goto(address)
    open_tab(page)
    return page


def open_tab(page, name="TensorRT"):
    page.locator(".tab-nav > button", has_text=name).first.click()


def order(page, address, **what):
    return page.request.post(f"{address}/stand-in", data=what, timeout=PATIENCE_MS).json()


def builds(page, state):
    return page.locator(f"#trt_ext_queue tr[data-state={state}]")


def engines(page):
    return page.locator("#trt_ext_engines > div tbody tr")


def copy_released(cache, *names):
    cache.mkdir(exist_ok=True)
    for name in names:
        for file in RELEASED.glob(f"cache/{name}*"):
            shutil.copy(file, cache)


def note_a_winner(cache):
    cache.mkdir(exist_ok=True)
    choices = Choices(cache / f"{OLD_SHARED}.engine", "RTX 4090")
    choices.put("product; 3:320", ["cuBLAS", "TensorRT"], for_good=True)
    choices.save()


def in_chinese(page):
    page.add_init_script(f"window.localization = {json.dumps(CHINESE)}")
    page.reload()
    open_tab(page)


def test_build_with_progress_across_a_reload_then_cancel_and_delete(tab, site):
    expect(tab.locator("#trt_ext_status")).to_contain_text(Why.NO_ENGINE.value)
    tab.click("#trt_ext_pause")
    tab.click("#trt_ext_start")
    expect(builds(tab, "queued")).to_contain_text("Paused")
    tab.reload()
    open_tab(tab)
    builds(tab, "queued").get_by_text("Cancel").click()
    expect(builds(tab, "cancelled")).to_have_count(1)

    tab.select_option("#trt_ext_preset", index=2)
    tab.click("#trt_ext_start")
    tab.click("#trt_ext_pause")
    expect(engines(tab)).to_contain_text("512 \u00d7 768")
    expect(tab.locator("#trt_ext_status .trt-ext-pill")).to_have_text(REFERENCE)
    (engine,) = site[1].glob("*.engine")
    engines(tab).get_by_text("Delete").click()
    expect(engines(tab)).to_have_count(0)
    assert not list(site[1].glob("*.engine"))

    with FileLock(engine.with_suffix(".lock")):  # holds the build, so that no race decides what the page shows
        tab.click("#trt_ext_start")
        expect(builds(tab, "running").get_by_role("progressbar")).to_be_visible()
        tab.reload()
        open_tab(tab)
        builds(tab, "running").get_by_text("Cancel").click()
        expect(builds(tab, "cancelled")).to_have_count(2)
    assert not list(site[1].glob("*.engine"))


def test_a_missed_size_is_one_click_from_the_badge(tab, site):
    address, job = site[0], {"width": 64, "height": 72, "steps": 1}
    tab.select_option("#trt_ext_preset", index=1)
    tab.click("#trt_ext_start")
    expect(engines(tab)).to_have_count(1)
    assert order(tab, address, job=job) == {"UNet runner": "PyTorch (not covered)"}
    expect(tab.locator("#trt_ext_status")).to_contain_text("the width is 64, and the nearest engine takes 512")
    open_tab(tab, "txt2img")
    badge = tab.locator("#trt_ext_txt2img_badge")
    expect(badge).to_contain_text(Why.NOT_COVERED.value)
    badge.get_by_text("Build for this job").click()
    expect(badge.locator(".trt-ext-pill")).to_have_text(REFERENCE)
    assert badge.locator(".trt-ext-pill").get_attribute("data-tone") == "blue"  # The latest job ran on PyTorch.
    expect(badge).to_contain_text("An engine is ready.")
    assert tab.locator("#trt_ext_speedup").count() == 0
    assert order(tab, address, job=job)["UNet runner"].startswith(REFERENCE)
    expect(badge.locator("[data-tone=green]")).to_have_text(REFERENCE)
    badge.locator(".trt-ext-pill").click()
    expect(tab.locator("#trt_ext_status")).to_contain_text("The latest job ran on an engine.")
    expect(tab.locator("#trt_ext_page > section").first).to_contain_text("TensorRT is on")
    expect(tab.locator("#trt_ext_speedup strong")).to_have_text(re.compile(r"^\d+\.\d\d\u00d7$"))
    expect(tab.locator("#trt_ext_saved strong")).to_have_text(re.compile(r"\d\.\d s$"))

    order(tab, address, host={"has_regions": True}, job=job)
    order(tab, address, host={"has_regions": False})
    open_tab(tab, "txt2img")
    expect(badge.locator("[data-tone=amber]")).to_have_text(re.compile(r"\(reference\) \d\d% \+ PyTorch$"))
    expect(note := badge.locator(".trt-ext-note")).to_have_text("On PyTorch because of: sd-regions")
    badge.evaluate("badge => badge.style.maxWidth = '150px'")
    assert note.evaluate("note => note.scrollWidth <= note.clientWidth && note.clientWidth <= 150")
    badge.locator(".trt-ext-pill").click()

    order(tab, address, host={"selected": FLUX})
    expect(tab.locator("#trt_ext_status [data-tone=grey]")).to_have_text("PyTorch")
    expect(tab.locator("#trt_ext_build")).to_contain_text("This is a Flux model")
    expect(tab.get_by_role("alert")).to_have_count(0)
    order(tab, address, options={settings.ENABLED: False})
    expect(badge).to_have_attribute("hidden", "")
    expect(tab.locator("#trt_ext_status h3")).to_have_text("TensorRT is off")


def test_a_transformers_engine_is_built_and_listed_without_sizes(tab, site, tmp_path):
    name = "flux-dev.safetensors"
    order(tab, site[0], files={name: str(write_transformer(tmp_path / name))}, host={"selected": name})
    expect(tab.locator("#trt_ext_build")).to_contain_text("Any size")
    expect(tab.locator("#trt_ext_ranges, #trt_ext_more")).to_have_count(0)
    tab.click("#trt_ext_start")
    expect(engines(tab)).to_contain_text("Any size")
    expect(tab.get_by_role("alert")).to_have_count(0)


def test_bad_ranges_are_explained_and_names_stay_text(tab):
    tab.select_option("#trt_ext_checkpoint", label=SECOND)
    tab.click("#trt_ext_ranges summary")
    tab.fill("#trt_ext_width_opt", "513")
    tab.click("#trt_ext_start")
    expect(tab.get_by_role("alert")).to_have_text("Width · Optimum: 513 is not a multiple of 8. Try 512.")
    tab.fill("#trt_ext_width_opt", "512")
    tab.click("#trt_ext_more summary")
    expect(tab.locator("#trt_ext_cost")).to_have_text(re.compile(r"Disk ≈ \d+\.\d MB · Extra VRAM ≈ \d+\.\d MB"))
    tab.click("#trt_ext_bake")
    expect(engines(tab)).to_contain_text(f"Baked: {SECOND}")
    expect(tab.locator("#trt_ext_page img")).to_have_count(0)
    tab.select_option("#trt_ext_checkpoint", index=0)
    expect(tab.locator("#trt_ext_start")).to_be_visible()
    expect(tab.locator("#trt_ext_others")).to_contain_text("Other engines (1)")
    expect(engines(tab)).to_have_count(0)


def test_measure_shows_both_pictures_and_names_what_ran(tab):
    for name, value in (("width", "64"), ("height", "64"), ("steps", "2")):
        tab.fill(f"#trt_ext_measure_{name}", value)
    tab.click("#trt_ext_start_measure")
    expect(tab.locator("#trt_ext_measurement figcaption")).to_contain_text(["PyTorch", REFERENCE])
    tab.wait_for_function("[...document.querySelectorAll('#trt_ext_page img')].map(i => i.naturalWidth) == '64,64'")
    expect(engines(tab)).to_contain_text(re.compile(r"\d\.\d\d\u00d7 @ 64"))


def test_moving_over_from_nvidias_extension(tab, site):
    section, models = tab.locator("#trt_ext_migration"), site[1].parent
    expect(tab.locator("#trt_ext_start")).to_be_visible()
    expect(section).to_be_hidden()
    leave(models, [("a", STATIC, 768)])
    tab.reload()
    open_tab(tab)
    expect(section).to_contain_text(re.compile("96 \u00d7 64.*Not built yet.*Its files \\(2\\)"))
    tab.click("#trt_ext_migrate")
    expect(section.locator("td code")).to_be_visible()
    tab.click("#trt_ext_delete_old")
    expect(section).to_be_hidden()
    assert [file.name for file in models.glob("Unet-*/*")] == ["model.json"]
    (models / "Unet-trt/model.json").unlink()


def test_a_page_from_before_a_restart_is_not_locked_out(page, site):
    def with_an_old_key(route):
        answer = route.fetch()
        body, count = KEY.subn(lambda found: found[0][:-3] + "old", answer.text())
        assert count
        route.fulfill(response=answer, body=body)

    statuses = []
    page.on("response", lambda response: response.url.endswith("/v1/status") and statuses.append(response.status))
    page.route(f"{site[0]}/", with_an_old_key)
    page.goto(site[0])
    open_tab(page)
    expect(page.locator("#trt_ext_status")).to_contain_text(".safetensors")
    assert statuses[:2] == [401, 200]


def test_the_page_calls_the_routes_under_its_own_subpath(page, site):
    def proxy(route):
        with suppress(Error):  # a poll that the end of the test cuts short
            route.fulfill(response=route.fetch(url=route.request.url.replace("/sub/", "/", 1)))

    page.route(f"{site[0]}/sub/**", proxy)
    page.route(f"{site[0]}/tensorrt/**", lambda route: route.abort())
    page.goto(f"{site[0]}/sub/")
    open_tab(page)
    expect(page.locator("#trt_ext_status")).to_contain_text(".safetensors")


def test_a_broken_install_in_chinese_behind_a_login(page, gradio, models, tmp_path):
    (tmp_path / "onnx.py").write_text("raise ImportError('DLL load failed while importing onnx_cpp2py_export')")
    broken = {"path": [tmp_path], "TRT_EXT_TENSORRT_DIR": str(tmp_path), "PIP_NO_INDEX": "1"}
    note_a_winner(tmp_path / "cache")
    with serving(gradio, models, tmp_path / "cache", "--gradio-auth", **broken) as address:
        assert page.request.get(f"{address}/tensorrt/v1/status").status == 401
        for path in ("", "config", "info"):
            assert not KEY.search(page.request.get(f"{address}/{path}").text())
        page.request.post(f"{address}/login", form={"username": "me", "password": "secret"})
        page.add_init_script(f"window.localization = {json.dumps(CHINESE)}")
        page.goto(address)
        expect(page.locator("#trt_ext_txt2img_badge [data-tone=red]")).to_have_text("PyTorch")
        assert KEY.search(page.request.get(f"{address}/config").text())
        open_tab(page)
        for code in ("bad_folder", "broken_onnx"):
            for sentence in MESSAGES[code]:
                expect(page.locator(f"[data-code={code}]")).to_contain_text(CHINESE[sentence])
        expect(page.locator("[data-code=broken_onnx]")).to_contain_text("DLL load failed")
        expect(page.locator("[data-code=broken_onnx] .trt-ext-command")).to_contain_text(sys.executable)
        expect(page.locator("#trt_ext_start")).to_have_count(0)
        page.click("#trt_ext_copy")
        report = page.evaluate("navigator.clipboard.readText()")
        assert ("[broken_onnx]" in report, "Fastest product: cuBLAS: 1" in report) == (True, True)
        expect(page.locator("#trt_ext_diagnosis")).to_contain_text(f"{CHINESE['Fastest product']}cuBLAS: 1")
        expect(page.locator("#trt_ext_repair")).to_have_text(CHINESE["Install/Repair"])
        page.click("#trt_ext_repair")  # It finds nothing to install, since onnx's own files are whole.
        expect(page.get_by_role("alert")).to_contain_text(CHINESE[NOT_MENDED])
        expect(page.get_by_text(CHINESE["Install/Repair has finished."])).to_have_count(0)
        order(page, address, host={"installs": False})
        page.click("#trt_ext_again")
        expect(page.locator("#trt_ext_repair")).to_have_count(0)
        job = {"width": 64, "height": 64, "steps": 1}
        assert order(page, address, job=job) == {"UNet runner": "PyTorch (unavailable)"}


def test_step_caching_is_chosen_in_the_tab(tab):
    section = tab.locator("#trt_ext_step_caching")
    for interval, text in (("12", "Give a whole number from 1"), ("3", "Step caching is on"), ("1", "caching is off")):
        tab.fill("#trt_ext_step_caching_interval", interval)
        tab.click("#trt_ext_apply_step_caching")
        expect(section).to_contain_text(text)


def test_fp8_is_one_click_and_the_badge_says_whether_it_runs(tab):
    section, badge = tab.locator("#trt_ext_fp8"), tab.locator("#trt_ext_txt2img_badge")
    tab.select_option("#trt_ext_preset", index=1)
    tab.click("#trt_ext_start")
    expect(badge.locator("[data-tone=blue]")).to_have_text(REFERENCE)
    tab.click("#trt_ext_switch_fp8")
    expect(section).to_contain_text("FP8 is on")
    for place in (tab.locator("#trt_ext_status"), badge):
        expect(place).to_contain_text(f"Without FP8: {Why.NO_FEATURE_ENGINE.value}")
        expect(place.locator("[data-tone=amber]")).to_have_text(REFERENCE)
    tab.get_by_text("Build FP8 engine").click()
    expect(badge.locator("[data-tone=blue]")).to_have_text(f"{REFERENCE} FP8")
    expect(engines(tab).filter(has_text="FP8")).to_have_count(1)
    tab.click("#trt_ext_switch_fp8")
    expect(section).to_contain_text("FP8 is off")

    def on_an_older_card(route):
        status = route.fetch().json()
        status["fp8"]["refusal"] = f"{Why.NO_FP8.value}\nThis one is RTX 3090."
        route.fulfill(json=status)

    tab.route("**/tensorrt/v1/status", on_an_older_card)
    expect(section).to_contain_text(f"{Why.NO_FP8.value} This one is RTX 3090.")
    expect(tab.locator("#trt_ext_switch_fp8")).to_be_disabled()
    tab.unroute_all(behavior="wait")


def test_wrong_input_is_explained_in_chinese_under_the_labels_on_the_page(tab, site):
    in_chinese(tab)
    tab.click("#trt_ext_ranges summary")
    for field, typed, sound, button, words in (
        ("width_opt", "513", "512", "start", "宽度 · 最优值: 513 不是 8 的倍数"),
        ("images_max", "1.5", "4", "start", "图片数 · 最大值: 请输入整数。"),
        ("height_min", "1024", "64", "start", "高度: 请按从小到大的顺序"),
        ("measure_width", "512.5", "512", "start_measure", "宽度: 请输入整数。"),
        ("measure_steps", "", "20", "start_measure", "步数: 请输入 1 到 150 之间的整数。"),
        ("step_caching_interval", "2.5", "1", "apply_step_caching", "间隔: 请输入整数。"),
        ("step_caching_end", "2", "1", "apply_step_caching", "请输入 0 到 1 之间的数字。"),
    ):
        tab.fill(f"#trt_ext_{field}", typed)
        tab.click(f"#trt_ext_{button}")
        expect(tab.get_by_role("alert").filter(has_text=words)).to_have_text(re.compile("^[^a-z]+$"))
        tab.fill(f"#trt_ext_{field}", sound)
    order(tab, site[0], options=dict(zip(settings.STEP_CACHING, (3, 0.8, 0.2), strict=True)))
    expect(tab.locator("#trt_ext_step_caching")).to_contain_text("起点 0.8 大于终点 0.2")


def test_it_fits_a_phone_and_no_figure_breaks(tab, site):
    copy_released(site[1], "")
    (site[1] / f"{OLD_BAKED}.json").unlink()
    tab.click("#trt_ext_others summary")
    for fold in ("ranges", "more", "diagnosis"):
        tab.click(f"#trt_ext_{fold} summary")
    expect(tab.locator("#trt_ext_unreadable")).to_be_visible()
    find = """test => [...document.querySelectorAll("#trt_ext_page *")].filter(eval(test)).map(n => n.textContent)"""
    outside = "node => node.getBoundingClientRect().right > document.documentElement.clientWidth"
    tall = "node => node.matches('tr') && node.offsetHeight > 130"
    broken = """node => [...node.childNodes].some(text => text.data &&
        [...text.data.matchAll(/[\\d.]+ MB/g)].some(found => {
        const range = new Range();
        range.setStart(text, found.index);
        range.setEnd(text, found.index + found[0].length);
        return range.getClientRects().length > 1;
    }))"""
    for width in (390, 1000, 1200):
        tab.set_viewport_size({"width": width, "height": 800})
        assert [tab.evaluate(find, test) for test in (outside, tall, broken)] == [[], [], []], width


def test_older_engines_are_marked_and_rebuilt_or_removed(tab, site):
    section, (address, cache) = tab.locator("#trt_ext_outdated"), site
    expect(tab.locator("#trt_ext_start")).to_be_visible()
    expect(section).to_be_hidden()
    copy_released(cache, OLD_SHARED, OLD_BAKED, OLD_VAE)
    order(tab, address, files={"unet": str(RELEASED / "unet")})
    expect(section).to_contain_text("Engines from an earlier release (3)")
    tab.click("#trt_ext_others summary")
    expect(tab.locator(f"#trt_ext_engine_{OLD_VAE} button")).to_have_text(["Delete"])
    tab.click(f"#trt_ext_rebuild_{OLD_SHARED}")
    expect(tab.locator("#trt_ext_engines")).to_contain_text(f"{OLD_SHARED}: {Refusal.NO_SOURCE.value[1]}")
    tab.click("#trt_ext_rebuild_outdated")
    expect(section).to_contain_text("Engines from an earlier release (2)")
    expect(tab.locator("#trt_ext_others").get_by_text("From an earlier release")).to_have_count(2)
    tab.click("#trt_ext_remove_outdated")
    expect(section).to_be_hidden()
    expect(tab.locator("#trt_ext_others tbody tr")).to_contain_text(["Baked: unet"])
    assert len(list(cache.glob("*.engine"))) == 1


def test_damaged_engines_are_shown_and_deleted(tab, site):
    copy_released(site[1], f"{OLD_SHARED}.engine", f"{OLD_VAE}.json")
    (site[1] / f"{OLD_VAE}.engine").write_bytes(b"PK")
    expect(tab.locator(f"#trt_ext_engine_{OLD_VAE}")).to_contain_text("Damaged")
    expect(tab.locator("#trt_ext_unreadable")).to_contain_text(Lack.NO_METADATA.value)
    tab.click(f"#trt_ext_delete_{OLD_SHARED}")
    expect(tab.locator("#trt_ext_unreadable")).to_have_count(0)
    assert not list(site[1].glob(f"{OLD_SHARED}.*"))


def test_what_is_shown_follows_the_chosen_checkpoint(tab, site, models):
    build, table, held = tab.locator("#trt_ext_build"), tab.locator("#trt_ext_engines"), []
    order(tab, site[0], files={"c": str(models / "b.safetensors")})
    tab.click("#trt_ext_more summary")
    tab.click("#trt_ext_export")
    expect(tab.locator("#trt_ext_exported")).to_contain_text("unet.onnx")

    tab.route("**/v1/checkpoints/*", lambda route: held.append(route))
    with tab.expect_request("**/v1/checkpoints/*"):
        tab.select_option("#trt_ext_checkpoint", label="c")
    expect(table).to_contain_text("Reading the checkpoint")
    expect(table).not_to_contain_text("There are none.")
    held.pop().continue_()
    tab.unroute_all()
    expect(table).to_contain_text("There are none.")
    expect(tab.locator("#trt_ext_export")).to_have_count(1)
    expect(tab.locator("#trt_ext_exported")).to_have_count(0)

    order(tab, site[0], files={})
    expect(tab.locator("#trt_ext_exported")).to_have_count(1)  # The page is back at the selected checkpoint.
    expect(build).not_to_contain_text("Reading the checkpoint")
    expect(tab.get_by_role("alert")).to_have_count(0)


def test_a_failed_build_outlasts_later_ones(tab, site):
    away = site[1].with_name("away")
    tab.click("#trt_ext_pause")
    tab.click("#trt_ext_start")
    expect(builds(tab, "queued")).to_contain_text("Paused")
    site[1].mkdir(exist_ok=True)
    site[1].rename(away)
    site[1].write_text("a file in the folder's place")
    try:
        tab.click("#trt_ext_pause")
        expect(builds(tab, "failed")).to_contain_text("is a file")
        expect(tab.locator("#trt_ext_build [role=alert]")).to_contain_text("is a file")
        expect(tab.get_by_text("Reading the checkpoint")).to_have_count(0)
    finally:
        site[1].unlink()
        away.rename(site[1])
    tab.click("#trt_ext_pause")
    tab.select_option("#trt_ext_preset", index=1)
    for _ in range(3):
        tab.click("#trt_ext_start")
        builds(tab, "queued").get_by_text("Cancel").click()
        expect(builds(tab, "queued")).to_have_count(0)
    tab.click("#trt_ext_pause")
    expect(builds(tab, "cancelled")).to_have_count(3)
    builds(tab, "failed").get_by_text("Dismiss").click()
    expect(builds(tab, "failed")).to_have_count(0)


def test_each_hosts_web_stack_refuses_a_misspelt_field_and_takes_the_key_beside_any_login(page, site):
    key = KEY.search(page.request.get(f"{site[0]}/config").text())[0][-32:]
    headers = {"X-TensorRT-Page": key, "Authorization": f"Basic {base64.b64encode('me:密码'.encode()).decode()}"}
    answer = page.request.post(f"{site[0]}/tensorrt/v1/builds", data={"bake": True}, headers=headers)
    assert (answer.status, answer.json()["detail"]) == (422, f"bake: {Rule.UNKNOWN.value}")
