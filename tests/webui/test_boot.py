"""What the extension registers with a WebUI, whose modules are mocked here. `tests/real_webui` has the real ones."""

import importlib
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from stand_in import StandIn

import trt_ext.webui
from trt_ext.errors import SettingError
from trt_ext.webui import settings
from trt_ext.webui.extension import JOB_ENABLED
from trt_ext.webui.schemas import Fp8Choice, StepCachingChoice
from trt_ext.webui.service import Service


@pytest.fixture
def boot(monkeypatch):
    for name in ("modules", "gradio"):
        monkeypatch.setitem(sys.modules, name, MagicMock())
    boot = importlib.import_module("trt_ext.webui.boot")
    boot.extension = MagicMock()
    yield boot
    for name in ("boot", "tab", "modules_host"):
        del sys.modules[f"trt_ext.webui.{name}"], vars(trt_ext.webui)[name]


def test_the_settings_page_has_no_control_for_what_the_routes_change(boot, tmp_path):
    host, sections = StandIn(tmp_path, tmp_path), {}
    host.store = (stored := {}).update
    service = Service(host.extension)
    service.set_step_caching(StepCachingChoice(interval=3))
    service.set_fp8(Fp8Choice(enabled=False))

    def option_info(*_, section, infotext):
        info = SimpleNamespace(section=section, info=lambda note: info)
        return info

    boot.shared.OptionInfo = option_info
    boot.shared.opts.add_option = lambda key, info: sections.update({key: info.section[0]})
    boot._add_settings()
    assert {key for key, section in sections.items() if section is None} == set(stored)
    assert sections[settings.ENABLED] == "trt_ext"


def test_a_frozen_section_stays_frozen(boot):
    boot.shared.cmd_opts.freeze_settings_in_sections = "sd, trt_ext"
    with pytest.raises(SettingError, match="frozen"):
        boot.ModulesHost().store({settings.FP8: True})
    boot.shared.opts.save.assert_not_called()


@pytest.fixture
def axis(boot):
    def option(label, kind, apply, confirm=None, choices=None, prepare=None):
        return SimpleNamespace(label=label, apply=apply, confirm=confirm, prepare=prepare)

    grid = SimpleNamespace(axis_options=[], AxisOption=option)
    boot.scripts.scripts_data = [SimpleNamespace(path="scripts/xyz_grid.py", module=grid)]
    for _ in range(2):  # Reload UI adds it again.
        boot._add_axis()
    (axis,) = grid.axis_options
    return axis


def before_the_grid(axis, typed):
    values = axis.prepare(typed) if axis.prepare else typed.split(",")
    if axis.confirm:
        axis.confirm(None, values)
    return values


@pytest.mark.parametrize(
    "typed",
    [
        *("True,False", " on , OFF ,", "1,0", "yes no", "Enabled; Disabled", '"true", "false"', "TensorRT, PyTorch"),
        *("True\uff0cFalse", "\uff11\uff0c\uff10", "开、关", "启用\uff0c禁用"),
    ],
)
def test_the_axis_takes_what_users_type(axis, typed):
    cells = [(SimpleNamespace(), value) for value in before_the_grid(axis, typed)]
    for cell, value in cells:
        axis.apply(cell, value, [])
    assert [getattr(cell, JOB_ENABLED) for cell, _ in cells] == [True, False]


@pytest.mark.parametrize(("typed", "words"), [("False, Ture", "'Ture'. Give True or False"), (" ,", "no values")])
def test_the_axis_refuses_anything_else_before_the_grid_starts(axis, typed, words):
    with pytest.raises(SettingError, match=words):
        before_the_grid(axis, typed)
