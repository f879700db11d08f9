import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { drawn, inRepository, isFirefox, pixels, point, press, saved, vralloc, withReport } from "./support.js";

const PICKLE = inRepository("cli/tests/data/torch-whole.pickle.xz");
const SNAPSHOT = inRepository("tests/data/snapshot-v1.json");
const MIB = 2 ** 20;
const LAYER = "model.decoder.layers.attention.projection";

/** An early peak, twelve holders with long names, and then a leak of 50 MiB in each of 40 steps. */
function leakyJob() {
  const times = (count, row) => Array.from({ length: count }, (_, index) => row(index)).join("");
  const layers = times(12, (index) => `alloc,${10 + index},${(40 - index) * MIB},${LAYER}.${index}\n`);
  const steps = times(40, (step) => `alloc,1,${100 * MIB},batch\nalloc,${100 + step},${50 * MIB},outputs\nfree,1\nstep\n`);
  return saved("leaky.csv", `op,id,bytes,tag\nalloc,0,${4096 * MIB},warm-up\nfree,0\n${layers}${steps}`);
}

async function positionAt(page, share) {
  await point(page, "#timeline .u-over", share);
  return Number((await page.innerText("#tooltip")).match(/^call ([\d,]+)/)[1].replaceAll(",", ""));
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
    const replay = JSON.parse(vralloc("replay", "--device", "sim", "--json", "--compare", PICKLE));
    const [own, recorded, ...others] = await page.locator("#strategies tbody tr").allInnerTexts();
    [own, ...others].forEach((row, index) => {
      const { strategy, efficiency } = replay.strategies[index];
      assert.match(row, new RegExp(`^vralloc${index ? ` with strategy:${strategy}` : ""}\\s[^]*${(100 * efficiency).toFixed(1)}%`));
    });
    assert.match(recorded, /^PyTorch/);
    assert.match(await page.innerText("#outlook"), /less than PyTorch's 8\.43 GiB\.\s+This is a replay/);
    assert.equal(await pixels(page, "#timeline canvas", "rival-2"), 0);
    assert.match(await page.innerText("#holders"), /train\.py:\d+ mlp/);

    await assertZooms(page, replay.calls);
    await page.selectOption("#axis", "time");
    assert.ok(Math.abs((await positionAt(page, 0.3)) / replay.calls - 0.3) > 0.02);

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

test("the page of a job that really crashed leads with the failure, and names the leak", () =>
  withReport([inRepository("cli/tests/data/leak.pickle.xz")], async (page) => {
    assert.match(
      await page.innerText("main"),
      /^What happened\?\s+The job ran out of memory on gpu:0 when it asked for 128\.00 MiB[^]*Next step\s+Find .*crash\.py:25/,
    );
    assert.match(await page.innerText("#now"), /817\.06 MiB is live/);
    assert.match(await page.innerText("#leaks tbody"), /^\s*crash\.py:25 train\s+32\.00 MiB a step/);
    assert.match(await page.innerText("#outlook"), /To get past the failed request the job needs 945\.06 MiB/);
  }));

test("a holder opens into its stack, and the map and the holders follow each other", () =>
  withReport([PICKLE], async (page) => {
    const second = await pixels(page, "#map", "holder-1");
    await page.click("#holders button");
    await drawn(page);
    assert.match(await page.innerText("#holders .stack"), /^\/tmp\/train\.py:92 <module>[^]*train\.py:26 mlp[^]*linear\.py/);
    assert.ok((await pixels(page, "#map", "holder-0")) > 500 && second > 500);
    assert.equal(await pixels(page, "#map", "holder-1"), 0);

    await page.click("#holders button");
    await point(page, "#map", 0.5);
    const [block, name] = (await page.innerText("#tooltip")).split("\n");
    assert.doesNotMatch(block, /0x|stream/);
    await page.mouse.down();
    await page.mouse.up();
    assert.equal(await page.innerText("#holders .picked bdi"), name);
  }));

test("a leak is named, and the holders and the map follow the moment", () =>
  withReport([leakyJob()], async (page) => {
    assert.match(await page.innerText("#happened"), /keeps growing:\s+outputs/);
    assert.match(await page.innerText("#leaks tbody"), /^\s*outputs\s+50\.00 MiB a step\s*$/);
    assert.match(await page.innerText("#growth tbody"), /^\s*outputs\s+1\.90 GiB\s+50\.00 MiB a step\s*$/);
    assert.match(await page.innerText("#holders tbody"), /^\s*warm-up/);
    assert.equal(await pixels(page, "#map", "holder-1"), 0);
    assert.ok((await pixels(page, "#timeline canvas", "other")) > 500, "the steps are drawn");

    await point(page, "#timeline .u-over", 0.9);
    await page.mouse.down();
    await page.mouse.up();
    await drawn(page);
    assert.match(await page.innerText("#now"), /step 36/);
    assert.match(await page.innerText("#holders tbody"), /^\s*outputs/);
    assert.ok((await pixels(page, "#map", "holder-1")) > 500);
  }));

test("the keyboard reaches moments, zoom, holders, blocks and bars", () =>
  withReport([leakyJob()], async (page) => {
    await press(page, "#moment", "End");
    assert.match(await page.innerText("#now"), /^After call 134 .*2\.36 GiB is live in 52 blocks/);
    await press(page, "#zoom-in", "Enter", "Enter");
    assert.ok((await positionAt(page, 0.01)) >= 100);

    assert.doesNotMatch(await page.innerText("#holders"), /projection\.11/);
    await press(page, '#holders [data-key="others"]', "Enter", "Tab", "Enter");
    assert.match(await page.innerText("#holders"), /projection\.11/);
    assert.equal(await page.innerText("#holders .picked button:focus bdi"), `${LAYER}.9`);

    await press(page, "#map", "Home", "ArrowRight", "Enter");
    assert.equal(await page.innerText("#block bdi"), await page.innerText("#holders .picked bdi"));
    await press(page, "#from", "Home", "ArrowRight");
    assert.match(await page.innerText("#growth"), /projection\.0\s+40\.00 MiB\s+–/);
    assert.match(await page.innerText("#span"), /includes working memory/);
    await press(page, "#sizes", "End");
    assert.match(await page.innerText("#sizes .u-legend"), /up to 4 GiB[^]*1, 4\.00 GiB/);
  }));

test("at 390 px nothing spills over, and names are whole", () =>
  withReport([leakyJob()], async (page) => {
    await page.setViewportSize({ width: 390, height: 800 });
    await press(page, "#moment", "End");
    assert.ok(await page.$eval("html", (html) => html.scrollWidth <= html.clientWidth));
    const name = await page.getByText(`${LAYER}.0`).first().boundingBox();
    const cell = await page.locator("#holders td").first().boundingBox();
    assert.ok(name.width > 150 && name.x + name.width <= cell.x + cell.width + 1 && name.height > 30);
  }));

test("opening a holder leaves it in place, and the map is never all faded", () =>
  withReport([leakyJob()], async (page) => {
    assert.match(await page.innerText("#map-key"), /live, in its holder's colour\s+live, of a smaller holder/);
    const lit = await pixels(page, "#map", "holder-0");
    await page.setViewportSize({ width: 1280, height: 500 });
    const button = page.locator("#growth button").first();
    await button.scrollIntoViewIfNeeded();
    const { y } = await button.boundingBox();
    await button.click();
    await drawn(page);
    assert.ok(Math.abs((await button.boundingBox()).y - y) < 1.5);
    assert.equal(await pixels(page, "#map", "holder-0"), lit);
    assert.match(await page.innerText("#map-key"), /no block large enough/);
  }));

test("every leak is listed, and a long or reversed tag spoils nothing", () => {
  const tag = (line) => `\u202e${"long name ".repeat(45)}${line}`;
  const step = (number) => Array.from({ length: 14 }, (_, line) => `alloc,${100 * number + line},${MIB},${tag(line)}\n`).join("");
  const trace = saved("many.csv", `op,id,bytes,tag\n${Array.from({ length: 12 }, (_, number) => `${step(number)}step\n`).join("")}`);
  return withReport(["--limit", "0.5x", trace], async (page) => {
    await page.setViewportSize({ width: 390, height: 800 });
    assert.match(await page.innerText("#leaks"), /all others \(4\)\s+4\.00 MiB a step/);
    assert.doesNotMatch(await page.innerText("#happened"), /\u202e/);
    assert.ok((await page.locator("#leaks button").first().boundingBox()).height < 70);
    await press(page, "#moment", "End");
    assert.match(await page.innerText("#now"), /ran out of memory here, so this is its last moment/);
  });
});

test("after Back the controls agree with the drawings", () =>
  withReport([PICKLE], async (page) => {
    // Such a listener keeps a browser from preserving the page whole, so that it is loaded again.
    await page.evaluate(() => addEventListener("unload", () => {}));
    await page.selectOption("#map-zoom", "4");
    await press(page, "#moment", "Home");
    await page.goto(pathToFileURL(saved("other.html", "<!doctype html><title>other</title>")).href);
    await page.evaluate(() => history.back());
    await page.waitForSelector("#holders button");
    await drawn(page);
    const height = (await page.locator("#map").boundingBox()).height;
    assert.equal(height, 242 * Number(await page.inputValue("#map-zoom")));
    assert.equal(Number(await page.inputValue("#moment")), await page.evaluate(() => picked.moment));
  }));

// Firefox cannot be told to change its scheme while a page is open.
test("the charts and their keys follow the colour scheme", { skip: isFirefox }, () =>
  withReport([PICKLE], async (page) => {
    const [grounds, swatches] = [new Set(), new Set()];
    for (const colorScheme of ["light", "dark"]) {
      await page.emulateMedia({ colorScheme });
      await drawn(page);
      grounds.add(await page.$eval("body", (body) => getComputedStyle(body).backgroundColor));
      assert.ok((await pixels(page, "#timeline canvas", "held")) > 300, colorScheme);
      swatches.add(await page.$eval("#lines .held", (swatch) => getComputedStyle(swatch).backgroundColor));
      assert.ok((await pixels(page, "#map", "holder-0")) > 500, colorScheme);
    }
    assert.deepEqual([grounds.size, swatches.size], [2, 2]);
  }));

test("a snapshot's page shows its message, blocks and holders", () =>
  withReport([SNAPSHOT], async (page) => {
    assert.match(await page.innerText("#happened"), /would pass the limit/);
    assert.match(await page.innerText("#holders tbody"), /^\s*weights\s+1\s+24\.00 MiB\s+75\.0%/);
    assert.equal(await page.locator("#timeline").count(), 0);
    const ratio = (await pixels(page, "#map", "holder-0")) / (await pixels(page, "#map", "pending"));
    assert.ok(Math.abs(ratio - 6) < 0.1, `24 MiB are drawn ${ratio} times as large as 4 MiB`);
    await point(page, "#map", 0.5);
    assert.match(await page.innerText("#tooltip"), /24\.00 MiB at 0x7f0000000000 \(pages, stream 0x0\)\nweights/);
  }));

test("a snapshot's page says what has overflowed and what sleeps", () =>
  withReport([inRepository("tests/data/snapshot-v1-overflow.json")], async (page) => {
    assert.match(await page.innerText("#figures"), /Overflow to the host\s+4(\.0+)?\sMiB[^]*Asleep\s+8(\.0+)?\sMiB/);
    assert.match(await page.innerText("body"), /batch[^]*weights/);
  }));

test("a snapshot's page says what is parked on the host", () => {
  const snapshot = JSON.parse(readFileSync(SNAPSHOT, "utf8"));
  Object.assign(snapshot.devices[0], { parked_bytes: 48 << 20, parked_host_bytes: 32 << 20 });
  return withReport([saved("parked.json", JSON.stringify(snapshot))], async (page) => {
    assert.match(await page.innerText("#figures"), /Parked on the host\s+32(\.0+)?\sMiB/);
  });
});

test("a snapshot of two devices draws the one that failed", () =>
  withReport([inRepository("cli/tests/data/two-devices.json")], async (page) => {
    assert.match(await page.innerText("body"), /snapshot of gpu:1[^]*out of memory on gpu:1[^]*student/);
    assert.doesNotMatch(await page.innerText("body"), /teacher|Efficiency/);
    await page.click("#devices a:not([aria-current])");
    await page.waitForSelector("#holders :text('teacher')");
    assert.match(await page.innerText("#subtitle"), /snapshot of gpu:0/);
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
      assert.match(await page.innerText("#happened"), /ran out of memory under its limit[^]*Asked by\s+(train\.py|backward):[^]*Next step/);
      assert.equal(await page.innerText("#figures"), "");
      assert.match(await page.innerText("#outlook"), /would hold 6\.\d+ GiB/);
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
    await point(page, "#timeline .u-over", 0.777777);
    assert.match(await page.innerText("#tooltip"), /live: 4\.00 GiB/);
    await assertZooms(page, calls);
  });
});
