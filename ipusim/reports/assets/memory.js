// Each tile's peak against its limit, as a chart and as a map.

const MAX_MEMORY_POINTS = 3000;
const MEMORY_HEIGHT = 300;

function showMemory(data) {
  const { peak_bytes, fullest_name } = data.memory;
  const { fits, tile_capacity, max_tile_bytes } = data.summary.memory;
  const over = peak_bytes.filter((bytes) => bytes > tile_capacity).length;
  fill(
    byId("memory-verdict"),
    fits
      ? element("b", { className: "good" }, "Every tile is within its limit. ")
      : element("b", { className: "bad" }, `${count(over)} of ${counted(peak_bytes.length, "tile")} would overflow. `),
    `The fullest, ${fullest_name}, needs ${count(max_tile_bytes)} of its ${count(tile_capacity)} bytes. `,
    `The average tile needs ${share(sum(peak_bytes) / peak_bytes.length, tile_capacity)} of its memory.`,
    data.offchip && ` Off-chip memory ${data.offchip}.`,
  );
  return Promise.all([showRoles(data), drawTileMemory(data), drawChipMap(data)]);
}

function drawTileMemory(data) {
  const { chip, chips, summary } = data;
  const { peak_bytes, tile_layers } = data.memory;
  const bin = Math.ceil(peak_bytes.length / MAX_MEMORY_POINTS);
  const tiles = range(Math.ceil(peak_bytes.length / bin)).map((index) => {
    const own = peak_bytes.slice(index * bin, (index + 1) * bin);
    return index * bin + own.indexOf(greatest(own));
  });
  fill(byId("memory-remarks"), bin > 1 && `Of each ${bin} neighbouring tiles, the fullest is drawn.`);
  const layers = Object.entries(tile_layers).map(([layer, bytes]) => {
    const own = tiles.map((tile) => bytes[tile]);
    return memoryLayer(layerName(data, layer), layer, tiles, own);
  });
  const middles = {
    tickvals: chips.map((_, number) => (number + 0.5) * chip.tiles - 0.5),
    ticktext: range(chips.length),
  };
  return draw("memory-chart", MEMORY_HEIGHT, layers, {
    ...memoryLayout(summary.memory),
    xaxis:
      chips.length > 1
        ? axis("the tiles of each chip", { ...middles, showgrid: false })
        : countingAxis("tile", tiles.length),
  });
}

function drawChipMap({ chip, chips, summary, memory: { peak_bytes } }) {
  const capacity = summary.memory.tile_capacity;
  const columns = Math.ceil(Math.sqrt(1.4375 * chip.tiles)); // 46 by 32 for 1,472 tiles.
  const rows = Math.ceil(chip.tiles / columns);
  const across = Math.ceil(Math.sqrt(chips.length));
  const gap = chips.length > 1 ? Math.ceil((rows * across) / 12) : 0;
  const corner = (number) => [(number % across) * (columns + gap), Math.floor(number / across) * (rows + gap)];
  const grid = () =>
    range(corner(chips.length - 1)[1] + rows).map(() => Array(across * (columns + gap) - gap).fill(null));

  const [within, beyond, text] = [grid(), grid(), grid()];
  peak_bytes.forEach((bytes, position) => {
    const [number, tile] = [Math.floor(position / chip.tiles), position % chip.tiles];
    const [left, top] = corner(number);
    const [x, y] = [left + (tile % columns), top + Math.floor(tile / columns)];
    (bytes > capacity ? beyond : within)[y][x] = (100 * bytes) / capacity;
    text[y][x] = tile;
  });
  const seam = chips.length <= 2 ? 1 : 0;
  const cells = { type: "heatmap", text, xgap: seam, ygap: seam, hoverongaps: false };
  cells.hovertemplate = "tile %{text}: %{z:.1f}% full<extra></extra>";
  const shades = [
    [0, "#f1f8f6"],
    [0.4, theme("temporary")],
    [0.8, theme("resident")],
    [1, "#123c3b"],
  ];
  const colorbar = { ticksuffix: "%", thickness: 10, outlinewidth: 0, title: { text: "full" } };
  const name = (_, number) => {
    const [x, y] = corner(number).map((edge) => edge - 0.5);
    return { text: `chip ${number}`, x, y, xanchor: "left", yanchor: "bottom", showarrow: false, borderpad: 0 };
  };
  return draw(
    "memory-map",
    MEMORY_HEIGHT,
    [
      { ...cells, z: within, zmin: 0, zmax: 100, colorscale: shades, colorbar },
      {
        ...cells,
        z: beyond,
        colorscale: [
          [0, theme("bad")],
          [1, theme("bad")],
        ],
        showscale: false,
      },
    ],
    {
      margin: { l: 10, r: 10, t: 20, b: 10 },
      xaxis: { visible: false, fixedrange: true },
      yaxis: { visible: false, fixedrange: true, autorange: "reversed", scaleanchor: "x" },
      annotations: chips.length > 1 ? chips.map(name) : [],
    },
  );
}
