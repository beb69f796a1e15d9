"""The tab's side of moving over from NVIDIA's extension. Imports onnx."""

from __future__ import annotations

from ..migration.leftovers import ENGINES_FOLDER, Leftovers, read_leftovers
from ..migration.offers import Offer, make_offers
from ..models.unet.recognise import family
from . import units
from .builds import Build, Urgency
from .catalogue import Listed
from .host import Host
from .library import Library
from .refusals import Refusal, Refused
from .schemas import MigrationInfo, OfferInfo


class Migration:
    """The folders as they are now; made anew for each request."""

    def __init__(self, host: Host, library: Library) -> None:
        self._host, self._library = host, library
        self._found: Leftovers = read_leftovers(host.models_folder() / ENGINES_FOLDER)
        self._offers, self._unmatched = make_offers(
            self._found.engines,
            host.checkpoints(),
            lambda path: library.known(Listed(path.name, path)).architecture,
            library.controller.adapter.rules.trims_after_conv,
        )

    def info(self) -> MigrationInfo:
        offers = [
            OfferInfo(
                family=family(offer.architecture),
                ranges=units.to_ranges(offer.profile),
                checkpoints=offer.checkpoints,
                engine=self._engine(offer),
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
            if not self._engine(offer):
                self._library.queue.add(
                    Build(offer.architecture, offer.profile, toolchain, Urgency.ASKED, None, device)
                )

    def delete(self) -> list[str]:
        if self._unmatched or not all(map(self._engine, self._offers)):
            raise Refused(Refusal.NOT_REPLACED)
        self._found.delete()
        return list(map(str, self._found.files))

    def _engine(self, offer: Offer) -> str | None:
        entry = offer.met_by(self._library.entries(), self._library.toolchain())
        return entry.id if entry else None
