// Several chips: what each holds and does, and what the links carry.

const CHIP_ROWS = 8;

function showChips({ chip, chips, links, operators, busiest_wire, summary: { cycles, memory } }) {
  const layer = (row) => (row === undefined ? "–" : operatorLink(operators[row]));
  const fullest = ({ max_tile_bytes: bytes }) =>
    element(
      "span",
      { className: bytes > memory.tile_capacity ? "bad" : "" },
      `${share(bytes, memory.tile_capacity)} full`,
    );
  const bubbles = (load) => cycles.total - load.busy_cycles;
  showTable(
    byId("chip-table"),
    [
      { title: "Chip", show: (load) => count(chips.indexOf(load)), isText: true },
      { title: "First operator", show: (load) => layer(load.operators[0]), isText: true },
      { title: "Last operator", show: (load) => layer(load.operators.at(-1)), isText: true },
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
      { title: "Weights", show: (load) => size(load.resident_bytes) },
      { title: "Fullest tile", show: fullest },
    ],
    chips,
    { shown: CHIP_ROWS },
  );
  fill(
    byId("chips-caption"),
    chips.length > 1 &&
      "Each chip holds some of the layers; bubbles are the cycles in which it waits for another chip. ",
    chip.tensor_parallel > 1 &&
      `Each row stands for ${chip.tensor_parallel} chips, which do its work on their shares of the tensors. `,
    chip.replicas > 1 &&
      `${chip.replicas} replicas each do this work on a part of the batch, and the page shows the first.`,
  );
  if (!links.length) return;
  fill(byId("links-caption"), busiest_wire && `The busiest wire leads ${busiest_wire}.`);
  showTable(
    byId("link-table"),
    [
      { title: "Link", show: (link) => link.name, isText: true },
      { title: "Carries", show: (link) => size(link.size_bytes) },
      { title: "Cycles", show: (link) => count(link.cycles) },
      { title: "Busy", show: (link) => share(link.cycles, cycles.total) },
    ],
    links,
    { shown: CHIP_ROWS },
  );
}
