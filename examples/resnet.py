"""Runs timm/resnet18.a1_in1k in fp16 with a dynamic batch: python examples/resnet.py [PICTURE ...]"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from trt_ext.utilities import Engine


class ResNet18(nn.Module):
    """What timm.create_model gives, without needing timm. It takes pixels from 0 to 1."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def conv(self, x: Tensor, conv: str, norm: str, stride: int, padding: int = 1) -> Tensor:
        x = F.conv2d(x, self.weights[f"{conv}.weight"], None, stride, padding)
        mean, var, gain, bias = (self.weights[f"{norm}.{n}"] for n in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(x, mean, var, gain, bias)

    def forward(self, x: Tensor) -> Tensor:
        x = (x - torch.tensor([[[0.485]], [[0.456]], [[0.406]]])) / torch.tensor([[[0.229]], [[0.224]], [[0.225]]])
        x = F.max_pool2d(self.conv(x, "conv1", "bn1", 2, 3).relu(), 3, 2, 1)
        for key in (f"layer{level}.{block}" for level in (1, 2, 3, 4) for block in (0, 1)):
            halves = f"{key}.downsample.0.weight" in self.weights
            h = self.conv(x, f"{key}.conv1", f"{key}.bn1", 2 if halves else 1).relu()
            skip = self.conv(x, f"{key}.downsample.0", f"{key}.downsample.1", 2, 0) if halves else x
            x = (self.conv(h, f"{key}.conv2", f"{key}.bn2", 1) + skip).relu()
        return F.linear(x.mean((2, 3)), self.weights["fc.weight"], self.weights["fc.bias"])


def main(files: list[str]) -> None:
    pictures = map(Image.open, files) if files else [Image.radial_gradient("L"), Image.linear_gradient("L")]
    pixels = np.array([ImageOps.fit(picture.convert("RGB"), (224, 224)) for picture in pictures])
    images = pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "resnet18.onnx"
        names = {"input_names": ["images"], "output_names": ["scores"], "dynamic_axes": {"images": {0: "batch"}}}
        torch.onnx.export(ResNet18(), (torch.tensor(images),), path, dynamo=False, **names)  # type: ignore[arg-type]
        engine = Engine.from_onnx(path, {"images": [(n, 3, 224, 224) for n in (1, 4, max(8, len(images)))]}, fp16=True)
        peer = onnxruntime.InferenceSession(path)
    print(engine)
    for batch in (images[:1], images):
        scores, (expected,) = engine({"images": batch})["scores"], peer.run(None, {"images": batch})
        error = np.abs(scores - expected).max() / np.abs(expected).max()
        print(f"ImageNet classes {scores.argmax(1).tolist()}, {error:.1g} from ONNX Runtime")
        if not error < 0.02:
            raise SystemExit("The engine disagrees with ONNX Runtime.")


if __name__ == "__main__":
    main(sys.argv[1:])
