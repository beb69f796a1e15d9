"""Regional Prompter itself. It replaces the host's loading of LoRAs for good, so this file runs after the others."""

from client import ENGINE, LORAS, assert_agree, differs

LATENT_MODE = (True, False, "Matrix", "Columns", "Mask", "Prompt", "1,1", "0.2", False, False, False, "Latent")


def test_each_region_gets_its_own_lora(webui, plain):
    """It rewrites the strengths of unmerged LoRAs between the calls of one step."""
    job = webui.script("regional prompter", *LATENT_MODE) | {"width": 128, "steps": 3}
    regional = f"a cat <lora:{LORAS[0]}:1> BREAK a dog <lora:{LORAS[1]}:1>"

    def picture(on, prompt=regional):
        webui.pictures(on=False)  # unloads the LoRAs, or the next job would start from the last region's strengths
        return webui.pictures(on=on, prompt=prompt, **job)[0]

    (on, text), (off, _) = picture(True), picture(False)
    assert_agree(on, off)
    assert ENGINE in text and "PyTorch (changing)" in text
    assert differs(off, picture(False, "a cat BREAK a dog")[0])
    webui.assert_plain(plain)
