// A table of problems that sorts, filters, shows a page at a time, and opens a row to its plans.

const PAGE = 100;

// A term matches from the start of a word or number, and a number only whole: f16 is not in bf16, nor m=10 in m=100.
function termPattern(term) {
  const before = /^\p{L}/u.test(term) ? "(?<!\\p{L})" : /^\d/.test(term) ? "(?<!\\d)" : "";
  return new RegExp(before + term.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&") + (/\d$/.test(term) ? "(?!\\d)" : ""), "u");
}

// Only text that the row shows is searched, and a key if eight or more of its digits are pasted.
function rowFilter(query) {
  const terms = query.toLowerCase().replaceAll("×", "x").split(/\s+/).filter(Boolean);
  const patterns = terms.map(termPattern);
  return (row, text) => terms.every((term, i) => patterns[i].test(text) || (term.length >= 8 && row.key.startsWith(term)));
}

// A column is {name, value(row), show(value, row), text?, unit(row)?}. A null value is blank, and sorts last.
// Values of different units are sorted apart.
function problemTable({ rows, columns, sortBy, filters, targets, page = PAGE }) {
  const all = [{ name: "Problem", value: title, text: true }, ...columns];
  const state = { column: all.find((column) => column.name === sortBy), descending: true, limit: page, opened: new Set(), crowd: null };
  const restart = () => {
    state.crowd = null;
    draw(page);
  };
  const search = html("input", { type: "search", placeholder: "Filter by name, shape, dtype or plan", "aria-label": "Filter", input: restart });
  const choice = html("select", { "aria-label": "Show", change: restart }, Object.keys(filters).map((name) => html("option", {}, name)));
  const count = html("small", { role: "status" });
  const more = html("button", { class: "more", click: () => draw(state.limit + 5 * PAGE) }, "Show more");
  const everything = html("button", { class: "reset", click: restart }, "Show all");
  const body = html("tbody");
  const heads = all.map((column) => html("th", { class: column.text ? "" : "number", click: () => sort(column) }, html("button", {}, column.name)));
  const shownText = (row) => all.flatMap((column) => (column.text ? column.value(row) : [])).join(" ");
  const words = new Map(rows.map((row) => [row, shownText(row).toLowerCase().replaceAll("×", "x")]));
  const collator = new Intl.Collator("en", { numeric: true });

  function sort(column) {
    state.descending = column === state.column ? !state.descending : !column.text;
    state.column = column;
    draw(state.limit);
  }

  function matching() {
    const wanted = rowFilter(search.value);
    const { value, text, unit = () => "" } = state.column;
    const order = (a, b) => (text ? collator.compare(a, b) : a - b) * (state.descending ? -1 : 1);
    return rows
      .filter((row) => (state.crowd?.has(row) ?? true) && filters[choice.value](row) && wanted(row, words.get(row)))
      .map((row) => [value(row) ?? null, row])
      .sort(([a, one], [b, other]) => (a === null || b === null ? (a === null) - (b === null) : collator.compare(unit(other), unit(one)) || order(a, b)))
      .map(([, row]) => row);
  }

  function rowNodes(row) {
    const name = html("button", { class: "name" }, row.name || row.description, row.name && html("small", {}, row.description));
    const cells = columns.map(({ name, value, show, text }) => cell(name, text, value(row) != null && show(value(row), row)));
    const main = html("tr", { class: "row", "data-key": row.key }, html("td", {}, name), cells);
    const panel = html("tr", { class: "details" });
    const refresh = () => {
      const opened = state.opened.has(row);
      if (opened && !panel.firstChild) panel.append(html("td", { colspan: all.length }, details(row, targets)));
      panel.hidden = !opened;
      name.setAttribute("aria-expanded", opened);
      main.classList.toggle("opened", opened);
    };
    main.addEventListener("click", (event) => {
      if (event.detail && !getSelection().isCollapsed && main.contains(getSelection().anchorNode)) return;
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
    count.textContent = `${whole(found.length)} of ${whole(rows.length)}${state.crowd ? " lie at that point of the plot" : ""}`;
    everything.hidden = !state.crowd;
    more.hidden = found.length <= limit;
    heads.forEach((head, i) => {
      if (all[i] === state.column) head.setAttribute("aria-sort", state.descending ? "descending" : "ascending");
      else head.removeAttribute("aria-sort");
    });
  }

  // With a crowd of several rows, only they are listed.
  function open(row, crowd) {
    search.value = "";
    choice.selectedIndex = 0;
    state.opened = new Set([row]);
    state.crowd = crowd?.size > 1 ? crowd : null;
    draw(Math.max(state.limit, matching().indexOf(row) + 1));
    const name = body.querySelector(`[data-key="${row.key}"] .name`);
    name.scrollIntoView({ block: "center" });
    name.focus({ preventScroll: true });
  }

  draw(page);
  const table = html("table", { class: "list" }, html("thead", {}, html("tr", {}, heads)), body);
  return { open, nodes: [html("div", { class: "controls" }, search, choice, count, everything), html("div", { class: "scroll" }, table), more] };
}
