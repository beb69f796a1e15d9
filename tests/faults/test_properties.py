"""Seeded properties of profile selection, the cache and our parsers. A parser gives a result or our own error."""

import argparse
import json
import math
import tempfile
from contextlib import suppress
from dataclasses import asdict, astuple, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from harm import contents
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from old_extension import DEFAULT, leave
from webui.stand_in import FIRST

from trt_ext.cli import listing, options
from trt_ext.cli.onnx_file import arguments
from trt_ext.engines import cache as cache_module
from trt_ext.engines.archive import writing
from trt_ext.engines.cache import EngineCache
from trt_ext.engines.profile import LIMITS, Profile, Range, Shape, shown
from trt_ext.engines.program import Program, Step, TensorSpec
from trt_ext.engines.toolchain import Toolchain
from trt_ext.errors import CacheError, MigrationError, ModelError, ProfileError
from trt_ext.files import MALFORMED, sealed
from trt_ext.migration.leftovers import read_leftovers
from trt_ext.migration.offers import make_offers
from trt_ext.models.unet import naming
from trt_ext.models.unet.checkpoint import open_checkpoint
from trt_ext.models.unet.live import recognise_module
from trt_ext.models.unet.recognise import recognise
from trt_ext.onnx_import.ranges import check_profiles
from trt_ext.swap import router
from trt_ext.swap.check import Speed
from trt_ext.swap.reasons import Reason, Refused, Why
from trt_ext.swap.state import Options
from trt_ext.swap.verdicts import Verdict
from trt_ext.webui import units
from trt_ext.webui.library import _engine_info

seeded = settings(derandomize=True, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))

ODD = st.sampled_from([None, True, 0, -1, 1.5, 10**400, float("inf"), float("nan"), "", "x", [], {}, [[]], [1], [None]])
JSON = st.recursive(
    ODD | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)
DEEP = "[" * 100_000


def shapes(limits=LIMITS):
    return st.builds(Shape, *(st.integers(1, limit) for limit in limits))


def profiles(limits=LIMITS):
    sizes = (st.lists(st.integers(1, limit), min_size=3, max_size=3) for limit in limits)
    return st.builds(Profile, *(each.map(sorted).map(Range._make) for each in sizes))


def places(document):
    """Each container within it, with each of its keys."""
    if isinstance(document, dict | list):
        for key in document if isinstance(document, dict) else range(len(document)):
            yield document, key
            yield from places(document[key])


@st.composite
def altered(draw, document):
    """Its text, with one value replaced or removed."""
    root = [json.loads(json.dumps(document))]
    container, key = draw(st.sampled_from(list(places(root))))
    if container is not root and draw(st.integers(0, 4)) == 4:
        del container[key]
    else:
        container[key] = draw(ODD | JSON)
    return json.dumps(root[0])


def texts_like(document):
    return altered(document) | altered(document) | st.just(DEEP) | st.text(max_size=9)


@seeded
@given(st.lists(st.tuples(profiles((3, 2, 2, 2)), st.booleans(), st.integers(1, 19)), max_size=5), shapes((4, 2, 2, 2)))
def test_a_call_goes_to_the_narrowest_engine_that_covers_it_passed_and_beats_pytorch(originals, engines, shape):
    judged = {
        replace(originals[0], path=Path(str(index)), profile=profile): Verdict(not passed, ms, 10, 0.02)
        for index, (profile, passed, ms) in enumerate(engines)
    }

    def require_pass(entry, known):
        if not judged[entry].passed:
            raise Refused(Reason(Why.WRONG))
        return Speed(shape, judged[entry].engine_ms, 10)

    never = lambda entry: None  # noqa: E731
    check = SimpleNamespace(known_speed=never, require_pass=require_pass, is_precise=never, has_timed=False)
    target = router.choose(list(judged), tiny.bare_call(shape), check, False, Options()).target

    def takes(profile):
        parts = torch.ones(shape.batch).tensor_split(-(-shape.batch // profile.batch.max))
        may_split = profile.batch.min == 1 < profile.batch.max
        return (len(parts) == 1 or may_split) and not any(profile.misses(shape._replace(batch=len(p))) for p in parts)

    def sizes(entry):
        return math.prod(axis.max - axis.min + 1 for axis in astuple(entry.profile)[:3])

    covering = [entry for entry in judged if takes(entry.profile)]
    if good := [entry for entry in covering if judged[entry].passed and judged[entry].engine_ms < 10]:
        assert (target in good, sizes(target)) == (True, min(map(sizes, good)))
    else:
        causes = {Why.SLOWER if judged[entry].passed else Why.WRONG for entry in covering}
        assert target.why in (causes or {Why.NOT_COVERED if judged else Why.NO_ENGINE})


@seeded
@given(shapes(), st.sampled_from(["sd1", "sd2", "sdxl"]))
def test_the_engine_for_a_missed_size_takes_it(shape, family):
    assert Profile.for_call(family, shape).gaps(shape) == []


@seeded
@given(profiles())
def test_ranges_in_users_units_come_back_unchanged(profile):
    ranges = units.to_ranges(profile)
    again = units.to_ranges(units.to_profile(ranges))
    assert (again.width, again.height, again.tokens) == (ranges.width, ranges.height, ranges.tokens)
    assert (again.images.opt, again.images.max) == (ranges.images.opt, ranges.images.max)
    assert again.images.min <= ranges.images.min


@settings(seeded, max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(["build", "remove", ".engine", ".json"]), st.integers(4, 6)), max_size=12))
def test_the_cache_lists_what_was_built_and_builds_only_what_is_missing(small, monkeypatch, tmp_path, actions):
    def write(recipe, path, *others):  # in place of the child process
        builds.append(recipe.profile)
        with writing(path) as file:
            file.finish(Program("onnxruntime", (), (Step(file.add_piece(b"plan"), {}),)), {})

    monkeypatch.setattr(cache_module, "run_build", write)
    cache, toolchain, whole = EngineCache(tempfile.mkdtemp(dir=tmp_path)), Toolchain("onnxruntime"), {}
    for action, side in actions:
        profile, builds = Profile.fixed(tiny.SHAPE._replace(height=side)), []
        if action == "build":
            entry = cache.build(small, profile, toolchain)
            assert builds == ([] if side in whole else [profile])
            assert whole.setdefault(side, entry) == entry == cache.find(small, profile, toolchain)
        elif entry := whole.pop(side, None):
            if action == "remove":
                cache.remove(entry.id)
                assert not any(name.startswith(entry.id) for name in contents(cache.folder))
                with pytest.raises(CacheError):
                    cache.remove(entry.id)
            else:
                entry.path.with_suffix(action).unlink()
            assert cache.find(small, profile, toolchain) is None
        assert set(cache.entries()) == set(whole.values())


