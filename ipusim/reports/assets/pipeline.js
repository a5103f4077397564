// Each chip's passes over time, with a block for each micro-batch, and the way of one through the chips.

const MAX_BLOCKS = 2000;
const ARROWS = { forward: "→", backward: "←" };
const LETTER_PIXELS = 7;

/**
 * A block is a chip's consecutive steps in one direction for one micro-batch. Recomputation is a part of the way back,
 * so a block lists it as `strips`. Copies between chips lie between blocks.
 */
function blocksOf(data) {
  const events = unpackEvents(data);
  const [blocks, latest] = [[], []];
  events.step.forEach((number, index) => {
    const step = data.steps[number];
    if (step.is_background || step.chips.length > 1) return;
    const [chip, part, start, end] = [step.chips[0], events.micro_batch[index], events.start[index], events.end[index]];
    const own = data.operators[step.operators.at(-1)].pass;
    const [pass, last] = [own === "recompute" ? "backward" : own, latest[chip]];
    if (last?.pass === pass && last.part === part && last.end === start) last.end = end;
    else blocks.push((latest[chip] = { chip, part, pass, start, end, step: number, strips: [] }));
    if (own !== "recompute") return;
    const { strips } = latest[chip];
    if (strips.at(-1)?.end === start) strips.at(-1).end = end;
    else strips.push({ chip, part, pass: own, start, end });
  });
  return blocks;
}

/** Of a long pipeline, the micro-batches at both ends, where it fills and drains. */
function thinned(blocks, parts) {
  if (blocks.length <= MAX_BLOCKS) return { drawn: blocks };
  const perPart = greatest([...Map.groupBy(blocks, (block) => block.part).values()].map((own) => own.length));
  const kept = Math.max(Math.floor(MAX_BLOCKS / perPart / 2), 1);
  const drawn = blocks.filter(({ part }) => part < kept || part >= parts - kept);
  return { drawn, kept: drawn.length < blocks.length && kept };
}

