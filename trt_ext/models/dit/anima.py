"""Anima, which is built as Cosmos is. A block has a self-attention, a cross-attention and an MLP, each modulated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..architecture import Dit
from . import rotations
from .family import Block, Family, Layout, Ops, outputs_of
from .pieces import Piece, gated_sum, head_norm, modulated_norm
from .rotations import HALVES, HEAD

if TYPE_CHECKING:
    from torch import Tensor


def pieces(design: Dit) -> dict[str, Piece]:
    """Where Neo computes in fp16, it keeps the sums in fp32."""
    width, stream = design.width, None if design.is_diffusers or design.features.bf16 else "float32"
    return {
        "modulate": modulated_norm(width, stream),
        "add": gated_sum(width, stream),
        "rotate": head_norm(width, rotations.usual(design, HALVES)),
        "norm": head_norm(width, None),
    }


class _Attention(NamedTuple):
    q: str
    k: str
    v: str
    out: str
    q_norm: str
    k_norm: str


class _Paths(NamedTuple):
    modulations: Sequence[tuple[str, str]]  # two layers each
    own: _Attention
    cross: _Attention
    mlp: tuple[str, str]


def _compute(
    ops: Ops,
    paths: _Paths,
    x: Tensor,
    prompt: Tensor,
    embedding: Tensor,
    shared: Tensor,
    tables: list[Tensor],
    mask: Tensor | None = None,
) -> Tensor:
    """`shared` is the term that all blocks add to their modulations.

    Each layer gets its input with the host's own axes. Neo rounds to fp8 only an input that has two or three.
    """
    shape, x = x.shape, x.flatten(1, -2)
    own, cross, embedding = paths.own, paths.cross, ops.silu(embedding)

    def attend_to_itself(h: Tensor) -> list[Tensor]:
        q, k, v = ops.products(h, own.q, own.k, own.v)
        q = ops.piece("rotate", q, *ops.norm(own.q_norm, HEAD), *tables)
        k = ops.piece("rotate", k, *ops.norm(own.k_norm, HEAD), *tables)
        return ops.products(ops.attend(q, k, v), own.out)

    def attend_to_the_prompt(h: Tensor) -> list[Tensor]:
        q = ops.piece("norm", *ops.products(h, cross.q), *ops.norm(cross.q_norm, HEAD))
        k = ops.piece("norm", ops.layer(cross.k, prompt).flatten(1, -2), *ops.norm(cross.k_norm, HEAD))
        return ops.products(ops.attend(q, k, ops.layer(cross.v, prompt).flatten(1, -2), mask), cross.out)

    def mlp(h: Tensor) -> list[Tensor]:
        hidden = ops.gelu(ops.products(h.view(shape), paths.mlp[0])[0], "none")
        return [ops.products(hidden, paths.mlp[1])[0].flatten(1, -2)]

    for (down, up), branch in zip(paths.modulations, (attend_to_itself, attend_to_the_prompt, mlp), strict=True):
        vectors = ops.layer(up, ops.layer(down, embedding)) + shared
        shift, scale, gate = vectors.reshape(len(vectors), -1, vectors.shape[-1]).chunk(3, dim=2)
        x = ops.piece("add", x, *branch(ops.piece("modulate", x, shift, scale)), gate)
    return x.view(shape)


def _attention(module: str, names: Sequence[str]) -> _Attention:
    return _Attention(*(f"{module}.{name}" for name in names))


_NEO_ATTENTION = ("q_proj", "k_proj", "v_proj", "output_proj", "q_norm", "k_norm")
_IN_NEO = _Paths(
    [(f"adaln_modulation_{name}.1", f"adaln_modulation_{name}.2") for name in ("self_attn", "cross_attn", "mlp")],
    _attention("self_attn", _NEO_ATTENTION),
    _attention("cross_attn", _NEO_ATTENTION),
    ("mlp.layer1", "mlp.layer2"),
)
_DIFFUSERS_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0", "norm_q", "norm_k")
_IN_DIFFUSERS = _Paths(
    [(f"norm{number}.linear_1", f"norm{number}.linear_2") for number in (1, 2, 3)],
    _attention("attn1", _DIFFUSERS_ATTENTION),
    _attention("attn2", _DIFFUSERS_ATTENTION),
    ("ff.net.0.proj", "ff.net.2"),
)


def _neo(
    ops: Ops,
    x_B_T_H_W_D: Tensor,
    emb_B_T_D: Tensor,
    crossattn_emb: Tensor,
    rope_emb_L_1_1_D: Tensor,
    adaln_lora_B_T_3D: Tensor,
) -> Tensor:
    tables = rotations.of_matrices(rope_emb_L_1_1_D)
    return _compute(ops, _IN_NEO, x_B_T_H_W_D, crossattn_emb, emb_B_T_D, adaln_lora_B_T_3D, tables)


def _diffusers(
    ops: Ops,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    embedded_timestep: Tensor,
    temb: Tensor,
    image_rotary_emb: Any,
    attention_mask: Tensor | None,
) -> Tensor:
    tables = rotations.of_cosines(image_rotary_emb)
    return _compute(
        ops, _IN_DIFFUSERS, hidden_states, encoder_hidden_states, embedded_timestep, temb, tables, attention_mask
    )


def _neo_sizes(network: Any) -> tuple[int, int, int]:
    block = network.blocks[0]
    return block.x_dim, outputs_of(block.mlp.layer1), block.self_attn.head_dim


def _diffusers_sizes(network: Any) -> tuple[int, int, int]:
    block = network.transformer_blocks[0]
    return block.attn1.inner_dim, outputs_of(block.ff.net[0].proj), block.attn1.inner_dim // block.attn1.heads


def _block(paths: _Paths, compute: Callable[..., Any], stream: str, *classes: str, processor: str = "") -> Block:
    layers = *(path for pair in paths.modulations for path in pair), *paths.own[:4], *paths.cross[:4], *paths.mlp
    norms, classes = (*paths.own[4:], *paths.cross[4:]), (*classes, "LayerNorm", "SiLU", "GELU")
    return Block("block", compute, (stream,), layers, norms, classes, {"GELU": {"approximate": "none"}}, processor)


def _tensors(blocks: str, paths: _Paths) -> tuple[str, ...]:
    layers = paths.own.out, paths.mlp[0], paths.own.k_norm, paths.modulations[2][1]
    return tuple(f"{blocks}.0.{path}.weight" for path in layers)


def _in_neo() -> Layout:
    classes = "Block", "SelfCrossAttention", "GPT2FeedForward", "Sequential", "Identity"
    block = _block(_IN_NEO, _neo, "x_B_T_H_W_D", *classes)
    return Layout(False, {"blocks": block}, _neo_sizes, _tensors("blocks", _IN_NEO))


def _in_diffusers() -> Layout:
    classes = "CosmosTransformerBlock", "CosmosAdaLayerNormZero", "Attention", "FeedForward", "ModuleList", "Dropout"
    block = _block(_IN_DIFFUSERS, _diffusers, "hidden_states", *classes, processor="CosmosAttnProcessor2_0")
    return Layout(True, {"transformer_blocks": block}, _diffusers_sizes, _tensors("transformer_blocks", _IN_DIFFUSERS))


ANIMA = Family(
    "anima",
    "Anima",
    {"Anima": _in_neo(), "CosmosTransformer3DModel": _in_diffusers()},
    pieces,
    lambda design: {design.width, design.hidden},
)
