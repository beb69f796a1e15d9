"""The routes on what release 0.1.0 stored, whole and damaged."""

import json
import shutil
import time
from pathlib import Path

import pytest
import tiny
from routes_client import Site, assert_refused
from stand_in import StandIn

from trt_ext.engines.cache import EngineCache
from trt_ext.engines.profile import Profile
from trt_ext.engines.unlisted import Lack
from trt_ext.webui.refusals import Refusal

RELEASED = Path(__file__).parents[1] / "released" / "0.1.0"
SHARED, BAKED, FOR_A_SIZE, VAE = "b98f6b50680a", "d641c0cf6739", "d01934aa53ab", "b8515ed5d8dd"


@pytest.fixture
def site(reference, tmp_path):
    """The selected checkpoint is the shared engines' one."""
    host = StandIn(tmp_path, shutil.copytree(RELEASED / "cache", tmp_path / "engines"))
    tiny.unet().save_pretrained(tmp_path / "tiny")
    host.files, host.selected = (
        {"gone": tmp_path / "gone", "tiny": tmp_path / "tiny", "unet": RELEASED / "unet"},
        "tiny",
    )
    return Site(host)


def listed(site, field):
    return {engine["id"]: engine[field] for engine in site.get("engines")["engines"]}


def rebuilt(site, **body):
    """Returns the new engines by the old ones' ids, and the reasons of those that were left."""
    answer = site.post("engines/outdated/rebuild", **body).raise_for_status().json()
    while any(build["state"] in ("queued", "running") for build in site.get("builds")["builds"]):
        time.sleep(0.05)
    entries = {entry.id: entry for entry in EngineCache(site.host.cache).entries()}
    started = [build["id"] for build in answer["builds"]]
    new = {each["replaces"]: entries[each["engine"]] for each in site.get("builds")["builds"] if each["id"] in started}
    return new, {each["engine"]: each["reason"] for each in answer["left"]}


def test_all_are_rebuilt_from_their_checkpoints_and_the_rest_are_removed(site):
    old = {entry.id: entry for entry in EngineCache(site.host.cache).entries()}
    assert listed(site, "outdated") == dict.fromkeys((SHARED, BAKED, FOR_A_SIZE, VAE), True)
    site.host.selected = "gone"
    new, left = rebuilt(site)
    assert left == {VAE: Refusal.COMES_BY_ITSELF.value[1]}
    assert {name: entry.profile for name, entry in new.items()} == {
        SHARED: old[SHARED].profile,
        BAKED: old[BAKED].profile,
        FOR_A_SIZE: Profile.default(old[FOR_A_SIZE].family),
    }
    assert all((entry.kind, entry.features) == (old[name].kind, old[name].features) for name, entry in new.items())
    current = {entry.id: False for entry in new.values()}
    assert listed(site, "outdated") == current | {VAE: True}
    assert site.client.delete("engines/outdated").json() == {"removed": [VAE]}
    assert listed(site, "outdated") == current
    assert_refused(site.post("engines/outdated/rebuild", engines=list(current)), Refusal.NO_ENGINE)


def test_one_whose_checkpoint_is_gone_or_replaced_is_kept(site):
    site.host.files["unet"] = site.host.files["tiny"]
    assert rebuilt(site, engines=[BAKED]) == ({}, {BAKED: Refusal.NO_SOURCE.value[1]})
    assert len(listed(site, "id")) == 4


def test_an_engine_that_was_cut_short_is_marked_and_not_ready_until_it_is_rebuilt(site):
    assert site.get("status")["state"] == "ready"
    path = site.host.cache / f"{SHARED}.engine"
    path.write_bytes(path.read_bytes()[:5000])
    assert [name for name, damaged in listed(site, "damaged").items() if damaged] == [SHARED]
    assert site.get("status")["state"] == "pytorch"
    site.ended(site.post(f"engines/{SHARED}/rebuild"))
    assert (any(listed(site, "damaged").values()), site.get("status")["state"]) == (False, "ready")


def test_damage_that_a_job_has_found_reaches_the_page(site):
    cache, before = site.host.extension.controller().cache, site.get("status")["revision"]
    cache.damaged.update(entry for entry in cache.entries() if entry.id == BAKED)
    assert site.get("status")["revision"] != before
    assert [name for name, damaged in listed(site, "damaged").items() if damaged] == [BAKED]


def test_engines_without_readable_metadata_are_listed_counted_and_deleted(site):
    folder, before = site.host.cache, site.get("engines")["bytes"]
    (folder / f"{SHARED}.json").unlink()
    (folder / f"{BAKED}.json").write_text("{")
    (folder / f"{VAE}.json").write_text(json.dumps({"format": 99}))
    (theirs := folder / "202401011200.engine").write_bytes(b"ftrt of another tool")
    found = site.get("engines")
    reasons = {engine["id"]: Lack(engine["reason"]) for engine in found["unreadable"]}
    assert reasons == {SHARED: Lack.NO_METADATA, BAKED: Lack.DAMAGED_METADATA, VAE: Lack.NEWER}
    assert found["bytes"] == before
    assert_refused(site.client.delete(f"engines/{theirs.stem}"), Refusal.NO_ENGINE)
    for name in reasons:
        site.client.delete(f"engines/{name}").raise_for_status()
        assert not list(folder.glob(f"{name}.*"))
    assert (site.get("engines")["unreadable"], theirs.exists()) == ([], True)
