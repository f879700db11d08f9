// The data, and what every part of the page uses. Text reaches the page only as text nodes.

const byId = (id) => document.getElementById(id);
const firstReport = JSON.parse(byId("data").textContent);
/** One for each device. The end of the page's address chooses among them. */
const reports = [firstReport, ...firstReport.others];
const report = reports[Number(location.hash.slice(1))] ?? firstReport;
addEventListener("hashchange", () => location.reload());

/** What the reader has picked: a place in `report.moments`, and one in `report.holders` or null. */
const picked = { moment: 0, holder: null };
const followers = [];

/** Calls `follow` with each later change to what is picked. */
const onPick = (follow) => followers.push(follow);

function pick(change) {
  Object.assign(picked, change);
  followers.forEach((follow) => follow(change));
}

/** Picks, and scrolls so that what `find` gives stays where it is, whatever opens or closes above it. */
function pickInPlace(change, find) {
  const before = find().getBoundingClientRect().top;
  pick(change);
  scrollBy(0, (find()?.getBoundingClientRect().top ?? before) - before);
}

const pickedMap = () => report.moments[picked.moment].map;

const KIB = 1024;
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

/** With `isShort`, leaves out trailing zeros. */
function formatSize(bytes, isShort = false) {
  const power = Math.min(UNITS.length - 1, Math.max(0, Math.floor(Math.log2(bytes) / 10)));
  const digits = (bytes / KIB ** power).toFixed(power ? 2 : 0);
  return `${isShort ? Number(digits) : digits} ${UNITS[power]}`;
}

const formatCount = (count) => count.toLocaleString("en-US");
const formatShare = (part, whole) => (whole ? `${((100 * part) / whole).toFixed(1)}%` : "–");
const plural = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

const cell = (text, className = "") => element("td", { className }, text);

function swatch(name) {
  const made = element("span", { className: `swatch ${name}` });
  made.style.background = `var(--${name})`;
  return made;
}

/** Keeps a right-to-left mark in a tag from reordering the text around it. */
const isolated = (text) => element("bdi", {}, text);

/** Where a key leads in a row of `count` things, or undefined if it is not a key that moves. */
function moveByKey(event, at, count) {
  const leap = Math.ceil(count / 10);
  const moves = { ArrowLeft: at - 1, ArrowRight: at + 1, ArrowUp: at - leap, ArrowDown: at + leap, Home: 0, End: count - 1 };
  if (!(event.key in moves) || event.altKey || event.metaKey || !count) return undefined;
  event.preventDefault();
  return Math.max(0, Math.min(count - 1, moves[event.key]));
}

/** Shows `lines` beside the pointer, or nothing if there are none. */
function showTooltip(event, lines) {
  const tooltip = byId("tooltip");
  tooltip.hidden = !lines.length;
  tooltip.replaceChildren(...lines.map((line) => element("div", {}, line)));
  const place = (at, size, room) => `${Math.max(0, at + 14 + size > room ? at - 14 - size : at + 14)}px`;
  tooltip.style.left = place(event.clientX, tooltip.offsetWidth, innerWidth);
  tooltip.style.top = place(event.clientY, tooltip.offsetHeight, innerHeight);
}

/** Calls `draw` with the width of `frame`: now, and when that or the colour scheme changes. */
function keepDrawn(frame, draw) {
  const redraw = () => draw(frame.clientWidth);
  new ResizeObserver(redraw).observe(frame);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  return redraw;
}
