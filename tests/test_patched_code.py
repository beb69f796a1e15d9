"""Whatever the network's forward reaches may be patched. The result is PyTorch's, and the reason names the patch."""

import functools
import importlib.util
import sys
import weakref
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest
import tiny
import torch
from diffusers.models import attention, attention_processor, embeddings
from torch.nn import functional

from trt_ext.cli.pytorch import Inputs
from trt_ext.swap import check
from trt_ext.swap.reach import Reach
from trt_ext.swap.trust import Trust

BLOCK, PROCESSOR = attention.BasicTransformerBlock, attention_processor.AttnProcessor2_0


def slightly(function):
    """The change is far below the check's tolerance, so that only the watch can notice it."""

    def patched(*args, **kwargs):
        return 1.001 * function(*args, **kwargs)

    return patched


def replacing(owner, name, decorate=lambda new, old: new):
    return lambda unet: patch.object(owner, name, decorate(slightly(getattr(owner, name)), getattr(owner, name)))


def setting(path, name, value):
    return lambda unet: patch.object(unet.get_submodule(path), name, value)


class Passive(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


class OwnGelu(torch.nn.Module):
    def forward(self, x, gelu=functional.gelu):
        return 1.001 * gelu(x)


MIDDLE = "mid_block.attentions.0"
BY_US = "is replaced by test_patched_code"
PATCHES = {
    "a block's forward": (replacing(BLOCK, "forward"), f"BasicTransformerBlock.forward {BY_US}"),
    "under torch's decorator": (replacing(BLOCK, "forward", lambda new, old: torch.no_grad()(new)), BY_US),
    "under the original's name": (replacing(BLOCK, "forward", lambda new, old: functools.wraps(old)(new)), BY_US),
    "a processor's class": (replacing(PROCESSOR, "__call__"), f"attn1.processor {BY_US}"),
    "a method that forward calls": (replacing(torch.nn.Conv2d, "_conv_forward"), f"Conv2d._conv_forward {BY_US}"),
    "a global of the host's": (replacing(embeddings, "get_timestep_embedding"), f"get_timestep_embedding {BY_US}"),
    "attention": (replacing(functional, "scaled_dot_product_attention"), f"scaled_dot_product_attention {BY_US}"),
    "a function behind torch's own": (replacing(torch, "group_norm"), f"torch.group_norm {BY_US}"),
    "a tensor's method": (replacing(torch.Tensor, "transpose"), f"Tensor.transpose {BY_US}"),
    "a tensor's operator": (replacing(torch.Tensor, "__add__"), f"Tensor.__add__ {BY_US}"),
    "other arguments": (
        lambda unet: patch.object(
            functional,
            "scaled_dot_product_attention",
            functools.partial(functional.scaled_dot_product_attention, scale=0.177),
        ),
        "is replaced by a functools.partial",
    ),
    "other arguments for the host's own": (
        lambda unet: patch.object(
            embeddings, "get_timestep_embedding", functools.partial(embeddings.get_timestep_embedding, max_period=9999)
        ),
        "get_timestep_embedding is replaced by a functools.partial",
    ),
    "a module in a function's place": (lambda unet: patch.object(functional, "gelu", OwnGelu()), f"gelu {BY_US}"),
    "a new bias": (
        lambda unet: patch.dict(
            unet.get_submodule(f"{MIDDLE}.transformer_blocks.0.attn1.to_v")._parameters,
            bias=torch.nn.Parameter(unet.conv_in.bias.new_full((64,), 1e-3), requires_grad=False),
        ),
        "tensors that we would ignore",
    ),
    "a mode": (lambda unet: Passive(), "under the mode Passive"),
    "scale": (setting(f"{MIDDLE}.transformer_blocks.0.attn2", "scale", 0.18), "attn2 has scale = 0.18"),
    "heads": (setting(f"{MIDDLE}.transformer_blocks.0.attn2", "heads", 4), "attn2 has heads = 4"),
    "a layer norm's eps": (setting(f"{MIDDLE}.transformer_blocks.0.norm2", "eps", 1e-3), "norm2 has eps = 0.001"),
    "a group norm's eps": (setting(f"{MIDDLE}.norm", "eps", 1e-3), "norm has eps = 0.001"),
    "groups": (setting("mid_block.resnets.1.norm2", "num_groups", 4), "norm2 has num_groups = 4"),
    "a switch": (setting("time_proj", "downscale_freq_shift", 0.01), "downscale_freq_shift = 0.01"),
}


@pytest.fixture
def unet(runner):
    return tiny.unet(runner=runner)


@pytest.fixture
def swap(unet, runner, tmp_path):
    tiny.engine_for(unet, tmp_path, runner=runner)
    with tiny.swapped(unet, tmp_path, runner) as acceleration:
        yield acceleration


@pytest.mark.usefixtures("whole_only")
def test_each_patch_runs_on_pytorch_from_the_next_call_until_it_is_gone(swap, unet, runner):
    inputs = Inputs.random(unet, tiny.SHAPE)
    for name, (apply, reason) in PATCHES.items():
        tiny.assert_on_engine(swap, unet, runner, inputs=inputs)
        with apply(unet):
            assert torch.equal(inputs.through(unet), tiny.on_pytorch(unet, inputs)), name
        assert reason in swap.reason, name
    tiny.assert_on_engine(swap, unet, runner, inputs=inputs)


def test_a_patch_from_before_the_start_is_found_too(unet, runner, common_cache):
    tiny.engine_for(unet, common_cache, runner=runner)
    for name, (apply, reason) in PATCHES.items():
        with apply(unet), tiny.swapped(unet, common_cache, runner) as swap:
            Inputs.random(unet, tiny.SHAPE).through(unet)
        assert reason in str(swap.reason), name


def test_a_late_patch_of_the_networks_own_class_is_what_pytorch_runs(swap, unet, runner):
    inputs, forward = Inputs.random(unet, tiny.SHAPE), type(unet).forward
    plain = tiny.assert_on_engine(swap, unet, runner, inputs=inputs)
    with patch.object(type(unet), "forward", lambda self, x, *args, **more: forward(self, -x, *args, **more)):
        result = inputs.through(unet)
        assert torch.equal(result, tiny.on_pytorch(unet, inputs))
    assert not torch.allclose(result, plain, atol=0.1)


def test_a_patch_that_comes_as_another_attribute_goes_is_found(swap, unet, runner):
    layer = unet.mid_block.resnets[0].conv1
    layer.remark = "left by some extension"
    tiny.assert_on_engine(swap, unet, runner)
    del layer.remark
    layer.forward = slightly(layer.forward)
    Inputs.random(unet, tiny.SHAPE).through(unet)
    assert "conv1 has its forward replaced" in swap.reason


def test_dropout_counts_only_in_training(swap, unet, runner):
    unet.mid_block.resnets[0].dropout.p = 0.001
    tiny.assert_on_engine(swap, unet, runner)
    Inputs.random(unet, tiny.SHAPE).through(unet.train())
    assert "dropout has training = True" in swap.reason


@contextmanager
def with_defaults(function, defaults):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(function, "__defaults__", defaults)
        yield


def test_the_watch_keeps_no_tensor_of_the_hosts_alive(swap, unet, runner):
    """A1111 holds a copy of each weight in an attribute that its forward reads."""
    unet.conv_in.scale = torch.ones(1)
    tiny.assert_on_engine(swap, unet, runner)
    held, unet.conv_in.scale = weakref.ref(unet.conv_in.scale), None
    assert held() is None


def test_trusted_code_in_another_place_is_compared_with_pytorch_again(swap, unet, runner, monkeypatch):
    inputs, checks, compare = Inputs.random(unet, tiny.SHAPE), [], check.compare
    monkeypatch.setattr(check, "compare", lambda *given: checks.append(1) or compare(*given))
    tiny.assert_on_engine(swap, unet, runner, inputs=inputs)
    embed = embeddings.get_timestep_embedding
    changes = [patch.object(functional, "silu", functional.relu), setting("time_proj", "scale", 2)(unet)]
    for change in (*changes, with_defaults(embed, (*embed.__defaults__[:-1], 100))):
        with change:
            assert torch.equal(inputs.through(unet), tiny.on_pytorch(unet, inputs))
        assert "differs from PyTorch's" in swap.reason
        tiny.assert_on_engine(swap, unet, runner, inputs=inputs)
    assert len(checks) == 4


def foreign_source(trust, code):
    reach = Reach(trust)
    reach.follow(code, "It")
    return reach.foreign


HIJACK = """
import einops_like

class CondFunc:
    def __init__(self, substitute):
        self.substitute = substitute
    def __call__(self, *args):
        return self.substitute(*args)

def hijack(substitute):
    held = CondFunc(substitute)
    return lambda *args: held(*args)

rearrange = einops_like.rearrange

def forward(x):
    return rearrange(x)
"""
FUNCTION = "def rearrange(x):\n    return x\n"


@pytest.fixture
def webui(tmp_path, monkeypatch):
    """A host's folder with its own venv and extensions inside, and a relative path to those."""
    monkeypatch.chdir(tmp_path)
    with ExitStack() as modules:

        def load(file, name, text=FUNCTION):
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_text(text)
            spec = importlib.util.spec_from_file_location(name, tmp_path / file)
            sys.modules[name] = module = importlib.util.module_from_spec(spec)
            modules.callback(sys.modules.pop, name)
            spec.loader.exec_module(module)
            return module

        load("venv/site-packages/einops_like.py", "einops_like")
        host = load("modules/hijack.py", "modules.hijack", HIJACK)
        yield Trust([tmp_path / "modules"], tmp_path.relative_to(tmp_path) / "extensions"), host, load


@pytest.mark.parametrize(
    ("file", "name", "culprit"),
    [
        ("extensions/x/scripts/a.py", "a.py", "the extension x"),
        ("extensions/y/modules/helper.py", "modules.helper", "the extension y"),
        ("venv/site-packages/patcher.py", "patcher", "patcher"),
        ("scripts/mine.py", "mine.py", "mine"),
    ],
)
def test_only_the_hosts_own_code_and_what_it_imports_is_trusted(webui, file, name, culprit):
    trust, host, load = webui
    assert foreign_source(trust, host.hijack(torch.no_grad()(host.forward))) is None
    theirs = load(file, name).rearrange
    assert foreign_source(trust, host.hijack(theirs)).endswith(f"is replaced by {culprit}.")
    host.rearrange = theirs
    assert foreign_source(trust, host.forward) == f"modules.hijack.rearrange is replaced by {culprit}."


def test_source_that_an_extension_runs_in_the_hosts_namespace_is_not_the_hosts(webui):
    trust, host, _ = webui
    exec(FUNCTION, vars(host))
    assert "modules.hijack.rearrange is replaced" in foreign_source(trust, host.forward)