@pytest.fixture(scope="module")
def small():
    return recognise_module(tiny.unet()).architecture


@settings(seeded, max_examples=250)
@given(st.data())
def test_any_metadata_or_verdicts_are_shown_or_left_out(cache, entry, data):
    row = {"conditions": "card", "shape": tiny.SHAPE, **Verdict(0, 5, 10, 0.02)._asdict()}
    documents = {".json": entry.metadata(), ".verdicts": [row]}
    harmed = data.draw(st.sampled_from(list(documents)))
    for suffix, document in documents.items():
        text = data.draw(texts_like(document)) if suffix == harmed else json.dumps(document)
        with suppress(*MALFORMED, RecursionError):  # A right checksum lets the harm reach the parser.
            found = json.loads(text)
            text = json.dumps(list(map(sealed, found)) if isinstance(found, list) else sealed(found))
        entry.path.with_suffix(suffix).write_text(text, encoding="utf-8")
    listed = set(cache.entries())
    assert len(listed) in ((1, 2) if harmed == ".json" else (2,))
    for found in listed:
        assert (
            json.loads(_engine_info(found, is_damaged=False).model_dump_json())["id"]
            == listing.describe(found)["id"]
            == found.id
        )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tiny.unet().save_pretrained(folder := tmp_path_factory.mktemp("saved"))
    return folder, json.loads((folder / "config.json").read_bytes())


@seeded
@given(st.data())
def test_any_config_is_read_or_refused(saved, small, data):
    folder, config = saved
    read = {name: config[name] for name in ("attention_head_dim", "norm_num_groups", "norm_eps", "down_block_types")}
    (folder / "config.json").write_text(data.draw(texts_like(read)), encoding="utf-8")
    try:
        architecture = open_checkpoint(folder).architecture
    except ModelError as error:
        assert str(folder) in str(error)
    else:
        assert architecture.base_channels == small.base_channels
        assert 0 < architecture.epsilon < float("inf")


