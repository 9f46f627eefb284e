"use strict";
// Reads the page's data, and draws the sections from it and from their controls.

const SECTIONS = {
  timeline: (view) => drawTimeline(view.timeline),
  layers: (view) => drawLayers(view.layers, view.cells),
  histograms: (view) => drawHistograms(view.layers, report.culprit),
  quantization: () => drawQuantization(report.quantization),
  balance: (view) => drawBalance(view.balance),
};
let report = null, drawing = 0;

async function unpack(id) {
  const text = atob(element(id).textContent), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate")));
}

async function load() {
  const data = await (await unpack("data")).json();
  const bytes = new Uint8Array(await (await unpack("cells")).arrayBuffer());
  for (const view of data.views) view.cells = unpackCells(bytes.subarray(...view.cells));
  report = data;
  await redraw();
}

function chosenView() {
  if (!element("range")) return report.views[0];
  const label = (attempt) => (attempt === null ? "the run as it stands" : `attempt ${attempt} alone`);
  offer("attempt", report.views.map(({ attempt }) => [label(attempt), String(attempt)]));
  element("attempts").hidden = report.views.length < 2;
  const view = report.views[element("attempt").selectedIndex];
  const { loss, duration_s: durations, replaced = [], failures } = view.timeline;
  const lines = [...loss, ...durations, ...replaced, ...view.balance?.busiest ?? []];
  const ends = [...lines.flatMap(({ x }) => [x[0], x.at(-1)]), ...failures, ...view.layers?.spans.flat() ?? []];
  steps.extent = [extreme(ends, Math.min) ?? 0, extreme(ends, Math.max) ?? 0];
  [steps.failure] = failures;
  showSteps();
  return view;
}

// Draws one section, or all. The body has the attribute data-drawn while no chart is being drawn.
async function redraw(only) {
  if (!report) return;
  delete document.body.dataset.drawn;
  drawing += 1;
  try {
    const view = chosenView(), ids = only in SECTIONS ? [only] : Object.keys(SECTIONS);
    await Promise.all(ids.filter(element).map((id) => SECTIONS[id](view)));
  } finally {
    drawing -= 1;
    if (!drawing) document.body.dataset.drawn = "yes";
  }
}

document.addEventListener("input", ({ target }) => {
  if (!target.matches("#from, #to")) redraw(target.closest("section")?.id);
});
DARK.addEventListener("change", () => redraw());
// Only a new width matters. A phone's height changes as it scrolls.
let drawnWidth = document.body.clientWidth;
new ResizeObserver(() => {
  if (drawnWidth === document.body.clientWidth) return;
  drawnWidth = document.body.clientWidth;
  requestAnimationFrame(() => redraw());
}).observe(document.body);
const loaded = load();
