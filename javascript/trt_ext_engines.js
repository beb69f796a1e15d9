// The cache: the engines of one checkpoint, and the rest.

(() => {
    const {api, button, bytes, covers, el, mayBuild, pixels, shownCheckpoint, state, t, table, views} = trtExt;

    const hasPrompt = family => family !== "vae" && family !== "upscaler";
    trtExt.extent = ({family, ranges}) => (hasPrompt(family) ? covers : pixels)(ranges);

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

    function row(engine, checkpoint) {
        const rebuild = () => api("POST", `engines/${engine.id}/rebuild`, {checkpoint: checkpoint.id});
        const remove = () => confirm(t("Delete this engine? It can be built again.")) && api("DELETE", `engines/${engine.id}`);
        return el("tr", {id: `trt_ext_engine_${engine.id}`},
            el("td", {}, el("code", {}, engine.id), el("div.note", {}, t(engine.runner))),
            el("td", {}, trtExt.kind(engine), engine.stale && el("div.stale", {}, t("Stale"), ": ", engine.stale)),
            el("td", {title: engine.profile}, trtExt.extent(engine)),
            el("td", {}, speed(engine)),
            el("td", {}, bytes(engine.bytes)),
            el("td", {}, new Date(engine.last_used * 1000).toLocaleString([], {dateStyle: "short", timeStyle: "short"})),
            el("td.actions", {},
                checkpoint && button("engines", `rebuild_${engine.id}`, t("Rebuild"), rebuild),
                button("engines", `delete_${engine.id}`, t("Delete"), remove)));
    }

    function listing(engines, checkpoint) {
        const headings = [t("Engine"), t("Kind"), t("Covers"), t("Speed-up"), t("On disk"), t("Last used"), ""];
        return table(headings, engines.map(engine => row(engine, checkpoint)));
    }

    views.engines = () => {
        if (!mayBuild() || !state.engines) return null;
        const {engines, folder, bytes: used, budget_bytes: budget} = state.engines;
        const checkpoint = state.checkpoint?.id === shownCheckpoint() ? state.checkpoint : null;
        const own = engines.filter(engine => checkpoint?.engines.includes(engine.id));
        const others = engines.filter(engine => !own.includes(engine));
        const noneStale = !engines.some(engine => engine.stale);
        return [
            el("div.row", {},
                el("h3", {}, t("Engines for this checkpoint")),
                button("engines", "remove_stale", t("Remove stale engines"), () => api("DELETE", "engines/stale"), {disabled: noneStale})),
            own.length ? listing(own, checkpoint) : el("p.note", {}, t("There are none.")),
            el("details", {id: "trt_ext_others", hidden: !others.length},
                el("summary", {}, t("Other engines"), ` (${others.length})`), listing(others)),
            el("p.note", {id: "trt_ext_budget"},
                t("Disk budget (see Settings)"), `: ${bytes(used)} / ${budget ? bytes(budget) : "∞"} · ${folder}`),
        ];
    };
})();
