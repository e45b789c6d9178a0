// Times are in whole microseconds since the step's first launch.
const ZOOMS = [Infinity, 32, 16, 8, 4, 2, 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16]; // layers in the window
const MOST_LINES = 400;
const [LEFT, RIGHT] = [50, 418];
const OVERVIEW = { host: [24, 36], queue: [40, 74], GPU: [78, 96] }; // each lane's top and bottom
const WINDOW = { host: [140, 160], queue: [160, 224], GPU: [224, 268] };

const microseconds = (time) => (time < 1 ? "under 1\u00a0µs" : duration(time / 1e6));
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const scale = (from, span) => (time) => LEFT + ((RIGHT - LEFT) * (time - from)) / span;

function median(values) {
  const sorted = [...values].sort((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

function decode(timeline) {
  const kernels = timeline.kernels.map(([number, launch, start, length]) => {
    const [name, kind] = timeline.names[number];
    return { name, kind, launch, start, end: start + length };
  });
  const launched = kernels.filter((k) => k.launch !== null); // the profiler can miss a launch
  return { ...timeline, kernels, launched, end: Math.max(...kernels.map((k) => k.end)) };
}

// How many kernels have been launched and have not started, after each change.
function queueLengths(launched) {
  const changes = launched.flatMap((k) => [[k.launch, 1], [k.start, -1]]).sort((a, b) => a[0] - b[0]);
  let length = 0;
  return changes.map(([time, change]) => [time, (length += change)]);
}

function mount(root, data) {
  const timelines = data.timelines.map(decode);
  const longestQueue = Math.max(...timelines.flatMap((t) => queueLengths(t.launched).map(([, n]) => n)));
  const svg = root.querySelector(":scope > svg");
  const [zoomInput, placeInput] = root.querySelectorAll("input");
  const choice = { step: timelines[0].step, batch: timelines[0].batch };
  let timeline, overview, from, span, chosen;

  const isInWindow = (time) => from <= time && time <= from + span;
  const running = () => timeline.kernels.filter((k) => k.start < from + span && (k.end > from || k.start >= from));
  const spanAt = (layers) => Math.min(timeline.end, Math.ceil(layers * (timeline.layer[1] - timeline.layer[0])));
  const centreOn = (time) => (from = Math.round(time - span / 2));

  function lanes({ host, GPU }, x, kernels) {
    const ticks = timeline.launched.map((k) => x(k.launch)).filter((at) => LEFT <= at && at <= RIGHT);
    const bar = (k) => `M${Math.max(LEFT, x(k.start))} ${GPU[0]}H${Math.min(RIGHT, x(k.end))}V${GPU[1]}H${Math.max(LEFT, x(k.start))}z`;
    return [host, GPU].map(([top, bottom]) => box(LEFT, top, RIGHT - LEFT, bottom - top, GREY, 0.1)).join("") +
      stroke(ticks.map((at) => `M${at} ${host[0]}V${host[1]}`).join(""), `stroke-width="${ticks.length > MOST_LINES ? 0.2 : 0.7}"`) +
      // A bar has its true width, however thin: a least width would fill the gaps in.
      Object.entries(data.colours)
        .map(([kind, colour]) => `<path fill="${colour}" d="${kernels.filter((k) => k.kind === kind).map(bar).join("")}"/>`)
        .join("");
  }

  const laneNames = (rows) =>
    Object.entries(rows).map(([name, [top, bottom]]) => label(LEFT - 6, (top + bottom) / 2, name, "end")).join("");

  function drawOverview() {
    const [x, [top, bottom], lengths] = [scale(0, timeline.end), OVERVIEW.queue, queueLengths(timeline.launched)];
    const outline = lengths.map(([time, n]) => `H${x(time)}V${bottom - ((bottom - top) * n) / longestQueue}`).join("");
    return label(LEFT, 9, `whole step: ${microseconds(timeline.end)}`, "start") +
      label(RIGHT, 9, `up to ${whole(Math.max(0, ...lengths.map(([, n]) => n)))} queued`, "end") +
      `<path d="M${LEFT} ${bottom}${outline}z" fill="currentColor" fill-opacity=".3"/>` +
      stroke(`M${LEFT} ${bottom}H${RIGHT}`, 'opacity=".3"') +
      lanes(OVERVIEW, x, timeline.kernels) + laneNames(OVERVIEW);
  }

  // From a launch to its start, cut off at the window's sides.
  function wait(kernel, x) {
    const [[top, bottom], x0, x1] = [WINDOW.queue, x(kernel.launch), x(kernel.start)];
    if (x1 < LEFT || x0 > RIGHT) return "";
    const y = (at) => top + ((bottom - top) * (at - x0)) / (x1 - x0);
    return (x0 < LEFT ? `M${LEFT} ${y(LEFT)}` : `M${x0} ${top}`) + (x1 > RIGHT ? `L${RIGHT} ${y(RIGHT)}` : `L${x1} ${bottom}`);
  }

  function drawWindow() {
    const [x, inOverview] = [scale(from, span), scale(0, timeline.end)];
    const [left, right, top, bottom] = [inOverview(from), inOverview(from + span), OVERVIEW.host[0] - 3, OVERVIEW.GPU[1] + 3];
    const joined = timeline.launched.filter((k) => isInWindow(k.launch) || isInWindow(k.start));
    const waits = joined.length > MOST_LINES
      ? label((LEFT + RIGHT) / 2, (WINDOW.queue[0] + WINDOW.queue[1]) / 2, "zoom in to see each wait")
      : `<path data-waits d="${joined.map((k) => wait(k, x)).join("")}" fill="none" stroke="${GREY}" stroke-width=".7"/>`;
    const digits = span < 2000 ? 2 : 1;
    const tick = (time, anchor) => label(x(time), WINDOW.GPU[1] + 16, `${(time / 1e3).toFixed(digits)} ms`, anchor);
    return box(left, top, right - left, bottom - top, BLUE, 0.15, 'stroke="currentColor" stroke-width="1.5"') +
      `<path d="M${left} ${bottom}H${right}L${RIGHT} ${WINDOW.host[0] - 4}H${LEFT}z" fill="${BLUE}" fill-opacity=".15"/>` +
      lanes(WINDOW, x, running()) + laneNames(WINDOW) + waits +
      tick(from, "start") + tick(from + span / 2, "middle") + tick(from + span, "end");
  }

  function summary() {
    const kernels = running();
    const busy = kernels.reduce((sum, k) => sum + Math.min(k.end, from + span) - Math.max(k.start, from), 0);
    const waits = kernels.filter((k) => k.launch !== null).map((k) => k.start - k.launch);
    return `In this window: <b>${count(kernels.length, "kernel")}</b>. ` +
      `The GPU is busy <b>${Math.round((100 * busy) / span)}%</b> of the time.` +
      (waits.length ? ` The median wait in the queue is <b>${microseconds(median(waits))}</b>.` : "");
  }

  function choose(kernel) {
    chosen = kernel;
    const [readout, mark] = [root.querySelector(".kb-kernel"), svg.querySelector("[data-chosen]")];
    for (const button of root.querySelectorAll("[data-by]")) button.setAttribute("aria-disabled", !neighbour(button));
    if (!kernel) {
      readout.textContent = "Point at a kernel or a launch, or tap it. Drag along the whole step to move the window.";
      mark.innerHTML = "";
      return;
    }
    const [x, [top, bottom], seen] = [scale(from, span), WINDOW.GPU, kernel.launch !== null];
    const [left, right] = [kernel.start, kernel.end].map((time) => clamp(x(time), LEFT, RIGHT));
    readout.innerHTML =
      `<b>${asText(kernel.name)}</b> (${asText(kernel.kind)}) ran for <b>${microseconds(kernel.end - kernel.start)}</b>` +
      (seen ? `, after <b>${microseconds(kernel.start - kernel.launch)}</b> in the queue.` : ". The profiler missed its launch.");
    mark.innerHTML = stroke(
      (seen ? wait(kernel, x) : "") + (running().includes(kernel) ? `M${left} ${top}H${right}V${bottom}H${left}z` : ""),
      'stroke-width="2"',
    );
  }

  function neighbour(button) {
    if (chosen) return timeline.kernels[timeline.kernels.indexOf(chosen) + Number(button.dataset.by)];
    return timeline.kernels.find((k) => k.start >= from) ?? timeline.kernels.at(-1);
  }

  // The slider's last place is the step's end, and one press of a key moves a quarter of a window.
  const places = () => Math.ceil((4 * (timeline.end - span)) / span);

  function update() {
    from = clamp(from, 0, timeline.end - span);
    pick(root, "zoom", ZOOMS, (layers) => microseconds(spanAt(layers)));
    placeInput.max = places();
    placeInput.value = Math.round((places() * from) / (timeline.end - span || 1));
    placeInput.nextElementSibling.textContent = `${(from / 1e3).toFixed(1)}\u00a0ms`;
    placeInput.setAttribute("aria-valuetext", placeInput.nextElementSibling.textContent);
    const verdict = root.querySelector(".verdict");
    verdict.innerHTML = summary();
    svg.innerHTML = `${overview}${drawWindow()}<g data-chosen></g>`;
    svg.setAttribute(
      "aria-label",
      `A timeline of a training step (${choice.step}, ${choice.batch}), with a lane for the host's launches and one for ` +
        `the GPU's kernels. Under the whole step is a window of ${microseconds(span)}. ${verdict.textContent}`,
    );
    choose(running().includes(chosen) ? chosen : undefined);
  }

  function open() {
    timeline = timelines.find((t) => t.step === choice.step && t.batch === choice.batch);
    for (const [key, value] of Object.entries(choice)) {
      for (const button of root.querySelectorAll(`[data-choice=${key}] button`)) {
        button.setAttribute("aria-pressed", button.textContent === value);
      }
    }
    overview = drawOverview();
    span = spanAt(ZOOMS[zoomInput.value]);
    centreOn(timeline.layer[0] + 0.45 * spanAt(1)); // a little early, to show the launch of attention
    update();
  }

  let dragging = false;
  function point(event) {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const share = clamp((x - LEFT) / (RIGHT - LEFT), 0, 1);
    if (event.type === "pointerdown") dragging = y < OVERVIEW.GPU[1] + 10;
    if (dragging) {
      svg.setPointerCapture(event.pointerId);
      centreOn(share * timeline.end);
      update();
    } else if (y >= WINDOW.host[0]) {
      // The nearest, since most kernels are far thinner than a finger.
      const [time, onHost] = [from + share * span, y < WINDOW.host[1] + 10];
      const distance = (k) => (onHost ? Math.abs(k.launch - time) : Math.max(k.start - time, time - k.end));
      const candidates = onHost ? timeline.launched.filter((k) => isInWindow(k.launch)) : running();
      const [nearest] = candidates.sort((a, b) => distance(a) - distance(b));
      if (nearest !== chosen) choose(nearest);
    }
  }

  for (const key of Object.keys(choice)) {
    const values = [...new Set(timelines.map((t) => t[key]))];
    addChoices(root, key, values, (i) => {
      choice[key] = values[i];
      open();
    });
  }
  for (const button of root.querySelectorAll("[data-by]")) {
    button.addEventListener("click", () => {
      chosen = neighbour(button) ?? chosen;
      if (!running().includes(chosen)) centreOn(chosen.start);
      update();
    });
  }
  zoomInput.addEventListener("input", () => {
    const centre = running().includes(chosen) ? clamp(chosen.start, from, from + span) : from + span / 2;
    span = spanAt(ZOOMS[zoomInput.value]);
    centreOn(centre);
    update();
  });
  placeInput.addEventListener("input", () => {
    from = Math.round(((timeline.end - span) * placeInput.value) / (places() || 1));
    update();
  });
  svg.addEventListener("pointerdown", point);
  svg.addEventListener("pointermove", point);
  svg.addEventListener("lostpointercapture", () => (dragging = false));

  showKey(root, Object.fromEntries(Object.entries(data.colours).map(([kind, colour]) => [kind, box(2, 2, 16, 16, colour, 1)])));
  moveSlider(root, "zoom", ZOOMS, 1);
  open();
}
