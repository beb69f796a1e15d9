"""The tab's side of moving over from NVIDIA's extension. Imports onnx."""

from __future__ import annotations

from pathlib import Path

from ..engines.cache import Entry
from ..errors import ModelError
from ..migration.leftovers import ENGINES_FOLDER, Leftovers, read_leftovers
from ..migration.offers import Offer, make_offers
from ..models.architecture import Architecture
from ..models.unet.recognise import family
from . import units
from .builds import Build, Urgency
from .catalogue import Listed
from .host import Host
from .library import Library
from .refusals import Refusal, Refused
from .schemas import MigrationInfo, OfferInfo


class Migration:
    """Shows the folders as they are now, so each request makes a new one."""

    def __init__(self, host: Host, library: Library) -> None:
        self._host, self._library = host, library
        self._found: Leftovers = read_leftovers(host.models_folder() / ENGINES_FOLDER)
        self._offers, self._unmatched = make_offers(
            self._found.engines,
            host.checkpoints(),
            self._unet_in,
            library.controller.adapter.rules.trims_after_conv,
        )

    def _unet_in(self, path: Path) -> Architecture:
        if not isinstance(design := self._library.known(Listed(path.name, path)).architecture, Architecture):
            raise ModelError(f"{path} has no UNet.")
        return design

    def info(self) -> MigrationInfo:
        offers = [
            OfferInfo(
                family=family(offer.architecture),
                ranges=units.to_ranges(offer.profile),
                checkpoints=offer.checkpoints,
                engine=entry.id if (entry := self._replacement(offer)) else None,
            )
            for offer in self._offers
        ]
        return MigrationInfo(
            folder=str(self._found.folder),
            offers=offers,
            unmatched=[engine.file for engine in self._unmatched],
            missing=self._found.missing,
            files=list(map(str, self._found.files)),
            bytes=self._found.bytes,
        )

    def build(self) -> None:
        toolchain, device = self._library.toolchain(), self._host.device_index()
        for offer in self._offers:
            if not self._replacement(offer):
                self._library.queue.add(
                    Build(offer.architecture, offer.profile, toolchain, Urgency.ASKED, None, device)
                )

    def delete(self) -> list[str]:
        replacements = [entry for offer in self._offers if (entry := self._replacement(offer))]
        if self._unmatched or len(replacements) < len(self._offers):
            raise Refused(Refusal.NOT_REPLACED)
        self._found.delete()
        return list(map(str, self._found.files))

    def _replacement(self, offer: Offer) -> Entry | None:
        return offer.met_by(self._library.entries(), self._library.toolchain(), self._library.is_intact)
