"""Flux.1, with Kontext and Fill. Each block makes its own modulation, and its MLP has a GELU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...errors import ModelError
from ...graph import layers as nn
from ...graph.nodes import Graph
from ..architecture import Dit
from . import rotations, two_streams
from .family import Family, Layout, Ops, host_function
from .pieces import Operand, Piece
from .two_streams import WEBUI_DOUBLE, WEBUI_SINGLE, Stream, block, clipped, single

if TYPE_CHECKING:
    from torch import Tensor

_WEBUI_MODULATIONS = "txt_mod.lin", "img_mod.lin"
_DIFFUSERS_MODULATIONS = "norm1_context.linear", "norm1.linear"
_DIFFUSERS_DOUBLE = two_streams.in_diffusers("net.0.proj", "net.2")
_DIFFUSERS_SINGLE = Stream((*two_streams.DIFFUSERS_QKV, "proj_mlp"), two_streams.DIFFUSERS_NORMS, "proj_out")


def pieces(design: Dit) -> dict[str, Piece]:
    """A WebUI's one product holds Q, K and V, and in a single block the MLP's channels after them."""
    width, hidden = design.width, design.hidden
    start = 0 if design.is_diffusers else 3 * width

    def join(g: Graph, attended: str, h: str) -> str:
        return g.op("Concat", attended, g.op("Gelu", nn.part(g, h, 1, start, hidden), approximate="tanh"), axis=1)

    joining = Piece(join, (Operand(width), Operand(start + hidden)), Operand(width + hidden))
    return two_streams.pieces(design, start, start and start + hidden) | {"join": joining}


def _vectors(ops: Ops, path: str, embedding: Tensor, count: int) -> Sequence[Tensor]:
    return ops.layer(path, ops.silu(embedding)).reshape(len(embedding), 1, -1).chunk(count, dim=2)


def _webui_double(ops: Ops, img: Tensor, txt: Tensor, vec: Tensor, pe: Tensor) -> tuple[Tensor, Tensor]:
    vectors, tables = (
        [_vectors(ops, path, vec, 6) for path in _WEBUI_MODULATIONS],
        rotations.of_matrices(pe),
    )
    txt, img = two_streams.double(ops, WEBUI_DOUBLE, (txt, img), vectors, tables, lambda h: ops.gelu(h, "tanh"))
    return img, host_function(ops.block, "fp16_fix")(txt)


def _webui_single(ops: Ops, x: Tensor, vec: Tensor, pe: Tensor) -> Tensor:
    x = single(ops, WEBUI_SINGLE, x, _vectors(ops, "modulation.lin", vec, 3), rotations.of_matrices(pe))
    return host_function(ops.block, "fp16_fix")(x)


def _webui_sizes(network: Any) -> tuple[int, int, int]:
    """Neo builds Flux.2 from the same classes, with no modulation in its blocks."""
    first = network.single_blocks[0]
    if first.modulation is None:
        raise ModelError("It is Flux.2, not Flux.1.")
    return first.hidden_size, first.mlp_hidden_dim, first.hidden_size // first.num_heads


def _diffusers_double(
    ops: Ops, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, image_rotary_emb: Any
) -> tuple[Tensor, Tensor]:
    inputs, tables = (encoder_hidden_states, hidden_states), rotations.of_cosines(image_rotary_emb)
    vectors = [_vectors(ops, path, temb, 6) for path in _DIFFUSERS_MODULATIONS]
    text, image = two_streams.double(ops, _DIFFUSERS_DOUBLE, inputs, vectors, tables, lambda h: ops.gelu(h, "tanh"))
    return clipped(text), image


def _diffusers_single(
    ops: Ops, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, image_rotary_emb: Any
) -> tuple[Tensor, Tensor]:
    batch, length, width = encoder_hidden_states.shape
    x = hidden_states.new_empty(batch, length + hidden_states.shape[1], width)
    x[:, :length], x[:, length:] = encoder_hidden_states, hidden_states
    tables = rotations.of_cosines(image_rotary_emb)
    x = clipped(single(ops, _DIFFUSERS_SINGLE, x, _vectors(ops, "norm.linear", temb, 3), tables))
    return x[:, :length], x[:, length:]


def _diffusers_sizes(network: Any) -> tuple[int, int, int]:
    first = network.single_transformer_blocks[0]
    return first.attn.inner_dim, first.mlp_hidden_dim, first.attn.head_dim


def _in_webui() -> Layout:
    common = *two_streams.WEBUI_CLASSES, "Modulation", "GELU"
    blocks = {
        "double_blocks": block(
            _webui_double, ("img", "txt"), WEBUI_DOUBLE, ("DoubleStreamBlock", *common), _WEBUI_MODULATIONS
        ),
        "single_blocks": block(
            _webui_single, ("x",), [WEBUI_SINGLE], ("SingleStreamBlock", *common), ["modulation.lin"]
        ),
    }
    sizes = "img_attn.proj.bias", "img_mlp.0.bias", "img_attn.norm.key_norm.(scale|weight)"
    tensors = tuple(f"double_blocks.0.{name}" for name in (*sizes, "img_mod.lin.bias"))
    return Layout(False, blocks, _webui_sizes, tensors)


def _in_diffusers() -> Layout:
    common, processor = ("FluxAttention", "SiLU", "LayerNorm", "GELU"), "FluxAttnProcessor"
    adds_to = "encoder_hidden_states", "hidden_states"
    classes = "FluxTransformerBlock", "AdaLayerNormZero", "FeedForward", "Dropout", "ModuleList", *common
    two = block(_diffusers_double, adds_to, _DIFFUSERS_DOUBLE, classes, _DIFFUSERS_MODULATIONS, processor)
    own = "FluxSingleTransformerBlock", "AdaLayerNormZeroSingle", *common
    one = block(_diffusers_single, adds_to, [_DIFFUSERS_SINGLE], own, ["norm.linear"], processor)
    sizes = "proj_out.bias", "proj_mlp.bias", "attn.norm_k.weight"
    tensors = *(f"single_transformer_blocks.0.{name}" for name in sizes), "time_text_embed.text_embedder.linear_1.bias"
    return Layout(True, {"transformer_blocks": two, "single_transformer_blocks": one}, _diffusers_sizes, tensors)


FLUX = Family(
    "flux",
    "Flux.1",
    {"IntegratedFluxTransformer2DModel": _in_webui(), "FluxTransformer2DModel": _in_diffusers()},
    pieces,
    lambda design: {design.width, design.hidden, design.width + design.hidden},
)
