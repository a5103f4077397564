// Where the cycles go: the operators by module, by type or one by one, and the total of any search.

const OPERATOR_ROWS = 24;

function typeAndJoined({ type, joined }) {
  return joined.length ? element("span", { title: joined.join(", ") }, `${type} (joined)`) : type;
}

/** Each word must be found, unless it starts with a minus: then it must not. A star stands for any text. */
function matcher(search) {
  const tests = search.toLowerCase().split(/\s+/).filter(Boolean).map(wordTest);
  return (text) => tests.every((test) => test(text));
}

function wordTest(word) {
  const isUnwanted = word.length > 1 && word.startsWith("-");
  const parts = word.slice(isUnwanted ? 1 : 0).split("*");
  return (text) => {
    let end = 0;
    for (const part of parts) {
      const start = text.indexOf(part, end);
      if (start < 0) return isUnwanted;
      end = start + part.length;
    }
    return !isUnwanted;
  };
}

/** The views that say something about this model, as functions from operators to rows. */
function operatorViews(operators) {
  const tree = (pathOf) => (own) => {
    const rows = treeOf(own, pathOf);
    openCostliest(rows, OPERATOR_ROWS);
    return rows;
  };
  const paths = (key) => new Set(operators.map((each) => each[key].join("/"))).size;
  const byType = (own) =>
    [...Map.groupBy(own, (each) => each.type)].map(([label, members]) => {
      return { ...totalOf(members), label, depth: 0, children: members.map((each) => operatorRow(each, 1)) };
    });
  const views = {
    "Layers added up": paths("merged_path") < paths("path") && tree((each) => each.merged_path),
    Modules: operators.some((each) => each.path.length > 1) && tree((each) => each.path),
    Types: byType,
    Operators: (own) => own.map((each) => operatorRow(each, 0)),
  };
  return Object.fromEntries(Object.entries(views).filter(([, view]) => view));
}

function operatorColumns(data, parts, longest, isFlat) {
  const { summary, steps, words, hides_work } = data;
  const name = (row, toggle) => {
    const opener = { className: "plain group", ariaExpanded: Boolean(row.isOpen), onclick: toggle };
    const content = row.operator ? operatorLink(row.operator, row.label) : element("button", opener, row.label);
    return isFlat ? content : element("div", { className: "fold", style: `--depth: ${row.depth}` }, content);
  };
  const kind = ({ operator, operators, types }) => {
    if (operator) return typeAndJoined(operator);
    return quiet(new Set(types).size === 1 ? `${count(types.length)} × ${types[0]}` : counted(operators, "operator"));
  };
  const title = (part) => capitalised(words.passes[part] ?? part);
  const orDash = (cycles) => (cycles ? count(cycles) : "–");
  const hasRoom = isFlat || !hasPasses(data);
  const amounts = (row) => parts.map((part) => [part, row[part]]);
  const busyTiles = (row) => steps[row.operator.longest_step]?.busy_tiles ?? 0;
  return [
    textColumn("Name", "label", name),
    { title: "Type", show: kind, key: (row) => row.operator?.type ?? "", isText: true },
    figureColumn("Cycles", "cycles"),
    { title: "Share", show: (row) => fineShare(row.cycles, summary.cycles.total) },
    { title: "", show: (row) => bar(amounts(row), longest) },
    hides_work && figureColumn("Own cycles", "own_cycles"),
    ...(isFlat ? PHASES : parts).map((part) => figureColumn(title(part), part, orDash)),
    isFlat && { title: "Busy tiles", show: (row) => count(busyTiles(row)), key: busyTiles },
    hasRoom && figureColumn("Arithmetic", "flops", (flops) => metric(flops, "FLOP")),
    hasRoom && !hides_work && figureColumn("Exchanged", "received_bytes", size),
    summary.energy_joules > 0 && figureColumn("Energy", "joules", (joules) => metric(joules, "J")),
  ].filter(Boolean);
}

const fineShare = (part, whole) => `${decimal((100 * part) / (whole || 1), 1)}%`;

function showOperators(data) {
  const { operators, summary, words, hides_work } = data;
  const views = operatorViews(operators);
  const passOf = (each) => (hasPasses(data) ? [each.pass, words.passes[each.pass]] : []);
  const texts = operators.map((each) => [each.name, each.type, each.node, ...each.joined, ...passOf(each)]);
  const searched = texts.map((own) => own.join("\n").toLowerCase());
  let view = views.Modules ? Object.keys(views)[0] : "Operators";

  function tab(name) {
    return element("button", { ariaPressed: name === view, onclick: () => ((view = name), update()) }, name);
  }

  function update() {
    const isFound = matcher(byId("operator-search").value);
    const found = operators.filter((_, row) => isFound(searched[row]));
    const [rows, total, isFlat] = [views[view](found), totalOf(found), view === "Operators"];
    const parts = hasPasses(data) && !isFlat ? Object.keys(summary.cycles_by_pass) : PHASES;
    const columns = operatorColumns(data, parts, greatest(rows.map((row) => row.cycles)), isFlat);
    showTable(byId("operator-table"), columns, rows, { shown: OPERATOR_ROWS, sortedBy: 2 });
    fill(byId("operator-views"), Object.keys(views).map(tab));
    fill(byId("operator-legend"), legendOf(parts.map((part) => [part, words.passes[part] ?? part])));
    fill(
      byId("operator-total"),
      found.length < operators.length && `${count(found.length)} of `,
      `${counted(operators.length, "operator")}: `,
      element("b", {}, counted(total.cycles, "cycle"), `, ${fineShare(total.cycles, summary.cycles.total)} of the run`),
      hides_work && `; ${counted(total.own_cycles, "own cycle")}`,
    );
    fill(
      byId("operator-remarks"),
      "A search needs all its words; * stands for any text, and -word leaves matches out. ",
      hasPasses(data) && !isFlat && "A node's module also has its gradients and the updates of its weights. ",
      isFlat && "Busy tiles are those that compute in an operator's longest step. ",
      hides_work && "Cycles and shares are of the critical path; own cycles also count what other work hides.",
    );
  }

  byId("operator-search").oninput = update;
  update();
}
