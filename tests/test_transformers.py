"""A diffusion transformer gives diffusers' result with its blocks on an engine, whatever has been done to it."""

import random
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock, patch

import accelerate as offloading
import diffusers
import pytest
import tiny_dit
import torch
from diffusers.hooks import FirstBlockCacheConfig, apply_first_block_cache, apply_group_offloading
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from diffusers.models.transformers import transformer_flux
from tiny_dit import FAMILIES, accelerated, error, inputs, through

from trt_ext import accelerate
from trt_ext.engines import memory
from trt_ext.engines.cache import EngineCache
from trt_ext.engines.cuda import nvrtc
from trt_ext.engines.loaded import LoadedEngine
from trt_ext.engines.profile import Profile
from trt_ext.engines.reference_runner import ReferenceRunner
from trt_ext.engines.toolchain import Toolchain
from trt_ext.errors import ModelError, RunError, SettingError
from trt_ext.hosts.diffusers.transformers import TransformerTranslator
from trt_ext.models.architecture import Dit
from trt_ext.models.features import Features
from trt_ext.models.table import transformer_for
from trt_ext.swap import trial
from trt_ext.swap.blocks import runner as block_runner
from trt_ext.swap.blocks.comparison import FP8_TOLERANCE, TOLERANCE, Expectation
from trt_ext.swap.blocks.watch import BlockWatch
from trt_ext.swap.call import relative_error
from trt_ext.swap.reasons import Why
from trt_ext.swap.swap import Loan, Swap
from trt_ext.swap.translator import Change

CLOSE = {"onnxruntime": 1e-4, "tensorrt": 0.03}
each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture
def family():
    return "flux"


@pytest.fixture
def network(family, runner):
    return tiny_dit.transformer(family, runner)


@pytest.fixture
def swap(network, runner, common_cache):
    with accelerated(network, common_cache, runner) as swap:
        yield swap


def block_of(network, family, index=0):
    return getattr(network, tiny_dit.BLOCKS[family])[index]


def spoiling(monkeypatch, name, spoil):
    own = LoadedEngine.run_piece

    def run_piece(self, piece, operands, out):
        own(self, piece, operands, out)
        if piece == name:
            spoil(out)

    monkeypatch.setattr(LoadedEngine, "run_piece", run_piece)


@each_family
def test_one_engine_matches_diffusers_at_every_size_and_length(network, swap, runner):
    engines = set()
    for height, width, tokens in [(4, 6, (7, 7)), (1, 1, (1,)), (5, 3, (40, 40, 40)), (9, 8, (33,))]:
        assert error(network, inputs(network, height, width, tokens)) < CLOSE[runner]
        assert (swap.runner, swap.share, swap.reason) == (runner, 1, None)
        engines.add(swap.engine)
    assert len(engines) == 1


@pytest.mark.parametrize("family", ["z-image"])
def test_a_batch_of_uneven_prompts_is_masked(network, swap, runner):
    assert error(network, inputs(network, tokens=(5, 70))) < CLOSE[runner]
    assert swap.share == 1


@pytest.mark.parametrize(("family", "name"), [("anima", "attention_mask"), ("krea2", "encoder_attention_mask")])
def test_a_masked_prompt_is_masked(network, swap, runner, name):
    given = inputs(network)
    masked = given | {name: (torch.arange(7, device=network.device) < 3).expand(2, 7)}
    assert error(network, masked) < CLOSE[runner]
    assert swap.share == 1
    assert relative_error(through(network, masked), through(network, given)) > 0.1


@each_family
@pytest.mark.parametrize("dora", [False, True])
def test_a_lora_is_followed_unmerged_and_merged(network, swap, runner, dora):
    given = inputs(network)
    plain = through(network, given)
    tiny_dit.add_lora(network, use_dora=dora)
    for change in (lambda: None, lambda: network.set_adapters("one", 0.5), network.fuse_lora):
        change()
        assert error(network, given) < CLOSE[runner]
        assert swap.share == 1
        assert relative_error(through(network, given), plain) > 0.1


@each_family
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_16_bits_it_is_as_near_to_fp32_as_the_host_is(family, runner, common_cache, dtype):
    network = tiny_dit.transformer(family, runner, dtype)
    given = inputs(network)
    on_host = through(network, given)
    with accelerated(network, common_cache, runner) as swap:
        ours = through(network, given)
    wide = {name: [each.float() for each in v] if isinstance(v, list) else v.float() for name, v in given.items()}
    exact = through(network.float(), wide)
    assert (swap.share, ours.dtype) == (1, dtype)
    assert relative_error(ours, exact) < 1.5 * relative_error(on_host, exact)


