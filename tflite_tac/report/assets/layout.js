// Put a subgraph's ops on a grid, top to bottom, in linear time apart from sorting each row.

const NODE = { width: 152, height: 34, gapX: 28, gapY: 26, margin: 26 };

function layOut(subgraph) {
  const ops = subgraph.ops.map((op) => ({ op, parents: [], children: [] }));
  const edges = [];
  const link = (from, to) => {
    from.children.push(to);
    to.parents.push(from);
    edges.push({ from, to });
  };
  const end = (label) => ({ label, parents: [], children: [] });
  const [input, output] = [end("inputs"), end("outputs")];
  for (const index of subgraph.inputReaders) link(input, ops[index]);
  for (const node of ops) {
    // Only a broken file reads what a later op writes.
    for (const index of node.op.inputs) if (index < node.op.index) link(ops[index], node);
  }
  for (const index of subgraph.outputWriters) link(ops[index], output);
  const nodes = [input, ...ops, output].filter((n) => n.op || n.parents.length + n.children.length);

  const rows = intoRows(nodes);
  let columns = 1;
  rows.forEach((row, number) => {
    placeRow(row, number);
    columns = Math.max(columns, row.length);
  });
  return {
    ops, nodes, edges,
    width: columns * (NODE.width + NODE.gapX) - NODE.gapX + 2 * NODE.margin,
    height: rows.length * (NODE.height + NODE.gapY) + 2 * NODE.margin,
  };
}

function intoRows(nodes) {
  for (const node of nodes) {
    node.row = node.parents.reduce((row, parent) => Math.max(row, parent.row + 1), 0);
    node.fedByInput = !node.op || node.parents.some((parent) => parent.fedByInput);
  }
  // Ops that prepare weights would all crowd the first row, so they sink to their readers.
  for (const node of [...nodes].reverse()) {
    if (!node.fedByInput && node.children.length) {
      node.row = node.children.reduce((row, child) => Math.min(row, child.row - 1), Infinity);
    }
  }
  const rows = [];
  for (const node of nodes) (rows[node.row] ??= []).push(node);
  return rows;
}

// Near its parents, with the data path on the left and weights on the right.
function placeRow(row, number) {
  for (const node of row) {
    const sum = node.parents.reduce((total, parent) => total + parent.column, 0);
    node.pull = node.parents.length ? sum / node.parents.length : Number.MAX_SAFE_INTEGER;
  }
  row.sort((a, b) => b.fedByInput - a.fedByInput || a.pull - b.pull);
  row.forEach((node, column) => {
    node.column = column;
    node.x = NODE.margin + column * (NODE.width + NODE.gapX);
    node.y = NODE.margin + number * (NODE.height + NODE.gapY);
  });
}

// An edge that skips rows runs down the gap beside its source's column, so it crosses no op.
function edgePath({ from, to }) {
  const [x0, y0, x1, y1] = [from.x + NODE.width / 2, from.y + NODE.height, to.x + NODE.width / 2, to.y];
  const half = NODE.gapY / 2;
  if (to.row === from.row + 1) return `M${x0} ${y0}C${x0} ${y0 + half} ${x1} ${y1 - half} ${x1} ${y1}`;
  const lane = from.x - 7 - (from.row % 4) * 5;
  const top = from.y + NODE.height / 2;
  const turn = x1 > lane ? 8 : -8;
  return `M${from.x} ${top}Q${lane} ${top} ${lane} ${top + 8}V${y1 - half - 12}` +
    `q0 8 ${turn} 8H${x1 - turn}q${turn} 0 ${turn} 8V${y1}`;
}
