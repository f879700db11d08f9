// Memory over time, and the controls that pick a moment in it.

/** The pointer reads the fullest call within this many pixels, so that it finds a thin spike. */
const REACH = 2;
/** Steps closer together than this many pixels are not all drawn. */
const STEP_GAP = 14;

const pointOf = (call) => Math.ceil(call / report.history.callsPerPoint);
const secondsAt = (call) => (report.history.microseconds[pointOf(call) - 1] ?? 0) / 1e6;
const formatSeconds = (seconds) => `${Number(seconds.toFixed(6))} s`;
const momentAt = (call) => report.moments.findIndex((moment) => moment.call === call);
const stepsBefore = (call) => report.history.stepCalls.filter((end) => end < call).length * report.history.stepsPerMark;

/** vralloc as it is set up comes first, and then its other strategies. */
const runName = ({ name }, index) => (index ? `vralloc with strategy:${name}` : "vralloc");

function describeCall(call) {
  const { stepCalls, stepsPerMark } = report.history;
  const step = stepCalls.length && `${stepsPerMark > 1 ? "about " : ""}step ${formatCount(stepsBefore(call) + 1)}`;
  const details = [step, secondsAt(call) && formatSeconds(secondsAt(call))].filter(Boolean).join(", ");
  return `call ${formatCount(call)}${details && ` (${details})`}`;
}

/** The calls worth a mark and a button. The first is the one that the page opens at. */
function landmarks() {
  const { peakCall, calls } = report.history;
  const failures = report.failures.map(([{ callsBefore }]) => ["Failure", callsBefore]).filter(([, call]) => call !== null);
  return [...failures, ["Peak", peakCall], ["End", calls]];
}

/** Makes a range input choose among the moments. */
function momentSlider(input, onInput) {
  input.max = report.moments.length - 1;
  input.addEventListener("input", () => onInput(Number(input.value)));
  return (moment) => {
    input.value = moment;
    input.ariaValueText = describeCall(report.moments[moment].call);
  };
}

/** Steps, landmarks, the limit, the picked moment and the picked holder. `across` places a call. */
function drawMarks(chart, across) {
  const { ctx, bbox } = chart;
  const ratio = uPlot.pxRatio;
  const [right, bottom] = [bbox.left + bbox.width, bbox.top + bbox.height];
  const xOf = (call) => chart.valToPos(across(call), "x", true);
  const yOf = (bytes) => chart.valToPos(bytes, "y", true);
  const isShown = (x) => x >= bbox.left - 1 && x <= right + 1;
  function line(name, width, dash, ...points) {
    Object.assign(ctx, { strokeStyle: colour(name), fillStyle: colour(name), lineWidth: width * ratio });
    ctx.setLineDash(dash ? [dash * ratio] : []);
    ctx.beginPath();
    points.forEach(([x, y]) => ctx.lineTo(x, y));
    ctx.stroke();
  }
  ctx.save();
  Object.assign(ctx, { textAlign: "center", textBaseline: "bottom" });
  let last = -Infinity;
  for (const x of report.history.stepCalls.map(xOf).filter(isShown)) {
    if (x - last < STEP_GAP * ratio) continue;
    // A thin line is sharp only in the middle of a pixel.
    const middle = Math.floor(x) + 0.5;
    line("other", 1, 2, [middle, bbox.top], [middle, bottom]);
    last = x;
  }
  const labelled = [];
  for (const [name, call] of landmarks().slice(0, -1)) {
    const x = xOf(call);
    if (!isShown(x) || labelled.some((other) => Math.abs(other - x) < 44 * ratio)) continue;
    line(name === "Peak" ? "faint" : "pending", 1, 4, [x, bbox.top], [x, bottom]);
    ctx.fillText(name.toLowerCase(), x, bbox.top);
    labelled.push(x);
  }
  const { limit } = pickedMap();
  if (limit !== null && yOf(limit) >= bbox.top) {
    line("pending", 1, 4, [bbox.left, yOf(limit)], [right, yOf(limit)]);
    ctx.fillText("limit", bbox.left + 20 * ratio, yOf(limit));
  }
  const x = xOf(report.moments[picked.moment].call);
  if (isShown(x)) line("text", 2, 0, [x, bbox.top], [x, bottom + 6 * ratio]);
  if (picked.holder !== null) {
    ctx.beginPath();
    ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
    ctx.clip();
    const bytes = (map) => map.holders.find(([holder]) => holder === picked.holder)?.[2] ?? 0;
    line(holderColour(picked.holder), 3, 0, ...report.moments.map(({ call, map }) => [xOf(call), yOf(bytes(map))]));
  }
  ctx.restore();
}

