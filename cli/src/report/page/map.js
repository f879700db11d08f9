// The map of blocks and pages: held memory as one strip, wrapped into rows.

const MAP_ROWS = 11;
const ROW_HEIGHT = 22;
const BLOCK_HEIGHT = 15;
const PAGE_HEIGHT = 3;

const holderColour = (index) => (index === undefined ? "other" : `holder-${index}`);
const pieceColour = (piece) => (piece.state === "live" ? holderColour(piece.holder) : piece.state);

function describePiece(map, piece) {
  const state = { live: "Live block", pending: "Freed, but still in use", free: "Free" }[piece.state];
  const run = `${formatCount(piece.count)} small blocks, ${formatSize(piece.end - piece.start)} in all. The largest:`;
  const lines = [
    piece.count > 1 && run,
    `${state}: ${formatSize(piece.size)} at ${piece.address}`,
    piece.tag !== undefined && isolated(piece.tag),
    map.heaps[piece.heap],
  ];
  return lines.filter(Boolean);
}

function drawMap(map) {
  const [canvas, zoom] = [byId("map"), byId("map-zoom")];
  const rows = () => MAP_ROWS * Number(zoom.value);
  const rowBytes = () => map.mapped / rows();

  function draw(width) {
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

    for (const piece of map.pieces) fill(piece.start, piece.end, pieceColour(piece), 0, BLOCK_HEIGHT);
    map.pageEnds.forEach((end, index) => {
      fill(map.pageEnds[index - 1] ?? 0, end, index % 2 ? "other" : "rule", BLOCK_HEIGHT + 1, PAGE_HEIGHT);
    });
    for (const [start, end] of map.onHost) fill(start, end, "text", BLOCK_HEIGHT + 1, 2 * PAGE_HEIGHT - 1);

    const key = (name, text) => element("span", {}, swatch(name), text);
    byId("map-key").replaceChildren(
      key("free", `free: ${formatSize(map.free.bytes)}`),
      ...(map.pending.blocks ? [key("pending", `freed, still in use: ${formatSize(map.pending.bytes)}`)] : []),
      ...(map.overflow ? [key("text", `thick band, overflowed to the host: ${formatSize(map.overflow)}`)] : []),
      element("span", {}, `thin band: ${plural(map.pageCount, "page")}`),
      element("span", {}, `a row: ${formatSize(bytesPerRow)}`),
    );
  }

  zoom.addEventListener("change", keepDrawn(byId("map-frame"), draw));
  canvas.addEventListener("pointerleave", (event) => showTooltip(event, []));
  canvas.addEventListener("pointermove", (event) => {
    const at = (Math.floor(event.offsetY / ROW_HEIGHT) + event.offsetX / canvas.clientWidth) * rowBytes();
    const piece = map.pieces.find(({ start, end }) => start <= at && at < end);
    showTooltip(event, piece ? describePiece(map, piece) : []);
  });
}
