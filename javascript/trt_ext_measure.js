// One picture on PyTorch and on an engine, side by side.

(() => {
    const {api, bar, button, el, field, isRunning, mayBuild, state, t, task, taskProgress, views} = trtExt;
    const typed = {};

    function result({pytorch, engine, speedup, reason, detail, fp8_reason: fp8Reason, fp8_detail: fp8Detail, difference, psnr, checkpoint, request}) {
        const longest = Math.max(pytorch.seconds, engine.seconds);
        const side = run => el("figure", {},
            el("figcaption", {}, el("strong", {}, `${run.seconds.toFixed(2)} s`), " ", run.runner,
                run.cached_calls > 0 && ` · ${t("Cached calls")} ${run.cached_calls}`),
            bar(run.seconds / longest),
            el("img", {src: run.picture, alt: run.runner}));
        const fallback = engine.runner.includes("PyTorch") ? t("The second picture did not run wholly on an engine.") : "";
        const verdict = speedup ? `${t("Speed-up")}: ${speedup.toFixed(2)}×` : `${fallback} ${t(reason)} ${detail}`.trim();
        return el("div", {id: "trt_ext_measurement"},
            el("p", {}, el("strong", {}, verdict)),
            el("p", {}, trtExt.withoutFp8(fp8Reason, fp8Detail)),
            el("p.note", {}, `${checkpoint} · ${request.width} × ${request.height} · ${t("Steps")} ${request.steps} · `,
                t("Mean difference of the pixels"), `: ${difference.toFixed(2)} / 255 · PSNR ${psnr?.toFixed(1) ?? "∞"} dB`),
            el("div.pair", {}, side(pytorch), side(engine)));
    }

    views.measure = () => {
        if (!mayBuild() || !state.status.checkpoint || ["unavailable", "unsupported"].includes(state.status.state)) return null;
        const usual = (!state.chosen && state.checkpoint?.presets[0]?.width.opt) || 512;
        const request = () => ({width: usual, height: usual, steps: 20, ...typed});
        const input = (name, label, step) => field(label, el("input", {
            id: `trt_ext_measure_${name}`, type: "number", min: step, step, value: request()[name],
            oninput: event => (typed[name] = Number(event.target.value)),
        }));
        const start = () => api("POST", "tasks/measure", request());
        return [
            el("h3", {}, t("Compare with PyTorch")),
            el("p.note", {}, t("Makes the same picture both ways with the selected checkpoint, after a warm-up. The engine uses FP8 and step caching where they are on; PyTorch makes the plain picture. Other jobs wait meanwhile.")),
            el("div.row", {},
                input("width", t("Width"), 8), input("height", t("Height"), 8), input("steps", t("Steps"), 1),
                button("measure", "start_measure", t("Measure"), start, {disabled: isRunning(task("measure"))})),
            taskProgress("measure", "measure"),
            state.measurement && task("measure")?.state === "done" && result(state.measurement),
        ];
    };
})();
