// Fills in the page.

const answer = (...content) => element("p", { className: "answer" }, ...content);
const failureCard = (...content) => element("div", { className: "failure", role: "alert" }, ...content);

function showFigures(figures) {
  const present = figures.filter(([, value]) => value);
  const card = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  byId("figures").append(...present.map(card));
}

function showFailure([{ headline, facts }, asker]) {
  const [askedBy, ...rest] = facts.map(([label, text]) => [element("dt", {}, label), element("dd", {}, isolated(text))]);
  if (report.holders[asker]?.stacks) {
    askedBy[1].append(element("details", {}, element("summary", {}, "Call stack"), ...stacksOf(asker)));
  }
  byId("happened").append(failureCard(answer(headline), element("dl", {}, ...askedBy, ...rest.flat())));
}

function showClaim({ text, caveats }) {
  const caveat = element("p", { className: "caveat" }, caveats.join(" "));
  byId("outlook").append(element("div", { className: "claim" }, answer(text), caveat));
}

function showStrategies({ strategies, recordedPeakHeld, peakLive }) {
  const recorded = recordedPeakHeld ? [{ name: "PyTorch, as recorded", peakHeld: recordedPeakHeld }] : [];
  const { limit } = pickedMap();
  if (limit !== null) byId("strategies").createCaption().append(`The replays under the limit of ${formatSize(limit)}`);
  const [own, ...others] = strategies.map((run, index) => ({ ...run, name: runName(run, index) }));
  const runs = [own, ...recorded, ...others];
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
      // A replay that stopped never reached its peak.
      cell(failedCall ? "–" : formatSize(peakHeld)),
      cell(failedCall ? "ran out" : peakOverflow ? "overflowed" : formatShare(peakLive, peakHeld)),
      cell(driverCalls === undefined || failedCall ? "–" : formatCount(driverCalls), "minor"),
    );
  byId("strategies").tBodies[0].append(...runs.map(row));
}

function showTrace(history) {
  const [{ peakHeld, peakOverflow, failedCall }] = history.strategies;
  const extent = `${plural(history.calls, "call")} on ${plural(history.streams, "stream")}`;
  byId("subtitle").append(`${extent}${report.device ? ` of ${report.device}` : ""}, replayed by vralloc on a simulated GPU`);
  byId("map-title").textContent = "Where vralloc would put the blocks";
  showMomentControls();
  report.failures.forEach(showFailure);
  if (!report.failures.length) {
    const leak = report.isLeaking ? [", but this holder keeps growing: ", isolated(report.holders[report.leaks[0][0]].name)] : ["."];
    byId("happened").append(answer("The file shows no request that ran out of memory", ...leak));
  }
  const { limit } = pickedMap();
  if (report.heldWithoutHistory !== null) {
    showFigures([
      ["Live", formatSize(history.peakLive)],
      ["Held by PyTorch", formatSize(report.heldWithoutHistory)],
    ]);
  } else if (!failedCall) {
    showFigures([
      ["Peak live", formatSize(history.peakLive)],
      ["Peak held by PyTorch", history.recordedPeakHeld && formatSize(history.recordedPeakHeld)],
      ["Peak held by vralloc", formatSize(peakHeld)],
      ["Peak overflow to the host", peakOverflow && formatSize(peakOverflow)],
      ["Limit", limit !== null && formatSize(limit)],
    ]);
  }
  drawTimeline(history);
  showLeaks();
  showGrowth();
  report.outlook.forEach(showClaim);
  showStrategies(history);
  drawSizes(history.sizes);
  drawLifetimes(history);
}

function showSnapshot(map) {
  document.querySelectorAll("[data-needs-history]").forEach((section) => section.remove());
  byId("subtitle").append("A vralloc snapshot of ", isolated(report.device));
  const [headline, ...details] = (report.message ?? "").split("\n");
  const card = failureCard(answer(headline), element("p", {}, details.join("\n")));
  byId("happened").append(report.message ? card : answer("The snapshot shows no failure on this device."));
  byId("leak-verdict").append("A snapshot has one moment, so it cannot show growth. Record the job with vralloc's record option.");
  byId("outlook").append(answer("The job already ran on vralloc. Make a report of a recording to see which cards it fits."));
  showFigures([
    ["Live", formatSize(map.live.bytes)],
    ["Held", formatSize(map.held)],
    ["Overflow to the host", map.overflow && formatSize(map.overflow)],
    ["Peak overflow", map.peakOverflow && formatSize(map.peakOverflow)],
    ["Parked on the host", map.parkedOnHost && formatSize(map.parkedOnHost)],
    ["Asleep", map.asleep && formatSize(map.asleep)],
    ["Efficiency", !report.message && map.live.bytes <= map.held && !map.overflow && !map.asleep && formatShare(map.live.bytes, map.held)],
    ["Limit", map.limit !== null && formatSize(map.limit)],
    ["Live blocks", formatCount(map.live.blocks)],
  ]);
  drawSizes(report.sizes);
}

function showDevices() {
  const link = (each, index) => element("a", { href: `#${index}`, ariaCurrent: each === report ? "page" : null }, isolated(each.device));
  if (reports.length > 1) byId("devices").append("Device:", ...reports.map(link));
}

showDevices();
document.title = `${report.file} – vralloc report`;
byId("file").append(report.file);
byId("notes").append(...report.notes.map((note) => element("li", {}, note)));
if (report.history) showTrace(report.history);
else showSnapshot(pickedMap());
showHolders();
drawMap();
pick({ moment: picked.moment });
