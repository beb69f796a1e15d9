"""Z-Image. A block has an RMS norm before and after its attention, and again around its SwiGLU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ...graph.nodes import Graph
from ..architecture import Dit
from . import rotations
from .family import Block, Family, Layout, Ops, host_function, outputs_of
from .pieces import EPSILON, Operand, Piece, head_norm, rms_norm, swiglu, vector
from .rotations import HEAD

if TYPE_CHECKING:
    from torch import Tensor

_MODULATION = "adaLN_modulation.0"
_WIDENING, _NARROWING = ("feed_forward.w1", "feed_forward.w3"), "feed_forward.w2"
_NORMS = ("attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2")
_TEXT_WORK = 0.02  # The blocks that refine the prompt see few tokens.


def pieces(design: Dit) -> dict[str, Piece]:
    """A norm's factor is its gain, times the scale or the gate of the modulation."""
    width, hidden = design.width, design.hidden
    tokens, factor, source = Operand(width), vector(width, "float32"), None if design.is_diffusers else 3 * width
    rotation = rotations.COMPLEX if design.is_diffusers else rotations.usual(design)

    def norm(g: Graph, x: str, factor: str, epsilon: str) -> str:
        return g.op("Mul", rms_norm(g, x, epsilon), factor)

    return {
        "norm": Piece(norm, (tokens, factor, EPSILON), tokens),
        "add": Piece(lambda g, x, *more: g.op("Add", x, norm(g, *more)), (tokens, tokens, factor, EPSILON), tokens),
        "swiglu": swiglu(hidden),
        "q": head_norm(width, rotation, source),
        "k": head_norm(width, rotation, source, width),
    }


class _Attention(NamedTuple):
    qkv: tuple[str, ...]  # one product, or three
    norms: tuple[str, str]
    out: str


def _compute(
    ops: Ops,
    paths: _Attention,
    x: Tensor,
    tables: list[Tensor],
    embedding: Tensor | None,
    mask: Tensor | None = None,
    finite: Callable[[Tensor], Tensor] = lambda x: x,
) -> Tensor:
    width = x.shape[2]
    norms = [(gain.float(), epsilon) for gain, epsilon in (ops.norm(path, width) for path in _NORMS)]
    if ops.block.modulation:
        assert embedding is not None
        vectors = ops.layer(_MODULATION, embedding).float()[:, None].chunk(4, dim=2)
        factors = (each.tanh() if index % 2 else each + 1 for index, each in enumerate(vectors))
        norms = [(gain * factor, epsilon) for (gain, epsilon), factor in zip(norms, factors, strict=True)]
    h = ops.products(ops.piece("norm", x, *norms[0]), *paths.qkv)
    q = ops.piece("q", h[0], *ops.norm(paths.norms[0], HEAD), *tables)
    k = ops.piece("k", h[len(h) // 2], *ops.norm(paths.norms[1], HEAD), *tables)
    attended = ops.attend(q, k, h[-1][..., -width:], mask)
    del h, q, k
    x = ops.piece("add", x, finite(*ops.products(attended, paths.out)), *norms[1])
    gated = finite(ops.piece("swiglu", *ops.products(ops.piece("norm", x, *norms[2]), *_WIDENING)))
    return ops.piece("add", x, finite(*ops.products(gated, _NARROWING)), *norms[3])


_IN_NEO = _Attention(("attention.qkv",), ("attention.q_norm", "attention.k_norm"), "attention.out")
_IN_DIFFUSERS = _Attention(
    ("attention.to_q", "attention.to_k", "attention.to_v"),
    ("attention.norm_q", "attention.norm_k"),
    "attention.to_out.0",
)


def _neo(ops: Ops, x: Tensor, freqs_cis: Tensor, adaln_input: Tensor | None) -> Tensor:
    tables = rotations.of_matrices(freqs_cis)
    return _compute(ops, _IN_NEO, x, tables, adaln_input, finite=host_function(ops.block, "clamp_fp16"))


def _diffusers(ops: Ops, x: Tensor, attn_mask: Tensor | None, freqs_cis: Tensor, adaln_input: Tensor | None) -> Tensor:
    """It masks the padding of a batch whose prompts differ in length."""
    mask = attn_mask[:, None, None] if attn_mask is not None and attn_mask.ndim == 2 else attn_mask
    return _compute(ops, _IN_DIFFUSERS, x, rotations.of_complex(freqs_cis), adaln_input, mask)


def _sizes(network: Any) -> tuple[int, int, int]:
    block = network.layers[0]
    return block.dim, outputs_of(block.feed_forward.w1), block.head_dim


def _layout(paths: _Attention, compute: Callable[..., Any], classes: tuple[str, ...], processor: str = "") -> Layout:
    layers = *paths.qkv, paths.out, *_WIDENING, _NARROWING
    classes = *classes, "FeedForward", "Sequential"
    text = Block("text block", compute, ("x",), layers, (*_NORMS, *paths.norms), classes, {}, processor, _TEXT_WORK)
    block = replace(text, name="block", layers=(*layers, _MODULATION), work=1)
    sizes = "ffn_norm1.weight", "feed_forward.w1.weight", f"{paths.norms[1]}.weight"
    tensors = *(f"noise_refiner.0.{name}" for name in sizes), "cap_embedder.1.weight"
    return Layout(bool(processor), {"context_refiner": text, "noise_refiner": block, "layers": block}, _sizes, tensors)


Z_IMAGE = Family(
    "z-image",
    "Z-Image",
    {
        "NextDiT": _layout(_IN_NEO, _neo, ("JointTransformerBlock", "JointAttention")),
        "ZImageTransformer2DModel": _layout(
            _IN_DIFFUSERS,
            _diffusers,
            ("ZImageTransformerBlock", "Attention", "ModuleList", "Dropout"),
            "ZSingleStreamAttnProcessor",
        ),
    },
    pieces,
    lambda design: {design.width, design.hidden},
)
