"use strict";

const BLUE = "#2563c9", GREY = "#a3abb8", RED = "#c62828", AMBER = "#d98a00", MAGENTA = "#ff00d4";
const MARKS = {
  finding: [RED, "x"],
  error: [RED, "square"],
  warning: [AMBER, "triangle-up"],
  "non-finite loss": [MAGENTA, "diamond"],
  skipped: [GREY, "circle"],
};

const element = (id) => document.getElementById(id);
// Plotly reads some HTML in its labels.
const asText = (text) =>
  String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const shortened = (text) => asText(text.length > 48 ? `${text.slice(0, 16)}…${text.slice(-31)}` : text);
const digits = (value) => {
  const size = Math.abs(value), rounded = Number(value.toPrecision(3));
  return size && (size < 1e-3 || size >= 1e6) ? rounded.toExponential() : String(rounded);
};
const indices = (count) => Array.from({ length: count }, (_, index) => index);
const extreme = (values, pick) => values.reduce((a, b) => pick(a, b), values[0]);
const spread = (count, most) => indices(count).filter((i) => i % Math.ceil(count / most) === 0);

async function unpack(id) {
  const bytes = Uint8Array.from(atob(element(id).textContent), (c) => c.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate")));
}

function draw(id, traces, layout) {
  const axis = { automargin: true, gridcolor: "#eef0f4", zeroline: false, exponentformat: "e" };
  const shared = {
    font: { family: "system-ui, sans-serif", size: 12, color: "#1f2430" },
    margin: { l: 60, r: 20, t: 30, b: 40 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    height: 320,
    template: { layout: { xaxis: axis, yaxis: axis } },
  };
  const modeBarButtons = [["zoom2d", "pan2d", "resetScale2d", "toImage"]];
  const settings = { responsive: true, displaylogo: false, modeBarButtons };
  return Plotly.react(id, traces, { ...shared, ...layout }, settings);
}

function fill(id, options, onChange) {
  element(id).replaceChildren(...options.map(([text, value]) => new Option(text, value)));
  element(id).addEventListener("input", onChange);
}

function timeline({ loss, duration_s: durations, marks }) {
  const palette = [BLUE, "#0d9488", "#7c3aed", "#65a30d", "#0891b2", "#92400e", "#475569", "#db2777"];
  const lines = (series, yaxis, showlegend) => series.map(({ name, x, y }, index) => ({
    name, x, y, yaxis, showlegend, legendgroup: name, marker: { size: 4 },
    mode: x.length < 60 ? "lines+markers" : "lines", line: { color: palette[index], width: 1.5 },
  }));
  const several = durations.length > 1;
  const marked = Object.entries(marks).map(([name, rows], index) => ({
    name, yaxis: "y3", mode: "markers", showlegend: true, hoverinfo: "x+text",
    x: rows.map((row) => row.step), y: rows.map(() => -index),
    hovertext: rows.map((row) => asText(row.text) + (row.count > 1 ? ` (+${row.count - 1})` : "")),
    marker: { color: MARKS[name][0], symbol: MARKS[name][1], size: 9 },
  }));
  const rules = ["warning", "finding"].flatMap((name) => (marks[name] ?? []).slice(0, 20).map(({ step }) => ({
    type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1,
    line: { color: MARKS[name][0], width: 1, dash: "dot" },
  })));
  const top = 1 - 0.04 * marked.length;
  const show = () => {
    const type = element("timeline-log").checked ? "log" : "linear";
    const traces = [...lines(loss, "y", several), ...lines(durations, "y2", several && !loss.length)];
    return draw("timeline-chart", [...traces, ...marked], {
      height: 380, shapes: rules, hovermode: "closest",
      xaxis: { title: { text: "step" }, anchor: "y2" },
      yaxis: { title: { text: "loss" }, type, domain: [0.3, top], visible: loss.length > 0 },
      yaxis2: { title: { text: "seconds" }, type, rangemode: "tozero", domain: [0, loss.length ? 0.24 : top] },
      yaxis3: { domain: [Math.min(top, 0.99), 1], visible: false, fixedrange: true, range: [0.5 - marked.length, 0.5] },
    });
  };
  element("timeline-log").addEventListener("input", show);
  return show();
}

// How a value becomes a colour, given its row's median, and how a colour's number reads.
const COLOURINGS = {
  relative: {
    of: (value, median) => (median ? Math.log10(Math.max(Math.abs(value / median), 1e-3)) : value ? 1 : 0),
    label: (z) => `×${digits(10 ** z)}`,
  },
  log: { of: (value) => (value ? Math.log10(Math.abs(value)) : -Infinity), label: (z) => digits(10 ** z) },
  linear: { of: (value) => value, label: digits },
};

function median(values) {
  const sorted = values.filter((value) => !Number.isNaN(value)).sort((a, b) => a - b);
  return sorted[sorted.length >> 1] ?? NaN;
}

function moreUnusual(low, high, usual) {
  if (low > 0 && usual > 0) return usual / low > high / usual ? low : high;
  return usual - low > high - usual ? low : high;
}

async function heatMap({ tensors, spans, planes }, bytes, onPick) {
  const count = bytes.length / 3, words = new Uint32Array(count);
  for (let i = 0; i < count; i++) words[i] = (bytes[i] << 24) | (bytes[count + i] << 16) | (bytes[2 * count + i] << 8);
  const cells = new Float32Array(words.buffer);
  const row = (plane, y) => {
    const start = (planes.indexOf(plane) * tensors.length + y) * spans.length;
    return Array.from(cells.subarray(start, start + spans.length));
  };
  const isShare = (name) => !planes.includes(`low ${name}`);
  const steps = spans.map(({ first, last }) => (first === last ? `step ${first}` : `steps ${first} to ${last}`));
  const x = spans.map(({ first, last }) => (first + last) / 2);
  let shown = [];

  function show() {
    const name = element("statistic").value, kind = element("kind").value;
    const colouring = element("colouring").value, { of, label } = COLOURINGS[colouring];
    const wanted = element("name-filter").value.toLowerCase();
    shown = indices(tensors.length).filter((y) =>
      (!kind || tensors[y].kind === kind) && tensors[y].label.toLowerCase().includes(wanted));
    const z = [], broken = [], text = [];
    for (const y of shown) {
      const highs = row(`high ${name}`, y), lows = isShare(name) ? highs : row(`low ${name}`, y);
      const usual = median([...lows, ...highs]), nans = row("high num_nan", y), infs = row("high num_inf", y);
      const bad = nans.map((share, i) => [share > 0 && "NaN", infs[i] > 0 && "infinity"].filter(Boolean));
      z.push(highs.map((high, i) => (Number.isNaN(high) ? null : of(moreUnusual(lows[i], high, usual), usual))));
      broken.push(bad.map((kinds) => (kinds.length ? 1 : null)));
      text.push(highs.map((high, i) => {
        const range = lows[i] < high ? `${digits(lows[i])} to ${digits(high)}` : digits(high);
        const value = Number.isNaN(high) ? "no value" : `${name} ${range}`;
        return [asText(tensors[y].label), steps[i], value, ...bad[i].map((k) => `holds ${k}`)].join("<br>");
      }));
    }
    const finite = z.flat().filter(Number.isFinite);
    let zmin = extreme(finite, Math.min) ?? 0, zmax = extreme(finite, Math.max) ?? 0;
    if (colouring === "relative") zmin = -(zmax = Math.min(Math.max(-zmin, zmax, 0.3), 2));
    if (zmin === zmax) zmax += 1;
    let ticks = indices(5).map((i) => zmin + ((zmax - zmin) * i) / 4);
    if (colouring !== "linear" && zmax - zmin >= 2) {
      const decades = Math.floor(zmax) - Math.ceil(zmin) + 1;
      ticks = spread(decades, 6).map((i) => Math.ceil(zmin) + i);
    }
    const common = { type: "heatmap", x, y: indices(shown.length), text, hoverinfo: "text", hoverongaps: false };
    const labelled = spread(shown.length, Math.max(50, shown.length / 7));
    const rowHeight = Math.max(2, Math.min(18, 700 / shown.length)); // so that no row falls between pixels
    return draw("layers-chart", [
      {
        ...common, zmin, zmax, z: z.map((values) => values.map((v) => (v === -Infinity ? zmin : v))),
        colorscale: colouring === "relative" ? [[0, BLUE], [0.5, "#f4f4f2"], [1, RED]] : "Viridis",
        colorbar: { tickvals: ticks, ticktext: ticks.map(label), thickness: 12, lenmode: "pixels", len: 160, y: 1, yanchor: "top" },
      },
      { ...common, z: broken, zmin: 0, zmax: 1, colorscale: [[0, MAGENTA], [1, MAGENTA]], showscale: false },
    ], {
      height: 80 + Math.max(120, rowHeight * shown.length),
      xaxis: { title: { text: "step" }, showgrid: false },
      yaxis: {
        autorange: "reversed", showgrid: false, ticks: "", tickfont: { size: 11 },
        tickvals: labelled, ticktext: labelled.map((i) => shortened(tensors[shown[i]].label)),
      },
    });
  }

  const names = planes.filter((plane) => plane.startsWith("high ")).map((plane) => plane.slice(5));
  fill("statistic", names.map((name) => [isShare(name) ? `${name} (share)` : name, name]), show);
  fill("kind", [["all", ""], ...[...new Set(tensors.map((tensor) => tensor.kind))].map((kind) => [kind, kind])], show);
  for (const id of ["colouring", "name-filter"]) element(id).addEventListener("input", show);
  await show();
  element("layers-chart").on("plotly_click", ({ points }) => onPick(shown[points[0].y], points[0].x));
}

async function histograms({ tensors: records }, tensors, culprit) {
  const chosen = () => records[element("tensor").value]
    .map(([step, rank, start, counts, zero, nan, inf]) => ({ step, rank, start, counts, zero, nan, inf }));

  function bins() {
    const used = chosen().filter(({ counts }) => counts.length);
    const low = extreme(used.map(({ start }) => start), Math.min) ?? 0;
    const high = extreme(used.map(({ start, counts }) => start + counts.length), Math.max) ?? 1;
    const exponents = indices(high - low).map((i) => low + i);
    const tickvals = spread(exponents.length, 7).map((i) => low + i);
    const axis = { title: { text: "magnitude" }, tickvals, ticktext: tickvals.map((e) => digits(2 ** e)) };
    return { exponents, axis, describe: (e, count) => `${count} from ${digits(2 ** e)} to ${digits(2 ** (e + 1))}` };
  }

  function showRecord() {
    const { step, rank, start, counts, zero, nan, inf } = chosen()[element("record").value];
    const { exponents, axis, describe } = bins(), y = exponents.map((e) => counts[e - start] ?? 0);
    element("record-label").value = `${step} on rank ${rank}: ${zero} zero, ${nan} NaN, ${inf} infinite`;
    return draw("histogram-chart", [{
      type: "bar", x: exponents, y, offset: 0, width: 0.9, marker: { color: BLUE },
      hoverinfo: "text", hovertext: exponents.map((e, i) => describe(e, y[i])),
    }], { xaxis: axis, yaxis: { title: { text: "values" }, type: "log", dtick: 1 } });
  }

  function showTensor(nearStep = Infinity) {
    const all = chosen(), { exponents, axis, describe } = bins();
    const after = all.findIndex(({ step }) => step >= nearStep);
    element("record").max = all.length - 1;
    element("record").value = after < 0 ? all.length - 1 : after;
    const counts = exponents.map((e) => all.map((record) => record.counts[e - record.start] ?? 0));
    const labelled = spread(all.length, 8);
    return Promise.all([showRecord(), draw("history-chart", [{
      type: "heatmap", y: exponents.map((e) => e + 0.5), showscale: false, hoverinfo: "text", hoverongaps: false,
      z: counts.map((row) => row.map((count) => (count ? Math.log10(count) : null))),
      text: counts.map((row, i) => row.map((count, j) => `step ${all[j].step}: ${describe(exponents[i], count)}`)),
      colorscale: [[0, "#c3d6f5"], [1, "#0b2e6b"]],
    }], {
      xaxis: { title: { text: "step" }, showgrid: false, tickvals: labelled, ticktext: labelled.map((i) => all[i].step) },
      yaxis: axis,
    })]);
  }

  fill("tensor", Object.keys(records).map((y) => [tensors[y].label, y]), () => showTensor());
  element("tensor").value = Object.keys(records).find((y) => tensors[y].label === `module:${culprit}`) ?? Object.keys(records)[0];
  element("record").addEventListener("input", showRecord);
  await showTensor();
  return (y, step) => {
    if (!(y in records)) return;
    element("tensor").value = y;
    showTensor(step);
    element("histograms").scrollIntoView({ behavior: "smooth", block: "nearest" });
  };
}

function quantization(layers) {
  const y = indices(layers.length), decibels = (value) => (Number.isFinite(value) ? value : null);
  const percent = (share) => `${digits(100 * share)}%`;
  const hovertext = layers.map((layer) => [
    `${asText(layer.name)} (${asText(layer.format)})`,
    `${percent(layer.clipped_fraction)} clipped, ${percent(layer.flushed_fraction)} flushed to zero`,
    `worst at step ${layer.worst_step}`,
  ].join("<br>"));
  const common = { y, hovertext, hoverinfo: "x+text" };
  return draw("quantization-chart", [
    { ...common, name: "over the run", type: "bar", orientation: "h", x: layers.map((l) => decibels(l.snr_db)), marker: { color: BLUE } },
    { ...common, name: "worst step", mode: "markers", x: layers.map((l) => decibels(l.worst_snr_db)), marker: { color: AMBER } },
  ], {
    height: 110 + 18 * layers.length, margin: { l: 60, r: 20, t: 60, b: 20 },
    legend: { orientation: "h", yref: "container", y: 1, yanchor: "top" },
    xaxis: { side: "top", ticksuffix: " dB", rangemode: "tozero" },
    yaxis: {
      range: [layers.length - 0.5, -0.5], showgrid: false, tickvals: y, tickfont: { size: 11 },
      ticktext: layers.map((layer) => shortened(layer.name) + (layer.snr_db === "inf" ? " (lossless)" : "")),
    },
  });
}

function balance({ ranks, busiest }) {
  const colours = { before: GREY, after: BLUE };
  const bars = Object.entries(colours).map(([name, color]) => ({
    name, type: "bar", x: ranks.map(({ rank }) => rank), y: ranks.map((row) => row[name]), marker: { color },
  }));
  const lines = busiest.map((line) => ({
    ...line, mode: line.x.length < 60 ? "lines+markers" : "lines", line: { color: colours[line.name], width: 1.5 },
  }));
  return Promise.all([
    draw("load-chart", bars, { xaxis: { title: { text: "rank" }, type: "category" }, yaxis: { title: { text: "mean cost of a step" } } }),
    draw("busiest-chart", lines, { xaxis: { title: { text: "step" } }, yaxis: { title: { text: "busiest rank / mean" } } }),
  ]);
}

async function main() {
  const data = await (await unpack("data")).json();
  if (data.timeline) await timeline(data.timeline);
  if (data.layers) {
    const pick = data.histograms ? await histograms(data.histograms, data.layers.tensors, data.culprit) : () => {};
    await heatMap(data.layers, new Uint8Array(await (await unpack("cells")).arrayBuffer()), pick);
  }
  if (data.quantization.length) await quantization(data.quantization);
  if (data.balance) await balance(data.balance);
  document.body.dataset.drawn = "yes";
}

main();
