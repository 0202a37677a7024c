// Draws page.json. Strings only ever become text nodes: the policy forbids parsing them as HTML.
const POLL_MS = 2000, PATIENCE_MS = 5000, KEY = "spectre-key";
const HEIGHT = 100; // of a chart, in its own units; a slot is 1 wide
const PATHS = { ids: "same vocabulary", mapped: "same text tokens, others mapped", translated: "translated", text: "as text" };
const MODES = {
  ordinary: "the target waits for fresh drafts",
  parallel: "the target does not wait",
  off: "no tail is asked for drafts",
};
const SOURCES = { lookup: "copies from earlier text", local: "the target’s own drafter" }; // that are no tail
const BASES = { step_counts: "by the engine’s counts", stream_events: "by the events of streams", server_average: "the server’s average, not these answers’" };
const GROUPS = { prompt_tokens: "prompt tokens", adapter: "adapter" };
const LOADS = { idle: "idle", busy: "busy with its own users", saturated: "full of its own requests" };

const $ = (selector) => document.querySelector(selector);
const known = (value) => value !== null && value !== undefined;
const times = (value) => (known(value) ? `${value.toFixed(2)}×` : "unknown");
const percent = (value) => (known(value) ? `${+(100 * value).toFixed(value < 0.2 ? 1 : 0)}%` : "–");
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.flat().filter(Boolean));
  return node;
}

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const state = (tone, text) => el(`span.state.${tone}`, text);
const legend = (names) => el("span", names.map((name) => el(`span.key.${name}`, name)));
const named = (name, note) => el("div", name, el("div.note", note));

/** `tips` has a text or null for each slot, the oldest first. */
function chart(page, label, shapes, tips, keys, scale) {
  const hovers = tips.flatMap((tip, x) => {
    const title = svg("title", {}, `${(tips.length - 1 - x) * page.slot_seconds} s ago: ${tip}`);
    return tip ? [svg("rect", { class: "hover", x, width: 1, height: HEIGHT }, title)] : [];
  });
  const frame = { viewBox: `0 0 ${tips.length} ${HEIGHT}`, preserveAspectRatio: "none" };
  return el("div.chart",
    el("div.axis", keys),
    svg("svg", { ...frame, role: "img", "aria-label": `${label} over time` }, ...shapes, ...hovers),
    el("div.axis", el("span", `${page.minutes} min ago`), el("span", scale), el("span", "now")));
}

/** `lines` maps a tone to its values. The scale runs from 0 to at least `least`. */
function lineChart(page, label, lines, format, least, mark) {
  const series = Object.entries(lines), several = series.length > 1;
  const top = Math.max(least, ...series.flatMap(([, values]) => values.filter(known)));
  const y = (value) => (HEIGHT * (1 - value / top)).toFixed(1);
  const shapes = series.map(([tone, values]) => {
    const steps = values.map((value, x) =>
      known(value) ? `${known(values[x - 1]) ? "L" : "M"}${x + 0.5} ${y(value)}h0` : "");
    return svg("path", { class: tone, d: steps.join("") });
  });
  const slots = series[0][1];
  if (known(mark)) shapes.unshift(svg("path", { class: "mark", d: `M0 ${y(mark)}H${slots.length}` }));
  const tips = slots.map((_, x) => series.filter(([, values]) => known(values[x]))
    .map(([tone, values]) => format(values[x]) + (several ? ` ${tone}` : "")).join(", "));
  const scale = format(top) + (known(mark) ? `, dashed at ${format(mark)}` : "");
  const drawn = series.filter(([, values]) => values.some(known)).map(([tone]) => tone);
  return chart(page, label, shapes, tips, several && legend(drawn), `0 to ${scale}`);
}

function tile(label, value, aside, note, picture) {
  return el("figure", el("figcaption.note", label),
    el("p", el("span.value", value), el("span.aside", aside)), el("p.note", note), picture);
}

function speedUp(page, target) {
  const { measured, estimated, series } = target;
  let basis = "", note = "No step without drafts to compare with.";
  if (known(measured)) {
    basis = "measured";
    note = `Against ${count(target.plain_streams, "plain stream")}. Sharing a batch slows those too.`;
    if (known(estimated)) note += ` Estimated: ${times(estimated)}.`;
  } else if (known(estimated)) {
    basis = "estimated";
    note = "From the target’s step time; it may be too high. Plain requests would measure it.";
  }
  const lines = { estimated: series.estimated, measured: series.measured };
  const label = target.local_drafter ? "Speed-up over its own drafter" : "Speed-up of decoding";
  return tile(label, times(measured ?? estimated), basis, note,
    lineChart(page, "Speed-up", lines, times, 2, 1));
}

