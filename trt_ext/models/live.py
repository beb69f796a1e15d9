"""A network that a host has loaded as a torch module, and the settings of its layers that no weight shows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NamedTuple

from .architecture import AnyDesign

Aside = Callable[[str], object]  # tells by its name whether the host, not the graph, sees to a module or parameter
View = Callable[[Any], Any]  # gives a weight as the graph takes it, where that is in another shape than the stored one
# Switches of the hosts' blocks, with the values that the graph computes. Each counts wherever a module has it.
_SWITCHES = {
    **dict.fromkeys(("residual_connection", "is_causal", "disable_self_attn", "only_cross_attention"), False),
    **dict.fromkeys(("is_res", "interpolate", "flip_sin_to_cos"), True),
    **dict.fromkeys(("output_scale_factor", "rescale_output_factor"), 1),
    "downscale_freq_shift": 0,
}
_ACTIVATIONS = (
    *("nonlinearity", "conv_act", ".act", ".swish"),
    *("in_layers.1", "emb_layers.0", "out_layers.1", "time_embed.1", "label_emb.0.1"),
)


class Live(Generic[AnyDesign]):
    def __init__(
        self,
        architecture: AnyDesign,
        names: dict[str, str],
        blocks: Mapping[str, str] | None = None,
        view: View | None = None,
    ) -> None:
        """`names` gives the module's own name for each weight of the graph, and `blocks` for each transformer block."""
        self.architecture, self.names, self.blocks, self.view = architecture, names, blocks or {}, view

    def layer_name(self, key: str) -> str:
        """The name of the module that holds the weight `key`."""
        return self.names[key].rpartition(".")[0]


def plain_name(name: str) -> str:
    """A weight's name as it is before peft wraps its layer for a LoRA."""
    return name.replace(".base_layer.", ".")


class Expected(NamedTuple):
    """The values that the graph assumes for the attributes of one module."""

    module: str
    values: Mapping[str, Any]
    kind: str | None = None  # the name of its class, where that is the setting


def switches(modules: Mapping[str, Any]) -> Iterator[Expected]:
    """For the blocks that UNets and VAEs are made of."""
    for name, module in modules.items():
        values = {switch: _SWITCHES[switch] for switch in _SWITCHES.keys() & vars(module).keys()}
        if getattr(module, "p", 0):
            values["training"] = False  # it would drop values out
        yield Expected(name, values, "SiLU" if name.endswith(_ACTIVATIONS) else None)


def convolutions(
    live: Live[Any], shapes: Mapping[str, Any], halving: tuple[str, ...] = (), pads_halving: bool = True
) -> Iterator[Expected]:
    """A convolution whose key ends with one of `halving` has a stride of 2."""
    for key in live.names:
        if len(shape := shapes[key].shape) == 4:
            halves = key.endswith(halving)
            padding = shape[-1] // 2 if pads_halving or not halves else 0
            sizes = {"padding": padding, "dilation": 1, "stride": 1 + halves}
            yield Expected(live.layer_name(key), {name: (size, size) for name, size in sizes.items()})
