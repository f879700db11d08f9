// Fills in the page.

const cell = (...content) => element("td", {}, ...content);

function showFigures(figures) {
  const present = figures.filter(([, value]) => value);
  const card = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  byId("figures").append(...present.map(card));
}

function showHolders({ holders, live }) {
  const rest = (key) => holders.reduce((left, holder) => left - holder[key], live[key]);
  const row = (index, name, { blocks, bytes }) =>
    element(
      "tr",
      {},
      element("td", { title: name }, swatch(holderColour(index)), isolated(name)),
      ...[formatCount(blocks), formatSize(bytes), formatShare(bytes, live.bytes)].map((text) => cell(text)),
    );
  const rows = holders.map((holder, index) =>
    row(index, holder.isTag ? holder.name : `untagged, ${holder.name} each`, holder),
  );
  if (rest("blocks")) rows.push(row(undefined, "all others", { blocks: rest("blocks"), bytes: rest("bytes") }));
  byId("holders").tBodies[0].append(...rows);
}

function showStrategies({ strategies, recordedPeakHeld, peakLive }) {
  const recorded = recordedPeakHeld ? [{ name: "PyTorch, as recorded", peakHeld: recordedPeakHeld }] : [];
  const runs = [...strategies, ...recorded];
  const widest = Math.max(...runs.map((run) => run.peakHeld));
  const bar = (part, whole, ...inner) => {
    const made = element("div", {}, ...inner);
    made.style.width = `${Math.min(100, (100 * part) / whole)}%`;
    return made;
  };
  const row = ({ name, peakHeld, peakOverflow, driverCalls, failedCall }) =>
    element(
      "tr",
      {},
      cell(name),
      element(
        "td",
        { className: "bar" },
        failedCall ? `ran out at call ${formatCount(failedCall)}` : bar(peakHeld, widest, bar(peakLive, peakHeld)),
      ),
      cell(formatSize(peakHeld)),
      cell(failedCall ? "out of memory" : peakOverflow ? "overflowed" : formatShare(peakLive, peakHeld)),
      cell(driverCalls === undefined ? "–" : formatCount(driverCalls)),
    );
  byId("strategies").tBodies[0].append(...runs.map(row));
}

function showTrace(history, map) {
  const [{ name, peakHeld, peakOverflow, failedCall }] = history.strategies;
  const extent = `${plural(history.calls, "call")} on ${plural(history.streams, "stream")}`;
  byId("subtitle").append(`${extent}, replayed by vralloc on a simulated GPU`);
  byId("map-title").append(failedCall ? " when memory ran out" : " at the peak");
  showFigures([
    ["Peak live", formatSize(history.peakLive)],
    [`Peak held by ${name}`, formatSize(peakHeld)],
    ["Peak overflow to the host", peakOverflow && formatSize(peakOverflow)],
    ["Efficiency", !failedCall && !peakOverflow && formatShare(history.peakLive, peakHeld)],
    ["Peak held by PyTorch", history.recordedPeakHeld && formatSize(history.recordedPeakHeld)],
    ["Limit", map.limit !== null && formatSize(map.limit)],
    [failedCall ? "Live blocks then" : "Live blocks at the peak", formatCount(map.live.blocks)],
  ]);
  showStrategies(history);
  drawTimeline(history, map.limit);
  drawSizes(history.sizes);
  drawLifetimes(history);
}

function showSnapshot(map) {
  document.querySelectorAll("[data-needs-history]").forEach((section) => section.remove());
  byId("subtitle").append("A vralloc snapshot of ", isolated(map.device));
  showFigures([
    ["Live", formatSize(map.live.bytes)],
    ["Held", formatSize(map.held)],
    ["Overflow to the host", map.overflow && formatSize(map.overflow)],
    ["Peak overflow", map.peakOverflow && formatSize(map.peakOverflow)],
    ["Asleep", map.asleep && formatSize(map.asleep)],
    ["Efficiency", !map.overflow && !map.asleep && formatShare(map.live.bytes, map.held)],
    ["Limit", map.limit !== null && formatSize(map.limit)],
    ["Live blocks", formatCount(map.live.blocks)],
  ]);
  drawSizes(map.sizes);
}

document.title = `${report.file} – vralloc report`;
byId("file").append(report.file);
byId("message").append(report.message ?? "");
byId("message").hidden = !report.message;
byId("notes").append(...report.notes.map((note) => element("li", {}, note)));
showHolders(report.map);
if (report.history) showTrace(report.history, report.map);
else showSnapshot(report.map);
drawMap(report.map);
