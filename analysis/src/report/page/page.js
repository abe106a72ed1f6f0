// Fills in the page. All text from the log goes in as text nodes, never as markup.

const byId = (id) => document.getElementById(id);

function addElement(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function addParagraphs(parent, sentences, className = "") {
  for (const textContent of sentences) addElement(parent, "p", { textContent, className });
}

function addTableRow(parent, tag, columns, cells) {
  const row = addElement(parent, "tr");
  cells.forEach((textContent, i) => {
    const runsOn = i === cells.length - 1 && cells.length < columns.length;
    const className = runsOn ? "runs-on" : columns[i].numeric ? "numeric" : "";
    addElement(row, tag, { textContent, className, colSpan: runsOn ? columns.length - i : 1 });
  });
}

// Each group of rows becomes a body of the table. A long table grows on request.
function addTable(parent, { columns, groups }, onChoose) {
  const GROUPS_AT_ONCE = 50;
  const frame = addElement(parent, "div", { className: "table" });
  const table = addElement(frame, "table");
  addTableRow(addElement(table, "thead"), "th", columns, columns.map(({ title }) => title));
  const more = addElement(frame, "button", { type: "button" });
  more.onclick = () => {
    const shown = table.tBodies.length;
    for (const group of groups.slice(shown, Math.max(GROUPS_AT_ONCE, 4 * shown))) {
      const body = addElement(table, "tbody");
      for (const cells of group.rows) addTableRow(body, "td", columns, cells);
      if (!onChoose) continue;
      body.tabIndex = 0;
      body.onclick = () => onChoose(group);
      body.onkeydown = ({ key }) => key === "Enter" && onChoose(group);
    }
    more.textContent = `Show more (${groups.length - table.tBodies.length} left)`;
    more.hidden = table.tBodies.length === groups.length;
  };
  more.onclick();
}

// The signals' charts, which all show the same stretch of the run.
class RunCharts {
  constructor(run) {
    this.run = run;
    this.range = run.wholeRange();
    this.charts = run.signals.map((signal) => {
      addElement(byId("signals"), "h3", { textContent: signal.name });
      return addElement(byId("signals"), "div", { className: "chart" });
    });
  }

  async start() {
    await this.show(this.range);
    const reset = () => this.show(this.run.wholeRange());
    for (const chart of this.charts) {
      chart.on("plotly_doubleclick", reset);
      chart.on("plotly_relayout", (change) => {
        if (Object.keys(change).some((key) => key.startsWith("xaxis.range"))) {
          this.show(chart.layout.xaxis.range);
        }
      });
    }
    byId("reset").onclick = reset;
    byId("log-scale").onchange = byId("fit-ordinary").onchange = () => this.show(this.range);
  }

  show(range) {
    this.range = range;
    const view = { range, log: byId("log-scale").checked, fitOrdinary: byId("fit-ordinary").checked };
    return Promise.all(this.run.signals.map((signal, i) => {
      const figure = new SignalFigure(this.run, signal, view);
      return Plotly.react(this.charts[i], figure.traces(), figure.layout(), PLOT_CONFIG);
    }));
  }

  zoomTo({ first_row: first, last_row: last }) {
    const margin = Math.max(30, last - first);
    const { x, rows } = this.run;
    this.show([x[Math.max(first - margin, 0)] - 1, x[Math.min(last + margin, rows - 1)] + 1]);
    byId("run").scrollIntoView();
  }
}

function showIncidents(incidents, charts) {
  const section = byId("incidents");
  if (incidents.groups.length === 0) return addParagraphs(section, ["None."]);
  addParagraphs(section, ["Click one to zoom to it."], "hint");
  addTable(section, incidents, (incident) => charts.zoomTo(incident));
}

function showExclusions({ sentences, table }) {
  const section = Object.assign(byId("exclusions"), { hidden: false });
  addParagraphs(section, sentences);
  if (table.groups.length > 0) addTable(section, table);
}

async function showTuning({ signals, warnings }) {
  const section = Object.assign(byId("tuning"), { hidden: false });
  addParagraphs(section, warnings, "note");
  for (const tuning of signals) {
    addElement(section, "h3", { textContent: tuning.signal });
    addParagraphs(section, [`Suggested: ${tuning.summary}`]);
    const pair = addElement(section, "div", { className: "trade-off" });
    const chart = addElement(pair, "div", { className: "chart" });
    addTable(pair, tuning.table);
    await drawTradeOff(chart, tuning);
  }
}

async function showReport(data) {
  document.title = `${data.name} - spikeguard report`;
  byId("name").textContent = data.name;
  byId("summary").textContent = data.summary;
  addParagraphs(document.querySelector("header"), data.gaps, "hint");
  const charts = new RunCharts(new Run(data));
  showIncidents(data.incidents, charts);
  if (data.exclusions) showExclusions(data.exclusions);
  await charts.start();
  if (data.tuning) await showTuning(data.tuning);
  document.body.dataset.state = "drawn";
}

showReport(JSON.parse(byId("data").textContent));
