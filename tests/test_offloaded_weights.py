"""A Forge that is short of VRAM leaves some weights in RAM."""

from types import SimpleNamespace

import pytest
import tiny
import torch

from trt_ext.engines import memory
from trt_ext.swap.reasons import Reason, Refused, Why
from trt_ext.swap.weights import Weights

pytestmark = pytest.mark.gpu


def weights_and_call(**stored):
    call = tiny.bare_call(tiny.SHAPE, device="cuda", weights=stored)
    weights = Weights(SimpleNamespace(look=lambda: call.network), on_gpu=True)
    weights.look()
    return weights, call


def test_a_few_are_copied_and_followed():
    near, far = torch.randn(2, 128, 128, dtype=torch.half, device="cuda")
    prints = set()
    for place in ("cuda", "cpu"):
        weights, call = weights_and_call(near=near, far=far.to(place, copy=True))
        assert weights.obstacle(call) is None
        prints.add(weights.fingerprint(call))
    bound = weights.for_shared_engine(call)
    assert bound["near"] is near and torch.equal(bound["far"], far) and len(prints) == 1
    call.network["far"].data.neg_()
    weights.look()
    assert torch.equal(weights.for_shared_engine(call)["far"], -far)


def test_more_are_left_to_pytorch():
    weights, call = weights_and_call(far=torch.empty(257 * 2**19, dtype=torch.half))
    assert weights.obstacle(call) == Reason(Why.NO_GPU, "far is on cpu.")


def test_they_are_copied_only_while_there_is_room(monkeypatch):
    weights, call = weights_and_call(far=torch.zeros(16 * 2**19, dtype=torch.half))
    assert weights.obstacle(call) is None
    monkeypatch.setattr(memory, "free_bytes", lambda device: 780 * 2**20)
    with pytest.raises(Refused) as refusal:
        weights.for_shared_engine(call)
    assert refusal.value.reason.why is Why.NO_MEMORY
    monkeypatch.setattr(memory, "free_bytes", lambda device: 790 * 2**20)
    assert weights.for_shared_engine(call)["far"].is_cuda
