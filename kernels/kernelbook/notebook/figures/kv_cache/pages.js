// The rules of kernelbook.paging.PageAllocator, down to the order in which pages are reused.
class Allocator {
  constructor(nPages, pageSize) {
    this.pageSize = pageSize;
    this.freePages = range(nPages).reverse();
    this.users = Array(nPages).fill(0);
    this.sequences = new Map();
    this.nextId = 0;
  }

  start({ pages, length } = { pages: [], length: 0 }) {
    for (const page of pages) this.users[page] += 1;
    this.sequences.set(this.nextId, { pages: [...pages], length });
    return this.nextId++;
  }

  free(id) {
    for (const page of [...this.sequences.get(id).pages].reverse()) {
      this.users[page] -= 1;
      if (this.users[page] === 0) this.freePages.push(page);
    }
    this.sequences.delete(id);
  }

  take() {
    const page = this.freePages.pop();
    this.users[page] = 1;
    return page;
  }

  // Returns the page copied, as [from, to], and the pages added; or if it cannot, how many it needs.
  grow(id, nTokens) {
    const sequence = this.sequences.get(id);
    const { pages, length } = sequence;
    const mustCopy = length % this.pageSize > 0 && this.users[pages.at(-1)] > 1;
    const nAdded = Math.ceil((length + nTokens) / this.pageSize) - pages.length;
    const needed = nAdded + Number(mustCopy);
    if (needed > this.freePages.length) return { needed };
    const copy = mustCopy ? [pages.pop(), this.take()] : null;
    if (copy) {
      this.users[copy[0]] -= 1;
      pages.push(copy[1]);
    }
    const added = range(nAdded).map(() => this.take());
    pages.push(...added);
    sequence.length += nTokens;
    return { copy, added };
  }

  filled(page) {
    const held = [...this.sequences.values()].find(({ pages }) => pages.includes(page));
    return held ? Math.min(this.pageSize, held.length - held.pages.indexOf(page) * this.pageSize) : 0;
  }
}

