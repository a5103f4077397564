// What all charts have in common.

/** plotly reads tags and entities in labels, and %{…} in hover text, so a model's names pass through this. */
const literal = (text) => text.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);

function axis(title, settings = {}) {
  const text = { text: title, standoff: 8, font: { color: theme("quiet") } };
  return {
    title: text,
    gridcolor: theme("rule"),
    zeroline: false,
    ticklabelstandoff: 3,
    automargin: true,
    ...settings,
  };
}

/** Draws a chart, or changes the one that is there. */
function draw(id, height, traces, layout, config = {}) {
  byId(id).style.height = `${height}px`;
  const common = {
    font: { family: theme("font"), size: 12, color: theme("ink") },
    margin: { l: 10, r: 10, t: 10, b: 10 },
    paper_bgcolor: "rgba(0, 0, 0, 0)",
    plot_bgcolor: "rgba(0, 0, 0, 0)",
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    hoverlabel: { bgcolor: "white", bordercolor: theme("code"), font: { color: theme("ink") }, namelength: -1 },
  };
  return Plotly.react(id, traces, { ...common, ...layout }, { displayModeBar: false, responsive: true, ...config });
}

const MAX_BARS = 64;

/** A layer of a stacked chart of memory: bars if they are few, and else an area, which is quicker to draw. */
function memoryLayer(name, colour, x, bytes) {
  const layer = { name, x, y: bytes.map((each) => each / KIB), hovertemplate: "%{y:,.1f} KiB" };
  if (x.length <= MAX_BARS) return { ...layer, type: "bar", marker: { color: theme(colour) } };
  return { ...layer, mode: "lines", stackgroup: "memory", line: { width: 0, shape: "hvh" }, fillcolor: theme(colour) };
}

/** The axis and the dashed line of a chart of memory. */
function memoryLayout({ tile_capacity, max_tile_bytes }) {
  const limit = tile_capacity / KIB;
  const label = { text: `limit: ${size(tile_capacity)}`, font: { color: theme("bad") }, bgcolor: "white" };
  const line = { color: theme("bad"), dash: "dash", width: 1.5 };
  return {
    yaxis: axis("KiB", { range: [0, 1.12 * Math.max(limit, max_tile_bytes / KIB)], fixedrange: true }),
    shapes: [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: limit, y1: limit, line }],
    annotations: [{ ...label, xref: "paper", x: 1, y: limit, yanchor: "bottom", yshift: 2, showarrow: false }],
    hovermode: "x unified",
    barmode: "stack",
  };
}

/** An axis of tiles or steps, which has no tick between two of them. */
const countingAxis = (title, length, settings = {}) =>
  axis(title, { showgrid: false, tickformat: ",d", dtick: length <= 12 ? 1 : undefined, ...settings });
