// Drawing a chart with plotly.js. It reads some HTML in labels, so every text from a run is escaped first.
const DASHES = ["solid", "dot", "dash", "dashdot", "longdash"];
const MARKS = { round: "#cbd5e1", change: "#d97706", warning: "#dc2626" };
const MAX_ROUND_MARKS = 20;
const MAX_ROUND_LABELS = 6;
const literal = (text) => text.replace(/[&<>]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const every = (items, most) => items.filter((_, index) => index % Math.ceil(items.length / most) === 0);

// With one run, colours tell the curves apart. With several, colours tell the runs apart, and dashes the curves.
function traceOf(chart, series, { runs, colours }) {
  const names = [...new Set(chart.series.map((each) => each.name))];
  const [index, isAlone] = [names.indexOf(series.name), runs.length === 1];
  const colour = colours[(isAlone ? index : series.run) % colours.length];
  const name = [isAlone ? "" : runs[series.run].name, isAlone || names.length > 1 ? series.name : ""];
  const shown = (value) => (chart.is_share ? `${(100 * value).toFixed(1)}%` : `${Number(value.toPrecision(4))}`);
  const points = series.points.filter((point) => point.y !== null);
  const trace = {
    name: literal(name.filter(Boolean).join(": ")),
    x: points.map((point) => point.x),
    y: points.map((point) => point.y),
    marker: { color: colour, size: 6 },
  };
  if (series.kind === "bars") return { ...trace, type: "bar", orientation: "h", hovertemplate: "%{x:.1f} s" };
  const hasInterval = (point) => typeof point.low === "number";
  const hover = (point) => {
    const interval = hasInterval(point) ? ` (${shown(point.low)} to ${shown(point.high)})` : "";
    const place = `${chart.x_title} ${Number(point.x.toPrecision(6))}`;
    return [trace.name, `<b>${shown(point.y)}</b>${interval}`, place, point.note].filter(Boolean).join("<br>");
  };
  return {
    ...trace,
    mode: points.length <= 40 ? "lines+markers" : "lines",
    line: { color: colour, width: 1.7, dash: DASHES[isAlone ? 0 : index % DASHES.length], simplify: false },
    yaxis: series.is_right ? "y2" : "y",
    error_y: {
      visible: points.some(hasInterval),
      array: points.map((point) => (hasInterval(point) ? point.high - point.y : 0)),
      arrayminus: points.map((point) => (hasInterval(point) ? point.y - point.low : 0)),
      color: `${colour}66`,
      thickness: 1.2,
      width: 3,
    },
    hovertext: points.map(hover),
    hoverinfo: "text",
    customdata: points.map((point) => [series.run, point.place]),
  };
}

// The rounds are those of the longest run. Every run has its own changes, warnings and fork point.
function marksOf({ runs, colours }) {
  const starts = (run) => run.marks.filter((mark) => mark.kind === "round" || mark.kind === "change");
  const rounds = runs.map(starts).sort((a, b) => (b.at(-1)?.x ?? 0) - (a.at(-1)?.x ?? 0))[0];
  const events = runs.flatMap((run, number) =>
    run.marks
      .filter((mark) => mark.kind !== "round")
      .map((mark) => ({ ...mark, colour: MARKS[mark.kind] ?? colours[number % colours.length] })),
  );
  const line = ({ kind, x, colour = MARKS.round }) => ({
    type: "line", name: kind, layer: "below", x0: x, x1: x, yref: "paper", y0: 0, y1: 1,
    line: { color: colour, width: kind === "warning" ? 5 : 1.2, dash: kind === "fork" ? "dash" : "solid" },
    opacity: kind === "warning" ? 0.3 : 1,
  });
  const label = ({ x, text, colour }) => ({
    x, text, yref: "paper", y: colour ? 0 : 1, xanchor: colour ? "right" : "left", yanchor: "bottom",
    showarrow: false, font: { size: 10, color: colour ?? "#64748b" },
  });
  const drawn = every(rounds, MAX_ROUND_MARKS).map((mark) => ({ ...mark, kind: "round" }));
  const named = every(events.filter((mark) => mark.kind !== "change"), MAX_ROUND_LABELS);
  return { shapes: [...drawn, ...events].map(line), annotations: [...every(drawn, MAX_ROUND_LABELS), ...named].map(label) };
}

async function drawChart(element, chart, data, open) {
  const { shapes, annotations } = chart.x_title === "step" ? marksOf(data) : { shapes: [], annotations: [] };
  if (typeof chart.chance === "number") {
    const line = { color: "#64748b", width: 1, dash: "dot" };
    shapes.push({ type: "line", xref: "paper", x0: 0, x1: 1, y0: chart.chance, y1: chart.chance, line });
  }
  const axis = { gridcolor: "#eef2f7", zeroline: false, exponentformat: "e" };
  const isBars = chart.series[0].kind === "bars";
  const traces = chart.series.map((series) => traceOf(chart, series, data));
  const hasLegend = traces.length > 1 || data.runs.length > 1 || ["greedy", "held-out"].includes(traces[0].name);
  // The margins are worked out here, since plotly.js draws a chart again each time that it has to widen one.
  const perRow = Math.max(1, Math.floor((element.clientWidth - 20) / (50 + 6.5 * Math.max(...traces.map((each) => each.name.length)))));
  const legendHeight = hasLegend ? 14 + 19 * Math.ceil(traces.length / perRow) : 0;
  element.style.height = `${240 + legendHeight}px`;
  const layout = {
    margin: { l: isBars ? 104 : 52, r: chart.series.some((each) => each.is_right) ? 48 : 12, t: 20, b: 38 + legendHeight, autoexpand: false },
    font: { family: "system-ui, sans-serif", size: 11, color: "#334155" },
    xaxis: { ...axis, showgrid: chart.x_title !== "step", title: { text: chart.x_title, standoff: 4 } },
    yaxis: { ...axis, ...(chart.is_share && { tickformat: ".3~%", rangemode: "nonnegative" }), ...(isBars && { autorange: "reversed", dtick: 1 }) },
    yaxis2: { ...axis, overlaying: "y", side: "right", showgrid: false, tickmode: "auto" },
    showlegend: hasLegend,
    legend: { orientation: "h", xref: "container", x: 0.03, yref: "container", y: 0, yanchor: "bottom", maxheight: legendHeight + 20 },
    hovermode: "closest",
    hoverdistance: 60,
    shapes,
    annotations,
  };
  await Plotly.newPlot(element, traces, layout, { displayModeBar: false, responsive: true, showTips: false });
  element.on("plotly_click", ({ points: [{ customdata }] }) => customdata?.[1] && open(...customdata));
}
