// What runs the UNet, why, and what that has gained: at the top of the tab, and as a badge under each Generate button.

(() => {
    const {api, bar, button, covers, el, isRunning, message, patch, state, t, views} = trtExt;

    function summary() {
        const {status, offline} = state;
        if (offline) return {tone: "grey", label: "TensorRT?", reason: t("The WebUI does not answer. Reload the page once it runs.")};
        const reason = {
            engine: t("The latest job ran on an engine."),
            ready: t("An engine is ready. The next job uses it where it fits."),
        }[status.state] ?? t(status.reason);
        // Green is kept for a job that has run on engines. An engine that is merely ready has shown nothing yet.
        const tone = {engine: "green", ready: "blue", mixed: "amber", pytorch: "amber", unavailable: "red"}[status.state];
        const fp8 = status.fp8.used ? " FP8" : "", withoutFp8 = trtExt.withoutFp8(status.fp8.reason, status.fp8.detail);
        const share = status.share !== null && status.share < 1 ? ` ${Math.min(Math.round(100 * status.share), 99)}%` : "";
        const label = status.state === "mixed" ? `${status.runner}${fp8}${share} + PyTorch` : `${t(status.runner)}${fp8}`;
        const culprits = status.culprits.length ? `${t("On PyTorch because of:")} ${status.culprits.map(t).join(", ")}` : "";
        return {tone: ["green", "blue"].includes(tone) && withoutFp8 ? "amber" : tone ?? "grey", label, reason: culprits || reason, detail: t(status.detail), withoutFp8};
    }

    function coverButton(name) {
        const building = state.status.queue.builds.some(build => build.id === state.covering && isRunning(build));
        const cover = async() => (state.covering = (await api("POST", "builds/missed")).id);
        return button("status", name, t("Build for this job"), cover, {disabled: building});
    }

    function pill(tone, label) {
        return el("span.pill", {"data-tone": tone}, label);
    }

    function duration(seconds) {
        const sign = seconds < 0 ? "−" : "", length = Math.abs(seconds), whole = Math.round(length);
        if (whole < 60) return `${sign}${length.toFixed(1)} s`;
        const minutes = Math.floor(whole / 60);
        return sign + (minutes < 60 ? `${minutes} min ${whole % 60} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`);
    }

    // A figure that has not been measured is left out.
    function gain({speedup, saved_seconds: saved}) {
        const tile = (name, value, label) => el("div", {id: `trt_ext_${name}`}, el("strong.figure", {}, value), el("span", {}, label));
        return (speedup !== null || saved !== null) && [
            el("div.gain", {},
                speedup !== null && tile("speedup", `${speedup.toFixed(2)}×`, t("as fast as PyTorch, in the latest picture's steps")),
                saved !== null && tile("saved", duration(saved), t("saved since the WebUI started"))),
            el("p.note", {}, t("These count the UNet's steps, and only at sizes where one was timed both ways. Measure times a whole picture.")),
        ];
    }

    views.status = () => {
        const {tone, label, reason, detail, withoutFp8} = summary();
        if (state.offline) return [el("div.row", {}, pill(tone, label), el("span", {}, reason)), message(state.offline)];
        const {checkpoint, missed, queue} = state.status, building = queue.builds.find(build => build.state === "running");
        const heading = {off: t("TensorRT is off"), unavailable: t("TensorRT cannot be used")}[state.status.state];
        return [
            el("h3", {}, heading ?? t("TensorRT is on")),
            el("div.row", {}, pill(tone, label), el("strong", {}, checkpoint?.name), el("span", {}, reason)),
            el("p.note", {}, detail),
            el("p", {}, withoutFp8),
            missed && el("div.row", {}, coverButton("cover"), el("span.note", {}, covers(missed))),
            building && el("div.row", {}, el("span.note", {}, t("Building an engine")), bar(building.done)),
            gain(state.status.gain),
        ];
    };

    function openTab() {
        const tab = document.getElementById("tab_trt_ext");
        const panels = [...tab.parentElement.children].filter(child => child.matches(".tabitem"));
        tab.parentElement.querySelectorAll(":scope > .tab-nav > button")[panels.indexOf(tab)].click();
    }

    trtExt.drawBadges = () => {
        const {tone, label, reason, detail, withoutFp8} = summary();
        const live = !state.offline && state.status;
        for (const name of ["txt2img", "img2img"]) {
            const box = document.getElementById(`${name}_generate_box`);
            if (!box) continue;
            const id = `trt_ext_${name}_badge`;
            if (!document.getElementById(id)) box.after(el("div", {id, class: "trt-ext trt-ext-badge"}));
            const building = live && live.queue.builds.some(build => build.state === "running");
            const usual = {engine: withoutFp8, ready: withoutFp8 || reason}[live?.state] ?? reason;
            const note = building ? t("Building an engine") : usual;
            const properties = {type: "button", title: [reason, detail, withoutFp8].filter(Boolean).join(" "), onclick: openTab};
            document.getElementById(id).hidden = live?.state === "off";
            patch(document.getElementById(id), [
                el("button", properties, pill(tone, label), el("span.note", {}, note)),
                live?.missed && coverButton(`${name}_cover`),
            ].filter(Boolean));
        }
    };
})();
