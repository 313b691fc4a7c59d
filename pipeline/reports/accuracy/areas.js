"use strict";
// Users' text enters the page only as text nodes.
const [CODE, NAME, WITHIN, CELL, TRUE, PUBLISHED, PERCENT, SUMMED, SUMMED_PERCENT, LARGEST, SUPPRESSED, INDICATORS] = Array(12).keys();
const ROW_LIMITS = { overview: 10, level: 200 };
const [query, levelMenu, statusLine, results] = ["query", "level", "status", "results"].map((id) => document.getElementById(id));
const minCount = Number(results.dataset.minCount);
const levels = JSON.parse(document.getElementById("data").textContent);
const [plain, signed] = ["auto", "exceptZero"].map((signDisplay) => new Intl.NumberFormat("en", { signDisplay, maximumFractionDigits: 2, maximumSignificantDigits: 2, roundingPriority: "morePrecision" }));
let sortHeading = levels.some(({ header }) => header.hasNulls) ? "In suppressed cells, %" : "Error, %";

function normalizeText(text) {
  return text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
}

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function listColumns(header) {
  const readField = (index) => (row) => row[index];
  const totals = [
    ["True", readField(TRUE), plain],
    ["Published", readField(PUBLISHED), plain],
    ["Error", (row) => (row[PUBLISHED] === null ? null : row[PUBLISHED] - row[TRUE]), signed],
    ["Error, %", readField(PERCENT), signed],
  ];
  const indicators = header.indicators.map((name, index) => [`${name}: error`, readField(INDICATORS + index), signed]);
  const cells = [
    ["Summed cell error", readField(SUMMED), plain],
    ["Summed cell error, %", readField(SUMMED_PERCENT), plain],
    ["Largest cell error", readField(LARGEST), signed],
  ];
  const nulls = header.hasNulls ? [["In suppressed cells, %", readField(SUPPRESSED), plain]] : [];
  return [...totals, ...nulls, ...indicators, ...(header.cells === null ? [] : cells)].map(([heading, read, format]) => ({ heading, read, format }));
}

function createHeading({ heading }) {
  const sortRows = () => {
    sortHeading = heading;
    renderResults();
  };
  const ariaSort = heading === sortHeading ? "descending" : null;
  return createElement("th", { scope: "col", ariaSort }, createElement("button", { onclick: sortRows }, heading));
}

function createRow(row, columns, hasCells) {
  const context = row[NAME] ? row[CODE] : row[WITHIN];
  const area = createElement("th", { scope: "row", className: "name" }, row[NAME] || row[CODE], createElement("small", {}, context));
  const values = columns.map(({ read, format }) => createElement("td", {}, read(row) === null ? "\u2013" : format.format(read(row))));
  const cell = hasCells ? [createElement("td", { className: "name" }, row[CELL])] : [];
  return createElement("tr", {}, area, ...values, ...cell);
}

function createTable({ header, rows: listed }, matches, limit) {
  const columns = listColumns(header);
  const hasCells = header.cells !== null;
  const read = columns.find(({ heading }) => heading === sortHeading)?.read ?? (() => 0);
  const isSmall = (row) => row[TRUE] < minCount;
  const rows = matches.toSorted((a, b) => isSmall(a) - isSmall(b) || Math.abs(read(b)) - Math.abs(read(a))).slice(0, limit);
  const scope = listed.length < header.areaCount ? ` Only the ${plain.format(listed.length)} worst-hit of ${plain.format(header.areaCount)} are on this page.` : "";
  const sources = `Counts are ${header.total}${hasCells ? `, and cells are those of “${header.cells}”` : ""}.${scope}`;
  const title = `By ${header.title}: ${plain.format(rows.length)} of ${plain.format(matches.length)}`;
  const caption = createElement("caption", {}, createElement("span", {}, title, createElement("small", {}, sources)));
  const textHeading = (text) => createElement("th", { scope: "col", className: "name" }, text);
  const head = createElement("tr", {}, textHeading("Area"), ...columns.map(createHeading), ...(hasCells ? [textHeading("In the cell")] : []));
  const body = createElement("tbody", {}, ...rows.map((row) => createRow(row, columns, hasCells)));
  return createElement("div", { className: "table-container" }, createElement("table", {}, caption, createElement("thead", {}, head), body));
}

function renderResults() {
  const terms = normalizeText(query.value).split(/\s+/).filter(Boolean);
  const selected = levelMenu.value === "" ? levels : [levels[levelMenu.value]];
  const limit = selected.length > 1 ? ROW_LIMITS.overview : ROW_LIMITS.level;
  const matches = selected.map(({ rows, keys }) => rows.filter((_, index) => terms.every((term) => keys[index].includes(term))));
  results.replaceChildren(...selected.flatMap((level, index) => (matches[index].length ? [createTable(level, matches[index], limit)] : [])));
  const matchCount = matches.flat().length;
  const isPartial = selected.some(({ header, rows }) => rows.length < header.areaCount);
  const remedy = isPartial && terms.length ? " Areas with smaller errors are only in areas.parquet." : "";
  statusLine.textContent = `${plain.format(matchCount)} ${matchCount === 1 ? "area" : "areas"}${terms.length ? ` found for “${query.value.trim()}”` : ""}.${remedy}`;
}

for (const [index, level] of levels.entries()) {
  level.keys = level.rows.map((row) => normalizeText(`${row[CODE]} ${row[NAME]} ${row[WITHIN]}`));
  levelMenu.append(createElement("option", { value: index }, level.header.title));
}
query.addEventListener("input", renderResults);
levelMenu.addEventListener("change", renderResults);
renderResults();
