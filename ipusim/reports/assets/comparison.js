// Two profiles, operator by operator.

const CHANGES_DRAWN = 10;

function showComparison({ comparison: { before, after, fits, totals, operators } }) {
  fill(
    byId("compared-runs"),
    facts([
      ["Before", before],
      ["After", after],
    ]),
  );

  const [seconds, joules] = ["s", "J"].map((unit) => (value) => metric(value, unit));
  const formats = { count, bytes: size, seconds, joules, verdict: (is) => (is ? "yes" : "no") };
  const relative = (row) => {
    if (row.before === row.after) return "same";
    if (row.unit === "verdict" || !row.before) return "";
    return `${row.after > row.before ? "+" : ""}${decimal(100 * (row.after / row.before - 1), 1)}%`;
  };
  showTable(
    byId("compared-totals"),
    [
      { title: "", show: (row) => row.name, isText: true },
      { title: "Before", show: (row) => formats[row.unit](row.before) },
      { title: "After", show: (row) => formats[row.unit](row.after) },
      { title: "Change", show: relative },
    ],
    [...totals, { name: "Fits", unit: "verdict", before: fits[0], after: fits[1] }],
  );

  showTable(
    byId("changes-table"),
    [
      textColumn("Operator", "name"),
      textColumn("Type", "type"),
      figureColumn("Cycles before", "before_cycles"),
      figureColumn("Cycles after", "after_cycles"),
      figureColumn("Change", "change_cycles", signed),
    ],
    operators,
    { shown: CHANGES_DRAWN, search: nameAndType },
  );

  const largest = [...Map.groupBy(operators, (row) => row.type)]
    .map(([name, own]) => ({ name, change_cycles: sum(own.map((row) => row.change_cycles)) }))
    .filter((row) => row.change_cycles)
    .sort((a, b) => Math.abs(b.change_cycles) - Math.abs(a.change_cycles))
    .slice(0, CHANGES_DRAWN);
  if (!largest.length)
    return fill(byId("changes-chart").parentElement, quiet("Each type of operator takes as many cycles as before."));
  const bars = {
    type: "bar",
    orientation: "h",
    x: largest.map((row) => row.change_cycles),
    marker: { color: largest.map((row) => theme(row.change_cycles < 0 ? "good" : "bad")) },
    hovertext: largest.map((row) => `${literal(shortened(row.name, 80))}<br>${signed(row.change_cycles)} cycles`),
    hoverinfo: "text",
  };
  const names = { tickvals: range(largest.length), ticktext: largest.map((row) => literal(shortened(row.name, 34))) };
  return draw("changes-chart", 270, [bars], {
    xaxis: axis("change in cycles", { zeroline: true, fixedrange: true }),
    yaxis: axis("", { ...names, autorange: "reversed", showgrid: false, fixedrange: true }),
  });
}