@pytest.mark.gpu
@pytest.mark.parametrize("runner", ["tensorrt"], indirect=True)
@each_family
def test_without_our_kernels_the_pieces_do_all(network, swap, runner, monkeypatch):
    monkeypatch.setattr(nvrtc, "module", lambda device: None)
    assert error(network, inputs(network)) < CLOSE[runner]
    assert swap.share == 1


@each_family
def test_a_seed_gives_the_same_result_with_and_without_a_comparison(network, swap):
    given = inputs(network)
    first, checks = through(network, given), swap._pass.record.checks
    assert torch.equal(first, through(network, given))
    assert swap._pass.record.checks == checks == 1


def test_more_tokens_than_a_piece_takes_run_in_several_goes(reference, tmp_path, monkeypatch):
    network, lengths, own = tiny_dit.transformer("flux"), set(), ReferenceRunner.run_piece

    def run_piece(self, step, launches):
        lengths.update(tensor.shape[-2] for launch in launches for tensor in launch.tensors.values())
        own(self, step, launches)

    monkeypatch.setattr("trt_ext.engines.recipes.RUN_SIZES", (1, 4, 10))
    monkeypatch.setattr(ReferenceRunner, "run_piece", run_piece)
    with accelerated(network, tmp_path, "onnxruntime") as swap:
        assert error(network, inputs(network)) < CLOSE["onnxruntime"]
        assert (swap.share, max(lengths)) == (1, 10)


STORAGES = {
    "fp8": lambda network: network.enable_layerwise_casting(torch.float8_e4m3fn, network.dtype),
    "sequential": lambda network: offloading.cpu_offload(network, network.device),
    "groups of blocks": lambda network: apply_group_offloading(network, network.device, num_blocks_per_group=1),
    "groups of layers": lambda network: apply_group_offloading(network, network.device, offload_type="leaf_level"),
}


@each_family
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("comes_first", [True, False])
def test_weights_that_are_cast_or_offloaded_stay_the_hosts_business(
    network, runner, common_cache, storage, comes_first
):
    given = inputs(network)
    if comes_first:
        STORAGES[storage](network)
    with accelerated(network, common_cache, runner) as swap:
        if not comes_first:
            STORAGES[storage](network)
        result = through(network, given)
        assert (swap.share, swap.reason) == (1, None)
    assert relative_error(result, through(network, given)) < CLOSE[runner]


def test_a_cache_skips_the_blocks_that_it_would_skip_anyway(network, runner, common_cache):
    apply_first_block_cache(network, FirstBlockCacheConfig(threshold=10))

    def two_steps():
        network._reset_stateful_cache()
        with network.cache_context("prompt"):
            return torch.stack([through(network, inputs(network, seed=seed)) for seed in (0, 1)])

    expected = two_steps()
    with accelerated(network, common_cache, runner) as swap:
        assert relative_error(two_steps(), expected) < CLOSE[runner]
        assert swap.share == 1


@each_family
def test_a_hook_on_a_layer_sees_each_call_once(network, swap, runner, family):
    layer = next(each for each in block_of(network, family).modules() if isinstance(each, torch.nn.Linear))
    calls = []
    layer.register_forward_hook(lambda module, args, result: calls.append(1) or 0.5 * result)
    assert error(network, inputs(network)) < CLOSE[runner]
    assert len(calls) == 2
    assert 0.4 < swap.share < 0.8
    assert "a hook from" in swap.reason


@each_family
def test_random_hooks_and_replaced_methods_all_count(network, swap, runner):
    choose, given, shares = random.Random(0), inputs(network), set()
    modules = [each for name, each in network.named_modules() if name.count(".") and not hasattr(each, "__len__")]

    def scaled(result):
        return tuple(map(scaled, result)) if isinstance(result, tuple) else 0.7 * result

    for _ in range(12):
        with ExitStack() as patches:
            for module in choose.sample(modules, 2):
                if choose.random() < 0.5:
                    patches.enter_context(module.register_forward_hook(lambda module, args, result: scaled(result)))
                else:
                    target, own = (
                        (module, module.forward) if choose.random() < 0.7 else (type(module), type(module).forward)
                    )
                    patches.enter_context(
                        patch.object(target, "forward", lambda *a, own=own, **k: scaled(own(*a, **k)))
                    )
            assert error(network, given) < CLOSE[runner]
            shares.add(swap.share)
    assert len(shares) > 1
    through(network, given)
    assert swap.share == 1


def halved_attention(*args, own=transformer_flux.dispatch_attention_fn, **kwargs):
    return own(*args, **kwargs) / 2


