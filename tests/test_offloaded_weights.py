"""A Forge that is short of VRAM leaves some weights in RAM."""

import pytest
import torch

from trt_ext.engines import memory
from trt_ext.swap import weights
from trt_ext.swap.call import Call
from trt_ext.swap.reasons import Why

pytestmark = pytest.mark.gpu


@pytest.fixture
def call():
    sample = torch.ones(1, 4, 8, 8, device="cuda")
    return Call(sample, torch.ones(1), torch.ones(1, 77, 32), None, None)


def network(**stored):
    return weights.Network(None, stored, {}, {}, object())


def test_a_few_are_copied_for_the_pass(call):
    near, far = torch.randn(2, 128, 128, dtype=torch.half, device="cuda")
    own, host, prints = weights.HostWeights("float16", True, False), network(near=near, far=far.cpu()), set()
    for each in (network(near=near, far=far), host):
        assert own.begin(each, call) is None
        prints.add(own.fingerprint(each))
    bound = own.for_shared_engine(host, call)
    assert bound["near"] is near and torch.equal(bound["far"], far) and len(prints) == 1
    host["far"].neg_()
    own.release()
    assert torch.equal(own.for_shared_engine(host, call)["far"], -far)


def test_more_are_left_to_pytorch(call):
    host = network(far=torch.empty(257 * 2**19, dtype=torch.half))
    assert weights.HostWeights("float16", True, False).begin(host, call) == (Why.NO_GPU, "far is on cpu.")


def test_they_are_copied_only_while_there_is_room(call, monkeypatch):
    own, host = weights.HostWeights("float16", True, False), network(far=torch.zeros(16 * 2**19, dtype=torch.half))
    assert own.begin(host, call) is None
    monkeypatch.setattr(memory, "free_bytes", lambda device: 780 * 2**20)
    assert own.for_shared_engine(host, call).why is Why.NO_MEMORY
    monkeypatch.setattr(memory, "free_bytes", lambda device: 790 * 2**20)
    assert own.for_shared_engine(host, call)["far"].is_cuda
