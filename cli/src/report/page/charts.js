// What the uPlot charts share, and the two histograms.

const SIZE_TICKS = Array.from({ length: 56 }, (_, power) => 2 ** power);
const compactCount = new Intl.NumberFormat("en-US", { notation: "compact" }).format;

function axis(options) {
  const rule = { stroke: () => colour("rule"), width: 1 };
  return { stroke: () => colour("faint"), font: "12px system-ui, sans-serif", grid: rule, ticks: rule, ...options };
}

const sizeAxis = () =>
  axis({ size: 72, incrs: SIZE_TICKS, values: (_, ticks) => ticks.map((bytes) => formatSize(bytes, true)) });
const fromZero = { range: (_, __, most) => [0, (most || 1) * 1.08] };

function keepSized(chart, frame) {
  keepDrawn(frame, (width) => {
    chart.setSize({ width, height: chart.height });
    chart.redraw();
  });
}

/** Each bar has a `tick` for the axis, a `label` for the legend, `blocks` and `bytes`. */
function drawBars(frame, allBars, title) {
  const bars = allBars.slice(Math.max(0, allBars.findIndex((bar) => bar.blocks)));
  const weight = byId("weight");
  const data = () => [bars.map((_, index) => index), bars.map((bar) => bar[weight.value])];
  const describe = (describeBar) => (_, __, ___, index) => (index === null ? "–" : describeBar(bars[index]));
  const isBytes = () => weight.value === "bytes";
  const options = {
    width: frame.clientWidth,
    height: 190,
    // uPlot would colour its markers once, and not follow the colour scheme.
    legend: { markers: { show: false } },
    cursor: { drag: { x: false }, points: { show: false }, y: false },
    scales: { x: { time: false, range: [-0.6, bars.length - 0.4] }, y: fromZero },
    axes: [
      axis({
        size: 30,
        space: 62,
        grid: { show: false },
        // From the right, so that the last bar always has its tick.
        splits: (chart) => {
          const step = Math.ceil((62 * bars.length) / Math.max(62, chart.width - 100));
          return bars.map((_, index) => index).filter((index) => (bars.length - 1 - index) % step === 0);
        },
        values: (_, ticks) => ticks.map((index) => bars[index].tick),
      }),
      axis({
        size: 72,
        incrs: () => (isBytes() ? SIZE_TICKS : SIZE_TICKS.flatMap((_, power) => [1, 2, 5].map((n) => n * 10 ** power))),
        values: (_, ticks) => ticks.map((value) => (isBytes() ? formatSize(value, true) : compactCount(value))),
      }),
    ],
    series: [
      { label: title, value: describe((bar) => bar.label) },
      {
        label: "blocks",
        width: 0,
        fill: () => colour("live"),
        paths: uPlot.paths.bars({ size: [0.8, 60] }),
        points: { show: false },
        value: describe((bar) => `${formatCount(bar.blocks)}, ${formatSize(bar.bytes)}`),
      },
    ],
  };
  const chart = new uPlot(options, data(), frame);
  frame.querySelector(".u-legend").ariaLive = "polite";
  frame.addEventListener("keydown", (event) => {
    const index = moveByKey(event, chart.cursor.idx ?? -1, bars.length);
    if (index !== undefined) chart.setCursor({ left: chart.valToPos(index, "x"), top: 0 });
  });
  weight.addEventListener("change", () => chart.setData(data()));
  keepSized(chart, frame);
}

function drawSizes(histogram) {
  const bar = (tally, power) => {
    const tick = formatSize(2 ** power, true);
    return { ...tally, tick, label: `up to ${tick}` };
  };
  drawBars(byId("sizes"), histogram.map(bar), "size");
}

function drawLifetimes({ lifetimes, neverFreed }) {
  const bar = (tally, power) => ({
    ...tally,
    tick: compactCount(2 ** power),
    label: `up to ${plural(2 ** power, "call")}`,
  });
  const bars = [...lifetimes.map(bar), { ...neverFreed, tick: "end", label: "never freed" }];
  drawBars(byId("lifetimes"), bars, "calls until freed");
}
