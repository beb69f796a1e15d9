"""Turns TensorRT's errors, which are written for its developers, into what they say about the model."""

from __future__ import annotations

import re

NO_KERNEL = "there is no kernel for"
# What is known to be behind an error, by a part of its text. The first match is taken, and may quote a group.
_CAUSES = {
    r"Non-zero zero point": "only symmetric quantisation is supported",
    r"UINT8.*DLA|DLA.*UINT8": "uint8 is supported only for a model's inputs and outputs",
    r"isInFlight.*CUDA driver version is insufficient": "the size of its result can only be worked out on a GPU",
    r"OutOfMemory": "out of memory",
    r"within workspace limit": "no kernel fits within the workspace limit",
    r"Attention operation was not supported": f"{NO_KERNEL} an Attention of these types and sizes",
    r"(\S+) has no runners": rf"{NO_KERNEL} \1",
    r"find any implementation for node (?:\{ForeignNode\[)?([^\]\s]+)": rf"{NO_KERNEL} \1",
    r"[Pp]lugin.* not found|failed to load \w+ plugin|No importer registered|^false$": "not supported",
}
_NEXT_ERROR = re.compile(r"\s*(?:\[[^\]\s]*\]|\S+:)? ?Error Code \d+: ")
# These are taken out in turn: the kind of error, places in TensorRT's source, and the code of its assertions.
_INTERNALS = [
    r"^(?:[\w-]+ ){1,4}\((.*)\)$",
    r"\(See https?://.*",
    r" ?In \S+ at \S+:\d+",
    r" ?Instruction: [A-Z_]+[^.]*\.",
    r"\[\w+\.\w+:+[^\]]*\] ?",
    r"^.*(?:MyelinCheckException|CHECK\w*\().*? failed\.? ?",
    r"^Assertion (?!failed).*? failed\.? ?",
    r"^Assertion failed: .*?(?<!:): ",
    r'^.*&& "(.*)"$',
    r"^Invalid Node - .*",
    r"[^.]*\b(?:DLA|Myelin\w*)\b[^.]*\.?",
]
_UNKNOWN = "an internal error"


def plain(text: str) -> str:
    """Returns the first cause that one of TensorRT's errors states. Those after it are its consequences."""
    text = " ".join(text.split())
    for pattern, known in _CAUSES.items():
        if match := re.search(pattern, text):
            return match.expand(known)
    before, *errors = _NEXT_ERROR.split(text)
    cause = errors[0] if errors else before
    for pattern in _INTERNALS:
        cause = re.sub(pattern, lambda match: "".join(match.groups()), cause).strip()
    return cause.rstrip(".!") or _UNKNOWN
