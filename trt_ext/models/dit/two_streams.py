"""The blocks that Flux.1 and Flux.2 share.

Text and picture have weights of their own in a double block, and share those of a single one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..architecture import Dit
from . import rotations
from .family import Block, Ops
from .pieces import Piece, gated_sum, head_norm, modulated_norm
from .rotations import HEAD

if TYPE_CHECKING:
    from torch import Tensor

_FP16_LARGEST = 65504
_SETTINGS: dict[str, dict[str, Any]] = {
    "GELU": {"approximate": "tanh"},
    "FluxAttention": {"fused_projections": False},
    "Flux2Attention": {"fused_projections": False},
}


def pieces(design: Dit, in_double: int, in_single: int) -> dict[str, Piece]:
    """All but the MLP's. The last two are the channels of a block's one product that begins with Q, K and V, or 0."""
    width, rotation = design.width, rotations.usual(design)
    made = {"modulate": modulated_norm(width), "add": gated_sum(width)}
    for block, source in {"double": in_double, "single": in_single}.items():
        made[f"{block} q"] = head_norm(width, rotation, source)
        made[f"{block} k"] = head_norm(width, rotation, source, source and width)
    return made


class Stream(NamedTuple):
    """The paths of what a block has for the text, for the picture, or for both."""

    qkv: tuple[str, ...]  # One product, or three. A single block's also hold the MLP's first layer.
    norms: tuple[str, str]
    out: str  # In a single block it also is the MLP's second layer.
    mlp: tuple[str, ...] = ()


def _in_webui(side: str) -> Stream:
    norms = f"{side}_attn.norm.query_norm", f"{side}_attn.norm.key_norm"
    return Stream((f"{side}_attn.qkv",), norms, f"{side}_attn.proj", (f"{side}_mlp.0", f"{side}_mlp.2"))


WEBUI_DOUBLE = _in_webui("txt"), _in_webui("img")
WEBUI_SINGLE = Stream(("linear1",), ("norm.query_norm", "norm.key_norm"), "linear2")
WEBUI_CLASSES = "SelfAttention", "QKNorm", "LayerNorm", "Sequential"
DIFFUSERS_QKV, DIFFUSERS_NORMS = ("attn.to_q", "attn.to_k", "attn.to_v"), ("attn.norm_q", "attn.norm_k")


def in_diffusers(*mlp: str) -> tuple[Stream, Stream]:
    """A double block's, with these layers in each feed-forward."""
    qkv, norms = ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"), ("attn.norm_added_q", "attn.norm_added_k")
    return (
        Stream(qkv, norms, "attn.to_add_out", tuple(f"ff_context.{layer}" for layer in mlp)),
        Stream(DIFFUSERS_QKV, DIFFUSERS_NORMS, "attn.to_out.0", tuple(f"ff.{layer}" for layer in mlp)),
    )


def double(
    ops: Ops,
    streams: Sequence[Stream],
    inputs: Sequence[Tensor],
    vectors: Sequence[Sequence[Tensor]],
    tables: list[Tensor],
    activate: Callable[[Tensor], Tensor],
) -> list[Tensor]:
    """Of each pair the text's comes first. Its vectors are a shift, a scale and a gate, and the same for the MLP.

    Q, K and V are written straight into the places that they have in the joint attention.
    """
    (batch, length, width), image = inputs[0].shape, inputs[1]
    spans = slice(0, length), slice(length, None)
    q, k, v = (image.new_empty(batch, length + image.shape[1], width) for _ in range(3))
    for stream, x, span, (shift, scale, *_) in zip(streams, inputs, spans, vectors, strict=True):
        h = ops.products(ops.piece("modulate", x, shift, scale), *stream.qkv)
        own = [table[:, span] for table in tables]
        ops.piece("double q", h[0], *ops.norm(stream.norms[0], HEAD), *own, out=q[:, span])
        ops.piece("double k", h[len(h) // 2], *ops.norm(stream.norms[1], HEAD), *own, out=k[:, span])
        v[:, span] = h[-1][..., -width:]
        del h
    attended, results = ops.attend(q, k, v), []
    del q, k, v
    for stream, x, span, (_, _, gate, shift, scale, mlp_gate) in zip(streams, inputs, spans, vectors, strict=True):
        x = ops.piece("add", x, *ops.products(attended[:, span].contiguous(), stream.out), gate)
        wide = activate(*ops.products(ops.piece("modulate", x, shift, scale), stream.mlp[0]))
        results.append(ops.piece("add", x, *ops.products(wide, stream.mlp[1]), mlp_gate))
    return results


def single(ops: Ops, stream: Stream, x: Tensor, vectors: Sequence[Tensor], tables: list[Tensor]) -> Tensor:
    """The family's piece "join" puts the activated MLP beside the attention's result."""
    shift, scale, gate = vectors
    h, width = ops.products(ops.piece("modulate", x, shift, scale), *stream.qkv), x.shape[2]
    q, k, v, mlp = h if len(h) > 1 else (h[0], h[0], h[0][..., 2 * width : 3 * width], h[0])
    q = ops.piece("single q", q, *ops.norm(stream.norms[0], HEAD), *tables)
    k = ops.piece("single k", k, *ops.norm(stream.norms[1], HEAD), *tables)
    joined = ops.piece("join", ops.attend(q, k, v), mlp)
    del h, q, k, v, mlp
    return ops.piece("add", x, *ops.products(joined, stream.out), gate)


def clipped(x: Tensor) -> Tensor:
    """As diffusers keeps fp16 finite."""
    return x.clip(-_FP16_LARGEST, _FP16_LARGEST) if str(x.dtype) == "torch.float16" else x


def block(
    compute: Callable[..., Any],
    adds_to: tuple[str, ...],
    streams: Sequence[Stream],
    classes: tuple[str, ...],
    modulations: Sequence[str] = (),
    processor: str = "",
) -> Block:
    layers = *modulations, *(path for each in streams for path in (*each.qkv, each.out, *each.mlp))
    norms = tuple(path for stream in streams for path in stream.norms)
    name = "double block" if len(streams) == 2 else "single block"
    return Block(name, compute, adds_to, layers, norms, classes, _SETTINGS, processor)
