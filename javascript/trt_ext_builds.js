// Asking for a build, and the queue.

(() => {
    const {api, bar, button, bytes, covers, draw, el, field, isRunning, mayBuild, message, pixels, refresh} = trtExt;
    const {readCheckpoint, state, t, table, task, taskProgress, views} = trtExt;
    const SHOWN_ENDED = 3;
    const form = {family: null, preset: "0", ranges: null};

    function choose(preset) {
        form.preset = preset;
        if (preset !== "custom") form.ranges = structuredClone(state.checkpoint.presets[preset] ?? null);
    }

    function checkpointField() {
        const onchange = event => {
            state.chosen = event.target.value || null;
            state.errors = {};
            state.unread.checkpoint = "";
            draw();
            refresh();
        };
        const options = (state.checkpoints ?? []).map(({id, name}) => el("option", {value: id}, name));
        const selected = el("option", {value: ""}, `${t("Selected checkpoint")}: ${state.status.checkpoint.name}`);
        return field(t("Checkpoint"), el("select", {id: "trt_ext_checkpoint", value: state.chosen ?? "", onchange}, selected, options));
    }

    function presetField() {
        const options = state.checkpoint.presets.map((ranges, index) =>
            el("option", {value: index}, index ? `${pixels(ranges)} (${t("this size only")})` : t("Any usual size")));
        const onchange = event => {
            choose(event.target.value);
            draw();
        };
        const custom = el("option", {value: "custom"}, t("Custom ranges"));
        return field(t("Preset"), el("select", {id: "trt_ext_preset", value: form.preset, onchange}, options, custom));
    }

    function rangeControls() {
        const axes = [["width", t("Width"), 8], ["height", t("Height"), 8], ["images", t("Images"), 1], ["tokens", t("Prompt tokens"), 75]];
        const ends = {min: t("Minimum"), opt: t("Optimum"), max: t("Maximum")};
        const rows = axes.map(([axis, label, step]) => el("tr", {}, el("td", {}, label), Object.keys(ends).map(end => {
            const oninput = event => {
                form.ranges[axis][end] = Number(event.target.value);
                choose("custom");
                draw();
            };
            const limits = {"type": "number", "min": step, step, "aria-label": `${label} ${ends[end]}`};
            return el("td", {}, el("input", {...limits, id: `trt_ext_${axis}_${end}`, value: form.ranges[axis][end], oninput}));
        })));
        return el("details", {id: "trt_ext_ranges"}, el("summary", {}, t("Custom ranges")), table(["", ...Object.values(ends)], rows, "grid"));
    }

    function moreControls(start) {
        const size = bytes(state.checkpoint.baked_bytes), exported = task("export");
        const isOwn = exported?.checkpoint === state.checkpoint.id;
        const exporting = () => api("POST", "tasks/export", {checkpoint: state.checkpoint.id});
        return el("details", {id: "trt_ext_more", open: isRunning(exported)},
            el("summary", {}, t("Bake or export this checkpoint")),
            el("p.note", {}, t("A baked engine holds this checkpoint's weights. It may be a little faster, and is not used with a LoRA.")),
            el("div.row", {},
                button("build", "bake", t("Bake engine"), () => start(true)),
                el("span", {id: "trt_ext_cost"}, `${t("Disk")} ≈ ${size} · ${t("Extra VRAM")} ≈ ${size}`)),
            el("div.row", {},
                button("build", "export", t("Export to ONNX"), exporting, {disabled: isRunning(exported)}),
                isOwn && exported.state === "done" && el("code", {id: "trt_ext_exported"}, exported.lines.join("\n"))),
            taskProgress("build", "export", isOwn));
    }

    views.build = () => {
        if (!mayBuild() || !state.status.checkpoint) return null;
        const checkpoint = readCheckpoint(), head = el("h3", {}, t("Build an engine"));
        if (!checkpoint || checkpoint.unsupported) {
            const note = checkpoint ? `${t("No engine can be built for this file.")} ${checkpoint.unsupported}` : !state.unread.checkpoint && t("Reading the checkpoint");
            return [head, el("div.row", {}, checkpointField()), el("p.note", {}, note)];
        }
        if (form.family !== checkpoint.family) {
            form.family = checkpoint.family;
            choose("0");
        }
        const fp8 = state.status.fp8.enabled && !state.status.fp8.refusal;
        const start = baked => api("POST", "builds", {checkpoint: checkpoint.id, ranges: form.ranges, baked, fp8: fp8 && !baked});
        const label = fp8 ? t("Build FP8 engine") : t("Build engine");
        const hasSizes = checkpoint.presets.length > 0;
        return [
            head,
            el("p.note", {}, t("You rarely need this: by default, the first job prepares one engine for every size.")),
            el("div.row", {}, checkpointField(), hasSizes && presetField(), button("build", "start", label, () => start(false), {primary: true})),
            el("p.note", {}, hasSizes ? covers(form.ranges) : t("Any size"), " — ", t("One engine serves every checkpoint and LoRA of this architecture.")),
            hasSizes && rangeControls(),
            hasSizes && moreControls(start),
        ];
    };

    function progress(build, queue) {
        if (build.state === "running") {
            const phases = {weights: t("Reading weights"), graph: t("Writing the graph"), build: t("Compiling"), kernels: t("Preparing kernels")};
            return el("div.row", {}, bar(build.done), el("span", {}, phases[build.phase] ?? t("Starting")));
        }
        if (build.state === "failed") return message(build.error);
        const waiting = queue.paused ? t("Paused") : queue.waiting_for_memory ? t("Waiting for free memory") : t("Queued");
        return {queued: waiting, done: t("Finished"), cancelled: t("Cancelled")}[build.state];
    }

    views.queue = () => {
        if (!mayBuild()) return null;
        const {queue} = state.status;
        const failed = queue.builds.filter(build => build.state === "failed").reverse();
        const ended = queue.builds.filter(build => ["done", "cancelled"].includes(build.state)).slice(-SHOWN_ENDED).reverse();
        const rows = [...queue.builds.filter(isRunning), ...failed, ...ended].map(build => {
            const dismiss = () => api("DELETE", `builds/${build.id}`);
            const cancel = () => api("POST", `builds/${build.id}/cancel`);
            return el("tr", {"id": `trt_ext_build_${build.id}`, "data-state": build.state},
                el("td", {}, trtExt.kind(build)),
                el("td", {}, trtExt.extent(build)),
                el("td.wide", {}, progress(build, queue)),
                el("td.figure", {}, `${Math.round(build.seconds)} s`),
                el("td.actions", {},
                    isRunning(build) && button("queue", `cancel_${build.id}`, t("Cancel"), cancel),
                    build.state === "failed" && button("queue", `dismiss_${build.id}`, t("Dismiss"), dismiss)));
        });
        const pause = () => api("POST", "builds/pause", {paused: !queue.paused});
        return [
            el("div.row", {}, el("h3", {}, t("Builds")), button("queue", "pause", queue.paused ? t("Resume builds") : t("Pause builds"), pause)),
            rows.length ? table([t("Kind"), t("Covers"), t("Progress"), t("Time taken"), ""], rows) : el("p.note", {}, t("Nothing is being built.")),
        ];
    };
})();
