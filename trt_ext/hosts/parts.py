"""Reads the calls of a UNet's parts. LDM, its descendants and diffusers differ only in the arguments' names."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from ..models.parts import Operands, Part
from ..swap.call import PROMPT, SAMPLE, Inputs
from ..swap.reasons import unusable
from ..swap.translator import Arguments, Forward, PartCall, PartTranslator, parameters_of
from ..swap.watch import Rules

_PROMPTS = ("context", "encoder_hidden_states")
_CONDITIONS = ("emb", "temb", *_PROMPTS)
_SIZES = ("output_shape", "output_size")

Given = dict[str, Any]  # a call's arguments, by name


class UNetParts(PartTranslator):
    def __init__(self, rules: Rules, given: Callable[[Arguments], Given]) -> None:
        """`given` names the arguments of the network's own call."""
        self.rules, self._given = rules, given

    def outline(self, arguments: Arguments) -> Inputs | None:
        given = self._given(arguments)
        sample, prompt = (_first(given, names) for names in (("x", "sample"), _PROMPTS))
        is_usual = all(isinstance(each, Tensor) and each.numel() for each in (sample, prompt))
        return {SAMPLE: sample, PROMPT: prompt} if is_usual and (sample.ndim, prompt.ndim) == (4, 3) else None

    def is_idle(self, name: str, value: Any, names: Collection[str]) -> bool:
        """Whether a part whose code may read `names` computes the same without this further argument."""
        if name == "n_times_crossframe_attn_in_self":  # SDXL's own code, which A1111 runs, always passes it.
            return isinstance(value, int) and not value
        return value is None or (isinstance(value, dict) and not value)

    def wrap(self, module: Any, given: Given) -> Callable[[Tensor], Any]:
        return lambda result: result

    def call(self, part: Part, module: Any, forward: Forward, arguments: Arguments, names: Collection[str]) -> PartCall:
        parameters = parameters_of(type(module).forward)
        given = arguments.by_name(parameters)
        if len(given) != len(arguments.args) + len(arguments.kwargs) or not parameters:
            raise unusable("further arguments")
        x = given.get(parameters[0])
        condition = _first(given, _CONDITIONS) if part.kind.is_conditioned else None
        if not isinstance(x, Tensor) or isinstance(condition, Tensor) != part.kind.is_conditioned:
            raise unusable("an operand that is not one tensor")
        # A Forge may name an attention's keys and values, which are by default its prompt, or else its input.
        usual = dict.fromkeys((*_CONDITIONS, "value"), x if condition is None else condition)
        for name, value in given.items():
            is_known = name in (parameters[0], *_SIZES) or value is usual.get(name, given)
            if not (is_known or self.is_idle(name, value, names)):
                raise unusable(name)

        def on_pytorch(operands: Operands) -> Tensor:
            others = {id(condition): operands.condition, id(x): operands.x}
            result = forward(
                *(others.get(id(value), value) for value in arguments.args),
                **{name: others.get(id(value), value) for name, value in arguments.kwargs.items()},
            )
            return result if isinstance(result, Tensor) else result[0]

        return PartCall(Operands(x, condition, _size(_first(given, _SIZES))), on_pytorch, self.wrap(module, given))


def _first(given: Given, names: Collection[str]) -> Any:
    return next((given[name] for name in names if given.get(name) is not None), None)


def _size(shape: Any) -> tuple[int, ...] | None:
    """A Forge gives the next skip's whole shape, and diffusers its last two sizes."""
    if shape is not None and not (isinstance(shape, tuple | list) and len(shape) in (2, 4)):
        raise unusable("an unusual size")
    return None if shape is None else tuple(shape[-2:])
