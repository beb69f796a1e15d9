"""A WebUI in miniature: the `Host` protocol over a tiny UNet. Everything of ours behind it is real."""

import runpy
import threading
from pathlib import Path
from types import SimpleNamespace

import torch
from PIL import Image
from safetensors.torch import save_file

from trt_ext.engines.torch_kernels import HostAttention
from trt_ext.webui import settings
from trt_ext.webui.extension import Extension

# The first width and the prompt's make a single file of it pass for Stable Diffusion 1.x.
CONFIG = {
    "block_out_channels": (320, 64),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "cross_attention_dim": 768,
}
FIRST, SECOND, FLUX = "a.safetensors", "b <img src=x onerror=alert(1)> 模型 [v2].safetensors", "flux.safetensors"


def write_checkpoint(path, seed):
    import tiny

    return tiny.save_single_file(path, tiny.unet(CONFIG, seed))


def write_checkpoints(folder):
    folder.mkdir()
    write_checkpoint(folder / "a.safetensors", 0)
    write_checkpoint(folder / "b.safetensors", 1)
    save_file({"double_blocks.0.img_attn.qkv.weight": torch.zeros(1)}, folder / FLUX)
    return folder


def write_transformer(path):
    import tiny_dit

    save_file(tiny_dit.transformer("flux").state_dict(), path)
    return path


class StandIn:
    def __init__(self, models, cache, logins=(), installs=True):
        self.options = {setting.key: setting.default for setting in settings.SETTINGS}
        self.options[settings.PREPARATION] = settings.MANUAL
        self.files = {FIRST: models / "a.safetensors", SECOND: models / "b.safetensors", FLUX: models / FLUX}
        self.selected, self.cache, self.installs, self.accounts = FIRST, Path(cache), installs, list(logins)
        self.lock, self.jobs, self.stopped, self.unet = threading.Lock(), 0, False, None
        self.vae, self.has_regions = None, False
        self.extension = Extension(self)

    def option(self, key):
        return self.options[key]

    def store(self, options):
        self.options.update(options)

    def adapter(self):
        import diffusers  # noqa: F401

        from trt_ext.hosts.ldm import Adapter, DenoiserTranslator
        from trt_ext.swap.trust import Trust, places_of
        from trt_ext.swap.watch import Rules

        class Plain(Adapter):
            # The real hosts' rule, with diffusers and this file as the host's own code.
            rules = Rules(Trust(places_of("diffusers", __name__), self.cache.parent / "extensions"))
            runs_transformers = True
            denoiser = staticmethod(lambda: self.unet)
            vae = staticmethod(lambda: self.vae)
            attention = staticmethod(lambda: HostAttention("sdp"))

            def translator(self, denoiser, model):
                return DenoiserTranslator(denoiser, model, self.rules)

        return Plain()

    def cache_folder(self):
        return self.cache

    def models_folder(self):
        return self.cache.parent

    def checkpoints(self):
        return self.files

    def selected_checkpoint(self):
        return self.selected

    def device_index(self):
        return 0

    def job(self):
        return self.jobs

    def busy(self):
        return self.lock.locked()

    def interrupted(self):
        return self.stopped

    def interrupt(self):
        self.stopped = True

    def queue_lock(self):
        return self.lock

    def logins(self):
        return self.accounts

    def allows_installing(self):
        return self.installs

    def add_regions(self):
        """An extension in the folder sd-regions replaces the forward of each cross-attention."""
        script = self.cache.parent / "extensions" / "sd-regions" / "scripts" / "regions.py"
        script.parent.mkdir(parents=True, exist_ok=True)
        script.write_text("def halved(own):\n    return lambda *args, **kwargs: 0.5 * own(*args, **kwargs)\n")
        halved = runpy.run_path(str(script))["halved"]
        for name, module in self.unet.named_modules():
            if name.endswith("attn2"):
                module.forward = halved(module.forward)

    def generate(self, job, attributes):
        self.jobs, self.stopped, self.unet = self.jobs + 1, False, _load(self.files[self.selected])
        if self.has_regions:
            self.add_regions()
        noise = torch.Generator().manual_seed(job.get("seed", 0))
        x = torch.randn(2, 4, job["height"] // 8, job["width"] // 8, generator=noise)
        context = torch.randn(2, 77, 768, generator=noise)
        p = SimpleNamespace(extra_generation_params={}, **attributes)
        with torch.no_grad(), self.extension.sampling(p):
            for step in range(job["steps"], 0, -1):
                x = x - 0.1 * self.unet(x, torch.full((2,), float(step)), context)
        pixels = (x[0, :3].sigmoid() * 255).byte().permute(1, 2, 0).contiguous().numpy()
        picture = Image.fromarray(pixels).resize((job["width"], job["height"]))
        return None if self.stopped else (picture, p.extra_generation_params)


def _load(path):
    from diffusers import UNet2DConditionModel

    from trt_ext.models.unet import naming
    from trt_ext.models.unet.checkpoint import open_checkpoint

    class UNet(UNet2DConditionModel):
        input_blocks = ()

        def forward(self, x, timesteps, context):
            return super().forward(x, timesteps, context).sample

    with torch.device("meta"):
        unet, checkpoint = UNet(**CONFIG).eval(), open_checkpoint(path)
    keys = naming.ldm_keys(unet.state_dict().keys())
    unet.load_state_dict({name: checkpoint.read(key).clone() for name, key in keys.items()}, assign=True)
    return unet.requires_grad_(False)
