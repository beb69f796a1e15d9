"""Our own CUDA kernels, against torch in fp64."""

import ctypes
import random
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from trt_ext.engines import torch_kernels
from trt_ext.engines.choices import size_class
from trt_ext.engines.cuda import head_norm, nvrtc, rounding, windows
from trt_ext.engines.cuda.group_norm import GroupNorm
from trt_ext.errors import RunError
from trt_ext.models.architecture import Dit
from trt_ext.models.dit import rotations
from trt_ext.models.dit.pieces import HeadNorm
from trt_ext.swap.call import relative_error

ROUNDING = 5e-4  # of a result to fp16
# A1111's torch has the first. Each is tried on the oldest and the newest card that it knows.
RELEASES = [("nvidia-cuda-nvrtc-cu12==12.1.105", (9, 0)), ("nvidia-cuda-nvrtc==13.0.88", (12, 0))]
RELEASES += [("nvidia-cuda-nvrtc-cu11==11.8.89", (8, 9))]  # It knows that card, but not its FP8.


def kernels(name):
    return torch_kernels.candidates(name, torch_kernels.KernelOptions(), torch.device("cuda", 0), (1, 8, 8, 8))


def noise(*shape):
    return torch.randn(shape, device="cuda").half()


def run(kernel, shape, *operands):
    """The result lies between guards, which a write past its ends would change."""
    block = noise(torch.Size(shape).numel() + 512).fill_(torch.nan)
    result = block[256:-256].view(shape)
    assert kernel(result, *operands) is result
    assert block[:256].isnan().all() and block[-256:].isnan().all()
    return result


@pytest.mark.skipif(sys.platform != "linux", reason="names the files of Linux")
@pytest.mark.parametrize(("wheel", "newest"), RELEASES, ids=["12.1", "13.0", "11.8"])
def test_the_sources_compile(wheel, newest, tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path, wheel], check=True)
    libraries = [ctypes.CDLL(min(tmp_path.rglob(f"{name}.so.*"))) for name in ("libnvrtc-builtins", "libnvrtc")]
    for capability in ((7, 5), newest):
        assert b"normalise_strips" in nvrtc.compiled(libraries[-1], capability)
    with pytest.raises(RunError, match="cannot compile"):
        nvrtc.compiled(libraries[-1], (99, 9))


def test_a_class_of_sizes_is_unfolded_or_not_as_a_whole():
    answers = {(size_class(rows), windows.can_unfold((1, rows, 1, 1280))) for rows in range(1, 12000)}
    assert sorted(answers) == [(each, each <= 4) for each in range(8)]
    assert not windows.can_unfold((1, 2, 2, 4))


def test_a_group_norms_argument_has_the_fields_of_the_source_in_their_order():
    launches, (x, out), row = [], torch.zeros(2, 3, 5, 7, 64).half(), torch.zeros(3, 64).half()
    module = SimpleNamespace(processors=3, launch=lambda *given: launches.append(given))
    first, gain, bias = torch.zeros(3, 64).half()
    GroupNorm(module, 8, 0.25, True, 0.5).by_strips(out, x, row, first, gain, bias)
    assert [launch[:3] for launch in launches] == [(name, (1, 3), 512) for name in ("sum_strips", "normalise_strips")]
    source = Path(nvrtc.__file__).with_name("group_norm.cu").read_text().partition("struct Norm {")[2]
    fields = re.findall(r"(\w+)[,;]", re.sub("//.*", "", source.partition("};")[0]))
    argument = launches[0][3]
    assert fields == [name for name, _ in argument._fields_]
    addresses = [each if each is None else each.data_ptr() for each in (x, out, row, first, None, gain, bias)]
    assert [getattr(argument, name) for name in fields if name != "partial"] == [*addresses, 35, 64, 8, 1, 0.25, 0.5]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ours, by strips", "ours, by groups"])
