"use strict";
// The heat map of tensors by step.

// How a value becomes a colour, given its row's median, and how a colour's number reads.
const COLOURINGS = {
  relative: {
    of: (value, median) => (median ? Math.log10(Math.max(Math.abs(value / median), 1e-3)) : value ? 1 : 0),
    label: (z) => `×${digits(10 ** z)}`,
  },
  log: { of: (value) => (value ? Math.log10(Math.abs(value)) : -Infinity), label: (z) => digits(10 ** z) },
  linear: { of: (value) => value, label: digits },
};

function unpackCells(bytes) {
  const count = bytes.length / 3, words = new Uint32Array(count);
  for (let i = 0; i < count; i++) words[i] = (bytes[i] << 24) | (bytes[count + i] << 16) | (bytes[2 * count + i] << 8);
  return new Float32Array(words.buffer);
}

const known = (values) => values.filter((value) => !Number.isNaN(value));

function median(values) {
  const sorted = known(values).sort((a, b) => a - b);
  return sorted[sorted.length >> 1] ?? NaN;
}

function moreUnusual(low, high, usual) {
  if (low > 0 && usual > 0) return usual / low > high / usual ? low : high;
  return usual - low > high - usual ? low : high;
}

// A name passes if it contains the text, or fits it as a glob, with or without its kind.
function nameFilter(typed) {
  const text = typed.trim().toLowerCase();
  const source = text.replace(/\*+|\[(!?)([^\]\\]+)\]|[^\w]/gu, (part, not, set) => {
    if (set) return `[${not && "^"}${set.replaceAll("^", "\\^")}]`;
    return part[0] === "*" ? ".*" : part === "?" ? "." : part.replace(/[.+^${}()|[\]\\]/, "\\$&");
  });
  let glob = null;
  try {
    glob = new RegExp(`^(\\w+:)?${source}( \\(evaluation\\))?$`, "is");
  } catch { /* A range that runs backwards is no glob, and is looked for as text. */ }
  return (label) => label.toLowerCase().includes(text) || Boolean(glob?.test(label));
}

function colourScale(z, colouring) {
  const finite = z.flat().filter(Number.isFinite);
  let zmin = extreme(finite, Math.min) ?? 0, zmax = extreme(finite, Math.max) ?? 0;
  if (colouring === "relative") zmin = -(zmax = Math.min(Math.max(-zmin, zmax, 0.3), 2));
  else if (zmin === zmax) zmax = zmin + 1;
  let ticks = indices(5).map((i) => zmin + ((zmax - zmin) * i) / 4);
  if (colouring !== "linear" && zmax - zmin >= 2) {
    const decades = Math.floor(zmax) - Math.ceil(zmin) + 1;
    ticks = spread(decades, 6).map((i) => Math.ceil(zmin) + i);
  }
  const place = NARROW.matches
    ? { orientation: "h", len: 0.9, y: 1, yanchor: "bottom", ticklabelposition: "outside", tickangle: 0 }
    : { lenmode: "pixels", len: 160, y: 1, yanchor: "top" };
  return {
    zmin, zmax, z: z.map((values) => values.map((v) => (v === -Infinity ? zmin : v))),
    colorscale: colouring === "relative" ? [[0, colour("blue")], [0.5, colour("usual")], [1, colour("red")]] : "Viridis",
    colorbar: { tickvals: ticks, ticktext: ticks.map(COLOURINGS[colouring].label), thickness: 12, outlinewidth: 0, ...place },
  };
}

function drawLayers(layers, cells) {
  if (!layers) return explain("layers-message", "This attempt has no statistics.");
  const { tensors, spans, planes } = layers, isShare = (name) => !planes.includes(`low ${name}`);
  const names = planes.filter((plane) => plane.startsWith("high ")).map((plane) => plane.slice(5));
  const kinds = [...new Set(tensors.map((tensor) => tensor.kind))].filter(Boolean);
  offer("statistic", names.map((name) => [isShare(name) ? `${name} (share)` : name, name]));
  offer("kind", [["all", ""], ...kinds.map((kind) => [kind, kind])]);

  const [name, kind, colouring, typed] = ["statistic", "kind", "colouring", "name-filter"].map((id) => element(id).value);
  const passes = nameFilter(typed), chart = element("layers-chart");
  const shown = indices(tensors.length).filter((y) => (!kind || tensors[y].kind === kind) && passes(tensors[y].label));
  const { columns, edges } = shownColumns(spans, chart.parentElement.clientWidth / 5);
  const message = !shown.length ? `No ${kind ? `${kind} ` : ""}tensor matches “${typed}”.`
    : !columns.length ? "No statistics were recorded in these steps." : null;
  if (explain("layers-message", message)) return null;

  const row = (plane, y) => {
    const start = (planes.indexOf(plane) * tensors.length + y) * spans.length;
    return Array.from(cells.subarray(start, start + spans.length));
  };
  const merged = (values, pick) => columns.map(({ members }) => extreme(known(members.map((i) => values[i])), pick) ?? NaN);
  const z = [], broken = [], text = [];
  for (const y of shown) {
    const allHighs = row(`high ${name}`, y), allLows = isShare(name) ? allHighs : row(`low ${name}`, y);
    const usual = median([...allLows, ...allHighs]), highs = merged(allHighs, Math.max), lows = merged(allLows, Math.min);
    const [nans, infs] = ["high num_nan", "high num_inf"].map((plane) => merged(row(plane, y), Math.max));
    const bad = nans.map((share, i) => [share > 0 && "holds NaN", infs[i] > 0 && "holds infinity"].filter(Boolean));
    z.push(highs.map((high, i) => (Number.isNaN(high) ? null : COLOURINGS[colouring].of(moreUnusual(lows[i], high, usual), usual))));
    broken.push(bad.map((what) => (what.length ? 1 : null)));
    text.push(highs.map((high, i) => {
      const range = lows[i] < high ? `${digits(lows[i])} to ${digits(high)}` : digits(high);
      const value = Number.isNaN(high) ? "no value" : `${name} ${range}`;
      return [asText(tensors[y].label), stepsInWords(columns[i]), value, ...bad[i]].join("<br>");
    }));
  }
  const common = { type: "heatmap", x: edges, y: indices(shown.length), text, hoverinfo: "text", hoverongaps: false };
  const labelled = spread(shown.length, Math.max(50, shown.length / 7));
  const rowHeight = Math.max(2, Math.min(18, 700 / shown.length)); // so that no row falls between pixels
  const magenta = [[0, colour("magenta")], [1, colour("magenta")]];
  const drawn = drawBySteps("layers-chart", [
    { ...common, ...colourScale(z, colouring) },
    { ...common, z: broken, zmin: 0, zmax: 1, colorscale: magenta, showscale: false },
  ], {
    height: (NARROW.matches ? 110 : 80) + Math.max(120, rowHeight * shown.length),
    xaxis: { showgrid: false },
    yaxis: {
      autorange: "reversed", showgrid: false, ticks: "", tickfont: { size: NARROW.matches ? 10 : 11 },
      tickvals: labelled, ticktext: labelled.map((i) => shortened(tensors[shown[i]].label)),
    },
  });
  chart.removeAllListeners("plotly_click");
  chart.on("plotly_click", ({ points: [{ pointNumber: [y, x] }] }) => pickHistogram(tensors[shown[y]].label, columns[x].last));
  return drawn;
}
