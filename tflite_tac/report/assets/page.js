// Wire the controls to the state, and the state to the three views.

function drawPicture() {
  graph.draw();
  strip.draw();
}

function draw() {
  for (const button of byId("views").children) {
    button.setAttribute("aria-pressed", button.dataset.view === state.view);
  }
  drawPicture();
  table.draw();
}

function select(op) {
  state.selected = op;
  state.subgraph = op.subgraph;
  byId("subgraph").value = data.subgraphs.indexOf(op.subgraph);
  graph.reveal(op);
  table.reveal(op);
  drawDetails(op);
  draw();
}

// Every word must occur. A number alone also finds that op, and type:ADD finds no ADD_N.
function search(query) {
  byId("search").value = query;
  const wanted = query.trim().toLowerCase();
  const words = wanted.split(/\s+/);
  // A device's name finds the ops that run there, not those that it refuses.
  const deviceNames = data.devices.map(({ name }) => name.toLowerCase());
  const matches = (op) => {
    if (wanted.startsWith("type:")) return op.type.toLowerCase() === wanted.slice("type:".length);
    if (/^#?\d+(:\d+)?$/.test(wanted)) return [op.id, `${op.index}`].includes(wanted.replace("#", ""));
    op.text ??= [op.type, op.name, op.output, op.reason, op.trouble].join(" ").toLowerCase();
    const partitions = shownViews().map((view) => op.partition[view].name.toLowerCase());
    return words.every((word) => deviceNames.includes(word)
      ? shownViews().some((view) => deviceNames[op[view]] === word)
      : [op.text, ...partitions].some((text) => text.includes(word)));
  };
  state.matches = wanted ? new Set(allOps.filter(matches)) : null;
  table.arrange();
  table.box.scrollTop = 0;
  if (state.matches?.size && !state.matches.has(state.selected)) select(table.rows[0]);
  else select(state.selected);
}

function step(event) {
  const by = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (!by) return;
  event.preventDefault();
  const next = table.rows[table.rows.indexOf(state.selected) + by];
  if (next) select(next);
}

function follow(button) {
  if (button.dataset.type) return search(`type:${button.dataset.type}`);
  const [subgraph, index] = button.dataset.op.split(":");
  const op = data.subgraphs[subgraph].ops[index];
  if (state.matches && !state.matches.has(op)) search("");
  select(op);
}

function onClick(parent, selector, action) {
  parent.addEventListener("click", (event) => {
    const target = event.target.closest(selector);
    if (target) action(target);
  });
}

fill(byId("head"), COLUMNS.map((column) => {
  const button = html("button", {}, column.title);
  button.addEventListener("click", () => (table.sortBy(column), table.draw()));
  return html("div", { role: "columnheader", class: column.right ? "r" : "" }, button);
}));
fill(byId("subgraph"), data.subgraphs.map(({ name, ops }, number) => {
  const option = html("option", { value: number }, `${number}: ${name} (${ops.length} op${ops.length === 1 ? "" : "s"})`);
  option.disabled = !ops.length;
  return option;
}));
byId("subgraph").hidden = data.subgraphs.length < 2;

const mostTelling = (ops) => ops.find((op) => op.trouble && op.trouble !== "stranded") ?? ops[0];
byId("subgraph").addEventListener("change", ({ target }) => select(mostTelling(data.subgraphs[target.value].ops)));
byId("search").addEventListener("input", ({ target }) => search(target.value));
for (const id of ["search", "ops"]) byId(id).addEventListener("keydown", step);
onClick(byId("views"), "button", (button) => {
  state.view = button.dataset.view;
  search(byId("search").value);
});
onClick(graph.box, "[data-index]", (node) => select(state.subgraph.ops[node.dataset.index]));
onClick(byId("rows"), ".row", (row) => select(table.rows[row.dataset.place]));
onClick(document.body, "[data-op], [data-type]", (button) => {
  follow(button);
  graph.box.closest("section").scrollIntoView({ block: "nearest" });
});
for (const type of ["pointerdown", "pointermove"]) {
  strip.box.addEventListener(type, (event) => event.buttons === 1 && select(strip.opAt(event.clientX)));
}
byId("zoom-in").addEventListener("click", () => (graph.zoomBy(1), drawPicture()));
byId("zoom-out").addEventListener("click", () => (graph.zoomBy(-1), drawPicture()));
graph.box.addEventListener("scroll", drawPicture);
table.box.addEventListener("scroll", () => table.draw());

table.arrange();
if (graph.layout.width > graph.box.clientWidth) graph.zoomBy(-1);
const firstFinding = document.querySelector(".findings [data-op]");
if (firstFinding) follow(firstFinding);
else select(allOps[0]);
// A page in a closed notebook cell or a closed <details> has no size until it is shown.
new ResizeObserver(() => select(state.selected)).observe(graph.box.parentElement);
