"""Flux.1, with Kontext and Fill. Text and picture have weights of their own in a double block, and share a single's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ...errors import ModelError
from ...graph import layers as nn
from ...graph.nodes import Graph
from ..architecture import Dit
from . import rotations
from .family import Block, Family, Layout, Ops, host_function
from .pieces import HEAD, NEIGHBOURS, Operand, Piece, gated_sum, head_norm, modulated_norm

if TYPE_CHECKING:
    from torch import Tensor

_FP16_LARGEST = 65504
_SETTINGS: dict[str, dict[str, Any]] = {"GELU": {"approximate": "tanh"}, "FluxAttention": {"fused_projections": False}}


def pieces(design: Dit) -> dict[str, Piece]:
    """A WebUI's one product holds Q, K and V, and in a single block the MLP's channels after them."""
    width, hidden = design.width, design.hidden
    start = 0 if design.is_diffusers else 3 * width

    def join(g: Graph, attended: str, h: str) -> str:
        return g.op("Concat", attended, g.op("Gelu", nn.part(g, h, 1, start, hidden), approximate="tanh"), axis=1)

    made = {"modulate": modulated_norm(width), "add": gated_sum(width)}
    made["join"] = Piece(join, (Operand(width), Operand(start + hidden)), Operand(width + hidden))
    for block, source in {"double": start, "single": start and start + hidden}.items():
        made[f"{block} q"] = head_norm(width, NEIGHBOURS, source)
        made[f"{block} k"] = head_norm(width, NEIGHBOURS, source, source and width)
    return made


class _Stream(NamedTuple):
    """The paths of what a double block has for the text, or for the picture."""

    modulation: str
    qkv: tuple[str, ...]  # one product, or three
    norms: tuple[str, str]
    out: str
    mlp: tuple[str, ...] = ()

    @property
    def layers(self) -> tuple[str, ...]:
        return self.modulation, *self.qkv, self.out, *self.mlp


def _vectors(ops: Ops, path: str, embedding: Tensor, count: int) -> Sequence[Tensor]:
    return ops.layer(path, ops.silu(embedding)).reshape(len(embedding), 1, -1).chunk(count, dim=2)


def _double(
    ops: Ops, streams: Sequence[_Stream], text: Tensor, image: Tensor, embedding: Tensor, tables: list[Tensor]
) -> list[Tensor]:
    """Q, K and V are written straight into the places that they have in the joint attention."""
    (batch, length, width), inputs = text.shape, (text, image)
    spans = slice(0, length), slice(length, None)
    q, k, v = (image.new_empty(batch, length + image.shape[1], width) for _ in range(3))
    vectors = [_vectors(ops, stream.modulation, embedding, 6) for stream in streams]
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
        wide = ops.gelu(ops.products(ops.piece("modulate", x, shift, scale), stream.mlp[0])[0], "tanh")
        results.append(ops.piece("add", x, *ops.products(wide, stream.mlp[1]), mlp_gate))
    return results


def _single(ops: Ops, stream: _Stream, x: Tensor, embedding: Tensor, tables: list[Tensor]) -> Tensor:
    """`stream.qkv` includes the MLP's first layer, and `stream.out` its second."""
    shift, scale, gate = _vectors(ops, stream.modulation, embedding, 3)
    h, width = ops.products(ops.piece("modulate", x, shift, scale), *stream.qkv), x.shape[2]
    q, k, v, mlp = h if len(h) > 1 else (h[0], h[0], h[0][..., 2 * width : 3 * width], h[0])
    q = ops.piece("single q", q, *ops.norm(stream.norms[0], HEAD), *tables)
    k = ops.piece("single k", k, *ops.norm(stream.norms[1], HEAD), *tables)
    joined = ops.piece("join", ops.attend(q, k, v), mlp)
    del h, q, k, v, mlp
    return ops.piece("add", x, *ops.products(joined, stream.out), gate)


def _block(
    name: str,
    compute: Callable[..., Any],
    adds_to: tuple[str, ...],
    streams: Sequence[_Stream],
    classes: tuple[str, ...],
    processor: str = "",
) -> Block:
    layers = tuple(path for stream in streams for path in stream.layers)
    norms = tuple(path for stream in streams for path in stream.norms)
    return Block(name, compute, adds_to, layers, norms, classes, _SETTINGS, processor)


def _webui_stream(side: str) -> _Stream:
    norms = f"{side}_attn.norm.query_norm", f"{side}_attn.norm.key_norm"
    mlp = f"{side}_mlp.0", f"{side}_mlp.2"
    return _Stream(f"{side}_mod.lin", (f"{side}_attn.qkv",), norms, f"{side}_attn.proj", mlp)


_WEBUI_DOUBLE = _webui_stream("txt"), _webui_stream("img")
_WEBUI_SINGLE = _Stream("modulation.lin", ("linear1",), ("norm.query_norm", "norm.key_norm"), "linear2")


