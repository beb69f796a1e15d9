"""Diffusion transformers in a real Forge or Forge Neo. A test skips where the host lacks its family or its files.

Tiny random models will do, with heads of 128 channels and widths that are multiples of 128. The hosts know only the
real sizes, so TRT_EXT_WEBUI_DATA then needs an extension that shrinks their configs, supplies the VAEs and stands in
for the text encoders. Forge's torch has no `_scaled_mm` for a CPU, so there it must supply that too.
FAMILY is flux, zimage, anima, krea or klein.

Checkpoints  FAMILY_tiny in 16 bits, and the same weights as FAMILY_fp8, FAMILY_scaled (fp8 with scales), FAMILY_int8
             and FAMILY_q8.gguf; flux_kontext and lumina_tiny; and flux_refiner, in which some large
             layers' weights are 16 times flux_tiny's.
LoRAs        FAMILY_lora and FAMILY_loha, for all the blocks' linear layers; FAMILY_gains, for their norms alone; and
             flux_rows, which has diffusers' names for Q, K and V.
"""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from client import ENGINE, assert_agree, differs, distance, engine_in, png

from trt_ext.swap.reasons import Why
from trt_ext.webui import settings

# Each one's name in the files, and in our routes.
FAMILIES = {"flux": "flux", "zimage": "z-image", "anima": "anima", "krea": "krea2", "klein": "flux2"}
JOB = {"steps": 2, "scheduler": "Simple", "cfg_scale": 1}
USUAL = {settings.PREPARATION: settings.MANUAL, settings.VAE: False}  # The host's route does not give out ours.
NEOS_OWN = ("zimage", "anima", "krea", "klein", "lumina", "int8", "kontext", "gains")


class Family:
    """Makes jobs with one family's files, and undoes at the test's end what it has changed in the host."""

    def __init__(self, webui, name, undoing):
        self.webui, self.name, self._undoing = webui, name, undoing
        self.is_neo = "anima_do_reference" in webui.ask("/sdapi/v1/options")

    def job(self, kind="tiny", lora=None, **more):
        checkpoint = f"{self.name}_{kind}"
        if not self.is_neo and (own := {self.name, kind, lora} & {*NEOS_OWN}):
            pytest.skip(f"only Neo loads {own.pop()}")
        files = [Path(each["filename"]) for each in self.webui.ask("/sdapi/v1/sd-models")]
        if not any(checkpoint in (file.name, file.stem) for file in files):
            pytest.skip(f"there is no checkpoint {checkpoint}")
        if lora:
            if kind == "scaled" and not self.is_neo:
                pytest.skip("Forge merges a LoRA into scaled weights without their scale, where it hardly shows")
            if f"{self.name}_{lora}" not in [each["name"] for each in self.webui.ask("/sdapi/v1/loras")]:
                pytest.skip(f"there is no LoRA {self.name}_{lora}")
            more["prompt"] = f"a cat<lora:{self.name}_{lora}:1>"
        return JOB | {"checkpoint": checkpoint} | more

    def compare(self, kind="tiny", *args, **more):
        """int8 layers round their inputs, so ours may be off by twice what a last bit does to the host's."""
        job, levels = self.job(kind, *args, **more), 1
        if kind == "int8":
            plain = self.webui.plain(**job)
            self.webui.ask("/probe/patch/last_bit", {})
            levels = max(levels, 2 * np.abs(self.webui.plain(**job) - plain).max())
            self.webui.ask("/probe/undo", {})
        return self.webui.compare(levels=levels, **job)

    def picture(self, *args, **more):
        return self.webui.pictures(**self.job(*args, **more))[0]

    def plain(self, *args, **more):
        return self.webui.plain(**self.job(*args, **more))

    def rounded_inputs(self, on):
        """The shapes of those that Neo rounds to fp8 in a picture from scaled weights."""
        self.webui.ask("/probe/patch/noting_fp8_inputs", {})
        self.picture("scaled") if on else self.plain("scaled")
        self.webui.ask("/probe/undo", {})
        return self.facts()["fp8_inputs"]

    def facts(self):
        return self.webui.ask("/probe/storage", {}) | self.webui.ask("/probe/transformer", {})

    def patch(self, name):
        self.webui.ask(f"/probe/patch/{name}", {})
        self._undoing.callback(self.webui.ask, "/probe/undo", {})

    def set(self, **options):
        before = self.webui.ask("/sdapi/v1/options") | USUAL
        self._undoing.callback(self.webui.set, **{key: before[key] for key in options})
        self.webui.set(**options)

    def use_fp8(self):
        self.webui.ask("/tensorrt/v1/fp8", {"enabled": True})
        self._undoing.callback(self.webui.ask, "/tensorrt/v1/fp8", {"enabled": False})

    def leave_loras_unmerged(self):
        self.plain()  # Neo cannot take the option while it holds scaled weights.
        self._undoing.callback(self.webui.ask, "/probe/apply-storage", {})
        self.set(forge_unet_storage_dtype="Automatic (fp16 LoRA)")
        self._undoing.callback(self.plain)
        self.webui.ask("/probe/apply-storage", {})


