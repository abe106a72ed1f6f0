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
