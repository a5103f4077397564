// The table of operators.

function typeAndJoined({ type, joined }) {
  return joined.length ? element("span", { title: joined.join(", ") }, `${type} (joined)`) : type;
}

function showOperators({ operators, steps, summary }) {
  const longest = greatest(operators.map((row) => row.cycles));
  fill(byId("operator-remarks"), summary.chips.length > 1 && "Cycles that another chip's work hides are not counted.");
  showTable(
    byId("operator-table"),
    [
      textColumn("Name", "name", operatorLink),
      textColumn("Type", "type", typeAndJoined),
      figureColumn("Cycles", "cycles"),
      { title: "Share", show: (row) => `${decimal((100 * row.cycles) / (summary.cycles.total || 1), 1)}%` },
      {
        title: "",
        show: (row) =>
          bar(
            PHASES.map((phase) => [phase, row[phase]]),
            longest,
          ),
      },
      figureColumn("Compute", "compute"),
      figureColumn("Exchange", "exchange"),
      figureColumn("Sync", "sync"),
      figureColumn("Busy tiles", "busy_tiles"),
      figureColumn("Arithmetic", "flops", (flops) => metric(flops, "FLOP")),
      figureColumn("Exchanged", "received_bytes", size),
    ],
    operators.map((row) => ({ ...row, busy_tiles: steps[row.longest_step]?.busy_tiles ?? null })),
    { search: (row) => [nameAndType(row), ...row.joined].join(" "), sortedBy: 2 },
  );
}