@pytest.fixture(params=FAMILIES)
def family(webui, request):
    if "forge_unet_storage_dtype" not in webui.ask("/sdapi/v1/options"):
        pytest.skip("this host has no transformers that we run")
    with ExitStack() as undoing:
        family = Family(webui, request.param, undoing)
        family.job()
        family.set(**{settings.PREPARATION: settings.WAIT})
        yield family


def only(*names):
    return pytest.mark.parametrize("family", names, indirect=True)


def test_the_first_job_orders_the_engine_that_the_next_runs_on(family):
    webui = family.webui
    family.set(**{settings.PREPARATION: settings.BACKGROUND})
    plain = family.plain()
    for engine in webui.ask("/tensorrt/v1/engines")["engines"]:
        if engine["family"] == FAMILIES[family.name]:
            webui.ask(f"/tensorrt/v1/engines/{engine['id']}", method="DELETE")
    before, (pixels, text) = webui.engines(), family.picture(steps=1)
    assert "UNet runner: PyTorch (no engine)" in text
    webui.await_engines(before + 1)
    pixels, text = family.compare()
    assert_agree(pixels, plain)
    family.picture()
    status = webui.ask("/tensorrt/v1/status")
    assert (status["state"], status["engines"], status["share"]) == ("engine", [engine_in(text)], 1)
    assert family.facts()["hooked"] == []


def test_one_engine_serves_every_size_batch_and_prompt(family):
    pixels, text = family.compare()
    engine, built = engine_in(text), family.webui.last_build()
    jobs = (
        {"width": 128},
        {"width": 72, "height": 88},
        {"height": 192, "batch_size": 2},
        {"cfg_scale": 3},
        {"cfg_scale": 3, "prompt": "a cat " * 45},
        {"cfg_scale": 3, "prompt": "a cat AND a dog", "batch_size": 2},
        {"prompt": "[a cat:" + "a dog " * 20 + ":1]"},
        {"route": "img2img", "init_images": [png(pixels)], "denoising_strength": 0.8},
    )
    family.plain(**jobs[-1])  # the VAE's encoder draws from the global generator, as the last job left it
    for job in reversed(jobs):
        assert engine_in(family.compare(**job)[1]) == engine
    assert family.webui.last_build() == built


def test_hires_fix_records_each_pass(family):
    job = {"enable_hr": True, "hr_scale": 1.5, "hr_upscaler": "None", "hr_additional_modules": []}
    pixels, text = family.compare(denoising_strength=0.6, **job)
    assert engine_in(text, "Hires UNet runner") == engine_in(text) != ""
    assert pixels.shape == (96, 96, 3)


@pytest.mark.parametrize("kind", ["fp8", "scaled", "int8", "q8.gguf"])
def test_each_kind_of_storage_runs_on_the_same_engine_with_and_without_a_lora(family, kind):
    exact, exact_text = family.picture()
    pixels, text = family.compare(kind)
    assert engine_in(text) == engine_in(exact_text)
    assert 0 < distance(pixels, exact) < distance(exact, family.plain(seed=2)) / 3
    assert differs(family.compare(kind, "lora")[0], pixels)


@pytest.mark.parametrize("lora", ["lora", "loha", "gains"])
@pytest.mark.parametrize("way", ["merged", "unmerged", "offloaded"])
def test_a_lora_comes_and_goes(family, way, lora):
    """Forge leaves a LoRA unmerged only on weights of fewer than 16 bits."""
    kind = "fp8" if way == "unmerged" and not family.is_neo else "tiny"
    if way == "unmerged":
        family.leave_loras_unmerged()
    elif way == "offloaded":
        family.patch("offloaded")
    before, _ = family.compare(kind)
    assert (family.facts()["offloaded"] > 0) == (way == "offloaded")
    pixels, _ = family.compare(kind, lora)
    if lora != "gains":  # Neo merges into a norm that it has not offloaded.
        assert (family.facts()["unmerged"] > 0) == (way == "unmerged" or (way == "offloaded" and family.is_neo))
    is_ignored = (family.name, way, lora) == ("krea", "unmerged", "gains")  # by Neo: Krea 2's norms are not its layers
    assert differs(pixels, before) != is_ignored
    assert np.array_equal(family.picture(kind)[0], before)


