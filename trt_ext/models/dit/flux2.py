"""Flux.2, with klein. All blocks of a kind are given the same finished modulation, and their MLPs have a SwiGLU."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ...errors import ModelError
from ...graph import layers as nn
from ...graph.nodes import Graph
from ..architecture import Dit
from . import rotations, two_streams
from .family import Family, Layout, Ops, host_function
from .pieces import Operand, Piece
from .two_streams import WEBUI_DOUBLE, WEBUI_SINGLE, Stream, block, clipped, double, single

if TYPE_CHECKING:
    from torch import Tensor

_DIFFUSERS_DOUBLE = two_streams.in_diffusers("linear_in", "linear_out")
_DIFFUSERS_SINGLE = Stream(("attn.to_qkv_mlp_proj",), two_streams.DIFFUSERS_NORMS, "attn.to_out")


def pieces(design: Dit) -> dict[str, Piece]:
    """In a single block one product holds Q, K, V and both halves of the SwiGLU."""
    width, hidden = design.width, design.hidden
    fused = 3 * width + 2 * hidden

    def swiglu(g: Graph, h: str, start: int = 0) -> str:
        return g.op("Mul", nn.silu(g, nn.part(g, h, 1, start, hidden)), nn.part(g, h, 1, start + hidden, hidden))

    def join(g: Graph, attended: str, h: str) -> str:
        return g.op("Concat", attended, swiglu(g, h, 3 * width), axis=1)

    return two_streams.pieces(design, 0 if design.is_diffusers else 3 * width, fused) | {
        "swiglu": Piece(swiglu, (Operand(2 * hidden),), Operand(hidden)),
        "join": Piece(join, (Operand(width), Operand(fused)), Operand(width + hidden)),
    }


def _of_neo(*modulations: Any) -> list[Tensor]:
    return [vector for each in modulations for vector in (each.shift, each.scale, each.gate)]


def _neo_double(ops: Ops, img: Tensor, txt: Tensor, vec: Any, pe: Tensor) -> tuple[Tensor, Tensor]:
    vectors, tables = [_of_neo(*vec[1]), _of_neo(*vec[0])], rotations.of_matrices(pe)
    txt, img = double(ops, WEBUI_DOUBLE, (txt, img), vectors, tables, partial(ops.piece, "swiglu"))
    return img, host_function(ops.block, "fp16_fix")(txt)


def _neo_single(ops: Ops, x: Tensor, vec: Any, pe: Tensor) -> Tensor:
    x = single(ops, WEBUI_SINGLE, x, _of_neo(vec), rotations.of_matrices(pe))
    return host_function(ops.block, "fp16_fix")(x)


def _neo_sizes(network: Any) -> tuple[int, int, int]:
    first = network.single_blocks[0]
    if first.modulation is not None or type(first.mlp_act).__name__ != "SiLUActivation":
        raise ModelError("It is not Flux.2.")
    return first.hidden_size, first.mlp_hidden_dim, first.hidden_size // first.num_heads


def _of_diffusers(modulation: Tensor, count: int) -> Sequence[Tensor]:
    return modulation.reshape(len(modulation), -1, modulation.shape[-1]).chunk(count, dim=2)


def _diffusers_double(
    ops: Ops,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb_mod_img: Tensor,
    temb_mod_txt: Tensor,
    image_rotary_emb: Any,
) -> tuple[Tensor, Tensor]:
    inputs, tables = (encoder_hidden_states, hidden_states), rotations.of_cosines(image_rotary_emb)
    vectors = [_of_diffusers(each, 6) for each in (temb_mod_txt, temb_mod_img)]
    text, image = double(ops, _DIFFUSERS_DOUBLE, inputs, vectors, tables, partial(ops.piece, "swiglu"))
    return clipped(text), image


def _diffusers_single(ops: Ops, hidden_states: Tensor, temb_mod: Tensor, image_rotary_emb: Any) -> Tensor:
    tables = rotations.of_cosines(image_rotary_emb)
    return clipped(single(ops, _DIFFUSERS_SINGLE, hidden_states, _of_diffusers(temb_mod, 3), tables))


def _diffusers_sizes(network: Any) -> tuple[int, int, int]:
    attention = network.single_transformer_blocks[0].attn
    return attention.inner_dim, attention.mlp_hidden_dim, attention.head_dim


def _in_neo() -> Layout:
    common = *two_streams.WEBUI_CLASSES, "SiLUActivation", "SiLU"
    two = block(_neo_double, ("img", "txt"), WEBUI_DOUBLE, ("DoubleStreamBlock", *common))
    one = block(_neo_single, ("x",), [WEBUI_SINGLE], ("SingleStreamBlock", *common))
    sizes = "img_attn.proj.weight", "img_mlp.0.weight", "img_attn.norm.key_norm.(scale|weight)"
    tensors = *(f"double_blocks.0.{name}" for name in sizes), "double_stream_modulation_img.lin.weight"
    return Layout(False, {"double_blocks": two, "single_blocks": one}, _neo_sizes, tensors, mlp_halves=2)


def _in_diffusers() -> Layout:
    common, adds_to = ("LayerNorm", "Flux2SwiGLU", "SiLU"), ("encoder_hidden_states", "hidden_states")
    classes = "Flux2TransformerBlock", "Flux2Attention", "Flux2FeedForward", "Dropout", "ModuleList", *common
    two = block(_diffusers_double, adds_to, _DIFFUSERS_DOUBLE, classes, processor="Flux2AttnProcessor")
    own = "Flux2SingleTransformerBlock", "Flux2ParallelSelfAttention", *common
    one = block(_diffusers_single, adds_to[1:], [_DIFFUSERS_SINGLE], own, processor="Flux2ParallelSelfAttnProcessor")
    sizes = "ff.linear_out.weight", "ff.linear_in.weight", "attn.norm_k.weight"
    tensors = *(f"transformer_blocks.0.{name}" for name in sizes), "double_stream_modulation_img.linear.weight"
    blocks = {"transformer_blocks": two, "single_transformer_blocks": one}
    return Layout(True, blocks, _diffusers_sizes, tensors, mlp_halves=2)


FLUX2 = Family(
    "flux2",
    "Flux.2",
    {"IntegratedFluxTransformer2DModel": _in_neo(), "Flux2Transformer2DModel": _in_diffusers()},
    pieces,
    lambda design: {design.width, design.hidden, design.width + design.hidden},
)
