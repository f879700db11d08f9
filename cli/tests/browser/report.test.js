// Opens reports in Chromium. VRALLOC names the command, and CHROMIUM the browser if it is not on PATH.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, test } from "node:test";
import { fileURLToPath, pathToFileURL } from "node:url";
import { chromium } from "playwright-core";

const root = fileURLToPath(new URL("../../..", import.meta.url));
const command = process.env.VRALLOC ?? join(root, "target/debug/vralloc");
const folder = mkdtempSync(join(tmpdir(), "vralloc-report-"));
const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM ?? execFileSync("which", ["chromium"], { encoding: "utf8" }).trim(),
});
after(async () => {
  await browser.close();
  rmSync(folder, { recursive: true });
});

const PICKLE = join(root, "cli/tests/data/torch-whole.pickle.xz");
const SNAPSHOT = join(root, "tests/data/snapshot-v1.json");

function saved(name, contents) {
  writeFileSync(join(folder, name), contents);
  return join(folder, name);
}

/** Runs `check` on the report, and fails on any script error, dialog or request beyond the page. */
async function withReport(reportArguments, check) {
  const path = join(folder, "report.html");
  execFileSync(command, ["report", "-o", path, ...reportArguments]);
  const page = await browser.newPage({ offline: true, viewport: { width: 1280, height: 1200 } });
  page.setDefaultTimeout(180_000);
  const faults = [];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (message) => message.type() === "error" && faults.push(message.text()));
  page.on("dialog", (dialog) => faults.push("dialog") && dialog.dismiss());
  page.on("request", (request) => request.isNavigationRequest() || faults.push(request.url()));
  await page.goto(pathToFileURL(path).href);
  await drawn(page);
  await check(page, path);
  assert.doesNotMatch(await page.innerText("body"), /NaN|undefined|Infinity/);
  assert.deepEqual(faults, []);
  await page.close();
}

const drawn = (page) =>
  page.evaluate(() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done))));

/** How many of a canvas's pixels have a colour of the style sheet. */
const pixels = (page, selector, name) =>
  page.$eval(
    selector,
    (canvas, name) => {
      const wanted = getComputedStyle(canvas).getPropertyValue(`--${name}`);
      const channels = [1, 3, 5].map((at) => parseInt(wanted.slice(at, at + 2), 16));
      const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
      let count = 0;
      for (let at = 0; at < data.length; at += 4) count += channels.every((value, k) => data[at + k] === value);
      return count;
    },
    name,
  );

/** Moves the pointer a share of the way across `selector`, a little below its top. */
async function point(page, selector, share) {
  const box = await page.locator(selector).boundingBox();
  await page.mouse.move(box.x + box.width * share, box.y + 8, { steps: 3 });
  await drawn(page);
}

async function positionAt(page, share) {
  await point(page, "#timeline .u-over", share);
  return parseFloat((await page.locator("#timeline .u-value").first().innerText()).replaceAll(",", ""));
}

async function assertZooms(page, calls) {
  const assertNear = async (share, expected) =>
    assert.ok(Math.abs((await positionAt(page, share)) / calls - expected) < 0.01, `${share} is not ${expected}`);
  await assertNear(0.5, 0.5);
  await page.mouse.down();
  await point(page, "#timeline .u-over", 0.7);
  await page.mouse.up();
  await assertNear(0.25, 0.55);
  await page.click("#zoom-out");
  await assertNear(0.25, 0.25);
}

test("a trace's page agrees with the replay, and its controls work", () =>
  withReport([PICKLE], async (page) => {
    const replay = JSON.parse(execFileSync(command, ["replay", "--device", "sim", "--json", "--compare", PICKLE]));
    const rows = await page.locator("#strategies tbody tr").allInnerTexts();
    replay.strategies.forEach(({ strategy, efficiency }, index) =>
      assert.match(rows[index], new RegExp(`^${strategy}[^]*${(100 * efficiency).toFixed(1)}%`)),
    );
    assert.match(rows[4], /^PyTorch/);
    assert.match(await page.innerText("#holders"), /train\.py:\d+ mlp/);

    await assertZooms(page, replay.calls);
    await page.selectOption("#axis", "time");
    await positionAt(page, 0.5);
    assert.match(await page.locator("#timeline .u-value").first().innerText(), / s$/);

    for (const [control, value, chart, name] of [
      ["#weight", "bytes", "#sizes canvas", "live"],
      ["#weight", "blocks", "#lifetimes canvas", "live"],
      ["#map-zoom", "4", "#map", "holder-0"],
    ]) {
      const before = await pixels(page, chart, name);
      await page.selectOption(control, value);
      await drawn(page);
      const now = await pixels(page, chart, name);
      assert.ok(before > 100 && now > 100 && now !== before, chart);
    }
  }));

