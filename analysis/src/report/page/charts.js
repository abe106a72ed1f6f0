// Turns a view of the run into Plotly's traces and layouts.

const COLORS = {
  value: "#1b6ca8", expected: "#52606d", limit: "#d55e00", excluded: "#7b61b8",
  abandoned: "#c2255c", validation: "#0b7a53",
};
const MARKERS = {
  spike: { symbol: "circle", color: "#d1242f" },
  non_finite: { symbol: "x", color: "#1f2933" },
  drift: { symbol: "triangle-up", color: "#e69f00" },
  level_shift: { symbol: "diamond", color: "#009e73" },
  dropped_samples: { symbol: "triangle-down", color: "#7b61b8" },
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

// One chart in one view. `view` has the axis `range`, and the switches `log` and `fitOrdinary`.
// A subclass passes the values that must be in sight to `include`, and gives `ownTraces`.
class Figure {
  constructor(run, view) {
    Object.assign(this, { run, view, low: Infinity, high: -Infinity });
    this.drawable = view.log ? (value) => value > 0 && value < Infinity : Number.isFinite;
    this.abandoned = run.abandonedIn(view.range);
  }

  include(value) {
    if (!this.drawable(value)) return;
    this.low = Math.min(this.low, value);
    this.high = Math.max(this.high, value);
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
    const [from, to] = run.kept.rowsIn(view.range);
    const stride = Math.ceil((to - from) / 10);
    const tickvals = [];
    for (let row = from; row < to; row += stride) tickvals.push(row);
    return { ...axis, tickvals, ticktext: tickvals.map((row) => String(run.kept.steps[row])) };
  }

  place(track, row) {
    return `${this.run.unit} ${track.steps[row]}${track.isAbandoned ? ", abandoned" : ""}`;
  }

  // One trace through a column of each of some tracks, with a gap between them.
  line(name, tracks, columnOf, style, textAt) {
    const trace = { name, x: [], y: [], text: [], mode: "lines", hoverinfo: textAt ? "text" : "skip" };
    for (const track of tracks) {
      const { range } = this.view;
      const column = columnOf(track);
      const rows = extremeRows(column, track.rowsIn(range), this.drawable, track.bucketsIn(range));
      if (trace.x.length > 0) for (const list of [trace.x, trace.y, trace.text]) list.push(null);
      for (const row of rows) {
        trace.x.push(track.x[row]);
        trace.y.push(column[row]);
        trace.text.push(textAt?.(track, row));
      }
    }
    return { ...trace, ...style };
  }

  // Markers for values that few rows have.
  dots(name, tracks, pairsOf, marker) {
    const [left, right] = this.view.range;
    const inView = tracks.flatMap((track) => pairsOf(track)
      .filter(([row, value]) => track.x[row] >= left && track.x[row] <= right && this.drawable(value))
      .map(([row, value]) => ({ track, row, value })));
    const rows = extremeRows(inView.map(({ value }) => value), [0, inView.length], this.drawable);
    const dots = rows.map((row) => inView[row]);
    return {
      name, marker, mode: "markers", hoverinfo: "text",
      x: dots.map(({ track, row }) => track.x[row]),
      y: dots.map(({ value }) => value),
      text: dots.map(({ track, row, value }) => hoverText(this.place(track, row), { [name]: value })),
    };
  }

  // The traces, which all count toward the axis.
  inSight(...traces) {
    for (const { y } of traces) for (const value of y) if (value !== null) this.include(value);
    return traces;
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
    const own = this.ownTraces();
    if (this.low > this.high) this.low = this.high = 1;
    return [...own, ...this.markers(), ...this.backdropTraces()].filter(({ x }) => x.length > 0);
  }

  // These are placed once the axis is known.
  markers() {
    return [];
  }

  // After `traces`.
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

class SignalFigure extends Figure {
  constructor(run, view, index) {
    super(run, view);
    this.index = index;
    this.marks = [run.kept, ...this.abandoned].flatMap((track) =>
      markedEvents(track.signals[index].events, track.rowsIn(view.range), track.bucketsIn(view.range))
        .map((mark) => ({ ...mark, track })));
  }

  column(name) {
    return (track) => track.signals[this.index][name];
  }

  includeValues(limits) {
    const { run, view } = this;
    const signal = run.kept.signals[this.index];
    const [from, to] = run.kept.rowsIn(view.range);
    for (let row = from; row < to; row++) {
      if (view.fitOrdinary && signal.flagged[row]) continue;
      this.include(signal.value[row]);
      this.include(signal.lowest_rank?.[row]);
      this.include(signal.highest_rank?.[row]);
    }
    // The loss of a dropped sample is no value of the batch.
    const marks = view.fitOrdinary ? [] : this.marks.filter(({ event }) => event.action !== "drop");
    for (const { event } of marks) this.include(event.value);
    // A detector's first limits are far out, and would flatten all else.
    const sorted = Float64Array.from(limits).sort();
    for (const share of [0.2, 0.8]) this.include(sorted[Math.floor(share * sorted.length)]);
  }

  eventText({ track, event: { row, kind, action, value, expected, limit, ranks, remark }, count }) {
    return hoverText(`${this.place(track, row)}: ${kind}`, { value, expected, limit }, ranks,
      `action: ${action}`, remark, count > 1 && `and ${count - 1} more here`);
  }

  valueLine(name, tracks, color) {
    // A marker and the line under it must say the same, since the mouse may land on either.
    const marked = new Map(tracks.map((track) => [track, new Map()]));
    for (const mark of this.marks) marked.get(mark.track)?.set(mark.event.row, mark);
    const textAt = (track, row) => {
      const { value, expected, limit } = track.signals[this.index];
      const mark = marked.get(track).get(row);
      return mark ? this.eventText(mark) : hoverText(this.place(track, row),
        { value: value[row], expected: expected[row], limit: limit[row] });
    };
    const look = { line: { color, width: 1.4 }, marker: { size: 4 } };
    const trace = this.line(name, tracks, this.column("value"), look, textAt);
    return { ...trace, mode: trace.x.length < 60 ? "lines+markers" : "lines" };
  }

  rankTraces() {
    const kept = [this.run.kept];
    if (!this.column("lowest_rank")(this.run.kept)) return [];
    const band = { line: { width: 0 }, legendgroup: "ranks", fillcolor: "rgba(27, 108, 168, 0.2)" };
    return [
      this.line("lowest rank", kept, this.column("lowest_rank"), { ...band, showlegend: false }),
      this.line("range of ranks", kept, this.column("highest_rank"), { ...band, fill: "tonexty" }),
    ];
  }

  ownTraces() {
    const kept = [this.run.kept];
    const thin = (color) => ({ line: { color, width: 1 } });
    const limit = this.line("limit", kept, this.column("limit"), thin(COLORS.limit));
    const abandoned = this.valueLine("abandoned", this.abandoned, COLORS.abandoned);
    const validation = this.dots("validation", this.run.names[this.index] === "loss" ? kept : [],
      (track) => track.validation, { symbol: "square", size: 6, color: COLORS.validation });
    this.includeValues(limit.y);
    this.inSight(validation, ...(this.view.fitOrdinary ? [] : [abandoned]));
    return [
      ...this.rankTraces(),
      abandoned,
      this.valueLine("value", kept, COLORS.value),
      this.line("expected", kept, this.column("expected"), { ...thin(COLORS.expected), opacity: 0.8 }),
      limit,
      validation,
    ];
  }

  // A value that has no place on the axis is marked at its edge.
  markers() {
    const height = (value) =>
      Number.isNaN(value) ? this.high : Math.min(Math.max(value, this.low), this.high);
    const nameOf = ({ event }) => (event.action === "drop" ? "dropped_samples" : event.kind);
    return Object.entries(MARKERS).map(([name, marker]) => {
      const marks = this.marks.filter((mark) => nameOf(mark) === name);
      return {
        name: name.replace("_", " "),
        x: marks.map(({ track, event }) => track.x[event.row]),
        y: marks.map(({ event }) => height(event.value)),
        text: marks.map((mark) => this.eventText(mark)),
        mode: "markers",
        marker: { ...marker, size: 9, line: { color: "#fff", width: 1 } },
        hoverinfo: "text",
      };
    });
  }
}

// What the schedule asked for, the guard's cap, and the rate that was applied.
class RateFigure extends Figure {
  // A cap is often a small fraction of the schedule's peak, but a log axis has no place for 0. A
  // schedule may begin and end there.
  constructor(run, view) {
    super(run, { ...view, log: !run.kept.rates.applied.subarray(1, -1).includes(0) });
  }

  ownTraces() {
    const kept = [this.run.kept];
    const column = (name) => (track) => track.rates[name];
    const textAt = (track, row) => {
      const { applied, scheduled, cap } = track.rates;
      return hoverText(this.place(track, row),
        { applied: applied[row], schedule: scheduled[row], cap: cap[row] });
    };
    const line = (name, tracks, key, style) => this.line(name, tracks, column(key), { line: style }, textAt);
    return this.inSight(
      line("schedule", kept, "scheduled", { color: COLORS.expected, width: 1, dash: "dash" }),
      line("abandoned", this.abandoned, "applied", { color: COLORS.abandoned, width: 1.4 }),
      line("cap", kept, "cap", { color: "rgba(213, 94, 0, 0.4)", width: 5, shape: "hv" }),
      line("applied", kept, "applied", { color: COLORS.value, width: 1.4 }));
  }
}

// The same data under two sets of weights, wherever an experiment has compared them.
class ProbeFigure extends Figure {
  ownTraces() {
    const { kept } = this.run;
    const present = (track) => track.probe;
    return this.inSight(
      this.dots("older weights", [kept, ...this.abandoned], (track) => track.olderProbe,
        { symbol: "circle-open", size: 8, color: COLORS.expected }),
      this.dots("present weights", [kept], present, { size: 7, color: COLORS.value }),
      this.dots("abandoned weights", this.abandoned, present, { size: 7, color: COLORS.abandoned }));
  }
}