function mount(root, data) {
  const { nPages, pageSize, maxLength, mostSequences, tour } = data;
  const bold = 'font-weight="bold"';
  const dashed = 'stroke="currentColor" stroke-opacity=".6" stroke-dasharray="3 2"';
  const heavy = 'rx="4" stroke="currentColor" stroke-width="2.5"';
  const dot = (x, y) => `<circle cx="${x}" cy="${y}" r="3" fill="currentColor"/>`;
  const listed = (pages) => `page${pages.length > 1 ? "s" : ""} ${new Intl.ListFormat("en-GB").format(pages.map(String))}`;
  const crowded = `This figure has room for only ${mostSequences} sequences: free one first.`;
  let allocator, chosen, written, step;

  // Each action returns its account of what it did.
  const actions = {
    add() {
      if (allocator.sequences.size === mostSequences) return crowded;
      chosen = allocator.start();
      return `Sequence ${chosen} starts empty, with no pages.`;
    },
    append(id, nTokens) {
      chosen = id;
      if (allocator.sequences.get(id).length + nTokens > maxLength) return `Sequence ${id} would pass the maximum length of ${maxLength}: nothing changed.`;
      const { needed, copy, added } = allocator.grow(id, nTokens);
      if (needed) return `<b>Out of pages: nothing changed.</b> Sequence ${id} needs ${count(needed, "page")} for ${count(nTokens, "token")}, with ${allocator.freePages.length} free.`;
      written = nTokens;
      const gained = `Sequence ${id} gains ${count(nTokens, "token")}`;
      const taken = added.length ? ` and takes ${listed(added)}` : "";
      if (copy) return `${gained}${taken}. <b>Copy on write:</b> page ${copy[0]} was shared, so it writes to a copy, page ${copy[1]}.`;
      return `${gained}${taken || " in its last page, which had room"}.`;
    },
    fork(id) {
      if (allocator.sequences.size === mostSequences) return crowded;
      const parent = allocator.sequences.get(id);
      chosen = allocator.start(parent);
      return `Sequence ${chosen} is a fork of ${id}, and shares ${parent.length ? listed(parent.pages) : "no pages yet"}. Nothing is copied.`;
    },
    free(id) {
      const { pages } = allocator.sequences.get(id);
      allocator.free(id);
      chosen = [...allocator.sequences.keys()].at(-1);
      const [freed, kept] = [false, true].map((used) => pages.filter((page) => allocator.users[page] > 0 === used));
      return `Sequence ${id} ends, which frees ${freed.length ? listed(freed) : "no pages"}.` +
        (kept.length ? ` Another sequence still uses ${listed(kept)}.` : "");
    },
  };

  function perform([name, ...values]) {
    written = 0;
    return actions[name](...values);
  }

  const colourOf = (page) => (allocator.users[page] > 1 ? ORANGE : BLUE);

  function drawPage(page, x, y) {
    const { pages, length } = allocator.sequences.get(chosen) ?? { pages: [] };
    const [users, filled, index, pitch] = [allocator.users[page], allocator.filled(page), pages.indexOf(page), 88 / pageSize];
    const slots = range(pageSize).map((slot) => {
      const place = [x + 6 + slot * pitch, y + 23, pitch - 2, 18];
      if (slot >= filled) return box(...place, GREY, 0, dashed);
      const isNew = index >= 0 && index * pageSize + slot >= length - written;
      return box(...place, colourOf(page), 0.7, "data-filled") + (isNew ? dot(place[0] + place[2] / 2, y + 32) : "");
    });
    return `<g data-page="${page}">${box(x, y, 98, 64, GREY, users ? 0.14 : 0, index >= 0 ? heavy : 'rx="4" stroke="#8886"')}` +
      label(x + 49, y + 12, `page ${page}`) + slots.join("") +
      label(x + 49, y + 52, users ? count(users, "user") : "free", "middle", users > 1 ? bold : "") + "</g>";
  }

  function drawRow([id, { pages, length }], y) {
    const entries = pages.map((page, i) => box(156 + 33 * i, y - 12, 30, 24, colourOf(page), 0.4, 'rx="2"') +
      label(171 + 33 * i, y, page, "middle", allocator.users[page] > 1 ? `${bold} text-decoration="underline"` : ""));
    return `<g data-sequence="${id}">${id === chosen ? box(2, y - 14, 417, 28, GREY, 0, heavy) : ""}` +
      label(40, y, id) + label(116, y, length) + entries.join("") + "</g>";
  }

  // Each way's slots, as [name, those that hold a token, those that are wasted].
  function accounts() {
    const sum = (values) => values.reduce((a, b) => a + b, 0);
    const stored = sum(range(nPages).map((page) => allocator.filled(page)));
    const tokens = sum([...allocator.sequences.values()].map(({ length }) => length));
    return [
      ["in pages", stored, (nPages - allocator.freePages.length) * pageSize - stored],
      [`reserving ${maxLength} each`, tokens, allocator.sequences.size * maxLength - tokens],
    ];
  }
  const waste = ([name, used, wasted]) => `${name}: ${wasted} of ${used + wasted} slots wasted`;

  function drawWaste(ways, top) {
    const scale = 416 / Math.max(nPages * pageSize, ...ways.map(([, used, wasted]) => used + wasted));
    return ways.map(([name, used, wasted], i) => label(2, top + 44 * i, waste([name, used, wasted]), "start", "data-waste") +
      box(2, top + 44 * i + 12, used * scale, 14, BLUE, 0.7) + box(2 + used * scale, top + 44 * i + 12, wasted * scale, 14, GREY, 0, dashed)).join("");
  }

  function draw() {
    const [sequences, ways] = [[...allocator.sequences], accounts()];
    const tableTop = 44 + 70 * Math.ceil(nPages / 4);
    const wasteTop = tableTop + 58 + 29 * sequences.length;
    const svg = root.querySelector(":scope > svg");
    svg.setAttribute("viewBox", `0 0 420 ${wasteTop + 74}`);
    svg.innerHTML = label(2, 11, "physical pages", "start", bold) + label(418, 11, `${allocator.freePages.length} of ${nPages} free`, "end") +
      range(nPages).map((page) => drawPage(page, 2 + 106 * (page % 4), 26 + 70 * Math.floor(page / 4))).join("") +
      label(2, tableTop, "sequence", "start", bold) + label(116, tableTop, "tokens", "middle", bold) + label(160, tableTop, "row of the block table", "start", bold) +
      sequences.map((sequence, row) => drawRow(sequence, tableTop + 28 + 29 * row)).join("") +
      stroke(`M0 ${wasteTop - 22}H420`, 'opacity=".4"') + drawWaste(ways, wasteTop - 4);
    const rows = sequences.map(([id, { pages, length }]) => `Sequence ${id} has ${count(length, "token")}${length ? `, in ${listed(pages)}` : ""}. `);
    svg.setAttribute("aria-label", `A pool of ${nPages} pages, with ${allocator.freePages.length} free. ${rows.join("")}Memory ${ways.map(waste).join("; ")}.`);

    root.querySelector("[data-choice=sequence]").style.visibility = sequences.length ? "" : "hidden";
    choices.forEach((button, i) => {
      const [id] = sequences[i] ?? [];
      Object.assign(button, { hidden: id === undefined, textContent: id ?? "" });
      button.setAttribute("aria-pressed", id !== undefined && id === chosen);
    });
    for (const button of actionButtons) button.setAttribute("aria-disabled", button.value !== "add" && chosen === undefined);
  }

  function report(account) {
    root.querySelector(".verdict").innerHTML = account;
    draw();
  }

  function followTour() {
    const wanted = pick(root, "step", range(tour.length), (i) => `${i} of ${tour.length - 1}`);
    if (wanted === step) return; // a press of a dimmed Back or Next must not undo the reader's work
    [allocator, chosen, step] = [new Allocator(nPages, pageSize), undefined, wanted];
    const said = tour.slice(0, step + 1).map((stop) => stop.actions.map(perform));
    report(`<i>${tour[step].note}</i> ${said.at(-1).at(-1) ?? ""}`);
  }

  const choices = addChoices(root, "sequence", Array(mostSequences).fill(""), (i) => {
    [chosen, written] = [[...allocator.sequences.keys()][i], 0];
    draw();
  });
  const actionButtons = root.querySelectorAll("[aria-label=actions] button");
  const appended = { one: 1, several: pageSize + 1 };
  root.querySelector("[value=several]").textContent = `+${appended.several} tokens`;
  for (const button of actionButtons) {
    button.addEventListener("click", () => {
      const { value } = button;
      if (value !== "add" && chosen === undefined) report("Add a sequence first.");
      else report(perform(value in appended ? ["append", chosen, appended[value]] : [value, chosen]));
    });
  }
  root.querySelector("[name=reset]").addEventListener("click", () => {
    step = undefined;
    root.querySelector("[name=step]").value = 0;
    root.dispatchEvent(new Event("input"));
  });
  showKey(root, {
    "a token": box(1, 1, 18, 18, BLUE, 0.7),
    "in a shared page": box(1, 1, 18, 18, ORANGE, 0.7),
    "just written": box(1, 1, 18, 18, BLUE, 0.7) + dot(10, 10),
    "empty slot": box(1, 1, 18, 18, GREY, 0, dashed),
    "chosen sequence": box(2, 2, 16, 16, GREY, 0, heavy),
  });
  runStepper(root, "step", followTour);
}
