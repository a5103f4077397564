// Operators in groups: by the modules that their names give, or by any other path.

const SUMMED = ["cycles", "own_cycles", ...PHASES, "flops", "received_bytes", "joules"];
const PASSES = ["forward", "recompute", "backward", "optimizer"];

/** The figures of some operators together. */
function totalOf(operators) {
  const total = { operators: operators.length, ...Object.fromEntries([...SUMMED, ...PASSES].map((key) => [key, 0])) };
  for (const operator of operators) {
    for (const key of SUMMED) total[key] += operator[key];
    if (operator.pass) total[operator.pass] += operator.cycles;
  }
  return total;
}

const operatorRow = (operator, depth, label = operator.name) => ({ ...totalOf([operator]), operator, label, depth });

/**
 * The rows for operators whose paths agree in their first `level` names. A group that holds just one other makes one
 * row with that, and a group of one operator is that operator.
 */
function treeOf(operators, pathOf, level = 0, depth = 0) {
  const groups = Map.groupBy(operators, (operator) => pathOf(operator)[level]);
  return [...groups].flatMap(([name, own]) => {
    if (name === undefined) return own.map((operator) => operatorRow(operator, depth));
    const path = pathOf(own[0]);
    let end = level + 1;
    while (end < path.length && own.every((operator) => pathOf(operator)[end] === path[end])) end++;
    const label = path.slice(level, end).join("/");
    if (own.length === 1) return operatorRow(own[0], depth, depth ? label + workOf(own[0]) : own[0].name);
    // An exporter ends a name in the node's type, which the next column has.
    const endsInType = end === path.length && end > level + 1 && /^[A-Z]/.test(path.at(-1));
    let children; // A large model has many groups that nobody opens.
    return {
      ...totalOf(own),
      label: endsInType ? path.slice(level, -1).join("/") : label,
      depth,
      // Those of the nodes themselves, without their gradients and other further work.
      types: own.filter((operator) => operator.name === operator.node).map((operator) => operator.type),
      get children() {
        return (children ??= treeOf(own, pathOf, end, depth + 1));
      },
    };
  });
}

/** What an operator's name adds to that of its node. */
const workOf = ({ name, node }) => (name.startsWith(node) ? name.slice(node.length) : ` (${name})`);

/** Opens the costliest groups for as long as there is room, since they are what a reader looks for. */
function openCostliest(rows, room) {
  let [candidates, listed] = [rows, rows.length];
  const whole = sum(rows.map((row) => row.own_cycles));
  const [least, isMost] = [whole / 5, (row) => row.own_cycles > whole / 2];
  for (;;) {
    const closed = candidates.filter((row) => !row.operator && !row.isOpen && row.own_cycles >= least);
    const fitting = closed.filter((row) => listed + row.children.length <= room || (!row.depth && isMost(row)));
    const next = fitting.sort((a, b) => b.own_cycles - a.own_cycles).find(hasGroups);
    if (!next) return;
    next.isOpen = true;
    candidates = candidates.concat(next.children);
    listed += next.children.length;
  }
}

const hasGroups = (row) => row.children.some((child) => !child.operator);
