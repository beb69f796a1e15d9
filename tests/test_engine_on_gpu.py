"""What `Engine` promises about streams, CUDA graphs and memory."""

import pytest
import tiny
import torch

from trt_ext.cli.pytorch import Inputs, fp32_result, weights_of
from trt_ext.engines.plans import Context
from trt_ext.engines.profile import Profile
from trt_ext.errors import EngineError
from trt_ext.swap.call import relative_error
from trt_ext.utilities import Engine

pytestmark = pytest.mark.gpu


@pytest.fixture
def unet():
    return tiny.unet(runner="tensorrt")


@pytest.fixture
def engine(unet, common_cache):
    engine = Engine(tiny.engine_for(unet, common_cache, Profile.fixed(tiny.SHAPE), "tensorrt").path)
    yield engine
    engine.reset()


def cuda_calls(step):
    with torch.profiler.profile() as profile:
        with torch.profiler.record_function("step"):
            step()
        torch.cuda.synchronize()
    events = profile.events()
    span = next(event.time_range for event in events if event.name == "step" and event.device_type.name == "CPU")
    return [
        event.name for event in events if event.name[:2] == "cu" and span.start <= event.time_range.start <= span.end
    ]


def test_a_steady_step_is_one_graph_with_no_allocation_or_wait(engine, unet):
    feed, weights = Inputs.random(unet, tiny.SHAPE).feed(unet), weights_of(unet)
    for _ in range(2):
        result = engine.infer(feed, weights=weights)["latent"]
    calls = cuda_calls(lambda: engine.infer(feed, weights=weights))
    assert calls.count("cudaGraphLaunch") == 1
    # Under cudaMallocAsync torch asks the driver for every tensor, and so for the result.
    for_the_result = [name for name in cuda_calls(result.clone) if "MallocAsync" in name]
    costly = [name for name in calls if any(word in name for word in ("Malloc", "Synchronize", "BeginCapture"))]
    assert costly == for_the_result
    weights["out.2.bias"] = weights["out.2.bias"] + 1
    assert any("BeginCapture" in name for name in cuda_calls(lambda: engine.infer(feed, weights=weights)))


def test_it_waits_for_the_callers_stream_and_is_waited_for(engine, unet):
    feed, weights = Inputs.random(unet, tiny.SHAPE).feed(unet), weights_of(unet)
    expected = engine.infer(feed, weights=weights)["latent"].cpu()
    late = torch.zeros_like(feed["sample"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        late.copy_(feed["sample"])
        assert torch.equal(engine.infer(feed | {"sample": late}, weights=weights)["latent"].cpu(), expected)


def test_memory_comes_from_torch_and_goes_back(unet, tmp_path):
    entry = tiny.engine_for(unet, tmp_path, Profile.fixed(tiny.SHAPE), "tensorrt", baked=True)
    assert len(list(tmp_path.glob("*.kernels"))) == 1
    feed, engine = Inputs.random(unet, tiny.SHAPE).feed(unet), Engine(entry.path)
    engine.infer(feed)  # torch keeps a little for itself from its first capture on
    engine.reset()
    before = torch.cuda.memory_allocated()
    engine.load()
    assert torch.cuda.memory_allocated() - before >= sum(2 * weight.numel() for weight in unet.parameters())
    first = engine.infer(feed)["latent"].cpu()
    engine.release_memory()
    assert torch.equal(engine.infer(feed)["latent"].cpu(), first)
    engine.reset()
    assert torch.cuda.memory_allocated() == before


def test_a_weight_that_cannot_be_read_in_place_is_refused(engine, unet):
    feed = Inputs.random(unet, tiny.SHAPE).feed(unet) | weights_of(unet)
    kernel = feed["out.2.weight"]
    for awkward in (kernel.float(), kernel.cpu(), kernel.contiguous(memory_format=torch.channels_last)):
        with pytest.raises(EngineError, match=r"out\.2\.weight .* cannot be read in place"):
            engine.infer(feed | {"out.2.weight": awkward})


def test_scratch_memory_that_tensorrt_refuses_is_an_error(engine, unet, monkeypatch):
    own = Context.use_scratch
    monkeypatch.setattr(Context, "use_scratch", lambda self, at, *more: own(self, at + 256, *more))
    with pytest.raises(EngineError, match="refused the scratch memory"):
        engine.infer(Inputs.random(unet, tiny.SHAPE).feed(unet) | weights_of(unet))


def test_attention_is_right_where_fp16_scores_overflow(engine, unet):
    for name, weight in unet.named_parameters():
        if name.endswith(("attn1.to_q.weight", "attn1.to_k.weight")):
            weight *= 400
    inputs = Inputs.random(unet, tiny.SHAPE)
    expected = fp32_result(unet, inputs)
    result = engine.infer(inputs.feed(unet), weights=weights_of(unet))["latent"]
    print(
        "errors of the engine and of fp16 PyTorch",
        *(relative_error(x, expected) for x in (result, inputs.through(unet))),
    )
    assert relative_error(result, expected) < 0.2  # near ties go either way in fp16