function acceptance(page, target) {
  const step = target.tokens_a_step;
  const [beyond, both] = target.local_drafter ? [" beyond its own drafter’s", ", with both"] : ["", ""];
  return tile("Acceptance", percent(target.acceptance), "",
    `Of the draft tokens verified${beyond}.${known(step) ? ` ${step.toFixed(2)} tokens a step${both}.` : ""}`,
    lineChart(page, "Acceptance", { good: target.series.acceptance }, percent, 1));
}

function mode(page, target) {
  const modes = target.series.mode;
  const bars = modes.flatMap((name, x) =>
    name ? [svg("rect", { class: name, x, y: 30, width: 1, height: 40 })] : []);
  return tile("Mode now", target.mode ?? "–", `set to ${target.mode_setting}`,
    target.mode ? `In most steps ${MODES[target.mode]}.` : "No steps just now.",
    chart(page, "Mode", bars, modes, legend(Object.keys(MODES))));
}

function table(labels, rows) {
  const cell = (content, column) => {
    const node = el("td", content);
    node.dataset.label = labels[column];
    return node;
  };
  return rows.length > 0 && el("table",
    el("thead", el("tr", labels.map((label) => el("th", label)))),
    el("tbody", rows.map((row) => el("tr", row.map(cell)))));
}

function sourceState(source) {
  if (source.problem) return state(source.lend === "off" ? "quiet" : "fault", source.problem);
  if (!source.linked) return state("quiet", "the target is not linked");
  if (source.lend === "drain") return state("warning", "draining");
  if (source.active) return state("good", "drafting");
  return source.load && source.load !== "idle" ? state("warning", LOADS[source.load]) : state("quiet", "ready");
}

function sourceRow(source) {
  const how = [source.url, source.engine, source.plugin && "plugin", PATHS[source.path]];
  return [
    named(source.name, source.url ? how.filter(Boolean).join(" · ") : SOURCES[source.name]),
    el("span.address", source.replica), sourceState(source),
    source.accepted.toLocaleString("en"), percent(source.acceptance),
  ];
}

/** `figures` are those of a candidate tail, or of one of its groups. */
function shadowCells(figures, streams) {
  const { local_acceptance_length: length, predicted_speed_up: predicted } = figures;
  const over = known(length) ? `over its own drafter’s ${length.toFixed(2)} tokens a step (${BASES[figures.local_basis]}); ` : "";
  return [
    `${count(figures.answers, "answer")}, ${count(figures.tokens, "token")}`,
    percent(figures.acceptance),
    named(times(predicted), over + (known(predicted) ? `simulated, at ${count(streams, "stream")}` : "not simulated yet")),
  ];
}

function groupRows(tail) {
  return tail.groups.length < 2 ? [] : tail.groups.map((group) =>
    [named(group.name, GROUPS[group.by]), tail.name, ...shadowCells(group, tail.streams)]);
}

function shadowRow(tail) {
  return [
    named(tail.name, tail.url),
    tail.problem ? state("warning", tail.problem) : state("good", "in shadow mode"),
    ...shadowCells(tail, tail.streams),
  ];
}

/** `counted` names what the rows count. */
function reasons(counted, rows) {
  const shown = table([counted, "Why", "What to do"],
    rows.map((row) => [named(row.count.toLocaleString("en"), row.reason), row.meaning, row.remedy]));
  return shown && el("div.reasons", shown);
}

function targetCard(page, target) {
  const hasRun = known(target.tokens_a_step) || known(target.measured);
  return el("section.card.target",
    el("header", el("h3", target.name), state(target.state, target.headline)),
    el("ul", target.reasons.map((reason) => el("li", reason))),
    hasRun && el("div.tiles", [speedUp, acceptance, mode].map((make) => make(page, target))),
    table(["Drafts from", "For replica", "State", "Tokens kept", "Acceptance"], target.sources.map(sourceRow)),
    table(["Candidate tail", "State", "Replayed", "Acceptance", "Predicted speed-up"], target.shadow.map(shadowRow)),
    table(["Answers", "Candidate tail", "Replayed", "Acceptance", "Predicted speed-up"], target.shadow.flatMap(groupRows)),
    reasons("Without drafts now", target.without_drafts),
    reasons("Answers not replayed", target.skipped));
}

