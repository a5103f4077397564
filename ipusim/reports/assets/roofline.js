// Each operator's rate against its arithmetic for each byte exchanged, under the chip's limits.

const MAX_DOTS = 1500;
const TYPE_COLOURS = ["#2f6fb3", "#e08214", "#2b9a78", "#a23b97", "#b5483a", "#8a93a0"];

const isOnRoofline = (operator) => operator.flops > 0 && operator.received_bytes > 0 && operator.work_cycles > 0;

async function showRoofline({ operators, chip }) {
  const placed = operators.filter(isOnRoofline).sort((a, b) => b.work_cycles - a.work_cycles);
  const drawn = placed.slice(0, MAX_DOTS);
  const intensity = (operator) => operator.flops / operator.received_bytes;
  const rate = (operator) => (operator.flops / operator.work_cycles) * chip.clock_hz;

  // The types with the longest operators get a colour each, and the rest share the last.
  const named = [...new Set(drawn.map((operator) => operator.type))].slice(0, TYPE_COLOURS.length - 1);
  const groups = [
    ...named.map((type) => [literal(shortened(type, 30)), drawn.filter((operator) => operator.type === type)]),
    ["others", drawn.filter((operator) => !named.includes(operator.type))],
  ];
  const describe = (operator) =>
    `${literal(shortened(operator.name, 80))}<br>${count(operator.work_cycles)} cycles at ${metric(rate(operator), "FLOP/s")}`;
  const traces = groups.map(([name, own], index) => ({
    name,
    x: own.map(intensity),
    y: own.map(rate),
    customdata: own.map((operator) => operator.longest_step),
    hovertext: own.map(describe),
    hoverinfo: "text",
    mode: "markers",
    marker: {
      color: TYPE_COLOURS[index],
      opacity: 0.7,
      line: { width: 0 },
      size: own.map((operator) => 5 + 15 * Math.sqrt(operator.work_cycles / drawn[0].work_cycles)),
    },
  }));

  const { peak_flops_per_second: peak, exchange_bytes_per_second: bandwidth } = chip;
  const hasRoof = peak > 0 && bandwidth > 0;
  if (hasRoof) {
    const ridge = peak / bandwidth;
    const x = [Math.min(ridge, ...drawn.map(intensity)) / 2, ridge, Math.max(ridge, ...drawn.map(intensity)) * 3];
    traces.push({
      name: `limit: ${metric(bandwidth, "B/s")} of exchange, ${metric(peak, "FLOP/s")} of arithmetic`,
      x,
      y: x.map((each) => Math.min(peak, each * bandwidth)),
      mode: "lines",
      line: { color: theme("ink"), width: 1.5 },
      hoverinfo: "skip",
    });
  }
  const missing = operators.length - placed.length;
  fill(
    byId("roofline-remarks"),
    !hasRoof && "This profile lacks the chip's rates, so there is no line. ",
    missing > 0 && `Not drawn: ${counted(missing, "operator")} with no arithmetic or no exchange within a chip. `,
    placed.length > MAX_DOTS && `Only the longest ${count(MAX_DOTS)} are drawn.`,
  );
  const logarithmic = { type: "log", dtick: "D2", minorloglabels: "complete" };
  const chart = await draw("roofline-chart", 400, traces, {
    xaxis: axis("FLOPs for each byte exchanged", logarithmic),
    yaxis: axis("FLOP/s achieved", { ...logarithmic, exponentformat: "SI" }),
    showlegend: true,
  });
  chart.on("plotly_click", ({ points }) => revealStep(points[0].customdata));
}
