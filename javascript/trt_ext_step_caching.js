// Step caching, which trades some of the picture for speed.

(() => {
    const {api, button, el, explain, field, mayBuild, message, state, t, views} = trtExt;
    let typed = {};

    views.step_caching = () => {
        if (!mayBuild()) return null;
        const chosen = () => ({...state.status.step_caching, ...typed});
        const input = (name, label, min, max, step) => field(label, el("input", {
            id: `trt_ext_step_caching_${name}`, type: "number", min, max, step, value: chosen()[name],
            oninput: event => (typed[name] = Number(event.target.value)),
        }));
        const apply = async() => {
            state.status.step_caching = await api("POST", "step-caching", chosen());
            typed = {};
        };
        const faults = state.status.step_caching_faults;
        const heading = state.status.step_caching.interval > 1 ? t("Step caching is on") : t("Step caching is off");
        return [
            el("h3", {}, heading),
            el("p.note", {}, t("Faster, but it changes the picture. Only one step of each interval runs the whole UNet; 1 is off. Measure shows what it does to your model.")),
            el("div.row", {},
                input("interval", t("Interval"), 1, 10, 1),
                input("start", t("From (0 is pure noise)"), 0, 1, 0.05),
                input("end", t("To (1 is the finished picture)"), 0, 1, 0.05),
                button("step_caching", "apply_step_caching", t("Use these values"), apply)),
            faults.length > 0 && message(`${t("It is off because a value in the settings is wrong.")}\n${explain(faults)}`),
        ];
    };
})();
