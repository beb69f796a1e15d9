"""Features and extensions that patch the UNet in a real WebUI. The untouched parts still run on the engine."""

import numpy as np
import pytest
from client import ENGINE, REFERENCE, RUNNER, assert_agree, differs, distance, lora, unit

LARGER = {"width": 128, "height": 128, "steps": 2}  # The middle block then has more than one pixel to attend to.
PROBES = {"hook": 95, "regions": 90, "decorated": 90, "motion": 95}  # with the least share of each


@pytest.fixture
def patched(webui, plain):
    """Applies one of the probe's patches for the length of the test."""
    yield lambda name: webui.ask(f"/probe/patch/{name}", {})
    webui.ask("/probe/undo", {})
    webui.assert_plain(plain)


@pytest.mark.parametrize("name", PROBES)
def test_an_unknown_patch_runs_as_it_is_written_and_its_extension_is_named(webui, plain, patched, name):
    patched(name)
    assert differs(webui.compare_by_parts("probe", PROBES[name]), plain)
    webui.pictures()
    status = webui.ask("/tensorrt/v1/status")
    assert (status["state"], status["culprits"]) == ("mixed", ["probe"]) and status["share"] >= PROBES[name] / 100


def test_a_patched_function_of_torchs_keeps_the_parts_that_call_it_on_pytorch(webui, plain, patched):
    patched("activation")
    assert differs(webui.compare_by_parts("probe", 40, 90), plain)


def test_a_weight_of_a_class_of_its_own(webui, plain, patched):
    patched("quantised")
    assert differs(webui.compare_by_parts("modified", 95), plain)


def test_loras_come_and_go_beside_a_patch(webui, patched):
    """A1111 merges a LoRA into a layer only when that layer runs."""
    patched("regions")
    a, b, none = (webui.compare_by_parts("probe", 90, prompt=text) for text in (lora(a=1), lora(b=1), lora()))
    assert differs(a, b) and differs(b, none)


def test_a_controlnet_beside_a_patch(webui, plain, patched):
    patched("regions")
    job = webui.script("controlnet", unit(webui, "control", plain))
    assert differs(webui.compare_by_parts("probe", 90, **job), webui.plain())


def test_perturbed_attention_leaves_the_main_call_whole(webui):
    job = webui.script("perturbedattention", True, 30.0) | LARGER
    (on, text), off, without = webui.pictures(**job)[0], webui.plain(**job), webui.plain(**LARGER)
    print(text)
    assert f"UNet runner: {ENGINE}" in text and "% with PyTorch (Perturbed-attention guidance) x2" in text
    assert differs(on, without)
    if RUNNER == REFERENCE:
        assert_agree(on, off)
    else:  # the scale multiplies the engine's rounding too
        assert distance(on, off) < distance(on, without)


@pytest.mark.parametrize(
    ("script", "arguments", "named", "least"),
    [
        ("selfattentionguidance", (True, 5.0), "Self-attention guidance", 85),
        ("kohya hrfix", (True,), "Kohya HRFix", 85),
        ("hypertile integrated", (True, 32), "Hypertile", 60),
    ],
)
def test_a_built_in_patch_is_named_as_on_the_page(webui, script, arguments, named, least):
    size = LARGER | {"width": 256} if named == "Hypertile" else LARGER
    pixels = webui.compare_by_parts(named, least, **webui.script(script, *arguments), **size)
    assert np.abs(pixels - webui.plain(**size)).max() > 2


def test_token_merging(webui, plain):
    """It must precede Mikubill's reference, after which A1111 merges no tokens in that UNet, even without us."""
    levels = 1 if RUNNER == REFERENCE else 10  # it merges with scatter_reduce, whose order on a GPU is not fixed
    try:
        job = {"override_settings": {"token_merging_ratio": 0.75}}
        pixels = webui.compare_by_parts("Token merging", 60, levels=levels, **job)
    finally:
        webui.set(token_merging_ratio=0)
    assert np.abs(pixels - plain).max() > 1  # its effect is slight, but the comparison would notice its loss
    webui.assert_plain(plain)


@pytest.mark.parametrize(
    ("module", "named"),
    [("reference_only", "Reference-only"), ("reference_adain", "Reference-only"), ("tile_colorfix", "Tile colour fix")],
)
def test_a_preprocessor_that_patches_the_unet(webui, plain, module, named):
    """Mikubill's reference needs a checkpoint with all of SD 1.5's blocks."""
    own, is_reference = unit(webui, "control", 255 - plain), "reference" in module
    patch = {"module": module} | ({"model": "None", "threshold_a": 0.5} if is_reference else {"threshold_a": 8})
    job = webui.script("controlnet", own | patch) | LARGER
    without = webui.plain(**LARGER, **{} if is_reference else webui.script("controlnet", own))
    webui.plain(**job)  # the VAE's encoder draws from the global generator, as the last job left it
    if webui.is_a1111 and not is_reference:  # Mikubill's colour fix lies outside the UNet's blocks.
        pixels = webui.pictures(**job)[0][0]
        assert_agree(pixels, webui.plain(**job))
    else:
        pixels = webui.compare_by_parts("sd-webui-controlnet" if webui.is_a1111 else named, 60, **job)
    webui.assert_plain(plain)
    if np.abs(webui.plain(**job) - without).max() <= 1:
        pytest.skip(f"this host ignores {module}")
    assert differs(pixels, without)


def test_lllite(webui, plain):
    job = webui.script("controlnet", unit(webui, "lllite", plain))
    assert differs(webui.compare_by_parts("sd-webui-controlnet" if webui.is_a1111 else "LLLite", 50, **job), plain)
    webui.assert_plain(plain)


def test_hypertile_in_a1111(webui, plain):
    if not webui.is_a1111:
        pytest.skip("the setting is A1111's")
    size = {"width": 256, "height": 256}  # Its smallest tile has 128 pixels.
    webui.set(hypertile_enable_unet=True, hypertile_max_tile_unet=128, hypertile_swap_size_unet=1)
    try:
        pixels = webui.compare_by_parts("Hypertile", 30, **size)
    finally:
        webui.set(hypertile_enable_unet=False)
    assert np.abs(pixels - webui.plain(**size)).max() > 1
    webui.assert_plain(plain)


def test_a_hypernetwork(webui, plain):
    if not webui.is_a1111:
        pytest.skip("the Forges apply no hypernetworks")
    made = {"name": "net", "enable_sizes": [320, 768], "layer_structure": "1,2,1", "weight_init": "KaimingNormal"}
    webui.ask("/sdapi/v1/create/hypernetwork", {**made, "overwrite_old": True, "activation_func": "linear"})
    assert differs(webui.compare_by_parts("Hypernetworks", 40, 90, prompt="a cat<hypernet:net:1>"), plain)
    webui.assert_plain(plain)


def test_forge_couple(webui, plain):
    job = {"prompt": "a cat\na dog", "steps": 2, "width": 128}
    couple = webui.script("forge couple", True, False, "Basic", "", "Horizontal", "None", 0.5, None, "off", False, True)
    assert differs(webui.compare_by_parts("sd-forge-couple", 85, **couple, **job), webui.plain(**job))
    webui.assert_plain(plain)


def test_negpip(webui, plain):
    job = {"prompt": "a cat, (dog:-1.5)", "steps": 2, "width": 128}
    pixels = webui.compare_by_parts("sd-webui-negpip", 50, 95, **webui.script("negpip", True), **job)
    assert differs(pixels, webui.plain(**webui.script("negpip", False), **job))
    webui.assert_plain(plain)
