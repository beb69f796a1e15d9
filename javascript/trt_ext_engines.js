// The cache: the engines of one checkpoint, the rest, and those that cannot be read.

(() => {
    const {api, button, bytes, covers, el, figure, mayBuild, pixels, readCheckpoint, state, t, table, views} = trtExt;

    const hasPrompt = family => family !== "vae" && family !== "upscaler";
    trtExt.extent = ({family, ranges, any_size: anySize}) => {
        if (anySize) return t("Any size");
        return hasPrompt(family) ? covers(ranges) : figure(pixels(ranges));
    };

    trtExt.kind = ({family, purpose = [], baked_from: name}) => {
        const words = {
            "ControlNet model": t("ControlNet model"), "Tiling": t("Tiling"),
            "VAE decoder": t("VAE decoder"), "VAE encoder": t("VAE encoder"), "Upscaler": t("Upscaler"),
        };
        const kind = name ? `${t("Baked")}: ${name}` : hasPrompt(family) ? `${t("Shared")}: ${family}` : t("Shared");
        return [kind, ...purpose.map(use => words[use] ?? use)].join(" · ");
    };

    function speed({speeds}) {
        if (!speeds.length) return el("span.note", {}, t("Not measured yet"));
        const line = ({passed, pytorch_ms: before, engine_ms: after, ranges}) =>
            `${passed ? `${(before / after).toFixed(2)}×` : t("Failed its check")} @ ${pixels(ranges)}`;
        return el("span", {title: speeds.map(found => `${line(found)}: ${found.conditions}`).join("\n")}, line(speeds.at(-1)));
    }

    function deleteButton({id}) {
        const remove = () => confirm(t("Delete this engine? It can be built again.")) && api("DELETE", `engines/${id}`);
        return button("engines", `delete_${id}`, t("Delete"), remove);
    }

    function marks({stale, outdated, damaged}) {
        return [
            damaged && el("div.error", {}, t("Damaged")),
            stale && el("div.stale", {}, t("Stale"), ": ", stale),
            outdated && el("div.stale", {}, t("From an earlier release")),
        ];
    }

    // Without a `checkpoint`, only an outdated engine can be rebuilt: the server looks for one that it serves.
    function row(engine, checkpoint) {
        const used = new Date(engine.last_used * 1000);
        const mayRebuild = checkpoint || (engine.outdated && engine.network === "unet");
        const rebuild = () =>
            (checkpoint ? api("POST", `engines/${engine.id}/rebuild`, {checkpoint: checkpoint.id}) : trtExt.rebuildOutdated([engine.id]));
        return el("tr", {id: `trt_ext_engine_${engine.id}`},
            el("td", {}, el("code", {}, engine.id), el("div.note", {}, t(engine.runner))),
            el("td.kind", {}, trtExt.kind(engine), marks(engine)),
            el("td", {title: engine.profile}, trtExt.extent(engine)),
            el("td.figure", {}, speed(engine)),
            el("td.figure", {}, bytes(engine.bytes)),
            el("td.minor", {}, figure(used.toLocaleDateString([], {dateStyle: "short"})), " ", figure(used.toLocaleTimeString([], {timeStyle: "short"}))),
            el("td.actions", {},
                mayRebuild && button("engines", `rebuild_${engine.id}`, t("Rebuild"), rebuild),
                deleteButton(engine)));
    }

    function unreadableListing(engines) {
        const rows = engines.map(engine => el("tr", {id: `trt_ext_engine_${engine.id}`},
            el("td", {}, el("code", {}, engine.id)),
            el("td.wide", {}, t(engine.reason)),
            el("td.figure", {}, bytes(engine.bytes)),
            el("td.actions", {}, deleteButton(engine))));
        return el("details", {id: "trt_ext_unreadable", open: true},
            el("summary", {}, t("Engines that cannot be read"), ` (${engines.length})`),
            table([t("Engine"), t("Fault"), t("On disk"), ""], rows));
    }

    function listing(engines, checkpoint) {
        const headings = [t("Engine"), t("Kind"), t("Covers"), t("Speed-up"), t("On disk"), t("Last used"), ""];
        return table(headings, engines.map(engine => row(engine, checkpoint)));
    }

    views.engines = () => {
        if (!mayBuild() || !state.engines) return null;
        const {engines, unreadable, folder, bytes: used, budget_bytes: budget} = state.engines;
        const checkpoint = readCheckpoint();
        const isReading = state.status.checkpoint && (state.reading.checkpoint || !(checkpoint || state.unread.checkpoint));
        const own = engines.filter(engine => checkpoint?.engines.includes(engine.id));
        const others = engines.filter(engine => !own.includes(engine));
        const noneStale = !engines.some(engine => engine.stale);
        return [
            el("div.row", {},
                el("h3", {}, t("Engines for this checkpoint")),
                button("engines", "remove_stale", t("Remove stale engines"), () => api("DELETE", "engines/stale"), {disabled: noneStale})),
            own.length ? listing(own, checkpoint) : el("p.note", {}, isReading ? t("Reading the checkpoint") : t("There are none.")),
            el("details", {id: "trt_ext_others", hidden: !others.length || Boolean(isReading && !checkpoint)},
                el("summary", {}, t("Other engines"), ` (${others.length})`), listing(others)),
            unreadable.length > 0 && unreadableListing(unreadable),
            el("p.note", {id: "trt_ext_budget"},
                figure(`${t("On disk")}: ${bytes(used)}`), " · ",
                budget && [figure(`${t("Budget for baking (see Settings)")}: ${bytes(budget)}`), " · "], folder),
        ];
    };
})();
