// The step that is picked: its operator, its split, and the balance of its tiles.

function showStep(data, number, microBatch) {
  const step = data.steps[number];
  const operators = [...new Set(step.operators)].map((row) => data.operators[row]);
  const tiles = data.chip.tiles * step.chips.length;
  const phases = PHASES.toReversed().filter((phase) => step[phase]);
  const balance = `the slowest takes ${count(step.compute)} cycles, the average ${count(step.mean_cycles)}`;
  fill(byId("step-title"), `Step ${number}: ${step.name}`);
  fill(
    byId("step-facts"),
    facts([
      [operators.length > 1 ? "Operators, fused" : "Operator", operators.map((each) => `${each.name} (${each.type})`).join(", ")],
      data.chips.length > 1 && ["Where", step.chips.map((chip) => `chip ${chip}`).join(" to ")],
      microBatch >= 0 && data.summary.micro_batches > 1 && ["Micro-batch", count(microBatch)],
      ["Cycles", `${count(tripCycles(step))} = ${phases.map((phase) => `${count(step[phase])} ${phase}`).join(" + ") || 0}`],
      step.trips > 1 && ["Repeats", `${count(step.trips)} times; these figures are for one`],
      step.split && ["Work is split", step.split],
      step.busy_tiles > 0 && ["Balance", `${count(step.busy_tiles)} of ${counted(tiles, "tile")} compute; ${balance}`],
      step.link_bytes ? ["Over links", size(step.link_bytes)] : ["Exchanged", size(step.received_bytes)],
    ]),
  );

  // Each bin is drawn from its first tile to its last. The tiles of a receiving chip follow the sender's.
  const bins = binsPerChip(data);
  const firstTile = (bin) => Math.floor(bin / bins) * data.chip.tiles + (bin % bins) * data.tiles_per_bin;
  const x = range(bins * step.chips.length + 1).map((bin) => firstTile(bin) - 0.5);
  const line = (name, values) => ({
    name,
    x,
    y: [...values, values.at(-1)],
    mode: "lines",
    line: { color: theme(name), shape: "hv", width: 1.5 },
    customdata: x.map((edge) => Math.min(edge + 0.5, tiles - 1) % data.chip.tiles),
    hovertemplate: "tile %{customdata}: %{y:,} cycles",
  });
  const lines = [
    line(step.link_bytes ? "link" : "exchange", data.arrays[step.exchange_array]),
    line("compute", data.arrays[step.compute_array]),
  ];
  return draw("balance-chart", 190, lines, {
    xaxis: countingAxis(step.chips.length > 1 ? "tiles of the sender, then of the receiver" : "tile", tiles),
    yaxis: axis("cycles", { rangemode: "tozero", fixedrange: true }),
  });
}
