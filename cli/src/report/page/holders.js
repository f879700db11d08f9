// Tables of holders. A holder opens into its call stacks, and is then marked on the map and the chart.

const HOLDER_COLOURS = 10;
const SHOWN_HOLDERS = 10;

/** The holders that are ever largest get the colours, and keep them from moment to moment. */
const coloured = (() => {
  const most = new Map();
  for (const { map } of report.moments) {
    for (const [holder, , bytes] of map.holders) most.set(holder, Math.max(most.get(holder) ?? 0, bytes));
  }
  return [...most.keys()].sort((a, b) => most.get(b) - most.get(a)).slice(0, HOLDER_COLOURS);
})();

const holderColour = (holder) => (coloured.includes(holder) ? `holder-${coloured.indexOf(holder)}` : "other");

/** From the program's own first line down to the allocation. */
function stackList(frames) {
  const item = ({ text, isOwn }) =>
    element("li", { className: isOwn ? "own" : "" }, isolated(text.replace(/^.*(site|dist)-packages\//, "")));
  const first = Math.max(0, frames.findIndex((frame) => frame.isOwn));
  return element("ol", { className: "stack" }, ...frames.slice(first).map(item));
}

function stacksOf(holder) {
  const [usual, ...others] = report.holders[holder].stacks ?? [];
  if (!usual) return [element("span", { className: "hint" }, "No call stack is known for this holder.")];
  const other = (frames) => element("details", {}, element("summary", { className: "hint" }, "Also called through"), stackList(frames));
  return [stackList(usual), ...others.map(other)];
}

/** A row whose button calls `toggle`. Its `key` finds it again when the table is filled anew. */
function openingRow(key, label, isOpen, toggle, cells) {
  const button = element("button", { type: "button", ariaExpanded: String(isOpen), onclick: toggle }, ...label);
  button.dataset.key = key;
  return element("tr", {}, element("td", {}, button), ...cells);
}

function holderRows(table, { holder, cells }) {
  const isOpen = holder === picked.holder;
  const label = [swatch(holderColour(holder)), isolated(report.holders[holder].name)];
  const toggle = () => pickInPlace({ holder: isOpen ? null : holder }, () => table.querySelector(`[data-key="${holder}"]`));
  const row = openingRow(holder, label, isOpen, toggle, cells);
  if (!isOpen) return [row];
  row.className = "picked";
  // Spanning a column that is hidden would add an empty one.
  const colSpan = matchMedia("(max-width: 520px)").matches ? 1 + cells.filter((each) => !each.className).length : 1 + cells.length;
  return [row, element("tr", { className: "inside" }, element("td", { colSpan }, ...stacksOf(holder)))];
}

/**
 * Keeps `table` filled with what `list` returns: the `holder`, `blocks` and `bytes` of each, largest
 * first. `cellsOf` gives the cells after the name. Returns a function that fills it again.
 */
function keepListed(table, list, cellsOf) {
  let areOthersOpen = false;
  function fill(change = {}) {
    const all = list();
    const others = all.length > SHOWN_HOLDERS + 1 ? all.slice(SHOWN_HOLDERS) : [];
    const rowsOf = (entries) => entries.flatMap((entry) => holderRows(table, { ...entry, cells: cellsOf(entry) }));
    const rows = rowsOf(all.slice(0, all.length - others.length));
    areOthersOpen ||= others.some(({ holder }) => holder === change.holder);
    if (others.length) {
      const sum = (key) => others.reduce((total, entry) => total + entry[key], 0);
      const toggle = () => {
        areOthersOpen = !areOthersOpen;
        fill();
      };
      const cells = cellsOf({ blocks: sum("blocks"), bytes: sum("bytes") });
      rows.push(openingRow("others", [`all others (${formatCount(others.length)})`], areOthersOpen, toggle, cells));
      if (areOthersOpen) rows.push(...rowsOf(others));
    }
    const focused = table.contains(document.activeElement) && document.activeElement.dataset.key;
    table.tBodies[0].replaceChildren(...rows);
    table.hidden = !rows.length;
    if (focused) table.querySelector(`[data-key="${focused}"]`)?.focus({ preventScroll: true });
  }
  onPick(fill);
  return fill;
}

function showHolders() {
  keepListed(
    byId("holders"),
    () => pickedMap().holders.map(([holder, blocks, bytes]) => ({ holder, blocks, bytes })),
    ({ blocks, bytes }) => [
      cell(formatCount(blocks), "minor"),
      cell(formatSize(bytes)),
      cell(formatShare(bytes, pickedMap().live.bytes), "minor"),
    ],
  );
}
