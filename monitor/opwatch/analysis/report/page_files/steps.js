"use strict";
// The one range of steps that every chart shows.

const steps = {
  extent: [0, 0], // of the data
  chosen: null, // null shows all, also as a run grows
  failure: undefined,
  get shown() { return this.chosen ?? this.extent; },
};

function chooseSteps(from, to) {
  const [first, last] = steps.extent, width = Math.min(Math.abs(to - from), last - first);
  const start = Math.max(first, Math.min(from, to, last - width));
  steps.chosen = width < last - first ? [start, start + width] : null;
}

const MOVES = {
  earlier: (from, to, half) => [from - half, to - half],
  later: (from, to, half) => [from + half, to + half],
  in: (from, to, half) => (to - from > 1 ? [from + (half >> 1), to - Math.ceil(half / 2)] : [from, to]),
  out: (from, to, half) => [from - half, to + half],
  failure: (from, to) => (steps.failure === undefined ? [from, to] : [steps.failure - 19, steps.failure + 5]),
  end: () => [steps.extent[1] - 19, steps.extent[1]],
  all: () => steps.extent,
};
const KEYS = {
  ArrowLeft: "earlier", ArrowRight: "later", "+": "in", "=": "in", "-": "out", f: "failure", End: "end", Home: "all",
};

function moveSteps(move) {
  const [from, to] = steps.shown;
  chooseSteps(...MOVES[move](from, to, Math.ceil((to - from + 1) / 2)));
}

function cutSteps(from, to) {
  const within = (step) => Math.max(steps.extent[0], Math.min(step, steps.extent[1]));
  chooseSteps(within(Math.round(from)), within(Math.round(to)));
}

function showSteps() {
  ["from", "to"].forEach((id, end) => {
    if (!element(id).dataset.typing) element(id).value = steps.shown[end];
  });
  document.querySelector("[data-move=failure]").hidden = steps.failure === undefined;
}

// Draws a chart whose x axis is the shown steps, and on which a drag chooses others.
function drawBySteps(id, traces, { xaxis, ...layout }) {
  const [from, to] = steps.shown, chart = element(id);
  const least = Math.max(1, (to - from + 1) / Math.max(3, chart.clientWidth / 130));
  const power = 10 ** Math.floor(Math.log10(least));
  const drawn = draw(id, traces, {
    ...layout,
    xaxis: {
      title: { text: "step" }, range: [from - 0.5, to + 0.5], fixedrange: false, uirevision: performance.now(),
      tick0: 0, dtick: power * [1, 2, 5, 10].find((factor) => power * factor >= least),
      tickformat: ",d", hoverformat: ",d", tickangle: 0, ...xaxis,
    },
  });
  chart.removeAllListeners("plotly_relayout");
  chart.on("plotly_relayout", (change) => {
    if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) cutSteps(...chart.layout.xaxis.range);
    else if (change["xaxis.autorange"]) moveSteps("all");
    else return;
    redraw();
  });
  return drawn;
}

// A line's shown points, and the next one on a side where it would else stop short of the edge.
function shownLine({ x, y }) {
  const [from, to] = steps.shown;
  const start = Math.max(x.findLastIndex((step) => step <= from), 0);
  const stop = x.findIndex((step) => step >= to) + 1 || x.length;
  const line = x[0] > to || x.at(-1) < from ? { x: [], y: [] } : { x: x.slice(start, stop), y: y.slice(start, stop) };
  // A point between two gaps has no line to show it.
  const size = line.y.map((_, i) => (line.y.length < 60 || (line.y[i - 1] ?? line.y[i + 1] ?? null) === null ? 4 : 0));
  return { ...line, mode: size.includes(4) ? "lines+markers" : "lines", marker: { size, opacity: 1, line: { width: 0 } } };
}

// Groups the shown [first, last] spans into columns that are wide enough to be seen.
function shownColumns(spans, most) {
  const [from, to] = steps.shown, least = (to - from + 1) / most, columns = [];
  const isNarrow = (column) => column.last - column.first + 1 < least;
  spans.forEach(([first, last], index) => {
    if (last < from || first > to) return;
    const open = columns.at(-1);
    if (open && first - open.first < least) Object.assign(open, { last }).members.push(index);
    else columns.push({ first, last, members: [index] });
  });
  if (columns.length > 1 && isNarrow(columns.at(-1)) && columns.at(-1).first - columns.at(-2).last < least) {
    const { last, members } = columns.pop();
    Object.assign(columns.at(-1), { last }).members.push(...members);
  }
  const between = columns.slice(1).map(({ first }, i) => (columns[i].last + first) / 2);
  return { columns, edges: columns.length ? [columns[0].first - 0.5, ...between, columns.at(-1).last + 0.5] : [] };
}

const stepsInWords = ({ first, last }) => (first === last ? `step ${first}` : `steps ${first} to ${last}`);

document.addEventListener("click", ({ target }) => {
  if (!target.dataset?.move) return;
  moveSteps(target.dataset.move);
  redraw();
});
document.addEventListener("keydown", (event) => {
  const move = KEYS[event.key];
  if (!move || !event.target.matches(".by-step, [data-move]") || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  moveSteps(move);
  redraw();
});
document.addEventListener("input", ({ target }) => {
  if (target.matches("#from, #to")) target.dataset.typing = "yes";
});
document.addEventListener("change", ({ target }) => {
  if (!target.matches("#from, #to")) return;
  delete target.dataset.typing;
  const [from, to] = steps.shown, step = target.valueAsNumber;
  // A step beyond the other end takes the range along.
  if (Number.isNaN(step)) cutSteps(...(target.id === "from" ? [-Infinity, to] : [from, Infinity]));
  else if (target.id === "from") cutSteps(step, step > to ? step + to - from : to);
  else cutSteps(step < from ? step - to + from : from, step);
  redraw();
});
// Plotly would take a swipe for a zoom. It still hears of a tap, as a click.
document.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
