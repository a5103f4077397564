// A table that sorts, searches, and shows its rows a few at a time.

const MORE_ROWS = 200;
const COLLATOR = new Intl.Collator("en", { numeric: true });

/**
 * A column has a `title` and `show(row)`; `key(row)` makes it sortable, and `isText` aligns it left.
 * `search(row)` is the text that the search box looks in. `sortedBy` is a position in `columns`.
 * A row with `children` is a group. They follow it while it `isOpen`, and `show` also gets a function to toggle that.
 */
function showTable(container, columns, rows, { shown = 15, search, sortedBy } = {}) {
  const [body, status] = [element("tbody"), element("span", { className: "quiet" })];
  const more = element("button", { onclick: () => ((shown += MORE_ROWS), update()) }, "Show more");
  const box = element("input", { type: "search", placeholder: "Search by name or type", oninput: update });
  box.ariaLabel = box.placeholder;
  let descending = true;

  const cell = (tag, column, content) => element(tag, { className: column.isText ? "text" : "" }, content);
  const headings = columns.map((column, index) =>
    cell("th", column, column.key ? plainButton(column.title, () => sortBy(index)) : column.title),
  );

  function sortBy(index) {
    descending = index === sortedBy ? !descending : !columns[index].isText;
    sortedBy = index;
    update();
  }

  function sorted(own) {
    if (sortedBy === undefined) return own;
    const { key, isText } = columns[sortedBy];
    const order = isText ? COLLATOR.compare : (a, b) => a - b;
    return own.toSorted((a, b) => order(key(a), key(b)) * (descending ? -1 : 1));
  }

  const listed = (own) => sorted(own).flatMap((row) => (row.isOpen ? [row, ...listed(row.children)] : [row]));

  function toggle(row) {
    row.isOpen = !row.isOpen;
    if (row.isOpen) shown += Math.min(row.children.length, MORE_ROWS);
    update();
  }

  function update() {
    const wanted = box.value.trim().toLowerCase();
    const found = listed(rows.filter((row) => !wanted || search(row).toLowerCase().includes(wanted)));
    headings.forEach((heading, index) => {
      heading.ariaSort = index !== sortedBy ? null : descending ? "descending" : "ascending";
    });
    const line = (row) =>
      element(
        "tr",
        {},
        columns.map((column) => cell("td", column, column.show(row, () => toggle(row)))),
      );
    fill(body, found.slice(0, shown).map(line));
    more.hidden = found.length <= shown;
    if (!found.length) fill(status, "Nothing to list");
    else fill(status, !more.hidden && `The first ${count(shown)} of ${count(found.length)}`);
  }

  const table = element("table", {}, element("thead", {}, element("tr", {}, headings)), body);
  fill(
    container,
    search && element("div", { className: "toolbar" }, box),
    element("div", { className: "scrolling" }, table),
    element("div", { className: "toolbar" }, status, more),
  );
  update();
}

const textColumn = (title, field, show = (row) => row[field]) => ({
  title,
  show,
  key: (row) => row[field],
  isText: true,
});

/** A figure that is missing is shown as a dash, and sorts lowest. */
const figureColumn = (title, field, format = count) => ({
  title,
  show: (row) => (row[field] === null ? "–" : format(row[field])),
  key: (row) => row[field] ?? -1,
});

const nameAndType = (row) => `${row.name} ${row.type}`;
