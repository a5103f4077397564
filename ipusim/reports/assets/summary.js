// The headline figures, and how the cycles divide.

const hasPasses = ({ summary }) => Object.keys(summary.cycles_by_pass).length > 1;
const isPipelined = ({ summary }) => summary.micro_batches > 1;

/** A bar and its parts. A part has a `name`, its `cycles` and their `key` in the JSON, a `meaning` and a `colour`. */
function showDivision(id, parts) {
  const coloured = parts.filter((part) => part.colour);
  const whole = sum(coloured.map((part) => part.cycles));
  const item = ({ name, cycles, key, meaning, colour }) => {
    const heading = element("b", {}, `${capitalised(name)} ${colour ? share(cycles, whole) : ""}`);
    const amount = [figure(key, count(cycles)), " cycles: ", meaning];
    return element("div", {}, colour && swatch(colour), heading, quiet(amount));
  };
  const amounts = coloured.map((part) => [part.colour, part.cycles]);
  fill(byId(id), bar(amounts, whole), element("div", { className: "parts" }, parts.map(item)));
}

function showEnergy({ summary: { energy_joules, energy_by_cause, average_watts }, words }) {
  const colours = { arithmetic: "compute", memory: "resident", links: "link", offchip: "backward", idle: "code" };
  const causes = Object.entries(energy_by_cause).filter(([, joules]) => joules);
  const colour = (cause) => colours[cause] ?? cause;
  const part = (key, joules, title, remark) =>
    element("div", {}, title, quiet(figure(key, metric(joules, "J")), remark));
  const item = ([cause, joules]) => {
    const heading = element("b", {}, `${capitalised(words.causes[cause])} ${share(joules, energy_joules)}`);
    return part(`energy_by_cause.${cause}`, joules, [swatch(colour(cause)), heading]);
  };
  const watts = [" in all, at ", figure("average_watts", metric(average_watts, "W"))];
  const whole = part("energy_joules", energy_joules, element("b", {}, "Energy"), watts);
  const amounts = causes.map(([cause, joules]) => [colour(cause), joules]);
  fill(byId("energy"), bar(amounts, energy_joules), element("div", { className: "parts" }, whole, causes.map(item)));
}

function showPasses({ summary, words }) {
  const meanings = {
    forward: summary.program === "training" ? "the model and its loss" : "the model",
    recompute: "activations that were not kept",
    backward: "gradients, and their sums",
    optimizer: summary.replicas > 1 ? "the replicas' sums, and the update" : "the update of the weights",
  };
  const part = ([pass, cycles]) => {
    return { name: words.passes[pass], cycles, key: `cycles_by_pass.${pass}`, meaning: meanings[pass], colour: pass };
  };
  showDivision("passes", Object.entries(summary.cycles_by_pass).map(part));
}

/** A decoder's page is of one program. This says what that is of a whole request. */
function showRequest({ summary, chip, request: { prompt_tokens, chunks, decode_steps, decode_cycles } }) {
  const { cycles } = summary.request;
  const time = (amount) => metric(amount / chip.clock_hz, "s");
  const part = (program, name, meaning) => {
    const own = program === summary.program ? "; this page shows one" : "";
    return { name, cycles: cycles[program], key: `request.cycles.${program}`, meaning: meaning + own, colour: program };
  };
  const prompt = `${counted(prompt_tokens, "token")} in ${counted(chunks, "chunk")}`;
  showDivision("request", [
    part("prefill", "prefill of a whole request", `${time(cycles.prefill)} for ${prompt}`),
    part("decode", "its decoding", `${counted(decode_steps, "step")} of ${time(decode_cycles)} fill the context`),
  ]);
}

function showSummary(data) {
  const { model, program, machine, changes, settings, samples, chip, summary, limiting_side } = data;
  const { cycles, memory } = summary;
  document.title = model ? `${model} · ipusim report` : document.title;
  fill(byId("model"), model || "Profile");
  fill(byId("program"), program).hidden = !program;
  fill(byId("changes"), changes && [element("span", { className: "tag" }, "Changed target"), " ", changes]);
  const options = settings.map((pair) => pair.join(" = "));
  fill(byId("machine"), joined([`Simulated on ${machine}`, ...options], " · "));

  const card = (title, value, remark, className = "") =>
    element("div", { className: "card" }, quiet(title), element("b", { className }, value), quiet(remark));
  const isTraining = summary.program === "training";
  const unit = { prefill: "chunks", decode: "tokens" }[summary.program] ?? "samples";
  const flopRate = summary.flops / (summary.seconds || 1);
  const peak = chip.peak_flops_per_second * chip.ipus;
  const perSecond = (value) => decimal(value, value < 100 ? 2 : 0);
  const rate = summary.samples_per_second;
  const total = [summary.exact ? "" : "about ", figure("cycles.total", count(cycles.total)), " cycles"];
  const latency = figure("latency_seconds", metric(summary.latency_seconds, "s"));
  const supersteps = figure("supersteps", count(summary.supersteps));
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
          card(isTraining ? "Training step" : "Whole batch", time, total),
          card("Latency", latency, `for one of ${summary.micro_batches} micro-batches`),
        ]
      : card(isTraining ? "Training step" : "Latency", latency, [total, " in ", supersteps, " steps"]),
    rate
      ? card(
          "Throughput",
          figure("samples_per_second", perSecond(rate)),
          [
            `${unit} a second, in batches of ${count(samples)}; `,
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
  const phase = ([name, meaning]) => {
    return { name, cycles: cycles[name], key: `cycles.${name}`, meaning, colour: PHASES.includes(name) && name };
  };
  showDivision("phases", Object.entries(meanings).map(phase));
  if (hasPasses(data)) showPasses(data);
  if (summary.energy_joules) showEnergy(data);
  if (data.request) showRequest(data);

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
