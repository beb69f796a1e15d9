"""Regional Prompter itself. It replaces the host's loading of LoRAs for good, so this file runs after the others."""

import pytest
from client import ENGINE, LORAS, assert_agree, differs

COLUMNS = (True, False, "Matrix", "Columns", "Mask", "Prompt", "1,1", "0.2", False, False, False)


def test_while_idle_it_has_a1111_merge_loras_and_the_engine_follows(webui, plain):
    """It switches `lora_functional` off at the start of each job, even one that does not use it."""
    if not webui.is_a1111:
        pytest.skip("the setting is A1111's")
    webui.script("regional prompter")
    webui.set(lora_functional=True)
    assert differs(webui.compare(prompt=f"a cat <lora:{LORAS[0]}:1>")[0], plain)
    assert webui.ask("/sdapi/v1/options")["lora_functional"] is False
    webui.assert_plain(plain)


def test_attention_mode_leaves_all_but_cross_attention_on_the_engine(webui, plain):
    job = {"prompt": "a cat BREAK a dog", "width": 128, "steps": 2}
    regions = webui.script("regional prompter", *COLUMNS, "Attention")
    assert differs(webui.compare_by_parts("sd-webui-regional-prompter", 40, 95, **regions, **job), webui.plain(**job))
    webui.assert_plain(plain)


def test_each_region_gets_its_own_lora(webui, plain):
    """It rewrites the strengths of unmerged LoRAs between the calls of one step."""
    job = webui.script("regional prompter", *COLUMNS, "Latent") | {"width": 128, "steps": 3}
    regional = f"a cat <lora:{LORAS[0]}:1> BREAK a dog <lora:{LORAS[1]}:1>"

    def picture(on, prompt=regional):
        webui.pictures(on=False)  # unloads the LoRAs, or the next job would start from the last region's strengths
        return webui.pictures(on=on, prompt=prompt, **job)[0]

    (on, text), (off, _) = picture(True), picture(False)
    assert_agree(on, off)
    if webui.is_a1111:  # There it has the host keep LoRAs unmerged.
        assert "UNet runner: PyTorch (feature)" in text
    else:  # In reForge it replaces the forward of all linear layers.
        is_forge = "forge_unet_storage_dtype" in webui.ask("/sdapi/v1/options")
        assert ENGINE in text and f"% with PyTorch ({'changing' if is_forge else 'sd-webui-regional-prompter'})" in text
    assert differs(off, picture(False, "a cat BREAK a dog")[0])
    webui.assert_plain(plain)
