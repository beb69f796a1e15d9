"""With FP8 on, a transformer's large products are rounded, and its unmerged LoRAs run beside them."""

import accelerate as offloading
import pytest
import test_transformers
import tiny_dit
import torch
from test_transformers import each_family
from tiny_dit import accelerated, error, inputs, through

from trt_ext.engines.cuda import nvrtc
from trt_ext.engines.loaded import LoadedEngine
from trt_ext.hosts.diffusers.transformers import TransformerTranslator
from trt_ext.swap.blocks.fp8 import Fp8Ops, _largest_of
from trt_ext.swap.call import relative_error
from trt_ext.swap.reasons import Why
from trt_ext.webui import infotext

ROUNDED = 0.005, 0.15  # The error of a whole call lies between these.
family, network, racing = test_transformers.family, test_transformers.network, test_transformers.racing  # fixtures


@pytest.fixture(autouse=True)
def without_onednn(monkeypatch):
    """On a processor with AMX, torch gives FP8 products to oneDNN, which takes a hundred times as long for them."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


@pytest.fixture
def swap(network, runner, common_cache):
    with accelerated(network, common_cache, runner, fp8=True) as swap:
        yield swap


@pytest.fixture
def products(monkeypatch):
    """The weight of each product in FP8."""
    weights, own = [], torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda a, b, **more: weights.append(b) or own(a, b, **more))
    return weights


def infotext_of(swap):
    text, parameters = infotext.Infotext(), {}
    text.add(infotext.FIRST, swap._pass.record)
    text.write(parameters)
    return str(parameters)


def assert_rounded(network, swap, given):
    assert ROUNDED[0] < error(network, given) < ROUNDED[1]
    assert (swap.share, swap.fp8_reason, swap._pass.record.used_fp8) == (1, None, True)
    assert f" FP8 {swap.engine}" in infotext_of(swap)


COUNTS = {"anima": 2 * 8, "flux": 6 + 2 * 5, "flux2": 6 + 2 * 2, "krea2": 2 * 8, "z-image": 4 * 7}


@pytest.mark.parametrize(("family", "count"), COUNTS.items())
def test_each_large_product_is_rounded(network, swap, products, count):
    given = inputs(network)
    assert_rounded(network, swap, given)
    products.clear()
    first = through(network, given)
    assert len(products) == count
    assert torch.equal(first, through(network, inputs(network)))


@pytest.mark.parametrize(("tokens", "count"), [(299, COUNTS["flux"]), (300, COUNTS["flux"] + 6)])
def test_a_prompts_own_products_are_rounded_only_where_it_is_long(network, swap, products, tokens, count):
    given = inputs(network, 18, 18, (tokens, tokens))
    assert_rounded(network, swap, given)
    products.clear()
    through(network, given)
    assert len(products) == count


@pytest.mark.gpu
@pytest.mark.parametrize("runner", ["tensorrt"], indirect=True)
def test_without_our_kernels_the_pieces_round_alike(network, swap, monkeypatch):
    given = inputs(network)
    with_ours = through(network, given)
    monkeypatch.setattr(nvrtc, "module", lambda device: None)
    assert_rounded(network, swap, given)
    assert relative_error(through(network, given), with_ours) < error(network, given)


def test_weights_that_the_host_overwrites_within_a_pass_are_measured_again(network, swap, monkeypatch):
    given, (layer, *_) = inputs(network), (each for name, each in network.named_modules() if name.endswith(".to_q"))
    layer.weight.data /= 16  # Through `data`, no version counter shows it.
    assert_rounded(network, swap, given)
    before = list(swap._pass._attached[network].state.fp8_scales.values())
    layer.weight.data *= 16
    monkeypatch.setattr(TransformerTranslator, "weights_mark", lambda self: "a refiner")
    assert_rounded(network, swap, given)
    after = swap._pass._attached[network].state.fp8_scales.values()
    assert {float(new / old) for new, old in zip(after, before, strict=True)} == {1, 16}


@pytest.mark.parametrize("overflow", [torch.inf, torch.nan])
def test_a_token_that_has_overflowed_does_not_spoil_the_scale_of_the_others(overflow):
    assert _largest_of(torch.tensor([[[1.0, -3.0], [overflow, 2.0]]])) == 3


def test_a_failing_product_is_tried_once_a_call_and_costs_no_comparison(network, swap, runner, monkeypatch):
    tries, given = [], inputs(network)

    def fail(*_, **__):
        tries.append(None)
        raise RuntimeError("cuBLAS refuses.")

    monkeypatch.setattr(torch, "_scaled_mm", fail)
    through(network, given)
    monkeypatch.setattr(test_transformers.block_runner, "Expectation", None)
    assert error(network, given) < test_transformers.CLOSE[runner]
    assert (len(tries), swap.share) == (2, 1) and "cuBLAS refuses." in swap.fp8_reason


def test_another_lora_on_the_same_layers_is_compared(network, swap):
    tiny_dit.add_lora(network, "one")
    assert_rounded(network, swap, inputs(network))
    network.delete_adapters("one")
    tiny_dit.add_lora(network, "two")
    before = swap._swap._comparisons.count
    assert_rounded(network, swap, inputs(network))
    assert swap._swap._comparisons.count > before


@each_family
def test_unmerged_loras_run_beside_the_rounded_weights(network, swap, products):
    given = inputs(network)
    plain = through(network, given)
    for name in ("one", "two"):
        tiny_dit.add_lora(network, name)
    for strengths in ([1.3, 0.7], [-0.8, 1.2]):
        network.set_adapters(["one", "two"], strengths)
        products.clear()
        assert_rounded(network, swap, given)
        assert products
        assert relative_error(through(network, given), plain) > 3 * ROUNDED[1]


def test_weights_that_are_stored_in_fp8_are_read_where_they_lie(network, swap, products):
    given = inputs(network)
    network.enable_layerwise_casting(torch.float8_e4m3fn, network.dtype)
    through(network, given)
    products.clear()
    through(network, given)
    assert {each.data_ptr() for each in products} <= {each.data_ptr() for each in network.parameters()}
    assert products


@pytest.mark.parametrize("factor", [1e-3, 1e3])
@pytest.mark.parametrize("family", ["z-image"])
def test_no_value_saturates_or_vanishes(network, swap, factor):
    """A norm follows the MLP, so the result does not depend on how large its weights and its values are."""
    for block in network.layers:
        block.feed_forward.w3.weight *= factor
        block.feed_forward.w2.weight /= factor
    assert_rounded(network, swap, inputs(network))


def test_a_weight_that_changes_within_a_pass_is_measured_again(network, swap):
    given = inputs(network)
    through(network, given)
    network.single_transformer_blocks[1].proj_out.weight *= 50
    assert_rounded(network, swap, given)


OBSTACLES = {
    "DoRA": lambda network: tiny_dit.add_lora(network, use_dora=True),
    "offloading": lambda network: offloading.cpu_offload(network, network.device),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_layers_that_cannot_be_read_run_as_they_are(network, runner, common_cache, products, obstacle):
    given = inputs(network)
    OBSTACLES[obstacle](network)
    expected = through(network, given)
    with accelerated(network, common_cache, runner, fp8=True) as swap:
        assert relative_error(through(network, given), expected) < test_transformers.CLOSE[runner]
    assert (swap.share, products, swap._pass.record.used_fp8) == (1, [], False)
    assert swap.fp8_reason.startswith(Why.NO_FP8_WEIGHTS.value)
    assert "FP8" not in infotext_of(swap)


def test_a_patch_on_the_layers_class_is_not_bypassed(network, swap, runner, monkeypatch):
    given, own = inputs(network), torch.nn.functional.linear
    assert_rounded(network, swap, given)
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *operands: 0.98 * own(*operands))
    assert error(network, given) < test_transformers.CLOSE[runner]
    assert swap.fp8_reason


def test_where_fp8_is_wrong_the_blocks_run_without_it(network, swap, runner, monkeypatch):
    own = Fp8Ops._rounded

    def without_signs(*given):
        return own(*given).view(torch.uint8).bitwise_and(0x7F).view(torch.float8_e4m3fn)

    monkeypatch.setattr(Fp8Ops, "_rounded", without_signs)
    assert error(network, inputs(network)) < test_transformers.CLOSE[runner]
    assert swap.share == 1
    assert swap.fp8_reason.startswith(Why.WRONG.value)


def timed_as(monkeypatch, products, host, plain, fp8):
    """Gives each side of a race the milliseconds of what it really runs. Returns a list of the races."""
    races, pieces, own = [], [], LoadedEngine.run_piece
    monkeypatch.setattr(LoadedEngine, "run_piece", lambda *given: pieces.append(None) or own(*given))

    def milliseconds(step):
        products.clear(), pieces.clear(), step()
        return fp8 if products else plain if pieces else host

    def race(on_engine, call):
        races.append((milliseconds(on_engine), milliseconds(call.on_pytorch)))
        return races[-1]

    monkeypatch.setattr(test_transformers.block_runner, "race_in_a_row", race)
    return races


@pytest.mark.usefixtures("racing")
def test_the_picture_is_not_changed_where_the_engine_is_faster_without_fp8(
    network, swap, runner, products, monkeypatch
):
    races = timed_as(monkeypatch, products, host=3, plain=1, fp8=2)
    for _ in range(2):
        assert error(network, inputs(network)) < test_transformers.CLOSE[runner]
    assert (swap.share, swap._pass.record.used_fp8) == (1, False)
    assert swap.fp8_reason == f"{Why.FP8_SLOWER.value} Its single block takes 1.00 ms against 2.00 ms."
    assert races == [(2, 3), (2, 1), (1, 3)] * 2  # once for each kind of block
    assert "FP8" not in infotext_of(swap)


@pytest.mark.usefixtures("racing")
@pytest.mark.parametrize("plain", [2, 4])
def test_fp8_runs_where_it_is_the_fastest(network, swap, products, monkeypatch, plain):
    timed_as(monkeypatch, products, host=3, plain=plain, fp8=1)
    assert_rounded(network, swap, inputs(network))
