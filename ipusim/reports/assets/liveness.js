// The fullest tile's memory over the steps of its chip, and what is live on it.

const STEP_TICKS = 8;

async function showLiveness(data) {
  const { memory, summary, steps, operators } = data;
  const { lifetimes, fullest_step, step_layers } = memory;
  const operatorAt = (step) => operators[steps[step].operators.at(-1)];

  function list(title, items, isPeak) {
    const role = ({ layer }) => [swatch(layer in step_layers ? layer : "code"), layerName(data, layer)];
    const columns = [
      textColumn("Tensor", "name"),
      textColumn("Role", "layer", role),
      figureColumn("On this tile", "size_bytes", size),
    ];
    showTable(byId("live-table"), columns, items, { shown: 8, sortedBy: 2 });
    fill(byId("live-title"), title);
    byId("live-peak").hidden = isPeak;
  }

  const listPeak = () => list(`Live at the peak, ${memory.peak_moment}`, memory.fullest_tensors, true);

  /** The step's own tensors, and then what else each layer holds. */
  function listAt(position) {
    const step = memory.steps[position];
    if (step === fullest_step) return listPeak();
    const own = lifetimes
      .filter(([, , first, last]) => first <= step && step <= last)
      .map(([name, layer, , , size_bytes]) => ({ name, layer, size_bytes }));
    const rest = Object.entries(step_layers).map(([layer, bytes]) => ({
      name: { code: "code and vertex state", buffers: "received data and scratch" }[layer] ?? "of other micro-batches",
      layer,
      size_bytes: bytes[position] - sum(own.filter((item) => item.layer === layer).map((item) => item.size_bytes)),
    }));
    const { name, type } = operatorAt(step);
    list(`Live in step ${step} (${type} ${name})`, [...own, ...rest.filter((item) => item.size_bytes > 0)], false);
  }

  fill(byId("liveness-title"), `What the fullest tile, ${memory.fullest_name}, holds at each step`);
  fill(
    byId("liveness-remarks"),
    lifetimes.length > 0 && "Click a step to list what is live in it. ",
    memory.steps.length < steps.length && "Only the steps of this tile's chip are drawn, so their numbers jump. ",
    isPipelined(data) && "What other micro-batches hold meanwhile is included.",
  );
  byId("live-peak").onclick = listPeak;
  listPeak();

  // A step's place is its rank among those of the chip, so that other chips' steps take no room.
  const x = range(memory.steps.length);
  const nameAt = (step) => `step ${step}: ${literal(shortened(operatorAt(step).name, 50))}`;
  const traces = [
    ...Object.entries(step_layers).map(([layer, bytes]) => memoryLayer(layerName(data, layer), layer, x, bytes)),
    {
      x,
      y: x.map(() => 0),
      text: memory.steps.map(nameAt),
      mode: "none",
      showlegend: false,
      hovertemplate: "%{text}<extra></extra>",
    },
  ];
  const tickvals = x.filter((position) => position % Math.ceil(x.length / STEP_TICKS) === 0);
  const ticks = { tickvals, ticktext: tickvals.map((position) => count(memory.steps[position])) };
  const xaxis = countingAxis("step", x.length, memory.steps.length < steps.length ? ticks : {});
  const layout = { ...memoryLayout(summary.memory), xaxis: { ...xaxis, unifiedhovertitle: { text: " " } } };
  // A limit far above would leave the steps too flat to tell apart.
  if (summary.memory.max_tile_bytes < summary.memory.tile_capacity / 2) {
    layout.yaxis.range = [0, (1.25 * summary.memory.max_tile_bytes) / KIB];
    layout.annotations = [];
  }
  if (fullest_step !== null) {
    const peak = { x: memory.steps.indexOf(fullest_step), y: summary.memory.max_tile_bytes / KIB };
    const isLate = peak.x > x.length / 2;
    for (const limit of layout.annotations) limit.x = isLate ? 0 : 1;
    layout.annotations.push({ text: "peak", ...peak, ax: isLate ? -32 : 32, ay: -12 });
  }
  const chart = await draw("liveness-chart", MEMORY_HEIGHT, traces, layout);
  if (lifetimes.length) chart.on("plotly_click", ({ points }) => listAt(points[0].x));
}
