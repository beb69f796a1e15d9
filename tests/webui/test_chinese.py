"""The Simplified Chinese has every sentence that the page can show, and no other."""

import json
import re

import pytest

from trt_ext.engines.toolchain import REFERENCE, Toolchain
from trt_ext.engines.unlisted import Lack
from trt_ext.graph.nodes import KERNELS
from trt_ext.runtime.problems import MESSAGES
from trt_ext.swap.reasons import GTX_16_ADVICE, Why
from trt_ext.webui import languages, measure, service, settings, status, tasks
from trt_ext.webui.inputs import Rule
from trt_ext.webui.refusals import Refusal

CHINESE = json.loads(languages.CHINESE.read_bytes())
FACTS = {"System", "Bindings", "Libraries", "none", "not found", "not installed"}


def test_it_is_complete():
    scripts = "".join(file.read_text("utf-8") for file in (languages.CHINESE.parents[1] / "javascript").glob("*.js"))
    english = {
        *re.findall(r'\bt\("(.*?)"\)', scripts),
        *(each.value for each in (*Why, *Rule, *Lack)),
        *(f"Fastest {kind}" for kind in KERNELS),
        service.NOT_MENDED,
        GTX_16_ADVICE,
        *(sentence for pair in MESSAGES.values() for sentence in pair),
        *(refusal.value[1] for refusal in Refusal),
        *(text for setting in settings.SETTINGS for text in (setting.label, *setting.choices)),
        *(f"({setting.note})" for setting in settings.SETTINGS if setting.note),  # as the hosts show it
        *(service.OFF, measure.WAITING, measure.WARMING, measure.TIMING, Toolchain(REFERENCE).label),
        *(measure.BUILDING, measure.DISTURBED, status.SWITCHED_OFF, settings.SEE_TAB),
        tasks.SEE_CONSOLE,
        *FACTS,
    }
    assert set(CHINESE) == english, "Add the missing sentences to localizations/zh_CN.json, and remove unused ones."
    assert [text for text in CHINESE.values() if not re.search("[\u4e00-\u9fff]", text)] == ["TensorRT for RTX"]


def test_a_translation_keeps_the_places_of_its_values():
    for english, chinese in CHINESE.items():
        assert sorted(re.findall(r"{\w+}", chinese)) == sorted(re.findall(r"{\w+}", english))


@pytest.mark.parametrize("name", ["zh_CN", "zh-Hans (Stable)", "zh-Hans (Testing)", "chinese-all-0512", "简体中文"])
def test_it_joins_any_simplified_localisation_once(name):
    localizations = {name: ["theirs.json"]}
    for _ in range(2):  # Reload UI
        languages.add_chinese(localizations)
    assert localizations == {name: [str(languages.CHINESE), "theirs.json"]}


@pytest.mark.parametrize("name", ["zh_TW", "zh-Hant", "繁體中文", "ja_JP", "de_DE"])
def test_other_languages_are_left_alone(name):
    localizations = {name: ["theirs.json"]}
    languages.add_chinese(localizations)
    assert localizations == {name: ["theirs.json"]}
