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

// The charts, which all show the same stretch of the run.
class RunCharts {
  constructor(run) {
    this.run = run;
    this.range = run.wholeRange();
    this.figures = [];
    this.charts = [];
    const addSignal = (index) => this.add(run.names[index], (view) => new SignalFigure(run, view, index));
    if (run.names.length > 0) addSignal(0);
    if (run.kept.rates) this.add("learning rate", (view) => new RateFigure(run, view));
    if (run.tracks.some(({ olderProbe }) => olderProbe.length > 0)) {
      this.add("probe", (view) => new ProbeFigure(run, view),
        "The loss of the same data under two sets of weights. Where older weights do better, " +
        "the model is damaged. Where they do not, the data is only hard.");
    }
    for (let index = 1; index < run.names.length; index++) addSignal(index);
  }

  add(textContent, figureOf, hint) {
    addElement(byId("signals"), "h3", { textContent });
    if (hint) addParagraphs(byId("signals"), [hint], "hint");
    this.figures.push(figureOf);
    this.charts.push(addElement(byId("signals"), "div", { className: "chart" }));
  }

  async start() {
    byId("log-scale").checked = this.run.wantsLogScale();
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
    return Promise.all(this.figures.map((figureOf, i) => {
      const figure = figureOf(view);
      return Plotly.react(this.charts[i], figure.traces(), figure.layout(), PLOT_CONFIG);
    }));
  }

  zoomTo({ first, last }) {
    this.show(this.run.rangeAround(first, last));
    byId("run").scrollIntoView();
  }
}

function shown(id) {
  return Object.assign(byId(id), { hidden: false });
}

function addButton(parent, textContent, onclick) {
  return addElement(parent, "button", { type: "button", textContent, onclick });
}

function showStory({ opening, episodes, closing }, charts) {
  const section = byId("story");
  addElement(section, "p", { id: "opening", textContent: opening });
  const list = addElement(section, "ul");
  for (const episode of episodes) {
    const item = addElement(list, "li");
    if (episode.cause) addElement(item, "span", { className: "cause", textContent: episode.cause });
    addElement(item, "span", { className: "episode", textContent: episode.text });
    if ("first" in episode) addButton(item, "Show", () => charts.zoomTo(episode));
  }
  if (closing) addParagraphs(section, [closing]);
}

function showNextSteps(steps) {
  if (steps.length === 0) return;
  const list = addElement(shown("next"), "ul");
  for (const { why, command } of steps) {
    const item = addElement(list, "li");
    addParagraphs(item, [why]);
    if (!command) continue;
    const line = addElement(item, "p");
    addElement(line, "code", { textContent: command });
    // A page that is served over plain HTTP has no clipboard.
    if (navigator.clipboard) addButton(line, "Copy", () => navigator.clipboard.writeText(command));
  }
}

function showIncidents({ incidents, summary, caveats }, charts) {
  const section = byId("incidents");
  byId("summary").textContent = summary;
  addParagraphs(section, caveats, "hint");
  if (incidents.groups.length === 0) return;
  addParagraphs(section, ["Click one to zoom to it."], "hint");
  addTable(section, incidents, (incident) => charts.zoomTo(incident));
}

function showSamples({ samples, samples_csv: csv }) {
  if (samples.groups.length === 0) return;
  const section = shown("samples");
  const line = addElement(section, "p", { textContent: "The index is that in the loader's dataset, which may be a subset of yours. " });
  const href = URL.createObjectURL(new Blob([csv], { type: "text/csv" }));
  addElement(line, "a", { href, download: "dropped_samples.csv", textContent: "Save as CSV" });
  addTable(section, samples);
}

function showRecord(record) {
  showSamples(record);
  if (record.ranks.groups.length > 0) {
    addParagraphs(shown("ranks"), record.culprits);
    addTable(byId("ranks"), record.ranks);
  }
  addParagraphs(shown("exclusions"), [record.summary]);
  if (record.table.groups.length > 0) addTable(byId("exclusions"), record.table);
}

async function showTuning({ signals, warnings, verdict }) {
  const section = shown("tuning");
  if (verdict) addParagraphs(section, [verdict]);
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
  const charts = new RunCharts(new Run(data));
  showStory(data.story, charts);
  showNextSteps(data.story.next_steps);
  showIncidents(data, charts);
  if (data.exclusions) showRecord(data.exclusions);
  await charts.start();
  if (data.tuning) await showTuning(data.tuning);
  document.body.dataset.state = "drawn";
}

showReport(JSON.parse(byId("data").textContent));
