"""Users' units against the UNet's."""

import pytest

from trt_ext.engines.profile import Profile, Range, Shape
from trt_ext.webui import units


@pytest.mark.parametrize("family", ["sd1", "sd2", "sdxl", "sdxl-refiner", "unet"])
def test_a_preset_comes_back_from_the_page_unchanged(family):
    presets = units.presets(family)
    assert presets[0] == Profile.default(family)
    assert [units.to_profile(units.to_ranges(profile)) for profile in presets] == presets


def test_images_become_rows_and_tokens_become_chunks():
    ranges = units.to_ranges(Profile.fixed(Shape(4, 152, 104, 77)))
    assert (ranges.width.opt, ranges.height.opt, ranges.images.opt, ranges.tokens.opt) == (832, 1216, 2, 75)
    ranges.tokens.max = 76
    profile = units.to_profile(ranges)
    assert (profile.batch, profile.tokens) == (Range(4, 4, 4), Range(77, 77, 154))
    ranges.width.max = 896
    assert units.to_profile(ranges).batch == Range(2, 4, 4)  # without guidance too


@pytest.mark.parametrize(
    "shape", [Shape(2, 64, 64, 77), Shape(2, 400, 64, 77), Shape(1, 4, 4, 77), Shape(2, 64, 64, 2310)]
)
def test_the_engine_for_a_missed_size_covers_it_and_longer_prompts(shape):
    profile = Profile.for_call("sd1", shape)
    assert not profile.misses(shape)
    assert not profile.misses(shape._replace(tokens=154))
