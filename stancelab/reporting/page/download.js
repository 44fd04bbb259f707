// As in the tables that stancelab writes, an apostrophe keeps a spreadsheet from running a cell as a formula.
const FORMULA = /^(?![-+][\d.]+(?:[eE][-+]?\d+)?$)'*[-=+@\t\r]/;
const quoteCell = (cell) => `"${FORMULA.test(cell) ? "'" : ""}${cell.replaceAll('"', '""')}"`;

function downloadRows(data, rows) {
  const columns = [
    ...["id", "text", "target"].map((name) => [name, (row) => data.columns[name][row]]),
    ["label", (row) => data.labels[data.gold[row]]],
    ...data.systems.map((system) => [system.title, (row) => data.labels[system.predictions[row]] ?? ""]),
    ...data.fields.map(({ title, source, cells }) => [source ? `${title} (${source})` : title, (row) => cells[row]]),
  ];
  const records = [columns.map(([header]) => header), ...rows.map((row) => columns.map(([, getCell]) => getCell(row)))];
  const lines = records.map((cells) => `${cells.map(quoteCell).join(",")}\r\n`);
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  createElement("a", { href, download: "report-posts.csv" }).click();
}