@pytest.mark.parametrize("kind", ["tiny", "fp8", "scaled", "q8.gguf"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_16_bits_it_is_as_near_to_fp32_as_the_host_is(family, dtype, kind):
    exact = family.plain(kind, cfg_scale=2)
    family.patch(dtype)
    (on, text), off = family.picture(kind, cfg_scale=2), family.plain(kind, cfg_scale=2)
    assert family.facts()["computes"] == f"torch.{dtype}"
    assert f"UNet runner: {ENGINE}" in text and "PyTorch" not in text
    print(f"against fp32, ours is off by {distance(on, exact):.3f} and the host's by {distance(off, exact):.3f}")
    assert distance(on, exact) <= 1.5 * distance(off, exact)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_where_the_host_makes_fp8_products_it_is_as_near_to_exact_ones_as_the_host_is(family, dtype):
    if not family.is_neo:
        pytest.skip("only Neo makes such products")
    exact = family.plain("scaled")
    for name in filter(None, ("fp8_card", dtype)):
        family.patch(name)
    (on, text), off = family.picture("scaled"), family.plain("scaled")
    assert f"UNet runner: {ENGINE}" in text and "PyTorch" not in text
    print(f"ours is off by {distance(on, exact):.3f} and the host's by {distance(off, exact):.3f}")
    assert 0 < distance(on, exact) <= 1.5 * distance(off, exact)
    assert family.rounded_inputs(on=True) == family.rounded_inputs(on=False) != []


@only("flux", "anima", "klein")
def test_a_reference_picture(family):
    kind = "kontext" if family.name == "flux" else "tiny"
    job = {"route": "img2img", "denoising_strength": 1, "cfg_scale": 2}
    first, other = ({"init_images": [png(np.full((64, 64, 3), level))]} for level in (0, 255))
    if family.name == "anima":
        family.set(anima_do_reference=True)
    family.plain(kind, **job, **first)
    pixels, _ = family.compare(kind, **job, **first)
    assert differs(pixels, family.compare(kind, **job, **other)[0])


def assert_in_fp8(family, *args, **job):
    """The picture is the host's, but for a rounding that is small beside what another seed does."""
    (on, text), off = family.picture(*args, **job), family.plain(*args, **job)
    assert f"UNet runner: {ENGINE} FP8 " in text and ", FP8: True" in text and "PyTorch" not in text
    print(f"FP8 is off by {distance(on, off):.2f}")
    assert 0 < distance(on, off) < distance(off, family.plain(*args, seed=2, **job)) / 10
    return on, off


@pytest.mark.parametrize("kind", ["tiny", "fp8", "scaled"])
@pytest.mark.parametrize("way", ["merged", "unmerged", "offloaded"])
def test_fp8_stays_near_the_hosts_picture_with_and_without_a_lora(family, way, kind):
    if way == "unmerged":
        family.leave_loras_unmerged()
    elif way == "offloaded":
        family.patch("offloaded")
    family.use_fp8()
    before, _ = assert_in_fp8(family, kind)
    on, off = assert_in_fp8(family, kind, "lora")
    assert distance(on, off) < distance(on, before) / 4
    assert np.array_equal(family.picture(kind)[0], before)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_fp8_in_a_host_that_computes_in_16_bits(family, dtype):
    family.patch(dtype)
    family.leave_loras_unmerged()
    family.use_fp8()
    assert differs(assert_in_fp8(family, "fp8", "lora")[0], assert_in_fp8(family, "tiny")[0])


@only("flux")
def test_fp8_with_an_unmerged_lora_for_some_rows_of_a_weight(family):
    family.leave_loras_unmerged()
    family.use_fp8()
    on, off = assert_in_fp8(family, "fp8", "rows")
    assert family.facts()["unmerged"] == 4
    assert distance(on, off) < distance(on, family.plain("fp8")) / 4


@only("flux")
@pytest.mark.parametrize("in_place", [False, True])
def test_a_refiner_with_far_larger_weights(family, in_place):
    """Neo's fast refiner overwrites the weights within a pass, and no version counter shows it."""
    if in_place and not family.is_neo:
        pytest.skip("the setting is Neo's")
    if in_place:
        family.set(refiner_fast_sd=True)
        family.patch("restoring_after_a_refiner")
    job = {"refiner_checkpoint": f"{family.job('refiner')['checkpoint']}.safetensors", "refiner_switch_at": 0.3}
    job["steps"] = 4
    assert differs(family.compare(**job)[0], family.plain(steps=4))
    family.use_fp8()
    assert_in_fp8(family, **job)


@pytest.mark.parametrize(("kind", "lora"), [("q8.gguf", None), ("int8", None), ("fp8", "loha")])
def test_fp8_is_not_recorded_where_no_product_was_rounded(family, kind, lora):
    family.leave_loras_unmerged()
    family.use_fp8()
    assert "FP8" not in family.compare(kind, lora)[1]
    family.picture(kind, lora)
    fp8 = family.webui.ask("/tensorrt/v1/status")["fp8"]
    assert (fp8["used"], fp8["reason"]) == (False, Why.NO_FP8_WEIGHTS.value)


def test_the_vae_decodes_and_encodes_on_engines(family):
    family.set(**{settings.VAE: True})
    pixels, text = family.compare(batch_size=2, width=128)
    assert family.webui.purposes(text, "VAE decoder runner") == [["VAE decoder"]]
    job = {"route": "img2img", "init_images": [png(pixels)], "denoising_strength": 0.3, "steps": 4, "width": 128}
    family.plain(**job)  # the VAE's encoder draws from the global generator, as the last job left it
    again, text = family.compare(**job)
    assert family.webui.purposes(text, "VAE encoder runner") == [["VAE encoder"]]
    assert differs(again, family.picture(**job | {"init_images": [png(255 - pixels)]})[0])


def test_measure(family):
    engine = engine_in(family.picture()[1])
    measured = family.webui.measure(width=64, height=128, steps=2)
    assert measured["checkpoint"] == f"{family.name}_tiny.safetensors"
    assert (measured["pytorch"]["runner"], measured["engine"]["runner"]) == ("PyTorch", f"{ENGINE} {engine}")
    assert measured["speedup"] and measured["difference"] < 2


def described(webui, checkpoint):
    listed = next(each for each in webui.ask("/tensorrt/v1/checkpoints") if each["name"].startswith(checkpoint))
    return webui.ask(f"/tensorrt/v1/checkpoints/{listed['id']}")


@pytest.mark.parametrize("kind", ["tiny", "fp8", "scaled", "int8", "q8.gguf"])
def test_the_tab_knows_a_checkpoints_family_and_engine_from_its_file(family, kind):
    engine = engine_in(family.picture()[1])
    info = described(family.webui, family.job(kind)["checkpoint"])
    assert (info["unsupported"], info["family"], info["presets"]) == (None, FAMILIES[family.name], [])
    assert engine in info["engines"]


@pytest.mark.parametrize("name", ["around_block", "on_norm", "on_layer"])
def test_a_block_with_an_unknown_patch_is_the_hosts_and_the_extension_is_named(family, name):
    before, _ = family.compare()
    family.patch(name)
    assert differs(family.webui.compare_by_parts("probe", 60, 85, **family.job()), before)


@pytest.mark.parametrize("name", ["on_block_class", "on_attention"])
def test_a_patch_on_the_hosts_code_keeps_the_blocks_that_run_it_on_pytorch(family, name):
    before, _ = family.compare()
    family.patch(name)
    (on, text), off = family.picture(), family.plain()
    assert "PyTorch (probe)" in text
    assert_agree(on, off)
    assert differs(on, before)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("name", ["after_block", "on_layer_class"])
def test_a_patch_on_what_is_called_anyway_acts_beside_the_engine(family, name, fp8):
    before, _ = family.compare()
    if fp8:
        family.use_fp8()
        assert_in_fp8(family)
    family.patch(name)
    pixels, _ = assert_in_fp8(family) if fp8 and name == "after_block" else family.compare()
    assert differs(pixels, before)


@only("lumina")
def test_another_family_is_left_alone(family):
    webui = family.webui
    family.set(**{settings.VAE: True})
    off, engines = family.plain(), webui.engines()
    on, text = family.picture()
    assert np.array_equal(on, off) and off.std() > 10
    assert "runner" not in text and family.facts()["hooked"] == []
    status = webui.ask("/tensorrt/v1/status")
    assert (status["state"], status["reason"]) == ("unsupported", Why.UNSUPPORTED.value)
    assert described(webui, f"{family.name}_tiny")["unsupported"]
    assert webui.engines() == engines
