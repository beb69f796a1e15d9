"""The examples exit with an error where the engine disagrees with ONNX Runtime."""

import re

import pytest

from examples import digits, resnet

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


def test_digits(runner, capsys):
    digits.main()
    out = capsys.readouterr().out
    assert f"({runner})" in out
    assert float(re.search(r"([\d.]+)% of 500", out)[1]) > 90


def test_resnet(runner, capsys):
    try:
        resnet.ResNet18()
    except Exception as error:  # whichever the network, a proxy or the hub raises
        pytest.skip(f"the model cannot be downloaded ({type(error).__name__})")
    resnet.main([])
    out = capsys.readouterr().out
    assert f"({runner})" in out
    assert out.count("from ONNX Runtime") == 2
