"""Trains a digit classifier in seconds, and runs it as an engine: python examples/digits.py"""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

from trt_ext.utilities import Engine


def digits(count: int) -> tuple[Tensor, Tensor]:
    """Pillow's own digits, turned, stretched, moved and made noisy."""
    glyphs = [Image.new("L", (16, 16)) for _ in range(10)]
    for digit, glyph in enumerate(glyphs):
        ImageDraw.Draw(glyph).text((5, 2), str(digit), fill=255)
    labels = torch.randint(10, (count,))
    images = torch.tensor(np.array(glyphs))[labels, None] / 255
    warp = 0.7 * torch.eye(2, 3) + 0.08 * torch.randn(count, 2, 3)
    images = nn.functional.grid_sample(
        images, nn.functional.affine_grid(warp, [count, 1, 16, 16], False), align_corners=False
    )
    return images + 0.1 * torch.randn_like(images), labels


def train() -> nn.Module:
    stages = [nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((1, 8), (8, 16))]
    model = nn.Sequential(*stages, nn.Flatten(), nn.Linear(16 * 4 * 4, 10))
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for images, labels in zip(*(each.split(64) for each in digits(200 * 64)), strict=True):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimiser.step()
    return model.eval()


def main() -> None:
    torch.manual_seed(0)
    model, (images, labels) = train(), digits(500)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "digits.onnx"
        names = {"input_names": ["images"], "output_names": ["scores"], "dynamic_axes": {"images": {0: "batch"}}}
        torch.onnx.export(model, (images,), path, dynamo=False, **names)  # type: ignore[arg-type]
        engine = Engine.from_onnx(path, {"images": [(1, 1, 16, 16), (64, 1, 16, 16), (512, 1, 16, 16)]})
        (expected,) = onnxruntime.InferenceSession(path).run(None, {"images": images.numpy()})
    print(engine)
    scores = engine({"images": images.numpy()})["scores"]
    error = np.abs(scores - expected).max() / np.abs(expected).max()
    print(f"{np.mean(scores.argmax(1) == labels.numpy()):.1%} of 500 new digits are right")
    print(f"{error:.1g} from ONNX Runtime")
    if not error < 0.005:
        raise SystemExit("The engine disagrees with ONNX Runtime.")


if __name__ == "__main__":
    main()
