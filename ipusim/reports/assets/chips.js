// Several chips: what each holds and does, and what the links carry.

const CHIP_ROWS = 8;

function showChips({ chip, chips, links, operators, busiest_wire, summary: { cycles, memory } }) {
  const layer = (row) => (row === undefined ? "–" : operatorLink(operators[row], operators[row].node));
  const fullest = ({ max_tile_bytes: bytes }) =>
    element(
      "span",
      { className: bytes > memory.tile_capacity ? "bad" : "" },
      `${share(bytes, memory.tile_capacity)} full`,
    );
  const hasRoles = chips[0].weight_bytes !== null;
  const hasState = hasRoles && chips.some((load) => load.weight_bytes < load.resident_bytes);
  const copies = chip.replicas * chip.tensor_parallel;
  const bubbles = (load) => cycles.total - load.busy_cycles;
  showTable(
    byId("chip-table"),
    [
      { title: "Chip", show: (load) => count(chips.indexOf(load)), isText: true },
      { title: "First node", show: (load) => layer(load.ends[0]), isText: true },
      { title: "Last node", show: (load) => layer(load.ends[1]), isText: true },
      { title: "Operators", show: (load) => count(load.operators.length) },
      { title: "Busy", show: (load) => share(load.busy_cycles, cycles.total) },
      {
        title: "",
        show: (load) =>
          bar(
            [
              ["ink", load.busy_cycles],
              ["rule", bubbles(load)],
            ],
            cycles.total,
          ),
      },
      { title: "Bubbles", show: (load) => counted(bubbles(load), "cycle") },
      { title: hasRoles ? "Weights" : "Resident", show: (load) => size(load.weight_bytes ?? load.resident_bytes) },
      hasState && { title: "State", show: (load) => size(load.resident_bytes - load.weight_bytes) },
      { title: "Fullest tile", show: fullest },
    ].filter(Boolean),
    chips,
    { shown: CHIP_ROWS },
  );
  fill(
    byId("chips-caption"),
    chips.length > 1 && [
      "Each chip holds the nodes from its first to its last, in the order of the forward pass; ",
      element("code", {}, "--pin NODE=CHIP"),
      " moves one. Bubbles are the cycles in which a chip waits for another. ",
    ],
    hasState && "State is what else stays on the tiles, such as an optimiser's moments or a cache. ",
    chip.tensor_parallel > 1 &&
      `Each row stands for ${chip.tensor_parallel} chips, which do its work on their shares of the tensors. `,
    chip.replicas > 1 &&
      `${chip.replicas} replicas each do this work on a part of the batch, and this table shows the first.`,
  );
  if (!links.length) return;
  fill(byId("links-caption"), busiest_wire && `The busiest wire leads ${busiest_wire}.`);
  showTable(
    byId("link-table"),
    [
      { title: "Link", show: (link) => link.name, isText: true },
      { title: "Carries", show: (link) => size(link.size_bytes / copies) },
      copies > 1 && { title: `All ${copies} such links`, show: (link) => size(link.size_bytes) },
      { title: "Cycles", show: (link) => count(link.cycles) },
      { title: "Busy", show: (link) => share(link.cycles, cycles.total) },
    ].filter(Boolean),
    links.toSorted((a, b) => b.cycles - a.cycles),
    { shown: CHIP_ROWS },
  );
}
