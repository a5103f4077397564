// Several chips: what each holds and does, and what the links carry.

function showChips({ chip, chips, links, operators, summary: { cycles, memory } }) {
  const card = (load, number) => {
    const bubbles = cycles.total - load.busy_cycles;
    const [first, last] = [load.operators[0], load.operators.at(-1)].map((row) => operators[row]);
    const className = load.max_tile_bytes > memory.tile_capacity ? "bad" : "";
    const fullest = `${size(load.max_tile_bytes)}, ${share(load.max_tile_bytes, memory.tile_capacity)} full`;
    const list = facts([
      ["Busy", `${share(load.busy_cycles, cycles.total)}, with ${count(bubbles)} cycles of bubbles`],
      ["Operators", count(load.operators.length)],
      first && ["First", operatorLink(first)],
      last && ["Last", operatorLink(last)],
      ["Weights", size(load.resident_bytes)],
      ["Fullest tile", element("span", { className }, fullest)],
    ]);
    const busy = bar([["compute", load.busy_cycles], ["rule", bubbles]], cycles.total);
    return element("div", { className: "card" }, element("h3", {}, `Chip ${number}`), busy, element("dl", {}, list));
  };
  fill(byId("chip-list"), chips.map(card));
  fill(
    byId("chips-caption"),
    chips.length > 1 && "Each chip holds some of the layers; the grey of its bar is bubbles, in which it waits for another. ",
    chip.replicas > 1 && `${chip.replicas} replicas each do this work on a part of the batch, and the page shows the first.`,
  );
  if (!links.length) return;
  showTable(
    byId("link-table"),
    [
      { title: "Link", show: (link) => link.name, isText: true },
      { title: "Carries", show: (link) => size(link.size_bytes) },
      { title: "Cycles", show: (link) => count(link.cycles) },
      { title: "Busy", show: (link) => share(link.cycles, cycles.total) },
    ],
    links,
    { shown: 40 },
  );
}