class Processor(transformer_flux.FluxAttnProcessor):
    pass


CHANGES = {
    "dispatch_attention_fn is replaced": lambda block: patch.object(
        transformer_flux, "dispatch_attention_fn", halved_attention
    ),
    "processor is replaced": lambda block: patch.object(block.attn, "processor", Processor()),
    "approximate = none": lambda block: patch.object(block.act_mlp, "approximate", "none"),
    "eps = 0.1": lambda block: patch.object(block.norm.norm, "eps", 0.1),
    "is a LayerNorm": lambda block: patch.object(
        block.attn, "norm_q", torch.nn.LayerNorm(128).to(block.proj_out.weight).requires_grad_(False)
    ),
}


@pytest.mark.parametrize("said", CHANGES)
def test_a_block_that_computes_otherwise_stays_with_the_host(network, swap, runner, said):
    given = inputs(network)
    through(network, given)
    with CHANGES[said](block_of(network, "flux")):
        assert error(network, given) < CLOSE[runner]
        assert swap.share < 1
        assert said in swap.reason


@each_family
@pytest.mark.parametrize("place", ["torch", "diffusers' table"])
def test_a_patch_behind_diffusers_attention_is_not_bypassed(network, swap, monkeypatch, place):
    given = inputs(network)
    before = through(network, given)
    table, name = vars(torch.nn.functional), "scaled_dot_product_attention"
    if place != "torch":
        table, name = _AttentionBackendRegistry._backends, AttentionBackendName.NATIVE
    with monkeypatch.context() as patches:
        patches.setitem(table, name, lambda *args, own=table[name], **kwargs: own(*args, **kwargs | {"scale": 0.3}))
        assert error(network, given) == 0
        assert relative_error(through(network, given), before) > 0.05
        assert "is replaced by test_transformers" in swap.reason
    assert torch.equal(through(network, given), before) and swap.share == 1


def test_an_argument_that_we_do_not_know_is_not_ignored(network, swap):
    mask = (torch.arange(31, device=network.device) > 4).expand(2, 1, 1, 31)
    assert error(network, inputs(network) | {"joint_attention_kwargs": {"attention_mask": mask}}) == 0
    assert swap.reason == f"{Why.FEATURE.value} It has joint_attention_kwargs."


def test_a_changed_epsilon_is_followed(network, swap, runner):
    given = inputs(network)
    before = through(network, given)
    block_of(network, "flux").attn.norm_q.eps = 5.0
    assert error(network, given) < CLOSE[runner]
    assert swap.share == 1
    assert not torch.allclose(through(network, given), before, atol=0.01)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_fault_shows_beside_a_large_residual_stream(runner, common_cache, monkeypatch, dtype):
    network = tiny_dit.transformer("flux", runner, dtype)
    for embedder in (network.x_embedder, network.context_embedder):
        embedder.weight *= 10
    spoiling(monkeypatch, "join", lambda out: out.mul_(1.3))
    with accelerated(network, common_cache, runner) as swap:
        assert error(network, inputs(network)) < 0.01
        assert swap.share == 0.33
        assert swap.reason.startswith(f"{Why.WRONG.value} Its single block single_transformer_blocks.0 is off by")


def test_layers_that_round_to_8_bits_do_not_fail_the_comparison(runner, common_cache):
    class Rounding(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.to(torch.float8_e5m2).to(x.dtype))

    network = tiny_dit.transformer("flux", runner, torch.bfloat16)
    for module in network.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = Rounding
    # Such a class is only called, so it counts as no patch.
    with accelerated(network, common_cache, runner) as swap:
        assert error(network, inputs(network)) > 0.02
        assert (swap.share, swap.reason) == (1, None)


def test_a_result_that_is_not_finite_is_made_again_on_pytorch(network, swap, monkeypatch):
    given = inputs(network)
    through(network, given)
    spoiling(monkeypatch, "add", lambda out: out.fill_(torch.inf))
    assert error(network, given) == 0
    assert swap.reason == Why.NOT_FINITE.value


def test_a_cache_keeps_nothing_of_a_step_that_is_made_again(network, runner, common_cache, monkeypatch):
    apply_first_block_cache(network, FirstBlockCacheConfig(threshold=0.01))
    with accelerated(network, common_cache, runner) as swap, network.cache_context("prompt"):
        through(network, inputs(network, seed=1))
        spoiling(monkeypatch, "add", lambda out: out.fill_(torch.inf) if out.shape[1] == 4 * 6 + 7 else None)
        assert through(network, inputs(network)).isfinite().all()
        assert swap.reason == Why.NOT_FINITE.value