@seeded
@given(st.data())
def test_any_safetensors_header_is_refused_by_name(tmp_path, data):
    header = {"__metadata__": {"a": "b"}, "conv_in.weight": {"dtype": "F16", "shape": [1, 2], "data_offsets": [0, 4]}}
    text = data.draw(texts_like(header)).encode()
    (tmp_path / "m.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(4))
    with pytest.raises(ModelError, match=r"m\.safetensors"):
        open_checkpoint(tmp_path / "m.safetensors")


@seeded
@given(st.sampled_from([b"", b"PK\x03\x04", b"\x80\x02", b"\x08\0\0\0\0\0\0\0{"]), st.binary(max_size=64))
def test_any_bytes_are_refused_by_name(tmp_path, start, rest):
    (tmp_path / "m.ckpt").write_bytes(start + rest)
    with pytest.raises(ModelError, match=r"m\.ckpt"):
        open_checkpoint(tmp_path / "m.ckpt")


@pytest.fixture(scope="module")
def whole_shapes(models):
    return open_checkpoint(models / FIRST).shapes


@seeded
@given(st.data(), st.none() | st.lists(st.sampled_from([0, 1, 3, 64, 320, 2**40]), max_size=5).map(tuple))
def test_a_unet_with_one_tensor_changed_is_refused(whole_shapes, data, shape):
    key = data.draw(st.sampled_from(sorted(whole_shapes)).filter(lambda key: whole_shapes[key] != shape))
    changed = {name: value for name, value in (whole_shapes | {key: shape}).items() if value is not None}
    if key == "input_blocks.0.0.weight" and shape and shape[:1] + shape[2:] == (320, 3, 3):
        assert recognise(changed).in_channels == shape[1]  # as an inpainting model differs
    else:
        with pytest.raises(ModelError):
            recognise(changed)


@pytest.fixture(scope="module")
def diffusers_names():
    return list(tiny.unet().state_dict())


@seeded
@given(st.data(), st.sets(st.text("abdkmnp_.01", max_size=9).map("down_blocks.{}".format), max_size=3))
def test_no_name_is_lost_in_translation(diffusers_names, data, strangers):
    names = set(diffusers_names) - data.draw(st.sets(st.sampled_from(diffusers_names), max_size=20)) | strangers
    keys = naming.ldm_keys(names)
    assert (keys.keys(), len(set(keys.values()))) == (names, len(names))


@pytest.fixture(scope="module")
def left(tmp_path_factory):
    folder = leave(tmp_path_factory.mktemp("left"), [("a", DEFAULT, 768)])
    return folder, json.loads((folder / "model.json").read_bytes())


@seeded
@given(st.data())
def test_any_index_of_nvidias_is_read_or_refused(left, data):
    folder, index = left
    (folder / "model.json").write_text(data.draw(texts_like(index)), encoding="utf-8")
    try:
        found = read_leftovers(folder)
    except MigrationError as error:
        assert "Mend it, or rename it" in str(error)
    else:
        offers, unmatched = make_offers(found.engines, {}, None, False)
        assert sum(len(offer.replaces) for offer in offers) + len(unmatched) == len(found.engines)
        assert all(file.parent.parent == folder.parent for file in found.files)


@seeded
@given(st.integers(0, 120), st.text("0123456789x+-=_.", max_size=3))
def test_any_name_of_nvidias_is_an_engine_or_is_left_alone(left, tmp_path, position, text):
    (name,) = (file.name for file in left[0].glob("*.trt"))
    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    (file := folder / f"{name[:position]}{text}{name[position + 1 :]}").touch()
    found = read_leftovers(folder)
    assert (list(found.files), list(found.unknown)) == (([file], []) if found.engines else ([], [file]))


def parse(add, *words):
    parser = argparse.ArgumentParser(exit_on_error=False)
    add(parser)
    return parser.parse_args(words)


@seeded
@given(profiles(), st.sampled_from([":", "\uff1a", " : "]))
def test_ranges_as_typed_give_their_profile(profile, colon):
    typed = {axis: colon.join(str(shown(axis, size)) for size in sizes) for axis, sizes in asdict(profile).items()}
    words = (f"--{axis}={text}" for axis, text in typed.items())
    assert options.profile(parse(options.add_profile, *words), "sd1") == profile


@seeded
@given(st.sampled_from(Shape._fields), st.text("0189: -.e_\uff1a\uff18\u00b2\u0668", max_size=9))
@example("width", "9" * 400)
@example("width", "9" * 5000)
def test_any_range_as_typed_is_within_the_limits_or_refused(axis, text):
    with suppress(argparse.ArgumentError, ProfileError):
        low, best, high = getattr(options.profile(parse(options.add_profile, f"--{axis}={text}"), "sd1"), axis)
        assert 1 <= low <= best <= high <= getattr(LIMITS, axis)


@seeded
@given(
    st.sampled_from(["x", "input:0", "a/b.c", "输入"]),
    st.lists(st.lists(st.integers(0, 2**32), min_size=2, max_size=2).map(tuple), min_size=3, max_size=3).map(tuple),
    st.sampled_from(["x", "X", " \u00d7 "]),
)
def test_an_onnx_shape_as_typed_is_taken_exactly_if_it_rises(name, corners, times):
    text = ":".join([name, *(times.join(map(str, shape)) for shape in corners)])
    ranges = arguments.ranges(parse(arguments.add_model, "m.onnx", f"--shape={text}"))
    assert ranges == [{name: corners}]
    inputs = {name: TensorSpec(name, "input", "float32", *[(-1, -1)] * 3)}
    if all(low <= best <= high < 2**31 for low, best, high in zip(*corners, strict=True)):
        assert check_profiles(ranges, inputs)[0].shapes == {name: corners}
    else:
        with pytest.raises(ProfileError, match="must rise"):
            check_profiles(ranges, inputs)
