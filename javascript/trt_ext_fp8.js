// FP8, which trades some of the picture for speed.

(() => {
    const {api, button, el, mayBuild, state, t, views} = trtExt;

    trtExt.withoutFp8 = (reason, detail) => (reason ? `${t("Without FP8")}: ${t(reason)} ${t(detail)}`.trim() : "");

    views.fp8 = () => {
        if (!mayBuild()) return null;
        const {enabled, refusal} = state.status.fp8;
        const toggle = () => api("POST", "fp8", {enabled: !enabled});
        const label = enabled ? t("Switch FP8 off") : t("Switch FP8 on");
        return [
            el("div.row", {},
                el("h3", {}, enabled ? t("FP8 is on") : t("FP8 is off")),
                button("fp8", "switch_fp8", label, toggle, {disabled: refusal && !enabled})),
            el("p.note", {}, t("It changes the picture, and takes more VRAM and an engine of its own. Each checkpoint's first picture on that engine calibrates it, on your own prompt. Measure shows what it does to your model.")),
            refusal && el("p.note", {id: "trt_ext_fp8_refusal"}, refusal.split("\n").map(t).join(" ")),
        ];
    };
})();
