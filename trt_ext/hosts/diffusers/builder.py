"""Builds the engine that a pipeline's call waits for."""

from __future__ import annotations

from ...engines.cache import EngineCache, Weights
from ...engines.profile import Profile
from ...engines.progress_bar import ProgressBar
from ...errors import TrtExtError
from ...swap.call import Call
from ...swap.outcome import Need
from ...swap.reasons import Reason, Why
from ...swap.state import Options


def build_engine(cache: EngineCache, need: Need, call: Call, options: Options) -> Reason | None:
    """Builds one for every size, or bakes one for the call's, and returns why it could not, if so."""
    bake = Weights("a pipeline", list(call.network), call.network.value) if options.baked else None
    try:
        profile = _baked_profile(cache, need) if bake else need.profile
        if profile is None:
            return need.too_large
        with ProgressBar() as bar:
            cache.build(need.architecture, profile, need.toolchain, bake, bar, call.device.index or 0)
    except TrtExtError as error:
        return Reason(Why.FAILED, str(error))
    return None


def _baked_profile(cache: EngineCache, need: Need) -> Profile:
    """A baked engine for prompts of any length is slower, so it takes a second length to get one."""
    alike = (
        e.profile for e in cache.entries() if (e.architecture, e.toolchain) == (need.architecture.id, need.toolchain)
    )
    is_second = any(profile.has_one_size and profile.misses(need.shape) == ["tokens"] for profile in alike)
    return Profile.any_prompt(need.shape) if is_second else Profile.fixed(need.shape)