test("the charts follow the colour scheme and the window", () =>
  withReport([PICKLE], async (page) => {
    const grounds = new Set();
    for (const colorScheme of ["light", "dark"]) {
      await page.emulateMedia({ colorScheme });
      await drawn(page);
      grounds.add(await page.$eval("body", (body) => getComputedStyle(body).backgroundColor));
      assert.ok((await pixels(page, "#timeline canvas", "pages")) > 500, colorScheme);
      assert.ok((await pixels(page, "#map", "holder-0")) > 500, colorScheme);
    }
    assert.equal(grounds.size, 2);
    await page.setViewportSize({ width: 420, height: 800 });
    await drawn(page);
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 420);
  }));

test("a snapshot's page shows its message, blocks and holders", () =>
  withReport([SNAPSHOT], async (page) => {
    assert.match(await page.innerText("#message"), /would pass the limit/);
    assert.match(await page.innerText("#holders tbody"), /^weights\s+1\s+24\.00 MiB\s+75\.0%/);
    assert.equal(await page.locator("#timeline").count(), 0);
    const ratio = (await pixels(page, "#map", "holder-0")) / (await pixels(page, "#map", "pending"));
    assert.ok(Math.abs(ratio - 6) < 0.1, `24 MiB are drawn ${ratio} times as large as 4 MiB`);
    await point(page, "#map", 0.5);
    assert.match(await page.innerText("#tooltip"), /24\.00 MiB at 0x7f0000000000\nweights/);
  }));

test("tags and names stay text", async () => {
  const text = `</script><!--<script><img src=x onerror=alert(1)> &amp; "'/*DATA*/ $& \u2028\u202e 😀`;
  const snapshot = JSON.parse(readFileSync(SNAPSHOT, "utf8"));
  const [device] = snapshot.devices;
  snapshot.message = device.device = device.heaps[0].strategy = device.heaps[0].blocks[0].tag = text;
  const files = {
    "<b>.json": JSON.stringify(snapshot),
    "<b>.csv": `op,id,bytes,tag\nalloc,1,50000000,"${text.replaceAll('"', '""')}"\n`,
  };
  for (const [name, contents] of Object.entries(files)) {
    await withReport([saved(name, contents)], async (page) => {
      assert.equal(await page.textContent("h1"), name);
      assert.equal(await page.locator("#holders td").first().textContent(), text);
      await point(page, "#map", 0.5);
      assert.ok((await page.textContent("#tooltip")).includes(text));
      assert.equal(await page.locator("img, b").count(), 0);
    });
  }
});

test("a replay that ran out of memory says so", async () => {
  for (const limit of ["0.8x", "1KiB"]) {
    await withReport(["--limit", limit, PICKLE], async (page) => {
      assert.match(await page.innerText("#message"), /out of memory/);
      assert.match(await page.innerText("#map-title"), /when memory ran out/);
    });
  }
});

test("a replay that overflowed says how much, and marks it on the map", () => {
  const trace = saved("spike.csv", "op,id,bytes\nalloc,1,67108864\nalloc,2,67108864\n");
  return withReport(["--limit", "100MiB", "--options", "overflow:1GiB", trace], async (page) => {
    assert.match(await page.innerText("#figures"), /Peak overflow to the host\s+28(\.0+)?\sMiB/);
    assert.ok((await pixels(page, "#map", "text")) > 100);
  });
});

test("two million calls make a small page that keeps a spike of one call", () => {
  const calls = 2_000_000;
  const round = (index) => `alloc,1,${index === 777_777 ? 2 ** 32 : 512 << index % 14}\nfree,1,\n`;
  const file = saved("long.csv", `op,id,bytes\n${Array.from({ length: calls / 2 }, (_, index) => round(index)).join("")}`);
  return withReport([file], async (page, path) => {
    assert.ok(readFileSync(path).length < 2 ** 21);
    assert.equal(await page.evaluate(() => Math.max(...report.history.mostLiveKib)), 2 ** 22);
    await assertZooms(page, calls);
  });
});
