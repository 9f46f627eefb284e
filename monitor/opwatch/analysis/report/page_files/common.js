"use strict";
// What all charts share.

const NARROW = matchMedia("(max-width: 700px)"), DARK = matchMedia("(prefers-color-scheme: dark)");

const element = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// Plotly reads some HTML in its labels.
const asText = (text) =>
  String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const shortened = (text) => {
  const [head, tail] = NARROW.matches ? [4, 13] : [16, 31];
  return asText(text.length > head + tail + 1 ? `${text.slice(0, head)}…${text.slice(-tail)}` : text);
};
const digits = (value) => {
  const size = Math.abs(value), rounded = Number(value.toPrecision(3));
  return size && (size < 1e-3 || size >= 1e6) ? rounded.toExponential() : String(rounded);
};
const indices = (count) => Array.from({ length: count }, (_, index) => index);
const extreme = (values, pick) => values.reduce((a, b) => pick(a, b), values[0]);
const spread = (count, most) => indices(count).filter((i) => i % Math.ceil(count / most) === 0);

function draw(id, traces, layout) {
  const axis = { automargin: true, gridcolor: colour("grid"), zeroline: false, exponentformat: "e", fixedrange: true };
  const shared = {
    font: { family: "system-ui, sans-serif", size: NARROW.matches ? 11 : 12, color: colour("ink") },
    paper_bgcolor: colour("paper"), plot_bgcolor: colour("paper"),
    margin: NARROW.matches ? { l: 10, r: 10, t: 30, b: 40 } : { l: 60, r: 20, t: 30, b: 40 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    height: 320, width: element(id).clientWidth,
    uirevision: "kept", // so that a line stays hidden after a click in the legend
    template: { layout: { xaxis: axis, yaxis: axis } },
  };
  const settings = {
    displaylogo: false, modeBarButtons: [["toImage"]], displayModeBar: !NARROW.matches && "hover",
    doubleClick: "autosize", showTips: false, showAxisRangeEntryBoxes: false,
  };
  return Plotly.react(id, traces, { ...shared, ...layout }, settings);
}

// Gives a <select> these [text, value] options, and keeps its choice if that is among them.
function offer(id, options, preferred) {
  const select = element(id), listed = JSON.stringify(options);
  if (select.offered === listed) return;
  const chosen = select.offered ? select.value : preferred;
  select.offered = listed;
  select.replaceChildren(...options.map(([text, value]) => new Option(text, value)));
  if (options.some(([, value]) => value === chosen)) select.value = chosen;
}

// Shows the message in place of the element that follows it, unless there is none.
function explain(id, message) {
  element(id).textContent = message ?? "";
  element(id).hidden = !message;
  element(id).nextElementSibling.hidden = Boolean(message);
  return Boolean(message);
}