function drawTimeline(history) {
  const points = history.mostLiveKib.length;
  // Every series starts from an empty device, before the first call.
  const bytes = (kib) => Array.from({ length: points + 1 }, (_, at) => (at > kib.length ? null : (kib[at - 1] ?? 0) * KIB));
  const callAt = (point) => Math.min(point * history.callsPerPoint, history.calls);
  const choice = byId("axis");
  choice.hidden = !history.microseconds.at(-1);
  const isByTime = () => choice.value === "time";
  const across = (call) => (isByTime() ? secondsAt(call) : callAt(pointOf(call)));
  const values = [history.mostLiveKib, history.leastLiveKib, ...history.strategies.map((run) => run.heldKib)].map(bytes);
  const data = () => [values[0].map((_, point) => across(callAt(point))), ...values];

  const series = (label, name, options) => ({
    label,
    name,
    stroke: () => colour(name),
    paths: uPlot.paths.stepped({ align: 1 }),
    points: { show: false },
    ...options,
  });
  const fill = () => `${colour("live")}40`;
  const lines = [
    series("live", "live", { fill }),
    series(undefined, "live", { width: 0, fill, show: history.callsPerPoint > 1 }),
    // The other strategies start hidden, since one that holds far more would flatten the rest.
    ...history.strategies.map((run, index) =>
      series(`held by ${runName(run, index)}`, index ? `rival-${index}` : "held", { width: 1.5, show: !index }),
    ),
  ];

  /** The fullest point within reach of the pointer. */
  function pointAt(chart, left) {
    let best = chart.posToIdx(left);
    for (let at = chart.posToIdx(left - REACH); at <= chart.posToIdx(left + REACH); at++) {
      if (values[0][at] > values[0][best]) best = at;
    }
    return best;
  }

  const frame = byId("timeline");
  const tick = (value) => (isByTime() ? formatSeconds(value) : formatCount(value));
  const options = {
    width: frame.clientWidth,
    height: 230,
    padding: [16, 36, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { show: false }, drag: { dist: 4 } },
    scales: { x: { time: false }, y: fromZero },
    axes: [
      axis({
        size: 30,
        space: 90,
        grid: { show: false },
        filter: (_, ticks) => ticks.map((value) => (isByTime() || Number.isInteger(value) ? value : null)),
        values: (_, ticks) => ticks.map((value) => (value === null ? "" : tick(value))),
      }),
      sizeAxis(),
    ],
    series: [{}, ...lines],
    hooks: { draw: [(chart) => drawMarks(chart, across)] },
  };
  const chart = new uPlot(options, data(), frame);
  const pointUnder = (event) => pointAt(chart, event.clientX - chart.over.getBoundingClientRect().left);

  chart.over.addEventListener("pointerleave", (event) => showTooltip(event, []));
  chart.over.addEventListener("pointermove", (event) => {
    const point = pointUnder(event);
    const read = ({ label }, at) =>
      label && chart.series[at + 1].show && values[at][point] !== null && `${label}: ${formatSize(values[at][point])}`;
    showTooltip(event, [describeCall(callAt(point)), ...lines.map(read).filter(Boolean)]);
  });
  chart.over.addEventListener("click", (event) => {
    const point = pointUnder(event);
    const distances = report.moments.map(({ call }) => Math.abs(pointOf(call) - point));
    pick({ moment: distances.indexOf(Math.min(...distances)) });
  });

  /** Shows `width` of the axis around the picked moment. */
  function centre(width) {
    const end = chart.data[0].at(-1);
    const min = Math.max(0, Math.min(end - width, across(report.moments[picked.moment].call) - width / 2));
    chart.setScale("x", { min, max: min + width });
  }
  const shownWidth = () => chart.scales.x.max - chart.scales.x.min;
  byId("zoom-in").addEventListener("click", () => centre(Math.max(shownWidth() / 2, chart.data[0].at(-1) / points)));
  byId("zoom-out").addEventListener("click", () => chart.setData(chart.data));
  choice.addEventListener("change", () => chart.setData(data()));
  onPick(() => {
    const at = across(report.moments[picked.moment].call);
    if (at < chart.scales.x.min || at > chart.scales.x.max) centre(shownWidth());
    else chart.redraw(false);
  });

  lines.forEach(({ label, name, show = true }, at) => {
    if (!label) return;
    const onchange = ({ target }) => chart.setSeries(at + 1, { show: target.checked });
    const box = element("input", { type: "checkbox", checked: show, autocomplete: "off", onchange });
    byId("lines").append(element("label", {}, box, swatch(name), label));
  });
  if (history.stepCalls.length) byId("lines").append(element("span", {}, "dotted lines: ends of steps, as many as fit"));
  keepSized(chart, frame);
}

function showMomentControls() {
  const setSlider = momentSlider(byId("moment"), (moment) => pick({ moment }));
  // A replay that ran out of memory has no moments after that.
  const reached = landmarks().filter(([, call]) => momentAt(call) >= 0);
  const button = ([name, call]) => element("button", { type: "button", onclick: () => pick({ moment: momentAt(call) }) }, name);
  byId("jumps").append(...reached.map(button));
  onPick(() => {
    const { call, map } = report.moments[picked.moment];
    setSlider(picked.moment);
    const isAtFailure = report.history.strategies[0].failedCall && picked.moment === report.moments.length - 1;
    byId("now").textContent =
      `After ${describeCall(call)}, ${formatSize(map.live.bytes)} is live in ${plural(map.live.blocks, "block")}, ` +
      `and vralloc would hold ${formatSize(map.held)}.` +
      (isAtFailure ? " The replay ran out of memory here, so this is its last moment." : "");
  });
  picked.moment = momentAt(reached[0][1]);
}
