// Memory by role: on the fullest tile, on each chip and off the chips.

const MIB = KIB * KIB;
// Layers of the charts that are no role, and are all that an old profile has.
const OTHER_LAYERS = { resident: "weights and state", temporary: "temporary data" };

const layerName = ({ words }, layer) => words.roles[layer] ?? OTHER_LAYERS[layer] ?? "other";

function showRoles(data) {
  const { summary, chip, chips, memory } = data;
  const roles = Object.entries(summary.memory_by_role).map(([role, sizes]) => ({ role, ...sizes }));
  if (!roles.length) return (byId("roles").hidden = true);
  const amount = (key) => (row) => (row[key] ? figure(`memory_by_role.${row.role}.${key}`, size(row[key])) : "–");
  showTable(
    byId("role-table"),
    [
      { title: "Role", show: ({ role }) => [swatch(role), layerName(data, role)], isText: true },
      { title: "Fullest tile at its peak", show: amount("fullest_tile_bytes") },
      { title: "Share", show: (row) => share(row.fullest_tile_bytes, summary.memory.max_tile_bytes) },
      { title: chip.ipus > 1 ? "All chips" : "Whole chip", show: amount("chip_bytes") },
      summary.memory.offchip_bytes > 0 && { title: "Off the chip", show: amount("offchip_bytes") },
    ].filter(Boolean),
    roles,
  );

  const layer = ([role, bytes]) => ({
    type: "bar",
    orientation: "h",
    name: layerName(data, role),
    x: bytes.map((each) => each / MIB),
    y: range(chips.length),
    marker: { color: theme(role) },
    hovertemplate: "%{x:,.1f} MiB",
  });
  const limit = (summary.memory.tile_capacity * chip.tiles) / MIB;
  const heldBy = (number) => sum(Object.values(memory.chip_roles).map((bytes) => bytes[number])) / MIB;
  const end = 1.03 * greatest([limit, ...range(chips.length).map(heldBy)]);
  const rows = { tickvals: range(chips.length), ticktext: range(chips.length).map((each) => `chip ${each}`) };
  const line = { color: theme("bad"), dash: "dash", width: 1.5 };
  return draw("role-chart", clamp(70 + 34 * chips.length, 120, 420), Object.entries(memory.chip_roles).map(layer), {
    barmode: "stack",
    showlegend: false,
    xaxis: axis(`MiB; a chip has ${size(limit * MIB)}`, { range: [0, end], fixedrange: true }),
    yaxis: axis("", { ...rows, range: [chips.length - 0.5, -0.5], fixedrange: true, showgrid: false }),
    shapes: [{ type: "line", yref: "paper", y0: 0, y1: 1, x0: limit, x1: limit, line }],
  });
}
