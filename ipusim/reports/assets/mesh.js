// A mesh's wires: how busy each is, in the whole run or in one step.

const MESH_HEIGHT = 380;
const DIRECTIONS = ["east", "west", "south", "north"];

function drawWires(id, { chip, mesh: { block } }, view, first) {
  const [forward, backward] = view.loads.slice(first, first + 2);
  const each = (figure) => forward.map((row, y) => row.map((bytes, x) => figure(bytes, backward[y][x])));
  const busy = (bytes) => (100 * bytes) / chip.wire_bytes_per_cycle / view.of_cycles;
  const cells = {
    type: "heatmap",
    dx: block,
    dy: block,
    z: each((a, b) => busy(Math.max(a, b))),
    text: each((a, b) => `${size(a)} ${DIRECTIONS[first]}, ${size(b)} ${DIRECTIONS[first + 1]}`),
    hovertemplate: "row %{y}, column %{x}: %{text}<extra></extra>",
    zmin: 0,
    zmax: busy(view.size_bytes),
    colorscale: [
      [0, "#fdf6ec"],
      [0.5, theme("exchange")],
      [1, "#6b2a06"],
    ],
    colorbar: { ticksuffix: "%", thickness: 10, outlinewidth: 0, title: { text: "busy" } },
  };
  const settings = { fixedrange: true, constrain: "domain" };
  return draw(id, MESH_HEIGHT, [cells], {
    xaxis: countingAxis("column", chip.mesh_width, settings),
    yaxis: countingAxis("row", chip.mesh_width, { ...settings, autorange: "reversed", scaleanchor: "x" }),
  });
}

function showMesh(data) {
  const { chips, mesh, operators, steps } = data;
  const name = ({ step }) =>
    step === null ? "The whole run" : `Step ${step}: ${operators[steps[step].operators.at(-1)].name}`;

  function pick(view) {
    fill(byId("mesh-title"), name(view));
    return Promise.all([drawWires("mesh-rows", data, view, 0), drawWires("mesh-columns", data, view, 2)]);
  }

  showTable(
    byId("mesh-table"),
    [
      { title: "Draw", show: (view) => plainButton(breakable(name(view)), () => pick(view)), isText: true },
      { title: "Busiest wire", show: (view) => `tile ${view.sender} to ${view.receiver}` },
      { title: "Carries", show: (view) => size(view.size_bytes) },
      { title: "Cycles", show: (view) => count(view.cycles) },
      { title: "Busy", show: (view) => share(view.cycles, view.of_cycles) },
      { title: "Longest route", show: ({ step }) => counted(steps[step]?.hops ?? data.summary.mesh.max_hops, "hop") },
    ],
    mesh.views,
  );
  fill(
    byId("mesh-remarks"),
    mesh.block > 1 && `A cell shows the busiest wire of ${mesh.block} × ${mesh.block} tiles. `,
    chips.length > 1 && "The whole run is that of the chip with the busiest wire.",
  );
  return pick(mesh.views[0]);
}
