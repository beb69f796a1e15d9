// Faults with their fixes, near the top; the installation's facts and buttons, below.

(() => {
    const {api, button, draw, el, isRunning, isWorking, message, state, t, task, views} = trtExt;
    const COPIED_MS = 3000;

    // Not navigator.clipboard, which a page served by --listen over plain HTTP does not have.
    function copyReport() {
        const area = el("textarea", {style: "position: fixed; opacity: 0"}, state.diagnosis.bug_report);
        document.body.append(area);
        area.select();
        state.copied = document.execCommand("copy");
        area.remove();
        setTimeout(() => {
            state.copied = false;
            draw();
        }, COPIED_MS);
    }

    function controls(section) {
        const {may_install: allowed, problems} = state.diagnosis, repair = task("repair");
        const again = async() => (state.diagnosis = await api("POST", "diagnosis"));
        const mendable = problems.some(problem => problem.command);
        const isSound = problems.every(problem => problem.code === "no_gpu"); // A repair's result holds only while this agrees.
        const options = {primary: mendable, disabled: isRunning(repair)};
        return [
            el("div.row", {},
                allowed && button(section, "repair", t("Install/Repair"), () => api("POST", "tasks/repair"), options),
                button(section, "again", t("Check again"), again),
                button(section, "copy", state.copied ? t("Copied") : t("Copy bug report"), copyReport),
                isRunning(repair) && el("span.note", {}, t("Installing; this can take a few minutes.")),
                isSound && repair?.state === "done" && el("span.note", {}, t("Install/Repair has finished."))),
            !allowed && mendable && el("p.note", {}, t("This WebUI does not allow installing from the page. Close it and run the command shown.")),
            repair?.lines.length > 0 && el("pre", {id: "trt_ext_repair_log"}, repair.lines.join("\n")),
            !isSound && repair?.state === "failed" && message(repair.error),
        ];
    }

    function faults(found = state.diagnosis.problems) {
        return found.map(({code, summary, detail, fix, command}) => el("div.problem", {"data-code": code},
            el("strong", {}, t(summary)),
            el("p", {}, t(fix)),
            detail && el("pre.note", {}, detail),
            command && el("pre.command", {}, command)));
    }

    const isUrgent = () => state.diagnosis?.ok === false && !isWorking(); // the reference runner works in spite of most

    views.problems = () => {
        const warnings = faults(state.diagnosis?.warnings ?? []);
        if (isUrgent()) return [faults(), warnings, controls("problems")];
        return warnings.length ? warnings : null;
    };

    views.diagnosis = () => {
        if (!state.diagnosis) return null;
        const {facts, command, ok, warnings} = state.diagnosis;
        const rows = facts.map(([label, value]) => el("tr", {}, el("td", {}, t(label)), el("td", {}, t(value))));
        return el("details", {},
            el("summary", {}, t("Diagnosis"), ok && !warnings.length && `: ${t("No problems found.")}`),
            el("table.facts", {}, el("tbody", {}, rows)),
            command && [el("p.note", {}, t("The command that installs TensorRT for this Python:")), el("pre.command", {}, command)],
            !isUrgent() && [faults(), controls("diagnosis")]);
    };
})();
