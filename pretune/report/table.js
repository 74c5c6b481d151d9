// A table of problems that sorts, filters, shows a page at a time, and opens a row to its plans.

const PAGE = 100;

function planTable(plans) {
  const number = (tag, text) => html(tag, { class: "number" }, text);
  const rows = plans.map((plan) =>
    html(
      "tr",
      {},
      html("td", {}, plan.plan),
      [duration(plan.time_us), duration(plan.flushed_us), size(plan.workspace_bytes)].map((text) => number("td", text)),
      html("td", {}, html("small", {}, plan.traits.join(", ").replaceAll("_", " "))),
      html("td", { class: "number" }, html("code", {}, plan.id)),
    ),
  );
  const figures = ["Time", "L2 flushed", "Workspace"].map((text) => number("th", text));
  const head = html("tr", {}, html("th", {}, "Plans, best first"), figures, html("th", {}, "Traits"), number("th", "Id"));
  return html("table", { class: "plans" }, html("thead", {}, head), html("tbody", {}, rows));
}

function resultDetails(result) {
  if (result.status !== "tuned") return [html("p", {}, `No plan: ${result.status}.`), html("pre", {}, result.detail)];
  const { tried, seconds, effort, rejected } = result.evidence;
  const reasons = Object.entries(rejected).map(([reason, count]) => `${whole(count)} ${reason}`);
  return [
    planTable(result.plans),
    html("p", {}, `Heuristic: ${result.heuristic}; ${duration(result.heuristic_us)}, or ${duration(result.heuristic_flushed_us)} with L2 flushed.`),
    html("p", {}, `Search: ${whole(tried)} candidates in ${seconds.toFixed(1)} s at ${effort} effort. Rejected: ${reasons.join(", ") || "none"}.`),
  ];
}

function details(row, targets) {
  const heading = (i) => targets.length > 1 && html("p", {}, html("b", {}, targets[i]));
  return [
    ...row.results.flatMap((result, i) => [heading(i), ...resultDetails(result)]),
    html("p", {}, html("code", {}, JSON.stringify(row.problem)), html("br"), html("code", {}, `key ${row.key}`)),
  ];
}

// A column is {name, value(row), show(value, row), text?}; a null value is blank, and sorts last.
function problemTable({ rows, columns, sortBy, filters, targets, page = PAGE }) {
  const all = [{ name: "Problem", value: title, text: true }, ...columns];
  const state = { column: all.find((column) => column.name === sortBy), descending: true, limit: page, opened: new Set() };
  const restart = () => draw(page);
  const search = html("input", { type: "search", placeholder: "Filter by name, shape, dtype or plan", "aria-label": "Filter", input: restart });
  const choice = html("select", { "aria-label": "Show", change: restart }, Object.keys(filters).map((name) => html("option", {}, name)));
  const count = html("small", { role: "status" });
  const more = html("button", { class: "more", click: () => draw(state.limit + 5 * PAGE) }, "Show more");
  const body = html("tbody");
  const heads = all.map((column) => html("th", { class: column.text ? "" : "number", click: () => sort(column) }, html("button", {}, column.name)));
  const words = new Map(rows.map((row) => [row, [title(row), row.key, ...row.results.flatMap((each) => [each.status, each.plans[0]?.plan])].join(" ").toLowerCase()]));
  const collator = new Intl.Collator("en", { numeric: true });

  function sort(column) {
    state.descending = column === state.column ? !state.descending : !column.text;
    state.column = column;
    draw(state.limit);
  }

  function matching() {
    const wanted = search.value.toLowerCase().replaceAll("×", "x").split(/\s+/);
    const { value, text } = state.column;
    const order = (a, b) => (text ? collator.compare(a, b) : a - b) * (state.descending ? -1 : 1);
    return rows
      .filter((row) => filters[choice.value](row) && wanted.every((word) => words.get(row).includes(word)))
      .map((row) => [value(row) ?? null, row])
      .sort(([a], [b]) => (a === null || b === null ? (a === null) - (b === null) : order(a, b)))
      .map(([, row]) => row);
  }

  function rowNodes(row) {
    const name = html("button", { class: "name" }, row.name || row.description, row.name && html("small", {}, row.description));
    const cells = columns.map(({ value, show, text }) => html("td", { class: text ? "" : "number" }, value(row) != null && show(value(row), row)));
    const main = html("tr", { class: "row", "data-key": row.key }, html("td", {}, name), cells);
    const panel = html("tr", { class: "details" });
    const refresh = () => {
      const opened = state.opened.has(row);
      if (opened && !panel.firstChild) panel.append(html("td", { colspan: all.length }, details(row, targets)));
      panel.hidden = !opened;
      name.setAttribute("aria-expanded", opened);
      main.classList.toggle("opened", opened);
    };
    main.addEventListener("click", () => {
      if (!state.opened.delete(row)) state.opened.add(row);
      refresh();
    });
    refresh();
    return [main, panel];
  }

  function draw(limit) {
    const found = matching();
    state.limit = limit;
    body.replaceChildren(...found.slice(0, limit).flatMap(rowNodes));
    count.textContent = `${whole(found.length)} of ${whole(rows.length)}`;
    more.hidden = found.length <= limit;
    heads.forEach((head, i) => {
      if (all[i] === state.column) head.setAttribute("aria-sort", state.descending ? "descending" : "ascending");
      else head.removeAttribute("aria-sort");
    });
  }

  function open(row) {
    search.value = "";
    choice.selectedIndex = 0;
    state.opened.add(row);
    draw(Math.max(state.limit, matching().indexOf(row) + 1));
    body.querySelector(`[data-key="${row.key}"]`).scrollIntoView({ block: "center" });
  }

  draw(page);
  const table = html("table", {}, html("thead", {}, html("tr", {}, heads)), body);
  return { open, nodes: [html("div", { class: "controls" }, search, choice, count), html("div", { class: "scroll" }, table), more] };
}
