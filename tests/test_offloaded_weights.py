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


@pytest.mark.parametrize(("mib", "free_mib"), [(257, 8000), (16, 700)], ids=["too many", "no room"])
def test_otherwise_pytorch_runs(call, monkeypatch, mib, free_mib):
    monkeypatch.setattr(memory, "free_bytes", lambda device: free_mib * 2**20)
    host = network(far=torch.empty(mib * 2**19, dtype=torch.half))
    assert weights.HostWeights("float16", True, False).begin(host, call) == (Why.NO_GPU, "far is on cpu.")
