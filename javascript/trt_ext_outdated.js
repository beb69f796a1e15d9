// The engines that an earlier release built, with the offer to rebuild or remove them all.

(() => {
    const {api, button, bytes, el, figure, isRunning, mayBuild, state, t, views} = trtExt;

    trtExt.rebuildOutdated = async engines => {
        const {left} = await api("POST", "engines/outdated/rebuild", {engines});
        if (left.length) throw new Error(left.map(({engine, reason}) => `${engine}: ${reason.split("\n").map(t).join(" ")}`).join("\n"));
    };

    async function remove() {
        if (!confirm(t("Delete all engines from an earlier release? They can be built again."))) return;
        await api("DELETE", "engines/outdated");
    }

    views.outdated = () => {
        const outdated = state.engines?.engines.filter(engine => engine.outdated) ?? [];
        if (!mayBuild() || !outdated.length) return null;
        const underWay = state.status.queue.builds.filter(isRunning).map(build => build.replaces);
        const due = outdated.filter(({id, network}) => network === "unet" && !underWay.includes(id)).map(({id}) => id);
        return [
            el("h3", {}, t("Engines from an earlier release"), ` (${outdated.length})`),
            el("p.note", {}, t("They still run, but a new engine is used before them. They are marked in the table below.")),
            outdated.some(({network}) => network !== "unet") &&
                el("p.note", {}, t("Those of a VAE, an upscaler or a ControlNet model need no rebuild, since a job prepares a new one. Delete them.")),
            el("div.row", {},
                button("outdated", "rebuild_outdated", t("Rebuild all"), () => trtExt.rebuildOutdated(due), {disabled: !due.length}),
                button("outdated", "remove_outdated", t("Delete all"), remove),
                figure(`${t("On disk")}: ${bytes(outdated.reduce((sum, engine) => sum + engine.bytes, 0))}`)),
        ];
    };
})();
