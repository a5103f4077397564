// Tiles against cycles. The picture is painted again for whatever part is in view.

const LABEL_PIXELS = 70; // An operator that is narrower than this is not named above the picture.

async function showTimeline(data) {
  const chart = byId("timeline-chart");
  const events = unpackEvents(data);
  const chips = data.chips.length;
  const height = clamp(60 * chips, 340, 640);
  const margin = { l: 64, r: 10, t: chips === 1 ? 20 : 4, b: 44 };
  const [plotWidth, plotHeight] = [
    () => Math.max(chart.clientWidth - margin.l - margin.r, 100),
    height - margin.t - margin.b,
  ];
  const whole = {
    left: 0,
    right: greatest(events.end) || 1,
    top: -0.5,
    bottom: (chips - 1) * bandPitch(data) + data.chip.tiles - 0.5,
  };
  const stepOf = (index) => data.steps[events.step[index]];
  const operatorOf = (index) => data.operators[stepOf(index).operators.at(-1)];
  const lengthOf = (index) => events.end[index] - events.start[index];
  let view = whole;
  let picked = events.step.reduce((best, _, index) => (lengthOf(index) > lengthOf(best) ? index : best), 0);

  /** Names over the runs of steps of one operator. Several chips have several operators at a time, and so no names. */
  function labels() {
    const runs = [];
    for (let index = 0; chips === 1 && index < events.step.length; index++) {
      const [start, end] = [Math.max(events.start[index], view.left), Math.min(events.end[index], view.right)];
      if (start >= end || stepOf(index).is_background) continue;
      if (runs.at(-1)?.operator === operatorOf(index)) runs.at(-1).end = end;
      else runs.push({ operator: operatorOf(index), start, end });
    }
    const pixels = (run) => ((run.end - run.start) / (view.right - view.left)) * plotWidth();
    return runs
      .filter((run) => pixels(run) >= LABEL_PIXELS)
      .map((run) => ({
        text: literal(shortened(run.operator.name, Math.floor(pixels(run) / 7))),
        x: (run.start + run.end) / 2,
        y: 1,
        yref: "paper",
        yanchor: "bottom",
        showarrow: false,
        font: { size: 11 },
      }));
  }

  function outlines() {
    return stepOf(picked).chips.map((chip) => ({
      type: "rect",
      x0: events.start[picked],
      x1: events.end[picked],
      y0: chip * bandPitch(data) - 0.5,
      y1: chip * bandPitch(data) + data.chip.tiles - 0.5,
      line: { color: theme("ink"), width: 2 },
    }));
  }

  function redraw() {
    const source = paintTimeline(data, events, view, plotWidth(), plotHeight);
    const extent = { x: view.left, y: view.top, sizex: view.right - view.left, sizey: view.bottom - view.top };
    const bands = {
      tickvals: range(chips).map((chip) => chip * bandPitch(data) + (data.chip.tiles - 1) / 2),
      ticktext: range(chips).map((chip) => `chip ${chip}`),
    };
    const free = { automargin: false, showgrid: false, ticks: "outside" };
    const tiles = { ...free, range: [view.bottom, view.top] };
    const layout = {
      margin,
      xaxis: axis("cycles", { ...free, range: [view.left, view.right], tickformat: ",d" }),
      yaxis: chips === 1 ? countingAxis("tile", view.bottom - view.top, tiles) : axis("", { ...tiles, ...bands }),
      images: [{ source, ...extent, xref: "x", yref: "y", sizing: "stretch", layer: "below" }],
      shapes: outlines(),
      annotations: labels(),
    };
    return draw(chart.id, height, [{ x: [], y: [] }], layout, { doubleClick: false, showTips: false });
  }

  /** Keeps the view inside the run, and at least a few cycles wide. */
  function look(middle, span, rows = view) {
    const width = clamp(span, Math.min(10, whole.right), whole.right);
    const left = clamp(middle - width / 2, 0, whole.right - width);
    view = { ...rows, left, right: left + width };
    return redraw();
  }

  function pick(index) {
    picked = clamp(index, 0, events.step.length - 1);
    return showStep(data, events.step[picked], events.micro_batch[picked]);
  }

  const middleOfPicked = () => (events.start[picked] + events.end[picked]) / 2;
  const zoomToPicked = () => look(middleOfPicked(), 4 * lengthOf(picked), whole);
  const middle = () => (view.left + view.right) / 2;
  const span = () => view.right - view.left;
  const middleKeepingPicked = () =>
    view.left <= middleOfPicked() && middleOfPicked() <= view.right ? middleOfPicked() : middle();

  function pickNeighbour(by) {
    pick(picked + by);
    const isInView = view.left <= events.start[picked] && events.end[picked] <= view.right;
    look(isInView ? middle() : middleOfPicked(), span());
  }

  function pointedAt({ clientX, clientY }) {
    const box = chart.getBoundingClientRect();
    const [across, down] = [(clientX - box.left - margin.l) / plotWidth(), (clientY - box.top - margin.t) / plotHeight];
    const [x, y] = [view.left + across * span(), view.top + down * (view.bottom - view.top)];
    const [chip, tile] = [Math.floor((y + 0.5) / bandPitch(data)), Math.floor((y + 0.5) % bandPitch(data))];
    if (Math.min(across, down) < 0 || Math.max(across, down) >= 1 || tile >= data.chip.tiles) return { index: -1 };
    const holds = (_, index) => events.start[index] <= x && x < events.end[index] && stepOf(index).chips.includes(chip);
    const isIoTile = tile >= data.chip.tiles - data.chip.io_tiles;
    const own = events.step.findIndex((_, index) => holds(_, index) && stepOf(index).is_background === isIoTile);
    return { index: own >= 0 ? own : events.step.findIndex(holds), tile, cycle: x };
  }

  const legend = { compute: "compute", exchange: "exchange", sync: "sync", waiting: "waiting for other tiles" };
  const away = [data.links.length > 0 && "copy between chips", data.offchip && "off-chip memory"].filter(Boolean);
  if (away.length) Object.assign(legend, { waiting: "waiting", link: away.join(", or ") });
  fill(byId("timeline-legend"), legendOf(Object.entries(legend)));
  const binning =
    data.tiles_per_bin > 1 &&
    `To keep this page small, each ${data.tiles_per_bin} neighbouring tiles are drawn as their slowest.`;
  fill(byId("balance-remarks"), binning);
  fill(
    byId("timeline-remarks"),
    events.step.length > 100 && "Zoom in to see phases that are narrower than a pixel. ",
    events.trips.some((trips) => trips > 1) && "A step that a loop repeats is drawn once, as long as all its trips. ",
    binning,
  );
  await Promise.all([pick(picked), redraw()]);

  chart.on("plotly_relayout", (change) => {
    if (change.shapes) return;
    if (change.autosize) return redraw();
    const [[left, right], [bottom, top]] = [chart.layout.xaxis.range, chart.layout.yaxis.range];
    look((left + right) / 2, right - left, { top: Math.max(top, whole.top), bottom: Math.min(bottom, whole.bottom) });
  });
  chart.on("plotly_doubleclick", () => look(0, whole.right, whole));
  chart.addEventListener("click", (click) => {
    const { index } = pointedAt(click);
    if (index >= 0) pick(index).then(() => Plotly.relayout(chart, { shapes: outlines() }));
  });
  chart.addEventListener("mousemove", (move) => {
    const { index, tile, cycle } = pointedAt(move);
    const doing = () => `step ${events.step[index]}, ${stepOf(index).name}, of ${operatorOf(index).name}`;
    const microBatch = isPipelined(data) ? events.micro_batch[index] : -1;
    const part = microBatch >= 0 ? `, micro-batch ${microBatch}` : "";
    fill(byId("pointed"), index >= 0 && `Cycle ${count(cycle)}, tile ${tile}${part}: ${doing()}`);
  });

  const actions = {
    "zoom-in": () => look(middleKeepingPicked(), span() / 3),
    "zoom-out": () => look(middle(), span() * 3, whole),
    "zoom-earlier": () => look(middle() - span() / 2, span()),
    "zoom-later": () => look(middle() + span() / 2, span()),
    "zoom-all": () => look(0, whole.right, whole),
    "step-previous": () => pickNeighbour(-1),
    "step-next": () => pickNeighbour(1),
    "step-zoom": zoomToPicked,
  };
  for (const [id, action] of Object.entries(actions)) byId(id).onclick = action;
  document.addEventListener("reveal-step", ({ detail: { step, microBatch } }) => {
    const isWanted = (each, index) => each === step && [undefined, events.micro_batch[index]].includes(microBatch);
    pick(events.step.findIndex(isWanted));
    zoomToPicked();
    byId("timeline").scrollIntoView();
  });
}
