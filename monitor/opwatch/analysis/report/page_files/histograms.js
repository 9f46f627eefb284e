"use strict";
// One tensor's histograms: all the shown steps side by side, and one step in full.

const histogram = { step: Infinity, records: [] }; // the reader's step outlasts a change of tensor

function pickHistogram(label, step) {
  if (![...element("tensor")?.options ?? []].some(({ value }) => value === label)) return;
  element("tensor").value = label;
  histogram.step = step;
  redraw("histograms");
  element("histograms").scrollIntoView({ behavior: "smooth", block: "nearest" });
}

function drawHistograms(layers, culprit) {
  if (!layers?.histograms) return explain("histograms-message", "This attempt has no histograms.");
  const { tensors, spans } = layers.histograms;
  const texts = new Map(Object.entries(tensors).map(([y, text]) => [layers.tensors[y].label, text]));
  offer("tensor", [...texts.keys()].map((label) => [label, label]), `module:${culprit}`);
  const all = JSON.parse(texts.get(element("tensor").value))
    .map(([x, step, rank, start, zero, nan, inf, ...counts]) => ({ span: spans[x], step, rank, start, zero, nan, inf, counts }))
    .sort((a, b) => a.step - b.step);
  const { columns, edges } = shownColumns(all.map(({ span }) => span), 100);
  if (explain("histograms-message", columns.length ? null : "This tensor has no histogram in these steps.")) return null;

  const records = histogram.records = columns.flatMap(({ members }) => members.map((i) => all[i]));
  const used = records.filter(({ counts }) => counts.length);
  const low = extreme(used.map(({ start }) => start), Math.min) ?? 0;
  const high = extreme(used.map(({ start, counts }) => start + counts.length), Math.max) ?? 1;
  const exponents = indices(high - low).map((i) => low + i), tickvals = spread(exponents.length, 7).map((i) => low + i);
  const axis = { title: { text: "magnitude" }, tickvals, ticktext: tickvals.map((e) => digits(2 ** e)) };
  const describe = (e, count) => `${count} from ${digits(2 ** e)} to ${digits(2 ** (e + 1))}`;
  const countOf = ({ start, counts }, e) => counts[e - start] ?? 0;

  const size = ({ start, counts, nan, inf }) => (nan + inf ? Infinity : start + counts.length);
  const largest = columns.map(({ members }) => members.map((i) => all[i]).reduce((a, b) => (size(b) > size(a) ? b : a)));
  const history = drawBySteps("history-chart", [{
    type: "heatmap", x: edges, y: exponents.map((e) => e + 0.5), showscale: false, hoverinfo: "text", hoverongaps: false,
    z: exponents.map((e) => largest.map((record) => (countOf(record, e) > 0 ? Math.log10(countOf(record, e)) : null))),
    text: exponents.map((e) => largest.map((record) => `step ${record.step}: ${describe(e, countOf(record, e))}`)),
    colorscale: [[0, colour("few")], [1, colour("many")]],
  }], { xaxis: { showgrid: false }, yaxis: { ...axis } });

  const at = Math.max(records.findLastIndex(({ span }) => span[0] <= histogram.step), 0);
  const { step, rank, zero, nan, inf } = records[at], y = exponents.map((e) => countOf(records[at], e));
  Object.assign(element("record"), { max: records.length - 1, value: at });
  element("record").setAttribute("aria-valuetext", `step ${step}`);
  element("record-label").value = `${step} on rank ${rank}: ${zero} zero, ${nan} NaN, ${inf} infinite`;
  return Promise.all([history, draw("histogram-chart", [{
    type: "bar", x: exponents, y, offset: 0, width: 0.9, marker: { color: colour("blue") },
    hoverinfo: "text", hovertext: exponents.map((e, i) => describe(e, y[i])),
  }], { xaxis: { ...axis }, yaxis: { title: { text: "values" }, type: "log", dtick: 1 } })]);
}

document.addEventListener("input", ({ target }) => {
  if (target.id === "record") histogram.step = histogram.records[target.value]?.step ?? Infinity;
});
