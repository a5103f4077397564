// The headline figures and the findings.

function showSummary({ model, machine, settings, samples, chip, summary, limiting_side }) {
  const { cycles, memory } = summary;
  document.title = model ? `${model} · ipusim report` : document.title;
  fill(byId("model"), model || "Profile");
  fill(byId("machine"), joined([`Simulated on ${machine}`, ...settings.map((pair) => pair.join(" = "))], " · "));

  // A figure is marked with its key in what --json prints.
  const figure = (key, text) => {
    const span = element("span", {}, text);
    span.dataset.key = key;
    return span;
  };
  const card = (title, value, remark, className = "") =>
    element("div", { className: "card" }, quiet(title), element("b", { className }, value), quiet(remark));
  const flopRate = summary.flops / (summary.seconds || 1);
  const peak = chip.peak_flops_per_second * chip.ipus;
  const perSecond = (value) => decimal(value, value < 100 ? 2 : 0);
  const rate = summary.samples_per_second;
  const total = [summary.exact ? "" : "about ", figure("cycles.total", count(cycles.total)), " cycles"];
  const latency = figure("latency_seconds", metric(summary.latency_seconds, "s"));
  const time = figure("seconds", metric(summary.seconds, "s"));

  fill(
    byId("cards"),
    card(
      "Memory",
      figure("memory.fits", memory.fits ? "Fits" : "Does not fit"),
      [
        "fullest tile: ",
        figure("memory.max_tile_bytes", size(memory.max_tile_bytes)),
        " of ",
        figure("memory.tile_capacity", size(memory.tile_capacity)),
      ],
      memory.fits ? "good" : "bad",
    ),
    summary.micro_batches > 1
      ? [
          card("Whole batch", time, total),
          card("Latency", latency, `for one of ${summary.micro_batches} micro-batches`),
        ]
      : card("Latency", latency, [total, " in ", figure("supersteps", count(summary.supersteps)), " steps"]),
    rate
      ? card(
          "Throughput",
          figure("samples_per_second", perSecond(rate)),
          [
            `samples a second, in batches of ${count(samples)}; `,
            figure("samples_per_second_with_host", perSecond(summary.samples_per_second_with_host)),
            ` with the host, and the ${limiting_side} is the limit`,
          ],
        )
      : card("Throughput", summary.seconds ? perSecond(1 / summary.seconds) : "–", "runs a second"),
    peak
      ? card(
          "Share of peak FLOP/s",
          share(flopRate, peak),
          `${metric(flopRate, "FLOP/s")} of ${metric(peak, "FLOP/s")}`,
        )
      : card("Arithmetic", metric(flopRate, "FLOP/s"), "the profile lacks the chip's peak"),
    memory.offchip_bytes > 0 &&
      card("Off-chip memory", figure("memory.offchip_bytes", size(memory.offchip_bytes)), [
        "are held, and a run moves ",
        figure("offchip_bytes", size(summary.offchip_bytes)),
      ]),
    summary.chips.length > chip.tensor_parallel &&
      card(
        "Bubbles",
        figure("bubble_share", share(summary.bubble_share, 1)),
        "of their time, chips wait for each other",
      ),
  );

  const meanings = {
    compute: "tiles work on their own data",
    exchange: [
      "tiles receive ",
      figure("exchange_bytes", size(summary.exchange_bytes)),
      summary.offchip_bytes ? " from each other, and wait for off-chip memory" : " from each other",
    ],
    sync: "tiles meet before each exchange",
    host: "inputs and outputs; not in the total",
  };
  const phase = (name) => {
    const isTimed = PHASES.includes(name);
    const heading = `${name[0].toUpperCase()}${name.slice(1)} ${isTimed ? share(cycles[name], cycles.total) : ""}`;
    const amount = [" · ", figure(`cycles.${name}`, count(cycles[name])), " cycles"];
    return element("div", {}, isTimed && swatch(name), element("b", {}, heading), amount, quiet(meanings[name]));
  };
  fill(
    byId("phase-bar"),
    bar(
      PHASES.map((name) => [name, cycles[name]]),
      cycles.total,
    ),
  );
  fill(byId("phases"), Object.keys(meanings).map(phase));

  const notes = [
    ...summary.notes,
    !summary.exact && "Control flow depends on data here, so the cycles rest on a guess at it.",
    "Cycles and memory are estimates, calibrated on published figures.",
  ];
  fill(
    byId("notes"),
    notes.filter(Boolean).map((note) => element("p", {}, note)),
  );
}

// An option, with its value if that is a placeholder or one of the words that advice uses.
const OPTION = /(--[a-z-]+(?: (?:\S+=[A-Z]+|N\b|float16|auto|weights))?)/;

function showFindings({ findings, operators, summary }) {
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
    const links = finding.operators.map((row) => operatorLink(operators[row]));
    const advice = "".split(OPTION).map((part, index) => (index % 2 ? element("code", {}, part) : part));
    return element(
      "li",
      {},
      element("div", {}, element("b", { className }, amount), quiet(meaning)),
      element(
        "div",
        {},
        element("h3", { className }, finding.title),
        quiet(finding.evidence, links.length > 0 && [" See ", joined(links, ", "), "."]),
        element("p", {}, advice),
      ),
    );
  };
  fill(byId("finding-list"), findings.map(item));
}