def test_group_norms(name):
    chance, _ = random.Random(0), torch.manual_seed(0)
    widths = [(32, 128), (32, 320), (32, 960), (32, 1920), (32, 2560), (32, 3072), (8, 32), (2, 8), (4, 24)]
    for groups, channels in widths * 6:
        x = 2 + noise(chance.randint(1, 9), chance.randint(1, 50), chance.randint(1, 50), channels)
        rows, biases = (
            [noise(len(x), channels)][: chance.randint(0, 1)],
            list(noise(2, channels))[chance.randint(0, 2) :],
        )
        silu, scale, epsilon = chance.randint(0, 1), chance.choice([1, 1 / 8]), chance.choice([1e-6, 0.5])
        kernel, (gain, bias) = kernels(f"group-norm {groups} {epsilon} {silu} {scale}")[name], noise(2, channels)
        result, again = (run(kernel, x.shape, x, *rows, *biases, gain, bias) for _ in range(2))
        h = (
            x.double()
            + sum(row[:, None, None].double() for row in rows)
            + scale * sum(map(torch.Tensor.double, biases))
        )
        h = F.group_norm(h.permute(0, 3, 1, 2), groups, gain.double(), bias.double(), epsilon).permute(0, 2, 3, 1)
        assert relative_error(result, scale * (F.silu(h) if silu else h)) < ROUNDING
        assert torch.equal(result, again)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ours, by strips", "ours, by groups"])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_group_norm_does_not_hide_an_overflow(name, value):
    x = noise(2, 9, 9, 64)
    x[1, 8, 8, 63] = value
    result = run(kernels("group-norm 32 1e-05 1 1")[name], x.shape, x, *noise(2, 64))
    assert result[1, :, :, 62:].isnan().all() and result[0].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuDNN", "cuBLAS"])
def test_convolutions(name):
    chance, _ = random.Random(0), torch.manual_seed(0)
    for _ in range(24):
        stride, padding, inputs, outputs = map(chance.choice, ([1, 2], [0, 1], [8, 40, 320], [3, 8, 328]))
        x = noise(chance.randint(1, 3), chance.randint(3, 20), chance.randint(3, 20), inputs)
        weight, step = noise(outputs, inputs, 3, 3), f"convolution {stride} {padding}"
        shape, _ = torch_kernels.result_of(step, tuple(x.shape), "float16", tuple(weight.shape))
        result = run(kernels(step)[name], shape, x, weight)
        expected = F.conv2d(x.double().permute(0, 3, 1, 2), weight.double(), None, stride, padding)
        assert relative_error(result, expected.permute(0, 2, 3, 1)) < 2 * ROUNDING  # Partial sums may be rounded too.
        reordered = windows.channels_last(nvrtc.module(x.device), weight)
        assert torch.equal(reordered, weight) and reordered.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("step", "name", "shapes"),
    [
        ("group-norm 8 1e-05 1 1", "ours, by groups", [(1, 2, 2, 24)] * 2 + [(24,)] * 2),
        ("group-norm 64 1e-05 1 1", "ours, by strips", [(1, 2, 2, 128)] * 2 + [(128,)] * 2),
    ],
)
def test_what_a_kernel_does_not_take_is_refused(step, name, shapes):
    with pytest.raises(RunError):
        kernels(step)[name](*(noise(*shape) for shape in shapes))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 8), (2, 7, 136), (9001, 3072)])
