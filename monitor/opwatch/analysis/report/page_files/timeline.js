"use strict";
// Loss and step time, under rows of marks.

const MARKS = {
  finding: ["red", "x"],
  error: ["red", "square"],
  warning: ["amber", "triangle-up"],
  "non-finite loss": ["magenta", "diamond"],
  skipped: ["grey", "circle"],
  resumed: ["green", "triangle-right"],
};
const RULED = ["warning", "finding", "resumed"], MOST_RULES = 20;

function drawTimeline({ loss, duration_s: durations, marks: logged, resumes = [], replaced = [] }) {
  const [from, to] = steps.shown;
  const palette = [colour("blue"), "#0d9488", "#9061f9", "#65a30d", "#0891b2", "#b4652a", "#718096", "#db2777"];
  const lines = (series, yaxis, showlegend) => series.map((line, index) => {
    const name = typeof line.name === "number" ? `rank ${line.name}` : line.name;
    return { ...shownLine(line), name, yaxis, showlegend, legendgroup: name, line: { color: palette[index % 8], width: 1.5 } };
  });
  const earlier = replaced.map((line, index) => ({
    ...shownLine(line), name: "before a resume", legendgroup: "replaced", showlegend: !index,
    hovertemplate: `attempt ${line.name}, step %{x}: %{y}<extra></extra>`,
    line: { color: colour("grey"), width: 1.5, dash: "dot" },
  }));
  const resumed = resumes.map(({ attempt, step }) => ({ step, text: `attempt ${attempt} begins`, count: 1 }));
  const marks = Object.entries(resumed.length ? { ...logged, resumed } : logged)
    .map(([name, rows]) => [name, rows.filter(({ step }) => from <= step && step <= to)]);
  const marked = marks.map(([name, rows], index) => ({
    name, yaxis: "y3", mode: "markers", showlegend: true, hoverinfo: "x+text", cliponaxis: false,
    x: rows.map((row) => row.step), y: rows.map(() => -index),
    hovertext: rows.map((row) => asText(row.text ?? name) + (row.count > 1 ? ` (+${row.count - 1})` : "")),
    marker: { color: colour(MARKS[name][0]), symbol: MARKS[name][1], size: 9 },
  }));
  const shapes = marks.filter(([name]) => RULED.includes(name)).flatMap(([name, rows]) =>
    rows.slice(0, MOST_RULES).map(({ step }) => ({
      type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1,
      line: { color: colour(MARKS[name][0]), width: 1, dash: "dot" },
    })));
  const several = durations.length > 1, top = 1 - 0.04 * marked.length;
  const type = element("timeline-log").checked ? "log" : "linear";
  const traces = [...lines(loss, "y", several), ...lines(durations, "y2", several && !loss.length), ...earlier, ...marked];
  return drawBySteps("timeline-chart", traces, {
    height: 380, shapes, hovermode: "closest",
    xaxis: { anchor: "y2" },
    yaxis: { title: { text: "loss" }, type, domain: [0.3, top], visible: loss.length > 0 },
    yaxis2: { title: { text: "seconds" }, type, rangemode: "tozero", domain: [0, loss.length ? 0.24 : top] },
    yaxis3: { domain: [Math.min(top, 0.99), 1], visible: false, range: [0.5 - marked.length, 0.5] },
  });
}
