// The changes that were estimated, and the findings.

function showSuggestions({ summary: { suggestions, memory }, chip }) {
  const outcome = byId("search-outcome");
  if (!suggestions) {
    const flag = element("code", {}, "--advice");
    return fill(outcome, "No changes were tried. ", flag, " searches for some, and lists those that fit and gain.");
  }
  if (!suggestions.length) return fill(outcome, `A search found no change that ${memory.fits ? "is better" : "fits"}.`);
  const change = ({ flags, changes_results }) => [
    copyable(flags),
    changes_results && [" ", element("span", { className: "tag" }, "changes results")],
  ];
  const gain = ({ speedup }) => element("b", { className: speedup > 1 ? "good" : "" }, `${decimal(speedup, 2)}×`);
  showTable(
    byId("suggestion-table"),
    [
      { title: "Change", show: change, isText: true },
      { title: "Throughput", show: gain },
      { title: "Latency", show: (row) => metric(row.latency_cycles / chip.clock_hz, "s") },
      { title: "Cycles", show: (row) => count(row.cycles) },
      { title: "Chips", show: (row) => count(row.total_ipus) },
      { title: "Fullest tile", show: (row) => size(row.max_tile_bytes) },
    ],
    suggestions,
  );
  const against = memory.fits ? "this run's" : "what this run would have if it did";
  fill(outcome, `Each change was estimated, and fits. Its throughput is given as a multiple of ${against}.`);
}

function showFindings(data) {
  const { findings, operators, summary } = data;
  const { cycles, memory } = summary;
  const stake = (finding) => {
    if (finding.cycles) {
      const part = `${share(finding.cycles, cycles.total)} ${finding.kind === "host" ? "on top" : "of the run"}`;
      return [`${count(finding.cycles)} cycles`, `at stake: ${part}`];
    }
    const part = share(finding.size_bytes, memory.tile_capacity);
    return [size(finding.size_bytes), memory.fits ? `${part} of a tile` : "too much on one tile"];
  };
  const item = (finding) => {
    const [amount, meaning] = stake(finding);
    const className = finding.kind === "does-not-fit" ? "bad" : "";
    const named = Map.groupBy(finding.operators, (row) => operators[row].name);
    const links = [...named.values()].map(([row]) => operatorLink(operators[row]));
    return element(
      "li",
      {},
      element("div", {}, element("b", { className }, amount), quiet(meaning)),
      element(
        "div",
        {},
        element("h3", { className }, finding.title),
        quiet(finding.evidence, links.length > 0 && [" See ", joined(links, ", "), "."]),
      ),
    );
  };
  showSuggestions(data);
  fill(byId("finding-list"), findings.map(item));
}
