// The map of blocks and pages: held memory as one strip, wrapped into rows.

const MAP_ROWS = 11;
const ROW_HEIGHT = 22;
const BLOCK_HEIGHT = 15;
const PAGE_HEIGHT = 3;

/** The opacity of other blocks while a holder is picked. */
const FADED = 0.2;

/** A piece's `owner` is its holder if it is live, and else its state. */
const unpack = ([start, end, count, size, owner]) => ({ start, end, count, size, owner });
const isLive = (piece) => typeof piece.owner === "number";
const pieceColour = (piece) => (isLive(piece) ? holderColour(piece.owner) : piece.owner);

function describePiece(map, index) {
  const piece = unpack(map.pieces[index]);
  const state = { pending: "Freed, but still in use", free: "Free" }[piece.owner] ?? "Live block";
  const run = `${formatCount(piece.count)} small blocks, ${formatSize(piece.end - piece.start)} in all. The largest:`;
  const lines = [
    piece.count > 1 && run,
    `${state}: ${formatSize(piece.size)} ${map.whereabouts?.[index] ?? ""}`,
    isLive(piece) && isolated(report.holders[piece.owner].name),
  ];
  return lines.filter(Boolean);
}

function drawMap() {
  const [canvas, zoom, frame] = [byId("map"), byId("map-zoom"), byId("map-frame")];
  const rows = () => MAP_ROWS * Number(zoom.value);
  // One scale for all moments, so that the map fills as memory does.
  const longest = Math.max(1, ...report.moments.map(({ map }) => map.mapped));
  const rowBytes = () => longest / rows();
  /** The piece that the keyboard or a click has reached. */
  let current = -1;

  function draw(width) {
    const map = pickedMap();
    // Browsers refuse very tall canvases.
    const scale = Math.min(devicePixelRatio, 3);
    canvas.style.height = `${rows() * ROW_HEIGHT}px`;
    Object.assign(canvas, { width: width * scale, height: rows() * ROW_HEIGHT * scale });
    const context = canvas.getContext("2d");
    const colours = new Map();
    const bytesPerRow = rowBytes();
    const pixel = (bytes) => Math.round((bytes / bytesPerRow) * canvas.width);

    /** Leaves a gap after anything wide enough to spare one. */
    function fill(start, end, name, top, height) {
      if (!colours.has(name)) colours.set(name, colour(name));
      context.fillStyle = colours.get(name);
      const first = pixel(start);
      const last = pixel(end) - (pixel(end) - first > 3 * scale ? 1 : 0);
      for (let row = Math.floor(first / canvas.width); row * canvas.width < last; row++) {
        const y = (row * ROW_HEIGHT + top) * scale;
        context.fillRect(first - row * canvas.width, y, last - first, height * scale);
      }
    }

    const pieces = map.pieces.map(unpack);
    const isAnyLit = pieces.some((piece) => piece.owner === picked.holder);
    for (const piece of pieces) {
      context.globalAlpha = !isAnyLit || piece.owner === picked.holder ? 1 : FADED;
      fill(piece.start, piece.end, pieceColour(piece), 0, BLOCK_HEIGHT);
    }
    context.globalAlpha = 1;
    if (current >= 0) {
      const { start, end } = unpack(map.pieces[current]);
      const visibleEnd = Math.max(end, start + (3 * bytesPerRow) / width);
      for (const top of [0, BLOCK_HEIGHT - 2]) fill(start, visibleEnd, "text", top, 2);
    }
    map.pageEnds.forEach((end, index) => {
      fill(map.pageEnds[index - 1] ?? 0, end, index % 2 ? "other" : "rule", BLOCK_HEIGHT + 1, PAGE_HEIGHT);
    });
    for (const [start, end] of map.onHost) fill(start, end, "text", BLOCK_HEIGHT + 1, 2 * PAGE_HEIGHT - 1);

    const key = (name, text) => element("span", {}, swatch(name), text);
    byId("map-key").replaceChildren(
      key("holder-0", "live, in its holder's colour"),
      key("other", "live, of a smaller holder"),
      ...(picked.holder !== null && !isAnyLit ? [element("strong", {}, "the open holder has no block large enough to show here")] : []),
      key("free", `free: ${formatSize(map.free.bytes)}`),
      ...(map.pending.blocks ? [key("pending", `freed, still in use: ${formatSize(map.pending.bytes)}`)] : []),
      ...(map.overflow ? [key("text", `thick band, overflowed to the host: ${formatSize(map.overflow)}`)] : []),
      element("span", {}, `thin band: ${plural(map.pageCount, "page")}`),
      element("span", {}, `a row: ${formatSize(bytesPerRow)}`),
    );
  }

  const redraw = keepDrawn(frame, draw);

  function reach(index) {
    current = index;
    const lines = index < 0 ? [] : describePiece(pickedMap(), index);
    byId("block").replaceChildren(...lines.map((line) => element("div", {}, line)));
    redraw();
  }

  function openHolder() {
    const piece = current >= 0 && unpack(pickedMap().pieces[current]);
    pickInPlace({ holder: piece && isLive(piece) && piece.owner !== picked.holder ? piece.owner : null }, () => canvas);
  }

  function pieceUnder(event) {
    const at = (Math.floor(event.offsetY / ROW_HEIGHT) + event.offsetX / canvas.clientWidth) * rowBytes();
    return pickedMap().pieces.findIndex(([start, end]) => start <= at && at < end);
  }

  onPick((change) => reach("moment" in change ? -1 : current));
  zoom.addEventListener("change", redraw);
  canvas.addEventListener("pointerleave", (event) => showTooltip(event, []));
  canvas.addEventListener("pointermove", (event) => {
    const index = pieceUnder(event);
    showTooltip(event, index < 0 ? [] : describePiece(pickedMap(), index));
  });
  canvas.addEventListener("click", (event) => {
    current = pieceUnder(event);
    openHolder();
  });
  canvas.addEventListener("keydown", (event) => {
    if (event.key === "Enter") openHolder();
    const index = moveByKey(event, current, pickedMap().pieces.length);
    if (index === undefined) return;
    reach(index);
    frame.scrollTop = (unpack(pickedMap().pieces[index]).start / rowBytes() - MAP_ROWS / 2) * ROW_HEIGHT;
  });
}