def test_one_huge_token_hides_no_fault_in_the_others():
    x, added = torch.randn(2, 1, 64, 32, generator=torch.Generator().manual_seed(0))
    added[0, 0, 0] = 3e4
    expectation, lazy = Expectation(lambda given: [given[0] + added], [x]), x.clone()
    lazy[0, 0] += added[0, 0]
    assert expectation.excess([x + added], TOLERANCE) is None
    assert expectation.excess([lazy], FP8_TOLERANCE) == pytest.approx(1, abs=1e-3)


def test_without_memory_for_our_kernels_the_host_runs(network, swap, monkeypatch):
    through(network, inputs(network))
    monkeypatch.setattr(nvrtc, "module", Mock(side_effect=torch.cuda.OutOfMemoryError("No VRAM.")))
    assert error(network, inputs(network)) == 0
    assert swap.reason.startswith(Why.NO_MEMORY.value)


def test_after_a_failure_the_host_runs_the_rest_until_the_next_prompt(network, swap, runner, monkeypatch):
    def fail(out):
        raise RunError("No luck.")

    with monkeypatch.context() as patches:
        spoiling(patches, "join", fail)
        assert error(network, inputs(network)) < CLOSE[runner]
        assert (swap.share, swap.reason) == (0.33, f"{Why.FAILED.value} No luck.")
    through(network, inputs(network))
    assert swap.share == 1


@pytest.mark.parametrize(
    ("family", "name", "times"), [("flux", "timestep", (0.9, 0.5, 0.5, 0.1)), ("z-image", "t", (0.1, 0.5, 0.5, 0.9))]
)
def test_a_failure_ends_with_the_picture_where_the_prompt_is_kept(network, swap, monkeypatch, name, times):
    given = inputs(network)

    def share_at(time):
        through(network, given | {name: torch.full_like(given[name], time)})
        return swap.share

    with monkeypatch.context() as patches:
        patches.setattr(LoadedEngine, "run_piece", Mock(side_effect=RunError("No luck.")))
        assert share_at(times[0]) == 0
    assert [share_at(time) for time in times[1:]] == [0, 0, 0]
    assert [share_at(time) for time in times] == [1, 1, 1, 1]


@pytest.fixture
def racing(monkeypatch):
    own = Swap.lend

    def lend(self, *given):
        loan, need = own(self, *given)
        return loan._replace(insists=False) if isinstance(loan, Loan) else loan, need

    monkeypatch.setattr(Swap, "lend", lend)


@pytest.mark.usefixtures("racing")
def test_where_every_block_is_slower_the_passes_further_steps_look_at_none(network, swap, monkeypatch):
    monkeypatch.setattr(block_runner, "race_in_a_row", lambda on_engine, call: (2, 1))
    monkeypatch.setattr(TransformerTranslator, "begin_call", lambda self, arguments: Change.NONE)
    through(network, inputs(network))
    monkeypatch.setattr(BlockWatch, "look", lambda watch: pytest.fail("It has looked."))
    assert error(network, inputs(network)) == 0
    assert (swap.share, swap.reason) == (0, f"{Why.SLOWER.value} Its double block takes 1.00 ms against 2.00 ms.")


@pytest.mark.usefixtures("racing")
def test_a_cached_step_that_meets_only_a_slower_block_does_not_stop_the_others(
    network, runner, common_cache, monkeypatch
):
    times, shares = [(3, 2), (1, 2)], []
    monkeypatch.setattr(block_runner, "race_in_a_row", lambda on_engine, call: times.pop(0))
    monkeypatch.setattr(TransformerTranslator, "begin_call", lambda self, arguments: Change.NONE)
    apply_first_block_cache(network, FirstBlockCacheConfig(threshold=0.01))
    with accelerated(network, common_cache, runner) as swap, network.cache_context("prompt"):
        for seed in (0, 0, 1):
            through(network, inputs(network, seed=seed))
            shares.append(swap.share)
    assert shares == [0.67, 0, 0.67]


@pytest.mark.gpu
@pytest.mark.parametrize("runner", ["tensorrt"])
def test_a_piece_follows_the_callers_stream_and_does_not_wait_for_it(network, swap):
    through(network, inputs(network))
    (engine,) = swap._swap._execution.engines.values()
    x = torch.ones(1, 5, engine.program.outputs["add"].max[1], dtype=network.dtype, device=network.device)
    engine.run_piece("add", (x, x, x[:, :1]), out := torch.empty_like(x))
    for number, stream in enumerate((torch.cuda.default_stream(), torch.cuda.Stream()), start=2):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            x.fill_(0)
            torch.cuda._sleep(2**31)
            engine.run_piece("add", (x.fill_(number), x, x[:, :1]), out)
            assert not stream.query()
            assert out.unique().tolist() == [number + number**2]


