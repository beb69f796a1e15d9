"""Folders as NVIDIA's extension leaves them."""

import json

DEFAULT = [(1, 64, 64, 77), (2, 64, 64, 77), (8, 96, 96, 154)]  # rows, latent height and width, tokens
STATIC = [(2, 8, 12, 77)] * 3


def leave(models, engines):
    """For each checkpoint, corners and prompt width: an index entry, an engine of 1,000 bytes and an export of 100."""
    folder, exports, index = models / "Unet-trt", models / "Unet-onnx", {}
    folder.mkdir(parents=True)
    exports.mkdir()
    for checkpoint, corners, width in engines:
        profile = {
            "sample": [[rows, 4, height, side] for rows, height, side, _ in corners],
            "timesteps": [[rows] for rows, *_ in corners],
            "encoder_hidden_states": [[rows, tokens, width] for rows, _, _, tokens in corners],
        }
        static = len(set(corners)) == 1
        shapes = [
            f"{name}={'+'.join('x'.join(map(str, shape)) for shape in sizes[: 1 if static else 3])}"
            for name, sizes in profile.items()
        ]
        name = f"{checkpoint}_f4744654_cc89_{'-'.join(shapes)}.trt"
        config = {"profile": profile, "static_shapes": static, "lora": False, "unet_hidden_dim": 4}
        index.setdefault(checkpoint, []).append({"filepath": name, "config": config})
        (folder / name).write_bytes(bytes(1000))
        (exports / f"{checkpoint}.onnx").write_bytes(bytes(100))
    (folder / "model.json").write_text(json.dumps({"cc89": index}, indent=4))
    return folder
