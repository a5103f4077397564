// The step that is picked: its operator, its split, and the balance of its tiles.

function planOf({ flag, is_shared }) {
  return [
    copyable(flag),
    quiet(
      is_shared ? "The node has other products, and this flag forces them all. " : "Other numbers force another plan. ",
      element("code", {}, "ipusim plans"),
      " lists some, with their cycles.",
    ),
  ];
}

function showStep(data, number, microBatch) {
  const step = data.steps[number];
  const operators = [...new Set(step.operators)].map((row) => data.operators[row]);
  const tiles = data.chip.tiles * step.chips.length;
  const phases = PHASES.toReversed().filter((phase) => step[phase]);
  const balance = `the slowest takes ${count(step.compute)} cycles, the average ${count(step.mean_cycles)}`;
  const slowest = (phase) => {
    const position = step.slowest[phase];
    const [chip, tile] = [step.chips[Math.floor(position / data.chip.tiles)], position % data.chip.tiles];
    return `tile ${tile}${data.chips.length > 1 ? ` of chip ${chip}` : ""} in ${phase}`;
  };
  const copies = data.chip.replicas * data.chip.tensor_parallel;
  const timed = ["compute", "exchange"].filter((phase) => step[phase]);
  const passes = [...new Set(operators.map((each) => data.words.passes[each.pass]))];
  fill(byId("step-title"), `Step ${number}: ${step.name}`);
  fill(
    byId("step-facts"),
    facts([
      [
        operators.length > 1 ? "Operators, fused" : "Operator",
        operators.map((each) => `${each.name} (${each.type})`).join(", "),
      ],
      hasPasses(data) && ["Pass", passes.join(" and ")],
      data.chips.length > 1 && ["Where", step.chips.map((chip) => `chip ${chip}`).join(" to ")],
      microBatch >= 0 && data.summary.micro_batches > 1 && ["Micro-batch", count(microBatch)],
      [
        "Cycles",
        `${count(tripCycles(step))} = ${phases.map((phase) => `${count(step[phase])} ${phase}`).join(" + ") || 0}`,
      ],
      step.trips > 1 && ["Repeats", `${count(step.trips)} times; these figures are for one`],
      step.split && ["Work is split", step.split],
      step.plan && ["Plan", planOf(step.plan)],
      step.busy_tiles > 0 && ["Balance", `${count(step.busy_tiles)} of ${counted(tiles, "tile")} compute; ${balance}`],
      timed.length > 0 && ["Slowest", timed.map(slowest).join(", and ")],
      step.link_bytes ? ["Over links", size(step.link_bytes / copies)] : ["Exchanged", size(step.received_bytes)],
      step.hops > 0 && ["Mesh", `${size(step.wire_bytes)} on the busiest wire; up to ${counted(step.hops, "hop")}`],
      step.joules > 0 && ["Energy", `${metric(step.joules, "J")}, without idling`],
      step.offchip_bytes > 0 && [
        "On or off the chip",
        size(step.offchip_bytes) + (step.is_background ? ", by the I/O tiles while the others go on" : ""),
      ],
    ]),
  );

  const bins = binsPerChip(data);
  const tileName = (bin) => {
    const first = (bin % bins) * data.tiles_per_bin;
    const last = Math.min(first + data.tiles_per_bin, data.chip.tiles) - 1;
    const chip = data.chips.length > 1 ? ` of chip ${step.chips[Math.floor(bin / bins)]}` : "";
    return (first === last ? `tile ${first}` : `slowest of tiles ${first} to ${last}`) + chip;
  };
  const line = (name, cycles) => {
    const order = range(cycles.length).sort((a, b) => cycles[b] - cycles[a]);
    order.push(order.at(-1)); // The right edge of the last tile.
    return {
      name,
      x: order.map((_, rank) => (rank * tiles) / cycles.length),
      y: order.map((bin) => cycles[bin]),
      text: order.map(tileName),
      mode: "lines",
      line: { color: theme(name), shape: "hv", width: 2 },
      hovertemplate: "%{text}: %{y:,} cycles",
    };
  };
  const lines = [
    line("compute", data.arrays[step.compute_array]),
    line(leavesChip(step) ? "link" : "exchange", data.arrays[step.exchange_array]),
  ];
  return draw("balance-chart", 190, lines, {
    xaxis: countingAxis("tiles, from the slowest to the quickest", tiles, { fixedrange: true }),
    yaxis: axis("cycles", { rangemode: "tozero", fixedrange: true }),
  });
}
