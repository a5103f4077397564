// Paints a part of the timeline as a picture, since a shape for each tile of each step would be millions.

/** The events, in columns: `start` and `end` are cycles. */
function unpackEvents({ events, steps }) {
  const [start, end] = [new Float64Array(events.step.length), new Float64Array(events.step.length)];
  events.step.forEach((step, index) => {
    start[index] = (index ? end[index - 1] : 0) + events.wait[index];
    end[index] = start[index] + events.trips[index] * tripCycles(steps[step]);
  });
  return { ...events, start, end };
}

const tripCycles = (step) => step.sync + step.exchange + step.compute;
const leavesChip = (step) => step.link_bytes > 0 || step.offchip_bytes > 0;
const binsPerChip = (data) => Math.ceil(data.chip.tiles / data.tiles_per_bin);

/** On the tile axis a chip is a band of its tiles, and a gap parts it from the next. */
const bandPitch = (data) => data.chip.tiles * 1.08;

const rgb = (name) => [1, 3, 5].map((at) => parseInt(theme(name).slice(at, at + 2), 16));

// A picture's strokes, one for each event and tile, are kept to about this many so that zooming stays quick.
const MAX_STROKES = 1e6;
// The fractions of its multiples fill the range from 0 to 1 evenly.
const GOLDEN_RATIO = (1 + Math.sqrt(5)) / 2;

/** A pixel is as pale as its tiles are idle. With very many events, it stands for a sample of its tiles. */
function paintTimeline(data, events, { left, right, top, bottom }, width, height) {
  const [waiting, ...colours] = ["waiting", "sync", "exchange", "compute", "link"].map(rgb);
  const [SYNC, EXCHANGE, COMPUTE, LINK] = range(colours.length);
  const cover = new Float32Array(width * height * colours.length);
  const [bins, scale] = [binsPerChip(data), width / (right - left)];

  const visible = range(events.step.length).filter(
    (index) => events.end[index] >= left && events.start[index] <= right,
  );
  const affordable = Math.floor((MAX_STROKES * data.chips.length) / (visible.length * height));
  const samples = clamp(affordable, 1, Math.min(Math.ceil((bottom - top) / height), 8));

  const rowsOfChip = data.chips.map(() => []);
  for (let line = 0; line < height * samples; line++) {
    const [row, y] = [Math.floor(line / samples), top + ((line + 0.5) / (height * samples)) * (bottom - top) + 0.5];
    const [chip, tile] = [Math.floor(y / bandPitch(data)), Math.floor(y % bandPitch(data))];
    if (tile < data.chip.tiles) rowsOfChip[chip]?.push({ row, bin: Math.floor(tile / data.tiles_per_bin) });
  }

  function stroke(row, colour, from, length) {
    const [start, stop] = [Math.max(from, 0), Math.min(from + length, width)];
    for (let x = Math.floor(start); x < stop; x++) {
      cover[(row * width + x) * colours.length + colour] += (Math.min(stop, x + 1) - Math.max(start, x)) / samples;
    }
  }

  for (const index of visible) {
    const step = data.steps[events.step[index]];
    const [exchange, compute] = [data.arrays[step.exchange_array], data.arrays[step.compute_array]];
    const [x, stretch] = [(events.start[index] - left) * scale, events.trips[index] * scale];
    step.chips.forEach((chip, position) => {
      for (const { row, bin } of rowsOfChip[chip]) {
        const at = position * bins + bin;
        stroke(row, SYNC, x, step.sync * stretch);
        stroke(row, leavesChip(step) ? LINK : EXCHANGE, x + step.sync * stretch, exchange[at] * stretch);
        stroke(row, COMPUTE, x + (step.sync + step.exchange) * stretch, compute[at] * stretch);
      }
    });
  }

  // Blue and orange would mix to grey. So a pixel takes one of its phases, by a draw that is the same down a column.
  const image = new ImageData(width, height);
  for (const row of new Set(rowsOfChip.flat().map((each) => each.row))) {
    for (let x = 0; x < width; x++) {
      const [pixel, first] = [row * width + x, (row * width + x) * colours.length];
      const busy = cover[first + SYNC] + cover[first + EXCHANGE] + cover[first + COMPUTE] + cover[first + LINK];
      let [chosen, rest] = [0, busy * (((x + 1) * GOLDEN_RATIO) % 1)];
      while (chosen < LINK && (rest -= cover[first + chosen]) > 0) chosen++;
      for (let channel = 0; channel < 3; channel++) {
        image.data[4 * pixel + channel] = waiting[channel] + busy * (colours[chosen][channel] - waiting[channel]);
      }
      image.data[4 * pixel + 3] = 255;
    }
  }
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d", { willReadFrequently: true }).putImageData(image, 0, 0);
  return canvas.toDataURL();
}
