// The run's data, and how a stretch of it is thinned out for the screen.

// A view has at most this many buckets, each drawn as its lowest and its highest value.
const BUCKETS = 1000;

function decodeBase64(base64) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(base64);
  const text = atob(base64);
  const raw = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) raw[i] = text.charCodeAt(i);
  return raw;
}

function decodeColumn({ bytes, base64 }) {
  const { buffer } = decodeBase64(base64);
  return bytes === 4 ? new Float32Array(buffer) : new Float64Array(buffer);
}

// JSON has no NaN or infinity, so those come as text.
function decodeNumber(value) {
  return typeof value === "number" ? value : Number(value.replace("inf", "Infinity"));
}

// The first index in [from, to) at which `reached` holds, or `to`. It must hold from there on.
function bisect(from, to, reached) {
  while (from < to) {
    const middle = (from + to) >>> 1;
    if (reached(middle)) to = middle;
    else from = middle + 1;
  }
  return from;
}

function decodeColumns(columns) {
  return Object.fromEntries(Object.entries(columns).map(([name, each]) => [name, decodeColumn(each)]));
}

function decodeSignal(signal) {
  const columns = decodeColumns(signal.columns);
  const events = signal.events.map(([row, kind, action, value, expected, limit, ranks, remark]) => ({
    row, kind, action, ranks, remark,
    value: decodeNumber(value), expected: decodeNumber(expected), limit: decodeNumber(limit),
  }));
  const flagged = new Uint8Array(columns.value.length);
  for (const event of events) flagged[event.row] = 1;
  return { ...columns, events, flagged };
}

// Rows that follow each other: the history that the run kept, or a stretch that it abandoned.
class Track {
  constructor(data, { byRow = false, isAbandoned = false }) {
    this.isAbandoned = isAbandoned;
    this.steps = decodeColumn(data.steps);
    this.rows = this.steps.length;
    this.x = byRow ? Float64Array.from(this.steps.keys()) : this.steps;
    this.signals = data.signals.map(decodeSignal);
    this.rates = data.rates && decodeColumns(data.rates);
    // Each is a list of [row, value].
    this.validation = data.validation ?? [];
    this.probe = data.probe ?? [];
    this.olderProbe = data.older_probe ?? [];
  }

  // The rows in a range of the axis, and one more on each side for the line to run to.
  rowsIn([left, right]) {
    const from = bisect(0, this.rows, (row) => this.x[row] >= left);
    const to = bisect(from, this.rows, (row) => this.x[row] > right);
    return [Math.max(from - 1, 0), Math.min(to + 1, this.rows)];
  }

  // Its share of a view's buckets.
  bucketsIn([left, right]) {
    const width = Math.min(this.x.at(-1), right) - Math.max(this.x[0], left);
    return this.isAbandoned ? Math.ceil((BUCKETS * (width + 1)) / (right - left)) : BUCKETS;
  }
}

class Run {
  constructor(data) {
    this.unit = data.unit;
    this.names = data.signals;
    this.restarts = data.restarts;
    // Steps that come twice cannot be an axis, so a log with restarts is laid out by row.
    this.byRow = this.restarts.length > 0;
    this.kept = new Track(data.kept, { byRow: this.byRow });
    this.abandoned = data.abandoned.map((track) => new Track(track, { isAbandoned: true }));
    this.tracks = [this.kept, ...this.abandoned].filter((track) => track.rows > 0);
    this.excluded = (data.exclusions?.ranges ?? []).flatMap((range) => this.spansOf(range));
  }

  abandonedIn([left, right]) {
    return this.abandoned.filter(({ x }) => x[0] <= right && x.at(-1) >= left);
  }

  // Where on the axis a range of steps lies: once for each time that the run passed it.
  spansOf({ first, last, text }) {
    if (!this.byRow) return [{ from: first - 0.5, to: last + 0.5, text }];
    const { steps, rows } = this.kept;
    const starts = [0, ...this.restarts];
    return starts.flatMap((start, i) => {
      const end = starts[i + 1] ?? rows;
      const from = bisect(start, end, (row) => steps[row] >= first);
      const to = bisect(from, end, (row) => steps[row] > last);
      return from < to ? [{ from: from - 0.5, to: to - 0.5, text }] : [];
    });
  }

  ends() {
    const first = this.tracks.reduce((least, { x }) => Math.min(least, x[0]), Infinity);
    return [first, this.tracks.reduce((most, { x }) => Math.max(most, x.at(-1)), first)];
  }

  // Whether an abandoned stretch would flatten the first signal's kept values on a linear axis.
  wantsLogScale() {
    const highest = (track) => track.signals[0].value.reduce((a, b) => (b > a && b < Infinity ? b : a), 0);
    if (this.names.length === 0 || this.kept.signals[0].value.some((value) => value <= 0)) return false;
    const kept = highest(this.kept);
    return this.abandoned.some((track) => highest(track) > 10 * kept);
  }

  wholeRange() {
    const [first, last] = this.ends();
    const margin = Math.max(0.01 * (last - first), 1);
    return [first - margin, last + margin];
  }

  // A stretch of the axis, with some rows on each side.
  rangeAround(first, last) {
    const { x, rows } = this.kept;
    const [start, end] = this.ends();
    const from = bisect(0, rows, (row) => x[row] >= first);
    const to = bisect(from, rows, (row) => x[row] >= last);
    const margin = Math.max(30, to - from);
    return [Math.min(x[from - margin] ?? start, first) - 1, Math.max(x[to + margin] ?? end, last) + 1];
  }
}

// The rows to draw for a column. Each bucket keeps both extremes, so no spike is dropped.
function extremeRows(column, [from, to], drawable, buckets = BUCKETS) {
  const size = Math.ceil((to - from) / buckets);
  const rows = [];
  for (let start = from; start < to; start += size) {
    let low = -1;
    let high = -1;
    for (let row = start; row < Math.min(start + size, to); row++) {
      const value = column[row];
      if (!drawable(value)) continue;
      if (low < 0 || value < column[low]) low = row;
      if (high < 0 || value > column[high]) high = row;
    }
    if (low >= 0) rows.push(Math.min(low, high));
    if (low !== high) rows.push(Math.max(low, high));
  }
  return rows;
}

// The events to mark: of each kind, the one in each bucket that is furthest from what was expected.
function markedEvents(events, [from, to], buckets = BUCKETS) {
  const size = Math.ceil((to - from) / buckets);
  const distance = (event) => Math.abs(event.value - event.expected);
  const marks = new Map();
  const first = bisect(0, events.length, (i) => events[i].row >= from);
  for (let i = first; i < events.length && events[i].row < to; i++) {
    const event = events[i];
    const key = event.kind + (event.action === "drop") + Math.floor((event.row - from) / size);
    const mark = marks.get(key) ?? { event, count: 0 };
    if (distance(event) > distance(mark.event)) mark.event = event;
    mark.count++;
    marks.set(key, mark);
  }
  return [...marks.values()];
}

// Keeps one of those that would be drawn on the same spot.
function onePerBucket(items, place, [left, right]) {
  const kept = new Map();
  for (const item of items) {
    const buckets = place(item).map((x) => Math.floor((BUCKETS * (x - left)) / (right - left)));
    kept.set(String(buckets), item);
  }
  return [...kept.values()];
}