@pytest.mark.usefixtures("racing")
@pytest.mark.parametrize("may_spill", [False, True])
def test_a_kind_of_block_that_is_slower_stays_with_the_host(network, swap, runner, monkeypatch, may_spill):
    times, clock = [(1, 2), (3, 2)], SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(memory, "may_spill", lambda device: may_spill)
    for module in (block_runner, trial):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(
        block_runner, "race_in_a_row", lambda on_engine, call: (on_engine(), call.on_pytorch(), times.pop(0))[2]
    )
    for tokens in (7, 8):
        assert error(network, inputs(network, tokens=(tokens,) * 2)) < CLOSE[runner]
        assert swap.share == 0.33
        assert swap.reason == f"{Why.SLOWER.value} Its single block takes 2.00 ms against 3.00 ms."
    clock.monotonic = lambda: 1801  # A loss is timed again by now, and so is a win from a nearly full card.
    times += [(1, 2), (1, 2)]
    through(network, inputs(network, tokens=(8, 8)))
    assert (swap.share, len(times)) == (1, 0 if may_spill else 1)


def test_undoing_leaves_no_hook(network, swap):
    through(network, inputs(network))
    swap.undo()
    assert not any("forward" in vars(module) for module in network.modules())


def test_a_pipeline_gives_the_same_picture(runner, common_cache):
    network = tiny_dit.transformer("flux", runner)
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    plain = {"use_quant_conv": False, "use_post_quant_conv": False, "shift_factor": 0.1}
    vae = diffusers.AutoencoderKL(block_out_channels=(32,) * 4, latent_channels=16, **blocks, **plain)
    parts = diffusers.FlowMatchEulerDiscreteScheduler(), vae.to(network.device, network.dtype).eval()
    pipe, given = diffusers.FluxPipeline(*parts, None, None, None, None, network), inputs(network, tokens=(9,))
    prompt = {"prompt_embeds": given["encoder_hidden_states"], "pooled_prompt_embeds": given["pooled_projections"]}

    def picture():
        seed = torch.Generator().manual_seed(1)
        return pipe(**prompt, height=48, width=80, num_inference_steps=3, generator=seed, output_type="pt").images

    expected = picture()
    with accelerated(pipe, common_cache, runner) as swap:
        assert relative_error(picture(), expected) < CLOSE[runner]
        assert (swap.engine_calls, swap.pytorch_calls, swap.vae_decoder.runner) == (3, 0, runner)


def test_accelerate_takes_a_bare_transformer_and_refuses_what_it_has_not(reference):
    network = tiny_dit.transformer("anima")
    for option in ({"baked": True}, {"step_caching": 2}):
        with pytest.raises(SettingError, match="Anima has neither a baked engine nor step caching"):
            accelerate(network, **option)
    with accelerate(network) as swap:
        swap.prepare(**inputs(network))
        assert swap.runner == "onnxruntime"


def test_another_family_is_left_alone(reference):
    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1, "joint_attention_dim": 8}
    others = [
        diffusers.ChromaTransformer2DModel(**sizes, approximator_hidden_dim=8, approximator_layers=1),
        diffusers.QwenImageTransformer2DModel(num_layers=1, num_attention_heads=1, joint_attention_dim=8),
        tiny_dit.transformer("flux", attention_head_dim=64, axes_dims_rope=(16, 24, 24)),
    ]
    for network in others:
        assert transformer_for(network) is None
        with pytest.raises(ModelError, match="no transformer that we know"):
            accelerate(network)


REAL_SIZES = [Dit("anima", 2048, 8192), Dit("flux", 3072, 12288), Dit("flux2", 4096, 12288), Dit("krea2", 6144, 16384)]
REAL_SIZES += [Dit("z-image", 3840, 10240, is_diffusers=True)]


@pytest.mark.parametrize("design", REAL_SIZES, ids=FAMILIES)
def test_tensorrt_builds_the_engines_at_real_size(design, tmp_path):
    cache, toolchain = EngineCache(tmp_path), Toolchain.current("tensorrt")
    for features in (Features(), Features(bf16=True, fp8=True)):
        entry = cache.build(replace(design, features=features), Profile.default(design.network), toolchain)
        assert (entry.family, entry.plain, entry.features) == (design.network, design.id, features)
        assert cache.is_intact(entry)
