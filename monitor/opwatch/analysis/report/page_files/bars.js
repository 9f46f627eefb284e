"use strict";
// Quantization error by layer, and load by rank.

function drawQuantization(layers) {
  const y = indices(layers.length), decibels = (value) => (Number.isFinite(value) ? value : null);
  const percent = (share) => `${digits(100 * share)}%`;
  const hovertext = layers.map((layer) => [
    `${asText(layer.name)} (${asText(layer.format)})`,
    `${percent(layer.clipped_fraction)} clipped, ${percent(layer.flushed_fraction)} flushed to zero`,
    `worst at step ${layer.worst_step}`,
  ].join("<br>"));
  const common = { y, hovertext, hoverinfo: "x+text" };
  return draw("quantization-chart", [
    { ...common, name: "over the run", type: "bar", orientation: "h", x: layers.map((l) => decibels(l.snr_db)), marker: { color: colour("blue") } },
    { ...common, name: "worst step", mode: "markers", x: layers.map((l) => decibels(l.worst_snr_db)), marker: { color: colour("amber") } },
  ], {
    height: 110 + 18 * layers.length, margin: { l: 10, r: 20, t: 60, b: 20 },
    legend: { orientation: "h", yref: "container", y: 1, yanchor: "top" },
    xaxis: { side: "top", ticksuffix: " dB", rangemode: "tozero" },
    yaxis: {
      range: [layers.length - 0.5, -0.5], showgrid: false, tickvals: y, tickfont: { size: 11 },
      ticktext: layers.map((layer) => shortened(layer.name) + (layer.snr_db === "inf" ? " (lossless)" : "")),
    },
  });
}

function drawBalance(balance) {
  const { ranks = [], busiest = [] } = balance ?? {}, colours = { before: colour("grey"), after: colour("blue") };
  const bars = Object.entries(colours).map(([name, color]) => ({
    name, type: "bar", x: ranks.map(({ rank }) => rank), y: ranks.map((row) => row[name]), marker: { color },
  }));
  const lines = busiest.map((line) => ({ ...shownLine(line), name: line.name, line: { color: colours[line.name], width: 1.5 } }));
  return Promise.all([
    draw("load-chart", bars, { xaxis: { title: { text: "rank" }, type: "category" }, yaxis: { title: { text: "mean cost of a step" } } }),
    drawBySteps("busiest-chart", lines, { yaxis: { title: { text: "busiest rank / mean" } } }),
  ]);
}
