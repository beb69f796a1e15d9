"""A host's own attention runs inside CUDA graphs under either allocator, unless it would escape a capture."""

import pytest
import tiny
import torch

from trt_ext.engines import schedule, torch_kernels
from trt_ext.engines.choices import Choices
from trt_ext.engines.recordable import if_recordable
from trt_ext.engines.torch_kernels import HostAttention, by_head
from trt_ext.errors import RunError
from trt_ext.hosts.diffusers import acceleration

pytestmark = pytest.mark.gpu
RUNNER = "tensorrt"


def plain(q, k, v, heads):
    return by_head(torch.ops.aten.scaled_dot_product_attention, q, k, v, heads)


def on_the_default_stream(q, k, v, heads):
    """As Sage's kernels, it works in memory that torch has allocated for the current stream."""
    values = torch.empty_like(v)
    with torch.cuda.stream(torch.cuda.default_stream()):
        torch.mul(v, 2, out=values)
    return plain(q, k, values, heads) / 2


def waiting(q, k, v, heads):
    return plain(q, k, v, heads) if q.isfinite().all() else q


def xformers(q, k, v, heads):
    pytest.importorskip("xformers.ops")
    return torch_kernels.xformers_attention(q, k, v, heads)


def sage(q, k, v, heads):
    """Release 1 is written in Triton, which keeps to the current stream."""
    attend = pytest.importorskip("sageattention").sageattn
    return attend(*(x.unflatten(2, (heads, -1)) for x in (q, k, v)), tensor_layout="NHD").flatten(2)


def operands(length):
    """Sage 1 is right only for whole blocks of 64 keys, since it counts the padding as keys."""
    return [torch.randn(2, each, 128, dtype=torch.float16, device="cuda") for each in (length, 128, 128)]


@pytest.mark.parametrize("length", [16, 4096])
@pytest.mark.parametrize("attend", [plain, xformers, sage])
def test_one_that_keeps_to_the_stream_is_called_and_no_random_number_is_drawn(attend, length):
    qkv, seed = operands(length), torch.cuda.get_rng_state()
    torch.testing.assert_close(if_recordable(attend, *qkv, 2), plain(*qkv, 2), atol=0.05, rtol=0)
    assert torch.equal(torch.cuda.get_rng_state(), seed)


@pytest.mark.parametrize("length", [16, 4096])
@pytest.mark.parametrize("attend", [on_the_default_stream, waiting])
def test_one_that_would_escape_or_break_a_capture_is_refused(attend, length):
    qkv = operands(length)
    torch.testing.assert_close(attend(*qkv, 2), plain(*qkv, 2), atol=0.01, rtol=0)
    with pytest.raises(RunError, match="cannot be in a CUDA graph"):
        if_recordable(attend, *qkv, 2)


@pytest.mark.parametrize("is_saved", [False, True], ids=["timed now", "ranked before a restart"])
@pytest.mark.parametrize(("attend", "is_recorded"), [(plain, True), (on_the_default_stream, False), (waiting, False)])
def test_only_one_that_can_be_recorded_is_in_a_unets_graph(attend, is_recorded, is_saved, common_cache, monkeypatch):
    unet, recorded = tiny.unet(runner=RUNNER), []

    def watched(*operands):
        recorded.append(torch.cuda.is_current_stream_capturing())
        return attend(*operands)

    def compete(works, *more, own=schedule.compete, **options):
        standings = own(works, *more, **options)
        return standings._replace(ranking=sorted(standings.ranking, key="host".__ne__), was_disturbed=True)

    def get(choices, case, own=Choices.get):
        return ["host", "SDPA"] if "; host;" in case else own(choices, case)

    monkeypatch.setattr(acceleration, "_attention_backend", lambda network: HostAttention("host", watched))
    monkeypatch.setattr(*((Choices, "get", get) if is_saved else (schedule, "compete", compete)))
    tiny.engine_for(unet, common_cache, runner=RUNNER)
    with tiny.swapped(unet, common_cache, RUNNER) as swap:
        for _ in range(3):
            tiny.assert_on_engine(swap, unet, RUNNER)
    assert recorded and any(recorded) == is_recorded
