"""Krea 2. Several query heads share each key head, and a sigmoid gates the attention's result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ...graph.nodes import Graph
from ..architecture import Dit
from . import rotations
from .family import Block, Family, Layout, Ops, outputs_of
from .pieces import EPSILON, Operand, Piece, gated_sum, head_norm, rms_norm, swiglu, vector
from .rotations import HEAD

if TYPE_CHECKING:
    from torch import Tensor


def pieces(design: Dit) -> dict[str, Piece]:
    """A norm's factor is its gain, times the scale of the modulation."""
    width, tokens = design.width, Operand(design.width)

    def modulate(g: Graph, x: str, factor: str, shift: str, epsilon: str) -> str:
        return g.op("Add", g.op("Mul", rms_norm(g, x, epsilon), factor), shift)

    return {
        "modulate": Piece(modulate, (tokens, vector(width, "float32"), vector(width), EPSILON), tokens),
        "rotate": head_norm(width, rotations.usual(design)),
        "gate": Piece(lambda g, x, gate: g.op("Mul", x, g.op("Sigmoid", gate)), (tokens, tokens), tokens),
        "swiglu": swiglu(design.hidden),
        "add": gated_sum(width),
    }


class _Paths(NamedTuple):
    projections: tuple[str, ...]  # Q, K, V and the gate
    out: str
    mlp: tuple[str, str, str]
    norms: tuple[str, ...]  # before the attention, before the MLP, of Q, and of K


def _compute(
    ops: Ops, paths: _Paths, x: Tensor, vectors: Sequence[Tensor], tables: list[Tensor], mask: Tensor | None
) -> Tensor:
    """The vectors are a scale, a shift and a gate, and the same for the MLP."""
    width = x.shape[2]

    def modulated(x: Tensor, path: str, scale: Tensor, shift: Tensor) -> Tensor:
        gain, epsilon = ops.norm(path, width, is_stored=False)
        return ops.piece("modulate", x, gain.float() * (scale.float() + 1), shift, epsilon)

    def for_each_query(h: Tensor) -> Tensor:
        return h.unflatten(2, (-1, 1, HEAD)).expand(-1, -1, -1, width // h.shape[2], -1).flatten(2)

    q, k, v, gate = ops.products(modulated(x, paths.norms[0], *vectors[:2]), *paths.projections)
    q = ops.piece("rotate", q, *ops.norm(paths.norms[2], HEAD, is_stored=False), *tables)
    k = ops.piece("rotate", for_each_query(k), *ops.norm(paths.norms[3], HEAD, is_stored=False), *tables)
    attended = ops.piece("gate", ops.attend(q, k, for_each_query(v), mask), gate)
    del q, k, v, gate
    x = ops.piece("add", x, *ops.products(attended, paths.out), vectors[2])
    gated = ops.piece("swiglu", *ops.products(modulated(x, paths.norms[1], *vectors[3:5]), *paths.mlp[:2]))
    return ops.piece("add", x, *ops.products(gated, paths.mlp[2]), vectors[5])


_IN_NEO = _Paths(
    ("attn.wq", "attn.wk", "attn.wv", "attn.gate"),
    "attn.wo",
    ("mlp.gate", "mlp.up", "mlp.down"),
    ("prenorm", "postnorm", "attn.qknorm.qnorm", "attn.qknorm.knorm"),
)
_IN_DIFFUSERS = _Paths(
    ("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_gate"),
    "attn.to_out.0",
    ("ff.gate", "ff.up", "ff.down"),
    ("norm1", "norm2", "attn.norm_q", "attn.norm_k"),
)


def _neo(ops: Ops, x: Tensor, vec: Tensor, freqs: Tensor) -> Tensor:
    return _compute(ops, _IN_NEO, x, ops.block.mod(vec), rotations.of_matrices(freqs), None)


def _diffusers(
    ops: Ops, hidden_states: Tensor, temb: Tensor, image_rotary_emb: Any, attention_mask: Tensor | None
) -> Tensor:
    vectors = (temb + ops.block.scale_shift_table.flatten()).chunk(6, dim=2)
    tables = rotations.of_cosines(image_rotary_emb)
    return _compute(ops, _IN_DIFFUSERS, hidden_states, vectors, tables, attention_mask)


def _neo_sizes(network: Any) -> tuple[int, int, int]:
    block = network.blocks[0]
    return block.attn.heads * block.attn.headdim, outputs_of(block.mlp.up), block.attn.headdim


def _diffusers_sizes(network: Any) -> tuple[int, int, int]:
    block = network.transformer_blocks[0]
    return block.attn.hidden_size, outputs_of(block.ff.up), block.attn.head_dim


def _block(paths: _Paths, compute: Callable[..., Any], stream: str, *classes: str) -> Block:
    return Block("block", compute, (stream,), (*paths.projections, paths.out, *paths.mlp), paths.norms, classes)


def _tensors(blocks: str, paths: _Paths) -> tuple[str, ...]:
    modules = paths.out, paths.mlp[1], paths.norms[3], paths.projections[3]
    return tuple(f"{blocks}.0.{path}.(scale|weight)" for path in modules)


def _in_neo() -> Layout:
    block = _block(_IN_NEO, _neo, "x", "SingleStreamBlock", "Attention", "QKNorm", "SwiGLU")
    block = replace(block, layers=(*block.layers, "mod"))
    return Layout(False, {"blocks": block}, _neo_sizes, _tensors("blocks", _IN_NEO))


def _in_diffusers() -> Layout:
    classes = "Krea2TransformerBlock", "Krea2Attention", "Krea2SwiGLU", "ModuleList", "Dropout"
    block = _block(_IN_DIFFUSERS, _diffusers, "hidden_states", *classes)
    block = replace(block, processor="Krea2AttnProcessor", norm_class="Krea2RMSNorm", own_weights=1)
    return Layout(True, {"transformer_blocks": block}, _diffusers_sizes, _tensors("transformer_blocks", _IN_DIFFUSERS))


KREA = Family(
    "krea2",
    "Krea 2",
    {"SingleStreamDiT": _in_neo(), "Krea2Transformer2DModel": _in_diffusers()},
    pieces,
    lambda design: {design.width, design.hidden},
)
