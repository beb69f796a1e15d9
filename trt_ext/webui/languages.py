"""The hosts join localisations by file name, and Simplified Chinese goes by many names."""

from __future__ import annotations

import re
from pathlib import Path

CHINESE = Path(__file__).parents[2] / "localizations" / "zh_CN.json"
_SIMPLIFIED = re.compile(r"^(zh|cn|chs)(?![a-z])|chinese|中文|简体|汉化", re.IGNORECASE)
_TRADITIONAL = re.compile(r"(?<![a-z])(tw|hk|hant)(?![a-z])|traditional|繁", re.IGNORECASE)


def add_chinese(localizations: dict[str, list[str]]) -> None:
    """Takes the host's files by name. Ours goes first, so that the user's own words win everywhere."""
    for name, files in localizations.items():
        if _SIMPLIFIED.search(name) and not _TRADITIONAL.search(name):
            files[:] = [str(CHINESE), *(file for file in files if Path(file).resolve() != CHINESE.resolve())]
