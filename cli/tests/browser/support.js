// Opens reports in the browser that BROWSER_NAME names: chromium, or firefox for Debian's firefox-esr.
// VRALLOC names the command, and CHROMIUM or FIREFOX the browser's program if it is not on PATH.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after } from "node:test";
import { fileURLToPath, pathToFileURL } from "node:url";
import { chromium, firefox } from "playwright-core";

const root = fileURLToPath(new URL("../../..", import.meta.url));
const command = process.env.VRALLOC ?? join(root, "target/debug/vralloc");
const folder = mkdtempSync(join(tmpdir(), "vralloc-report-"));
const which = (name) => execFileSync("which", [name], { encoding: "utf8" }).trim();

export const isFirefox = process.env.BROWSER_NAME === "firefox";
const browser = await (isFirefox
  ? firefox.launch({ channel: "moz-firefox", executablePath: process.env.FIREFOX ?? which("firefox-esr") })
  : chromium.launch({ executablePath: process.env.CHROMIUM ?? which("chromium") }));
after(async () => {
  await browser.close();
  rmSync(folder, { recursive: true });
});

export const inRepository = (path) => join(root, path);
export const vralloc = (...words) => execFileSync(command, words);

export function saved(name, contents) {
  writeFileSync(join(folder, name), contents);
  return join(folder, name);
}

/** Runs `check` on the report, and fails on any script error, dialog or request beyond the page. */
export async function withReport(reportArguments, check) {
  const path = join(folder, "report.html");
  vralloc("report", "-o", path, ...reportArguments);
  const page = await browser.newPage({ offline: true, viewport: { width: 1280, height: 1200 } });
  page.setDefaultTimeout(180_000);
  const faults = [];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (message) => message.type() === "error" && faults.push(message.text()));
  page.on("dialog", (dialog) => faults.push("dialog") && dialog.dismiss());
  page.on("request", (request) => request.isNavigationRequest() || /^data:/.test(request.url()) || faults.push(request.url()));
  await page.goto(pathToFileURL(path).href);
  await drawn(page);
  await check(page, path);
  assert.doesNotMatch(await page.innerText("body"), /NaN|undefined|Infinity/);
  assert.deepEqual(faults, []);
  await page.close();
}

export const drawn = (page) =>
  page.evaluate(() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done))));

/** How many of a canvas's pixels have a colour of the style sheet. */
export const pixels = (page, selector, name) =>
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
export async function point(page, selector, share) {
  await page.locator(selector).scrollIntoViewIfNeeded();
  const box = await page.locator(selector).boundingBox();
  await page.mouse.move(box.x + box.width * share, box.y + 8, { steps: 3 });
  await drawn(page);
}

/** Presses `keys` in turn, starting with the focus on `selector`. */
export async function press(page, selector, ...keys) {
  await page.locator(selector).first().focus();
  for (const key of keys) await page.keyboard.press(key);
  await drawn(page);
}
