// What the badge and the tab share: the routes, the poll and the drawing. The hosts load this file first, by name.
// A view is a function from `state` to elements. Text only ever becomes text nodes, never HTML.

const trtExt = {views: {}, state: {status: null, offline: "", errors: {}, unread: {}, reading: {}, pending: new Set()}};

(() => {
    const {state, views} = trtExt;
    const BUSY_POLL_MS = 700, IDLE_POLL_MS = 3000;
    const SECTIONS = [
        "status", "problems", "migration", "outdated", "measure", "fp8", "step_caching", "build", "queue", "engines", "diagnosis",
    ];
    // The section that tells why one of these could not be read. Otherwise it is the one of the same name.
    const TOLD_IN = {measurement: "measure", checkpoints: "build", checkpoint: "build"};
    let pageKey = null, timer = null, polling = Promise.resolve();

    const t = text => window.localization?.[text] ?? text;

    function el(tag, properties = {}, ...children) {
        const [name, ...classes] = tag.split(".");
        const node = document.createElement(name);
        if (classes.length) node.className = classes.map(word => `trt-ext-${word}`).join(" ");
        for (const [key, value] of Object.entries(properties)) {
            if (key.startsWith("on") || key === "value") node.trtExt = {...node.trtExt, [key]: value};
            else if (value !== false && value != null) node.setAttribute(key, value === true ? "" : value);
        }
        node.append(...children.flat(Infinity).filter(child => child || child === 0));
        return Object.assign(node, node.trtExt);
    }

    // Changes `parent` in place, so that a poll takes away no focus, click, selection or open fold.
    function patch(parent, wanted) {
        wanted.forEach((next, index) => {
            const old = parent.childNodes[index];
            if (!old) parent.append(next);
            else if (old.nodeName !== next.nodeName || old.id !== next.id) old.replaceWith(next);
            else if (old.nodeType === Node.TEXT_NODE) old.data === next.data || (old.data = next.data);
            else patchElement(old, next);
        });
        while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
    }

    function patchElement(old, next) {
        for (const name of old.getAttributeNames()) {
            if (name !== "open" && !next.hasAttribute(name)) old.removeAttribute(name);
        }
        for (const {name, value} of next.attributes) {
            if (old.getAttribute(name) !== value) old.setAttribute(name, value);
        }
        patch(old, [...next.childNodes]);
        for (const key of Object.keys({...old.trtExt, ...next.trtExt})) {
            if (key !== "value" || old !== document.activeElement) old[key] = next.trtExt?.[key] ?? null;
        }
        old.trtExt = next.trtExt;
    }

    function keyIn(config) {
        const holder = config.components?.find(component => component.props.elem_id === "trt_ext_holder");
        return holder?.props.value.match(/data-key="(.*?)"/)[1];
    }

    // One line for each of the server's faults, under the names that the fields have on the page.
    function explain(faults) {
        const labels = {
            width: t("Width"), height: t("Height"), images: t("Images"), tokens: t("Prompt tokens"), steps: t("Steps"),
            min: t("Minimum"), opt: t("Optimum"), max: t("Maximum"),
            interval: t("Interval"), start: t("From (0 is pure noise)"), end: t("To (1 is the finished picture)"),
        };
        return faults.map(({field, sentence, values}) => {
            const name = field.replace("ranges.", "").split(".").map(part => labels[part] ?? part).join(" · ");
            return `${name}: ${t(sentence).replace(/{(\w+)}/g, (whole, key) => values[key] ?? whole)}`;
        }).join("\n");
    }

    async function api(method, path, body) {
        pageKey ??= keyIn(window.gradio_config);
        const send = () => fetch(`./tensorrt/v1/${path}`, {
            method,
            headers: {"Content-Type": "application/json", "X-TensorRT-Page": pageKey},
            body: method === "POST" ? JSON.stringify(body ?? {}) : undefined,
        });
        let response = await send();
        if (response.status === 401) { // the WebUI was restarted under this page, and has a new key
            pageKey = keyIn(await (await fetch("./config")).json()) ?? pageKey;
            response = await send();
        }
        const answer = await response.json();
        if (response.ok) return answer;
        throw new Error(answer.faults?.length ? explain(answer.faults) : answer.detail || answer.errors || response.statusText);
    }

    const page = () => document.getElementById("trt_ext_page");
    const isOpen = () => Boolean(page()?.offsetParent);

    function draw() {
        if (!state.status && !state.offline) return;
        trtExt.drawBadges();
        if (!isOpen()) return;
        patch(page(), SECTIONS.map(name => {
            const content = state.status || name === "status" ? views[name]() : null;
            const unread = Object.entries(state.unread).find(([what, why]) => why && (TOLD_IN[what] ?? what) === name);
            const fault = state.errors[name] || unread?.[1], error = fault && message(fault);
            return el("section", {id: `trt_ext_${name}`, hidden: !content && !error}, content, error);
        }));
    }

    // Fetches `state[name]` when `version` has changed. The poll does not wait for it, since it may read a checkpoint.
    const versions = {};
    function keep(name, version, path = name) {
        if (versions[name] === version) return;
        versions[name] = version;
        state.unread[name] = "";
        state.reading[name] = true;
        api("GET", path).then(answer => {
            if (versions[name] !== version) return;
            state[name] = answer;
            state.reading[name] = false;
        }, error => {
            if (versions[name] !== version) return;
            state[name] = null;
            state.reading[name] = false;
            if (error instanceof TypeError) delete versions[name]; // no answer at all: the next poll asks again
            else state.unread[name] = error.message;
        }).then(draw);
    }

    const task = kind => state.status.tasks.find(found => found.kind === kind);
    const isRunning = job => job?.state === "running" || job?.state === "queued";
    const shownCheckpoint = () => state.chosen ?? state.status.checkpoint?.id;
    const readCheckpoint = () => (state.checkpoint?.id === shownCheckpoint() ? state.checkpoint : null);
    const isWorking = () => !["unavailable", "off"].includes(state.status.state);
    const mayBuild = () => isWorking() || state.diagnosis?.problems.every(problem => problem.code === "no_gpu");

    function keepDetails() {
        const {revision, checkpoint} = state.status, repair = task("repair"), measure = task("measure");
        keep("diagnosis", `${revision} ${repair?.id} ${repair?.state} ${state.status.state === "unavailable"}`);
        if (measure?.state === "done") keep("measurement", measure.id);
        if (!mayBuild()) return;
        for (const name of ["engines", "migration", "checkpoints"]) keep(name, revision);
        if (state.checkpoints?.every(({id}) => id !== state.chosen)) state.chosen = null; // it has left the host's list
        if (checkpoint) keep("checkpoint", `${revision} ${shownCheckpoint()}`, `checkpoints/${shownCheckpoint()}`);
    }

    const opening = new IntersectionObserver(() => {
        delete versions.checkpoint; // its file may have been replaced meanwhile
        delete versions.migration;
        refresh();
    });

    async function poll() {
        clearTimeout(timer);
        if (!document.hidden && page()) {
            opening.observe(page());
            try {
                state.status = await api("GET", "status");
                state.offline = "";
                if (isOpen()) keepDetails();
            } catch (error) {
                state.offline = error.message;
            }
            draw();
        }
        timer = setTimeout(refresh, isOpen() || !state.status ? BUSY_POLL_MS : IDLE_POLL_MS);
    }

    const refresh = () => (polling = polling.then(poll, poll));

    function message(text) {
        return el("p.error", {role: "alert"}, text.split("\n").map(t).join("\n"));
    }

    // What goes wrong in `act` is shown in `section`. The button is off until `act` has ended.
    function button(section, name, label, act, {primary, disabled} = {}) {
        const onclick = async() => {
            state.errors[section] = "";
            state.pending.add(name);
            draw();
            try {
                await act();
            } catch (error) {
                state.errors[section] = error.message;
            }
            await refresh();
            state.pending.delete(name);
            draw();
        };
        const properties = {type: "button", id: `trt_ext_${name}`, disabled: Boolean(disabled) || state.pending.has(name)};
        return el(primary ? "button.button.primary" : "button.button", {...properties, onclick}, label);
    }

    function field(label, control) {
        return el("label.field", {}, el("span", {}, label), control);
    }

    function bar(fraction) {
        const percent = Math.round(100 * Math.min(fraction, 1));
        return el("div.bar", {"role": "progressbar", "aria-valuenow": percent}, el("div", {style: `width: ${percent}%`}));
    }

    // On a narrow screen a list's headings are hidden, and each figure shows its own.
    function table(headings, rows, kind = "list") {
        for (const row of rows) [...row.cells].forEach((cell, index) => cell.setAttribute("data-heading", headings[index]));
        const head = el("thead", {}, el("tr", {}, headings.map(heading => el("th", {}, heading))));
        return el("div.scroll", {}, el(`table.${kind}`, {}, head, el("tbody", {}, rows)));
    }

    // A task's progress with its Cancel button, or its error.
    function taskProgress(section, kind, showsError = true) {
        const found = task(kind);
        if (found?.state === "failed") return showsError && message(found.error);
        return isRunning(found) && el("div.row", {},
            bar(found.done),
            el("span.note", {}, t(found.phase)),
            button(section, `cancel_${kind}`, t("Cancel"), () => api("POST", `tasks/${kind}/cancel`)));
    }

    const span = ({min, max}) => (min === max ? `${min}` : `${min}–${max}`);
    const pixels = ranges => `${span(ranges.width)} × ${span(ranges.height)}`;
    const figure = text => el("span.figure", {}, text); // A line never breaks within one.
    const covers = ranges => [
        figure(pixels(ranges)), " · ", figure(`${t("Images")} ${span(ranges.images)}`), " · ", figure(`${t("Prompt tokens")} ${span(ranges.tokens)}`),
    ];
    const bytes = size => (size >= 1e9 ? `${(size / 1e9).toFixed(1)} GB` : `${(size / 1e6).toFixed(1)} MB`);

    Object.assign(trtExt, {
        api, bar, button, bytes, covers, draw, el, explain, field, figure, isRunning, isWorking, mayBuild, message, patch,
        pixels, readCheckpoint, refresh, shownCheckpoint, t, table, task, taskProgress,
    });
    document.addEventListener("DOMContentLoaded", refresh);
})();
