// What NVIDIA's extension left behind, and the engines of ours that replace it.

(() => {
    const {api, button, bytes, covers, el, mayBuild, state, t, table, views} = trtExt;

    function row(offer) {
        return el("tr", {},
            el("td", {}, trtExt.kind(offer)),
            el("td", {}, covers(offer.ranges)),
            el("td", {}, offer.checkpoints.join(", ")),
            el("td", {}, offer.engine ? el("code", {}, offer.engine) : el("span.note", {}, t("Not built yet"))));
    }

    function fileList(name, label, files) {
        return el("details", {id: `trt_ext_old_${name}`, hidden: !files.length},
            el("summary", {}, label, ` (${files.length})`), el("pre", {}, files.join("\n")));
    }

    async function remove() {
        if (!confirm(t("Delete the engines, converted LoRAs and ONNX exports of NVIDIA's extension? This cannot be undone."))) return;
        try {
            await api("DELETE", "migration/files");
        } finally {
            state.migration = await api("GET", "migration");
        }
    }

    views.migration = () => {
        if (!mayBuild() || !state.migration) return null;
        const {offers, unmatched, missing, files, bytes: size} = state.migration;
        const replaced = offers.every(offer => offer.engine);
        if (replaced && !files.length) return null;
        return [
            el("h3", {}, t("Move over from NVIDIA's extension")),
            el("p.note", {}, t("These engines cover the same ranges as yours, for every checkpoint and LoRA of their architecture.")),
            offers.length > 0 && table([t("Kind"), t("Covers"), t("Checkpoint"), t("Engine")], offers.map(row)),
            el("div.row", {},
                button("migration", "migrate", t("Build these engines"), () => api("POST", "migration/builds"), {disabled: replaced}),
                button("migration", "delete_old", t("Delete its files"), remove, {disabled: !files.length}),
                el("span", {id: "trt_ext_old_size"}, `${t("On disk")}: ${bytes(size)}`)),
            fileList("files", t("Its files"), files),
            fileList("missing", t("In its index, but missing"), missing),
            fileList("unmatched", t("For a model that we do not know"), unmatched),
        ];
    };
})();