function tailCard(page, tail) {
  const limited = tail.budget < 1, over = limited && tail.slowdown > tail.budget;
  const budget = limited ? `${over ? "over its" : "of a"} budget of ${percent(tail.budget)}` : "with no budget";
  const lines = { [over ? "fault" : "estimated"]: tail.series };
  return el("section.card.tail",
    el("header", el("h3", tail.name),
      tail.problem ? state(tail.lend === "off" ? "quiet" : "fault", "not drafting")
        : tail.load && state(tail.load === "idle" ? "good" : "warning", LOADS[tail.load])),
    el("p.note", `${tail.url} · lent to ${tail.targets.join(", ")}`),
    tail.problem && el("p.problem", tail.problem),
    tail.hazards.length > 0 && el("div.hazards", state("warning", "Drafts could harm its own users"),
      el("ul", tail.hazards.map((hazard) => el("li", hazard)))),
    el("div.tiles", tile("Slowdown of its own users", percent(tail.slowdown),
      over ? state("fault", budget) : budget,
      known(tail.slowdown) ? "As the gateway reckons it." : "No requests of its own were seen.",
      lineChart(page, "Slowdown", lines, percent, (limited && 2 * tail.budget) || 1, limited ? tail.budget : null))));
}

function draw(page) {
  const other = (model) => el("li", el("strong", model.name), ` is not sped up: the config gives it no drafters. `,
    el("span.note", `${model.healthy} of ${count(model.replicas, "replica")} healthy`),
    (model.faults ?? []).map((fault) => el("div", state("fault", fault))));
  const part = (title, items, wrap) => (items.length ? [el("h2", title), wrap(items)] : []);
  $("#summary").textContent = [`version ${page.version}`, count(page.workers, "worker"),
    count(page.in_flight, "open request"), `figures of the last ${page.minutes} minutes`].join(" · ");
  $("main").replaceChildren(
    ...page.warnings.map((warning) => el("p.banner.warning", warning)),
    ...part("Targets", page.targets, (all) => el("div", all.map((each) => targetCard(page, each)))),
    ...part("Tails", page.tails, (all) => el("div.tails", all.map((each) => tailCard(page, each)))),
    ...part("Other models", page.others, (all) => el("ul.card", all.map(other))));
}

let key = "", timer, latest = 0, answered = null, drawn = "";
try { key = sessionStorage.getItem(KEY) ?? ""; } catch { /* storage is turned off */ }

function keep(value) {
  key = value;
  try { key ? sessionStorage.setItem(KEY, key) : sessionStorage.removeItem(KEY); } catch { /* as above */ }
}

function outage(why) {
  const since = answered ? ` These figures are from ${answered.toLocaleTimeString()}.` : "";
  const text = why ? `The gateway is not answering (${why}).${since} Still trying.` : "";
  if ($("#outage").textContent !== text) $("#outage").textContent = text; // it is read out
  $("#outage").hidden = !why;
  $("main").classList.toggle("stale", Boolean(why));
  document.title = `${why ? "Not answering · " : ""}SPECTRE status`;
}

function askForKey() {
  $("#refused").hidden = !key;
  keep("");
  answered = null;
  drawn = $("#summary").textContent = "";
  $("main").replaceChildren();
  $("#login").hidden = false;
  $("#key").focus();
}

async function poll() {
  clearTimeout(timer);
  const turn = ++latest, began = performance.now();
  let why = "it cannot be reached"; // should the next step fail
  try {
    // A header is bytes. As x-api-key, it leaves Authorization to any proxy in front.
    const headers = key ? { "x-api-key": String.fromCharCode(...new TextEncoder().encode(key)) } : {};
    const response = await fetch("page.json", { headers, cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
    const text = await response.text();
    if (turn !== latest) return;
    if (response.status === 401) {
      outage(null);
      return askForKey();
    }
    why = response.ok ? "its figures cannot be drawn; reload the page" : `status ${response.status}`;
    if (!response.ok) throw new Error(why);
    const selection = getSelection(); // drawing would take it from someone who is copying
    if (text !== drawn && (selection.isCollapsed || !$("main").contains(selection.anchorNode))) {
      draw(JSON.parse(text));
      drawn = text;
    }
    answered = new Date();
    $("#login").hidden = true;
    outage(null);
  } catch (error) {
    if (turn !== latest) return;
    outage(error.name === "TimeoutError" ? "timed out" : why);
  }
  // A large fleet takes the gateway longer to sum up, so it is asked less often.
  const pause = $("#outage").hidden ? Math.min(10 * (performance.now() - began), 10 * POLL_MS) : 0;
  if (!document.hidden) timer = setTimeout(poll, Math.max(POLL_MS, pause));
}

$("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  keep($("#key").value.trim());
  $("#key").value = "";
  poll();
});
document.addEventListener("visibilitychange", () => document.hidden || !$("#login").hidden || poll());
poll();