def test_rounding_to_fp8_gives_torchs_bytes(shape, dtype):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no FP8")
    module, x = nvrtc.module(torch.device("cuda", 0)), noise(*shape).to(dtype)
    rows, scale = x.view(-1, shape[-1]), torch.full((), 1e-15, device="cuda")
    rows[-1, -1] = -40
    if len(rows) > 1:
        rows[0, :2], rows[1, :2] = torch.tensor([torch.inf, 900]), torch.tensor([900, torch.nan])
    rounding.raise_scale(module, x, scale, 1 / 256)
    assert scale == 40 / 256
    expected = (rows.float() * (1 / scale)).clamp(-448, 448).to(torch.float8_e4m3fn)
    result = rounding.rounded(module, x, scale)
    torch.testing.assert_close(result.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


def test_the_rounding_kernels_get_only_what_they_can_read():
    x = torch.zeros(4, 32).bfloat16()
    assert rounding.can_read(x) and rounding.can_read(x[1:].half())
    others = x.float(), x[:, :16], x.view(-1)[4:68], x.view(-1, 4), x[:0]
    assert not any(map(rounding.can_read, others))


def rotation_by(angles, form, partner):
    """The form of the tables, and those tables, as each host makes them of [batch, tokens, 64] angles."""
    cos, sin = angles.cos(), angles.sin()
    if form == "complex":
        return rotations.COMPLEX, [torch.stack([cos, sin], -1).flatten(2)]
    rotation = rotations.usual(Dit("flux", 128, 128, is_diffusers=form == "cosines"), partner)
    if form == "matrices":
        return rotation, [torch.stack([cos, -sin, sin, cos], -1).flatten(2)]
    return rotation, [torch.stack([each, each], -1 if partner == 1 else -2).flatten(2) for each in (cos, sin)]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("heads", "table_rows"), [(1, 1), (11, 2), (24, 1)])
@pytest.mark.parametrize(
    ("form", "partner"), [(None, 1), ("complex", 1), ("cosines", 1), ("cosines", 64), ("matrices", 1), ("matrices", 64)]
)
def test_a_head_norm_rotates_slices_of_wider_and_longer_tensors(form, partner, heads, table_rows, dtype):
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no bf16")
    width, angles = 128 * heads, 3 * noise(table_rows, 7, 64).float()
    x, gain = (300 * noise(2, 5, 3 * width)).to(dtype), noise(1, 1, 128).to(dtype)
    expected = F.rms_norm(x[..., width : 2 * width].double().view(2, 5, heads, 128), [128], gain[0, 0].double(), 1e4)
    rotation, tables = rotation_by(angles, form, partner) if form else (None, [])
    if form:
        axis, turns = (-1 if partner == 1 else -2), torch.exp(1j * angles[:, 2:, None].double())
        turned = torch.complex(*expected.unflatten(3, (64, 2) if partner == 1 else (2, 64)).unbind(axis)) * turns
        expected = torch.stack([turned.real, turned.imag], axis)
    out, module = x.new_full((2, 8, width), torch.nan), nvrtc.module(x.device)
    operands = x, gain, angles.new_full((1, 1, 1), 1e4), *(table[:, 2:] for table in tables)
    assert head_norm.run(module, HeadNorm(width, rotation), out[:, 2:7], *operands)
    assert relative_error(out[:, 2:7], expected.flatten(2)) < torch.finfo(dtype).eps / 2
    assert out[:, :2].isnan().all() and out[:, 7].isnan().all()


def test_a_head_norm_leaves_what_it_cannot_read_to_the_piece():
    x, gain, epsilon = torch.zeros(2, 3, 128).half(), torch.zeros(1, 1, 128).half(), torch.zeros(1, 1, 1)
    rotation, (cos, sin) = rotation_by(torch.zeros(2, 3, 64), "cosines", 1)
    shifted, spread = torch.zeros(2, 3, 136).half()[..., 4:132], torch.zeros(2, 3, 256)[..., ::2]
    for operands in (
        (x, shifted, gain, epsilon, cos, sin),
        (x, x[:1], gain, epsilon, cos[:1], sin[:1]),
        (shifted, x, gain, epsilon, cos, sin),
        (x.float(), x.float(), gain.float(), epsilon, cos, sin),
        (x, x, gain.expand(2, 1, 128), epsilon, cos, sin),
        (x, x, gain, epsilon, cos, sin[:1]),
        (x, x, gain, epsilon, spread, spread),
    ):
        assert not head_norm.run(None, HeadNorm(0, rotation), *operands)
