// Turns a view of the run into Plotly's traces and layouts.

const COLORS = { value: "#1b6ca8", expected: "#52606d", limit: "#d55e00", excluded: "#7b61b8" };
const MARKERS = {
  spike: { symbol: "circle", color: "#d1242f" },
  non_finite: { symbol: "x", color: "#1f2933" },
  drift: { symbol: "triangle-up", color: "#e69f00" },
  level_shift: { symbol: "diamond", color: "#009e73" },
};
const PLOT_CONFIG = { responsive: true, displayModeBar: false, showTips: false, doubleClick: false };
const BASE_LAYOUT = {
  font: { family: "system-ui, sans-serif", size: 12, color: "#1f2933" },
  hovermode: "closest",
  hoverlabel: { align: "left" },
};
const GRID = { gridcolor: "#eef0f3", zeroline: false, exponentformat: "e" };
const LOG_AXIS = { type: "log", minorloglabels: "complete" };

// Plotly reads a few HTML tags in its labels.
function plainText(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function shortNumber(value) {
  return String(Number(value.toPrecision(5)));
}

function hoverText(title, numbers, ...notes) {
  const lines = Object.entries(numbers)
    .filter(([name, value]) => name === "value" || Number.isFinite(value))
    .map(([name, value]) => `${name} ${shortNumber(value)}`);
  return [title, ...lines, ...notes].filter(Boolean).map(plainText).join("<br>");
}

// One signal in one view. `view` has the axis `range`, and the switches `log` and `fitOrdinary`.
class SignalFigure {
  constructor(run, signal, view) {
    Object.assign(this, { run, signal, view });
    this.rows = run.rowsIn(view.range);
    this.drawable = view.log ? (value) => value > 0 && value < Infinity : Number.isFinite;
    this.marks = markedEvents(signal.events, this.rows);
    this.limitRows = extremeRows(signal.limit, this.rows, this.drawable);
    [this.low, this.high] = this.valueRange();
  }

  valueRange() {
    const { signal, view } = this;
    let low = Infinity;
    let high = -Infinity;
    const take = (value) => {
      if (!this.drawable(value)) return;
      low = Math.min(low, value);
      high = Math.max(high, value);
    };
    for (let row = this.rows[0]; row < this.rows[1]; row++) {
      if (view.fitOrdinary && signal.flagged[row]) continue;
      take(signal.value[row]);
      take(signal.lowest_rank?.[row]);
      take(signal.highest_rank?.[row]);
    }
    if (!view.fitOrdinary) this.marks.forEach(({ event }) => take(event.value));
    // A detector's first limits are far out, and would flatten all else.
    const limits = Float64Array.from(this.limitRows, (row) => signal.limit[row]).sort();
    for (const share of [0.2, 0.8]) take(limits[Math.floor(share * limits.length)]);
    return low <= high ? [low, high] : [1, 1];
  }

  valueAxis() {
    const [low, high] = [this.low, this.high].map((end) => (this.view.log ? Math.log10(end) : end));
    const margin = 0.08 * high - 0.08 * low || 0.05 * Math.abs(high) || 0.5;
    const scale = this.view.log ? LOG_AXIS : { type: "linear" };
    return { ...GRID, ...scale, range: [low - margin, high + margin], fixedrange: true };
  }

  stepAxis() {
    const { run, view } = this;
    const axis = { ...GRID, range: [...view.range], title: { text: run.unit, standoff: 4 } };
    if (!run.byRow) return { ...axis, exponentformat: "none", separatethousands: true };
    const [from, to] = this.rows;
    const stride = Math.ceil((to - from) / 10);
    const tickvals = [];
    for (let row = from; row < to; row += stride) tickvals.push(row);
    return { ...axis, tickvals, ticktext: tickvals.map((row) => String(run.steps[row])) };
  }

  place(row) {
    return `${this.run.unit} ${this.run.steps[row]}`;
  }

  line(name, column, style, rows = extremeRows(column, this.rows, this.drawable)) {
    const x = rows.map((row) => this.run.x[row]);
    const y = rows.map((row) => column[row]);
    return { name, x, y, mode: "lines", hoverinfo: "skip", ...style };
  }

  eventText({ event: { row, kind, action, value, expected, limit, ranks }, count }) {
    return hoverText(`${this.place(row)}: ${kind}`, { value, expected, limit }, ranks,
      `action: ${action}`, count > 1 && `and ${count - 1} more here`);
  }

  valueTrace() {
    const { value, expected, limit } = this.signal;
    const rows = extremeRows(value, this.rows, this.drawable);
    // A marker and the line under it must say the same, since the mouse may land on either.
    const marked = new Map(this.marks.map((mark) => [mark.event.row, this.eventText(mark)]));
    const text = rows.map((row) => marked.get(row) ??
      hoverText(this.place(row), { value: value[row], expected: expected[row], limit: limit[row] }));
    const mode = rows.length < 60 ? "lines+markers" : "lines";
    const look = { line: { color: COLORS.value, width: 1.4 }, marker: { size: 4 } };
    return this.line("value", value, { ...look, mode, text, hoverinfo: "text" }, rows);
  }

  rankTraces() {
    if (!this.signal.lowest_rank) return [];
    const band = { line: { width: 0 }, legendgroup: "ranks", fillcolor: "rgba(27, 108, 168, 0.2)" };
    return [
      this.line("lowest rank", this.signal.lowest_rank, { ...band, showlegend: false }),
      this.line("range of ranks", this.signal.highest_rank, { ...band, fill: "tonexty" }),
    ];
  }

  // A value that has no place on the axis is marked at its edge.
  eventTrace(kind) {
    const marks = this.marks.filter(({ event }) => event.kind === kind);
    const height = (value) =>
      Number.isNaN(value) ? this.high : Math.min(Math.max(value, this.low), this.high);
    return {
      name: kind.replace("_", " "),
      x: marks.map(({ event }) => this.run.x[event.row]),
      y: marks.map(({ event }) => height(event.value)),
      text: marks.map((mark) => this.eventText(mark)),
      mode: "markers",
      marker: { ...MARKERS[kind], size: 9, line: { color: "#fff", width: 1 } },
      hoverinfo: "text",
    };
  }

  // These lie on a second axis, from 0 at the bottom to 1 at the top.
  backdropTraces() {
    const { run, view } = this;
    const [left, right] = view.range;
    const visible = run.excluded.filter(({ from, to }) => to >= left && from <= right);
    const spans = onePerBucket(visible, ({ from, to }) => [from, to], view.range);
    const inView = run.restarts.filter((row) => row >= left && row <= right);
    const restarts = onePerBucket(inView, (row) => [row], view.range);
    const common = { yaxis: "y2", mode: "lines", hoverinfo: "skip" };
    return [
      {
        ...common, name: "excluded", legendgroup: "excluded", fill: "toself",
        x: spans.flatMap(({ from, to }) => [from, from, to, to, null]),
        y: spans.flatMap(() => [-1, 2, 2, -1, null]),
        fillcolor: "rgba(123, 97, 184, 0.18)", line: { color: "rgba(123, 97, 184, 0.3)", width: 1 },
      },
      {
        ...common, name: "exclusion", legendgroup: "excluded", showlegend: false,
        x: spans.map(({ from, to }) => (Math.max(from, left) + Math.min(to, right)) / 2),
        y: spans.map(() => 0.025),
        text: spans.map(({ text }) => plainText(text)),
        mode: "markers", hoverinfo: "text",
        marker: { symbol: "square", size: 7, color: COLORS.excluded },
      },
      {
        ...common, name: "restart",
        x: restarts.flatMap((row) => [row - 0.5, row - 0.5, null]),
        y: restarts.flatMap(() => [0, 1, null]),
        line: { color: "#7b8794", width: 1, dash: "dot" },
      },
    ];
  }

  traces() {
    const { expected, limit } = this.signal;
    return [
      ...this.rankTraces(),
      this.valueTrace(),
      this.line("expected", expected, { line: { color: COLORS.expected, width: 1 }, opacity: 0.8 }),
      this.line("limit", limit, { line: { color: COLORS.limit, width: 1 } }, this.limitRows),
      ...Object.keys(MARKERS).map((kind) => this.eventTrace(kind)),
      ...this.backdropTraces(),
    ].filter((trace) => trace.x.length > 0);
  }

  layout() {
    return {
      ...BASE_LAYOUT,
      margin: { l: 64, r: 8, t: 26, b: 38 },
      showlegend: true,
      legend: {
        orientation: "h", traceorder: "normal", x: 1, xanchor: "right", y: 1, yanchor: "bottom",
        uirevision: "kept",
      },
      xaxis: this.stepAxis(),
      yaxis: this.valueAxis(),
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    };
  }
}

// False alarms against the smallest spike detected, with a line for each window.
function drawTradeOff(chart, tuning) {
  const steps = tuning.fitted_steps + tuning.held_out_steps;
  const rate = (setting) => (1e4 * (setting.fitted_alarms + setting.held_out_alarms)) / steps;
  const trace = (name, settings, style) => ({
    name,
    x: settings.map(({ spike }) => decodeNumber(spike)),
    y: settings.map(rate),
    text: settings.map((setting) =>
      hoverText(`window ${setting.window}, threshold ${setting.threshold}`, {
        "smallest spike": decodeNumber(setting.spike), "false alarms per 10,000": rate(setting),
      })),
    hoverinfo: "text",
    ...style,
  });
  const windows = [...new Set(tuning.settings.map((setting) => setting.window))];
  const traces = windows.map((size, i) => {
    const color = `hsl(207, 65%, ${78 - (55 * (i + 1)) / windows.length}%)`;
    const settings = tuning.settings.filter((setting) => setting.window === size);
    return trace(`window ${size}`, settings, { mode: "lines", line: { color, width: 1.3 } });
  });
  const point = (symbol, color) => ({ mode: "markers", marker: { symbol, color, size: 12 } });
  traces.push(trace("before", [tuning.before], point("circle-open", "#1f2933")));
  traces.push(trace("chosen", [tuning.chosen], point("star", MARKERS.spike.color)));
  // Far above the budget, the curves hold nothing to choose from.
  const marked = Math.max(rate(tuning.before), rate(tuning.chosen));
  const top = Math.max(6 * tuning.budget, 5e4 / steps, 1.3 * marked);
  const spikes = [tuning.before, tuning.chosen].map(({ spike }) => decodeNumber(spike));
  const range = [0, 1.8 * Math.max(...spikes)];
  const budget = {
    type: "line", name: "budget", showlegend: true,
    xref: "paper", x0: 0, x1: 1, y0: tuning.budget, y1: tuning.budget,
    line: { color: COLORS.limit, width: 1, dash: "dash" },
  };
  return Plotly.newPlot(chart, traces, {
    ...BASE_LAYOUT,
    margin: { l: 64, r: 8, t: 10, b: 44 },
    xaxis: { ...GRID, range, title: { text: "smallest spike detected" } },
    yaxis: { ...GRID, range: [-0.04 * top, top], title: { text: "false alarms per 10,000" } },
    shapes: [budget],
  }, { ...PLOT_CONFIG, doubleClick: "reset" });
}