async function showPipeline(data) {
  const { summary, words, chip } = data;
  const [chips, hasParts] = [data.chips.length, isPipelined(data)];
  const blocks = blocksOf(data);
  const { drawn, kept } = thinned(blocks, summary.micro_batches);
  const passName = (pass) => words.passes[pass] ?? "work";
  const chart = byId("pipeline-chart");
  const whole = [0, greatest(blocks.map((block) => block.end)) || 1];
  const describe = ({ chip, part, pass, start, end }) =>
    `${hasParts && part >= 0 ? `micro-batch ${part}, ` : ""}${passName(pass)} on chip ${chip}<br>` +
    `${count(end - start)} cycles from cycle ${count(start)}`;
  let [followed, view] = [hasParts ? 0 : null, whole];

  /** As much as the block has room for. */
  function label({ part, pass, start, end }) {
    const letters = (((end - start) / (view[1] - view[0])) * (chart.clientWidth - 74)) / LETTER_PIXELS;
    const texts = hasParts && part >= 0 ? [`${part} ${ARROWS[pass] ?? ""}`, `${part}`] : [passName(pass)];
    return texts.find((text) => text.length <= letters) ?? "";
  }

  function redraw() {
    const way = blocks.filter((block) => block.part === followed).sort((a, b) => a.start - b.start);
    const shown = [...new Set([...drawn, ...way])];
    const isPale = (block) => way.length > 0 && block.part >= 0 && block.part !== followed;
    const bars = (own, settings) => ({
      type: "bar",
      orientation: "h",
      base: own.map((block) => block.start),
      x: own.map((block) => block.end - block.start),
      y: own.map((block) => block.chip),
      marker: {
        color: own.map((block) => theme(block.pass || "forward")),
        opacity: own.map((block) => (isPale(block) && block.strips ? 0.45 : 1)),
        line: { color: "white", width: shown.length < 400 ? 0.5 : 0 },
      },
      ...settings,
    });
    const customdata = shown.map((block) => [block.part, block.pass, block.step]);
    const strips = shown.flatMap((block) => block.strips).slice(0, 2 * MAX_BLOCKS);
    const named = shown.filter(label);
    const ink = (block) => (isPale(block) || block.pass === "optimizer" ? theme("ink") : "white");
    const traces = [
      bars(shown, { width: 0.76, customdata, hovertext: shown.map(describe), hoverinfo: "text" }),
      bars(strips, { width: 0.18, offset: 0.2, hoverinfo: "skip" }),
      {
        mode: "text",
        x: named.map((block) => (block.start + block.end) / 2),
        y: named.map((block) => block.chip - 0.05),
        text: named.map(label),
        textfont: { size: 11, color: named.map(ink) },
        hoverinfo: "skip",
      },
    ];
    const hops = way.slice(1).flatMap((block, index) => (block.chip === way[index].chip ? [] : [[way[index], block]]));
    const arrow = ([from, to]) => ({
      ...{ ax: from.end, ay: from.chip, axref: "x", ayref: "y", x: to.start, y: to.chip },
      ...{ text: "", arrowhead: 2, arrowwidth: 1.5, arrowcolor: theme("ink") },
    });
    tell(way);
    const rows = { tickvals: range(chips), ticktext: range(chips).map((each) => `chip ${each}`) };
    const layout = {
      margin: { l: 64, r: 10, t: 4, b: 50 },
      xaxis: axis("cycles", { range: [...view], tickformat: ",d", showgrid: false, ticks: "outside" }),
      yaxis: axis("", { ...rows, range: [chips - 0.5, -0.5], fixedrange: true, showgrid: false }),
      annotations: hops.map(arrow),
      barmode: "overlay",
      showlegend: false,
      hovermode: "closest",
    };
    return draw(chart.id, clamp(54 + 46 * chips, 110, 640), traces, layout, { showTips: false, doubleClick: false });
  }

  function tell(way) {
    if (!way.length) return fill(byId("followed"));
    const [start, end] = [way[0].start, greatest(way.map((block) => block.end))];
    const working = sum(way.map((block) => block.end - block.start));
    fill(
      byId("followed"),
      element("b", {}, `Micro-batch ${followed}`),
      ` runs from cycle ${count(start)} to ${count(end)}, which is ${metric((end - start) / chip.clock_hz, "s")}. `,
      `Chips work on it for ${count(working)} cycles, ${share(working, end - start)} of that. `,
      plainButton("Show its first step", () => revealStep(way[0].step, followed)),
    );
  }

  const passes = Object.keys(summary.cycles_by_pass);
  const meaning = (pass) => `${passName(pass)} ${(hasParts && ARROWS[pass]) || ""}`;
  fill(byId("pipeline-title"), hasParts ? "Micro-batches on their way through the chips" : "The passes over time");
  fill(byId("pipeline-legend"), legendOf(passes.map((pass) => [pass, meaning(pass)])));
  fill(
    byId("pipeline-caption"),
    hasParts
      ? "Each block has the number and the direction of its micro-batch. Click one to follow that micro-batch. "
      : "Click a block to find its first step on the timeline. ",
    chips > 1 && "In the gaps a chip copies to another, or waits. ",
    "Drag to zoom, and double-click to see all. ",
    kept && `Only the first and the last ${count(kept)} micro-batches are drawn, and the one you follow.`,
  );
  byId("follow-label").hidden = byId("followed").hidden = !hasParts;
  const input = Object.assign(byId("follow"), { value: followed, max: summary.micro_batches - 1 });
  input.oninput = () => ((followed = input.value === "" ? null : input.valueAsNumber), redraw());
  await redraw();
  chart.on("plotly_relayout", () => ((view = chart.layout.xaxis.range), redraw()));
  chart.on("plotly_doubleclick", () => ((view = whole), redraw()));
  chart.on("plotly_click", ({ points: [{ customdata }] }) => {
    const [part, , step] = customdata;
    if (!hasParts || part < 0) return revealStep(step);
    input.value = followed = part;
    redraw();
  });
}
