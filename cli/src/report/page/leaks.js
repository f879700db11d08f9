// The holders that keep growing, and those that grew between two moments.

function showLeaks() {
  byId("leak-verdict").append(report.leakVerdict);
  keepListed(
    byId("leaks"),
    () => report.leaks.map(([holder, rate]) => ({ holder, bytes: rate })),
    ({ bytes }) => [cell(`${formatSize(Math.ceil(bytes))} ${report.rateUnit}`)],
  );
}

/** Holders that have more at the `late` moment than at the `early` one, by how much more. */
function growth(early, late) {
  const before = new Map(early.map.holders.map(([holder, , bytes]) => [holder, bytes]));
  const changes = late.map.holders.map(([holder, , bytes]) => ({ holder, bytes: bytes - (before.get(holder) ?? 0) }));
  return changes.filter(({ bytes }) => bytes > 0).sort((a, b) => b.bytes - a.bytes);
}

const keepsGrowing = (holder) => report.leaks.some(([growing]) => growing === holder);
const areStepEnds = (...moments) => moments.every(({ call }) => report.history.stepCalls.includes(call));

function rateBetween(early, late, bytes) {
  const { stepCalls, stepsPerMark } = report.history;
  const steps = stepsPerMark * stepCalls.filter((end) => early.call < end && end <= late.call).length;
  // Across the end of just one step, the two moments may be only a few calls apart.
  if (steps > 1 || areStepEnds(early, late)) return `${formatSize(bytes / steps)} a step`;
  return `${formatSize((100 * bytes) / (late.call - early.call))} every 100 calls`;
}

function remark(early, late) {
  if (!growth(early, late).length) return " No holder grew.";
  return areStepEnds(early, late) ? "" : " This includes working memory, unless both are at the same place in a step.";
}

function showGrowth() {
  // The ends of two steps are alike but for what the job has kept, so the comparison starts there.
  const stepEnds = report.history.stepCalls.map(momentAt).filter((moment) => moment >= 0);
  const ends = stepEnds.length > 1 ? [stepEnds[0], stepEnds.at(-1)] : [0, report.moments.length - 1];
  const moments = () => [Math.min(...ends), Math.max(...ends)].map((moment) => report.moments[moment]);
  const fill = keepListed(
    byId("growth"),
    () => growth(...moments()),
    // What merely differs between the two has no rate.
    ({ holder, bytes }) => [cell(formatSize(bytes)), cell(keepsGrowing(holder) ? rateBetween(...moments(), bytes) : "–")],
  );
  const setSliders = ["from", "to"].map((id, side) =>
    momentSlider(byId(id), (moment) => {
      ends[side] = moment;
      describe();
      fill();
    }),
  );
  function describe() {
    setSliders.forEach((set, side) => set(ends[side]));
    const [early, late] = moments();
    byId("span").textContent =
      `From ${describeCall(early.call)} to ${describeCall(late.call)}, live memory went from ` +
      `${formatSize(early.map.live.bytes)} to ${formatSize(late.map.live.bytes)}.` +
      remark(early, late);
  }
  describe();
}
