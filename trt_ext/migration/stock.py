"""The UNets as they were released. A shared engine needs no weights, so one can be built with its checkpoint gone."""

from __future__ import annotations

from ..models.architecture import Architecture, Block, Layer

# By the width of the prompt: each level's channels and transformer depth, the middle's depth, and the width of `y`.
_LAYOUTS = {
    768: (((320, 1), (640, 1), (1280, 1), (1280, 0)), 1, 0),
    1024: (((320, 1), (640, 1), (1280, 1), (1280, 0)), 1, 0),
    2048: (((320, 0), (640, 2), (1280, 10)), 10, 2816),
}


def stock_architecture(in_channels: int, context_channels: int) -> Architecture | None:
    """Of SD 1.x, SD 2.x or SDXL, which are all that NVIDIA's extension exports."""
    if context_channels not in _LAYOUTS or in_channels < 1:
        return None
    levels, middle_depth, y_channels = _LAYOUTS[context_channels]
    is_sd1 = context_channels == 768

    def block(key: str, channels: int, depth: int) -> Block:
        transformer = Layer("transformer", f"{key}.1", channels, depth, 8 if is_sd1 else channels // 64, not is_sd1)
        return (Layer("res", f"{key}.0", channels), *([transformer] if depth else []))

    encoder: list[Block] = []
    for level in levels:
        for _ in range(2):
            encoder.append(block(f"input_blocks.{len(encoder) + 1}", *level))
        if level != levels[-1]:
            encoder.append((Layer("down", f"input_blocks.{len(encoder) + 1}.0", level[0]),))
    widest = levels[-1][0]
    middle = (*block("middle_block", widest, middle_depth), Layer("res", "middle_block.2", widest))
    decoder: list[Block] = []
    for level in reversed(levels):
        for _ in range(3):
            decoder.append(block(f"output_blocks.{len(decoder)}", *level))
        if level != levels[0]:
            decoder[-1] += (Layer("up", f"output_blocks.{len(decoder) - 1}.{len(decoder[-1])}", level[0]),)
    return Architecture(in_channels, 4, 320, 1280, context_channels, y_channels, tuple(encoder), middle, tuple(decoder))