def _webui_double(ops: Ops, img: Tensor, txt: Tensor, vec: Tensor, pe: Tensor) -> tuple[Tensor, Tensor]:
    txt, img = _double(ops, _WEBUI_DOUBLE, txt, img, vec, rotations.of_matrices(pe, NEIGHBOURS))
    return img, host_function(ops.block, "fp16_fix")(txt)


def _webui_single(ops: Ops, x: Tensor, vec: Tensor, pe: Tensor) -> Tensor:
    x = _single(ops, _WEBUI_SINGLE, x, vec, rotations.of_matrices(pe, NEIGHBOURS))
    return host_function(ops.block, "fp16_fix")(x)


def _webui_sizes(network: Any) -> tuple[int, int, int]:
    """Neo builds Flux.2 from the same classes, with no modulation in its blocks."""
    block = network.single_blocks[0]
    if block.modulation is None:
        raise ModelError("It is Flux.2, not Flux.1.")
    return block.hidden_size, block.mlp_hidden_dim, block.hidden_size // block.num_heads


_ATTENTION = ("attn.to_q", "attn.to_k", "attn.to_v")
_NORMS = ("attn.norm_q", "attn.norm_k")
_DIFFUSERS_DOUBLE = (
    _Stream(
        "norm1_context.linear",
        ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
        ("attn.norm_added_q", "attn.norm_added_k"),
        "attn.to_add_out",
        ("ff_context.net.0.proj", "ff_context.net.2"),
    ),
    _Stream("norm1.linear", _ATTENTION, _NORMS, "attn.to_out.0", ("ff.net.0.proj", "ff.net.2")),
)
_DIFFUSERS_SINGLE = _Stream("norm.linear", (*_ATTENTION, "proj_mlp"), _NORMS, "proj_out")


def _diffusers_double(
    ops: Ops, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, image_rotary_emb: Any
) -> tuple[Tensor, Tensor]:
    tables = rotations.of_cosines(image_rotary_emb, NEIGHBOURS)
    text, image = _double(ops, _DIFFUSERS_DOUBLE, encoder_hidden_states, hidden_states, temb, tables)
    return _clipped(text), image


def _diffusers_single(
    ops: Ops, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, image_rotary_emb: Any
) -> tuple[Tensor, Tensor]:
    batch, length, width = encoder_hidden_states.shape
    x = hidden_states.new_empty(batch, length + hidden_states.shape[1], width)
    x[:, :length], x[:, length:] = encoder_hidden_states, hidden_states
    x = _clipped(_single(ops, _DIFFUSERS_SINGLE, x, temb, rotations.of_cosines(image_rotary_emb, NEIGHBOURS)))
    return x[:, :length], x[:, length:]


def _clipped(x: Tensor) -> Tensor:
    return x.clip(-_FP16_LARGEST, _FP16_LARGEST) if str(x.dtype) == "torch.float16" else x


def _diffusers_sizes(network: Any) -> tuple[int, int, int]:
    block = network.single_transformer_blocks[0]
    return block.attn.inner_dim, block.mlp_hidden_dim, block.attn.head_dim


def _in_webui() -> Layout:
    common = "Modulation", "SelfAttention", "QKNorm", "LayerNorm", "Sequential", "GELU"
    double = _block("double block", _webui_double, ("img", "txt"), _WEBUI_DOUBLE, ("DoubleStreamBlock", *common))
    single = _block("single block", _webui_single, ("x",), [_WEBUI_SINGLE], ("SingleStreamBlock", *common))
    sizes = "img_attn.proj.bias", "img_mlp.0.bias", "img_attn.norm.key_norm.(scale|weight)"
    tensors = tuple(f"double_blocks.0.{name}" for name in (*sizes, "img_mod.lin.bias"))
    return Layout(False, {"double_blocks": double, "single_blocks": single}, _webui_sizes, tensors)


def _in_diffusers() -> Layout:
    common, processor = ("FluxAttention", "SiLU", "LayerNorm", "GELU"), "FluxAttnProcessor"
    adds_to = "encoder_hidden_states", "hidden_states"
    classes = "FluxTransformerBlock", "AdaLayerNormZero", "FeedForward", "Dropout", "ModuleList", *common
    double = _block("double block", _diffusers_double, adds_to, _DIFFUSERS_DOUBLE, classes, processor)
    own = "FluxSingleTransformerBlock", "AdaLayerNormZeroSingle", *common
    single = _block("single block", _diffusers_single, adds_to, [_DIFFUSERS_SINGLE], own, processor)
    sizes = "proj_out.bias", "proj_mlp.bias", "attn.norm_k.weight"
    tensors = *(f"single_transformer_blocks.0.{name}" for name in sizes), "time_text_embed.text_embedder.linear_1.bias"
    return Layout(True, {"transformer_blocks": double, "single_transformer_blocks": single}, _diffusers_sizes, tensors)


FLUX = Family(
    "flux",
    "Flux.1",
    {"IntegratedFluxTransformer2DModel": _in_webui(), "FluxTransformer2DModel": _in_diffusers()},
    pieces,
    lambda design: {design.width, design.hidden, design.width + design.hidden},
)
