// The fullest tile's memory over the steps, and what is live on it.

const KINDS = {
  resident: ["resident", "weight or state"],
  input: ["temporary", "input"],
  temporary: ["temporary", "temporary"],
  exchange: ["exchange", "from other tiles"],
  code: ["code", "code (estimated)"],
};

async function showLiveness({ memory, summary, steps, operators }) {
  const { liveness, lifetimes, fullest_step } = memory;
  const [code, resident] = [memory.code_bytes, memory.resident_bytes].map((bytes) => bytes[memory.fullest_tile]);
  const operatorAt = (step) => operators[steps[step].operators.at(-1)];

  function list(title, items, isPeak) {
    const kind = (item) => {
      const [colour, words] = KINDS[item.kind] ?? ["code", item.kind];
      return [swatch(colour), words];
    };
    const columns = [
      textColumn("Tensor", "name"),
      textColumn("Kind", "kind", kind),
      figureColumn("On this tile", "size_bytes", size),
    ];
    showTable(byId("live-table"), columns, items, { shown: 8, sortedBy: 2 });
    fill(byId("live-title"), title);
    byId("live-peak").hidden = isPeak;
  }

  const listPeak = () => list(`Live at the peak, ${memory.peak_moment}`, memory.fullest_tensors, true);

  function listAt({ step, received_bytes }) {
    if (step === fullest_step) return listPeak();
    const items = [
      ...lifetimes
        .filter(([, , first, last]) => first <= step && step <= last)
        .map(([name, kind, , , size_bytes]) => ({ name, kind, size_bytes })),
      { name: "received data", kind: "exchange", size_bytes: received_bytes },
      { name: "code and vertex state", kind: "code", size_bytes: code },
    ];
    const { name, type } = operatorAt(step);
    list(
      `Live in step ${step} (${type} ${name})`,
      items.filter((item) => item.size_bytes),
      false,
    );
  }

  fill(byId("liveness-title"), `What the fullest tile, ${memory.fullest_name}, holds at each step`);
  fill(
    byId("liveness-remarks"),
    lifetimes.length > 0 && "Click a step to list what is live in it. ",
    liveness.length < steps.length && "Only the steps of this tile's chip are drawn.",
  );
  byId("live-peak").onclick = listPeak;
  listPeak();

  const x = liveness.map((moment) => moment.step);
  const layer = (name, colour, bytes) => memoryLayer(name, colour, x, liveness.map(bytes));
  const nameAt = (step) => literal(shortened(operatorAt(step).name, 50));
  const traces = [
    layer("code", "code", () => code),
    layer("weights", "resident", () => resident),
    layer("temporary", "temporary", (moment) => moment.held_bytes - moment.received_bytes - resident - code),
    layer("received", "exchange", (moment) => moment.received_bytes),
    {
      x,
      y: x.map(() => 0),
      text: x.map(nameAt),
      mode: "none",
      showlegend: false,
      hovertemplate: "%{text}<extra></extra>",
    },
  ];
  const layout = { ...memoryLayout(summary.memory), xaxis: countingAxis("step", steps.length) };
  // A limit far above would leave the steps too flat to tell apart.
  if (summary.memory.max_tile_bytes < summary.memory.tile_capacity / 2) {
    layout.yaxis.range = [0, (1.25 * summary.memory.max_tile_bytes) / KIB];
    layout.annotations = [];
  }
  if (fullest_step !== null) {
    layout.annotations.push({ text: "peak", x: fullest_step, y: summary.memory.max_tile_bytes / KIB, ax: 32, ay: -8 });
  }
  const chart = await draw("liveness-chart", MEMORY_HEIGHT, traces, layout);
  if (lifetimes.length) chart.on("plotly_click", ({ points }) => listAt(liveness[x.indexOf(points[0].x)]));
}
