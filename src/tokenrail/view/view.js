// A source with its values marked, beside a row for each value. static.py draws the same marks.
// Users' text enters the page only through `make`, and so never as markup.

const SURE = 0.8, UNSURE = 0.4;
const JSON_SCALAR = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;

function make(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A JSON text as a tree of {key, type, text, children}. JSON.parse alone would round long numbers
// and reorder numeric keys, so each string and number is first made a string with a tag.
function treeOf(json) {
  const tagged = json.replace(JSON_SCALAR, each => each[0] === '"' ? `"s${each.slice(1)}` : `"n${each}"`);
  const nodeOf = (data, key) => {
    if (typeof data === "string") return {key, type: data[0] === "s" ? "string" : "number", text: data.slice(1)};
    if (data === null) return {key, type: "null", text: "null"};
    if (typeof data === "boolean") return {key, type: "boolean", text: String(data)};
    if (Array.isArray(data)) return {key, type: "array", children: data.map(nodeOf)};
    return {key, type: "object", children: Object.entries(data).map(([name, part]) => nodeOf(part, name.slice(1)))};
  };
  return nodeOf(JSON.parse(tagged), null);
}

const pointerTo = (pointer, key) => `${pointer}/${String(key).replaceAll("~", "~0").replaceAll("/", "~1")}`;
const memberOf = (node, key) => node.children.find(child => child.key === key);

// Give each node its report, and a rank: the lower, the less sure.
function addReports(node, reports, pointer = "") {
  const report = node.report = reports[pointer] ?? {};
  for (const child of node.children ?? []) addReports(child, reports, pointerTo(pointer, child.key));
  // A container's own confidence is a product, which would put every long list first.
  const ranks = node.children?.length ? node.children.map(rankOf) : [report.confidence ?? 2];
  node.rank = (report.origin ?? "model") === "model" ? ranks.reduce((a, b) => Math.min(a, b)) : -1;
  return node;
}

const rankOf = node => node.rank ?? 2;
const shadeOf = ({rank = 2, isEdited}) => isEdited || rank > 1 ? "" : rank >= SURE ? "sure" : rank >= UNSURE ? "unsure" : "doubtful";
const percent = share => `${Math.round(100 * share)}%`;

// Each node with its name and its parent's entry, the least sure first. An item's fields keep their order.
function* entriesOf(node, parent = null, path = []) {
  // `label` stands in the source, where a whole path would be in the way.
  const label = path.findLast(step => typeof step === "string") || "value";
  const entry = {node, parent, label, name: path.join(" › ") || "value"};
  yield entry;
  const steps = (node.children ?? []).map((child, index) => [child, node.type === "array" ? index + 1 : child.key]);
  if (parent?.node.type !== "array") steps.sort(([a], [b]) => rankOf(a) - rankOf(b));
  for (const [child, step] of steps) yield* entriesOf(child, entry, [...path, step]);
}

function notesOn({type, text, report = {}}) {
  const notes = [];
  if (report.page) notes.push(`page ${report.page}`);
  if (report.spans?.length > 1) notes.push(`${report.spans.length} mentions`);
  if ((report.origin ?? "model") !== "model") notes.push(`${report.origin} by the token budget`);
  const others = Object.entries(report.probabilities ?? {}).filter(([option]) => option !== text);
  if (type !== "array") {
    for (const [option, share] of others.sort((a, b) => b[1] - a[1]).slice(0, 2)) notes.push(`or ${option} ${percent(share)}`);
  }
  return notes.join(", ");
}

function scrollWithin(box, target) {
  const top = target.offsetTop - box.scrollTop;
  if (top < 0 || top + target.offsetHeight > box.clientHeight) box.scrollTop = target.offsetTop - box.clientHeight / 3;
}

class View {
  constructor(source, tree, error) {
    this.tree = tree;
    // Spans count code points, as Python does.
    this.characters = Array.from(source);
    this.sourceBox = make("div", {className: "source", tabIndex: 0});
    this.fieldsBox = make("div", {className: "fields"});
    const failure = error ? [make("p", {className: "error"}, error)] : [];
    this.element = make("div", {className: "tokenrail"}, ...failure, this.sourceBox, this.fieldsBox);
  }

  draw() {
    this.entries = this.tree ? [...entriesOf(this.tree)] : [];
    this.fieldsBox.replaceChildren();
    for (const entry of this.entries.filter(each => this.hasRow(each))) this.fieldsBox.append(this.newRow(entry));
    this.drawMarks();
    return this.element;
  }

  hasRow({node}) {
    return !node.children?.length;
  }

  newRow(entry) {
    const {node} = entry, confidence = node.children?.length ? null : node.report?.confidence;
    entry.row = make("div", {className: "field", onclick: () => this.show(entry)},
      make("bdi", {className: "name"}, entry.name),
      make("span", {className: `confidence ${shadeOf(node)}`}, confidence == null ? "" : percent(confidence)),
      make("bdi", {className: "note"}, notesOn(node)), ...this.valueParts(entry));
    return entry.row;
  }

  valueParts({node}) {
    return [make("div", {className: "value", dir: "auto"}, node.text ?? (node.type === "array" ? "[]" : "{}"))];
  }

  // Cut the source wherever a span starts or ends, so that spans may overlap.
  drawMarks() {
    const starts = new Map(), size = this.characters.length, cuts = new Set([0, size]);
    for (const entry of this.entries) {
      entry.marks = [];
      const {span, spans = []} = entry.node.children?.length ? {} : entry.node.report ?? {};
      for (const [start, end] of span ? [span, ...spans] : spans) {
        if (!(0 <= start && start < end && end <= size)) continue;
        starts.set(start, [...starts.get(start) ?? [], {entry, end}]);
        cuts.add(start).add(end);
      }
    }
    const sorted = [...cuts].sort((a, b) => a - b), pieces = new DocumentFragment();
    let covering = [];
    sorted.slice(1).forEach((end, index) => {
      const start = sorted[index], text = this.characters.slice(start, end).join("");
      covering = [...covering, ...starts.get(start) ?? []].filter(each => each.end > start);
      pieces.append(covering.length ? this.newMark(text, end, [...new Set(covering.map(each => each.entry))]) : text);
    });
    const scrolled = this.sourceBox.scrollTop;
    this.sourceBox.replaceChildren(pieces);
    this.sourceBox.scrollTop = scrolled;
  }

  // One piece, which lies in a mention of each of `entries`.
  newMark(text, end, entries) {
    entries.sort((a, b) => rankOf(a.node) - rankOf(b.node));
    const own = entries.filter(({node: {report: {span}}}) => span && span[0] < end && end <= span[1]);
    const className = `${own.length ? shadeOf(own[0].node) : "mention"}${own.length > 1 ? " overlap" : ""}`;
    const mark = make("mark", {className: className.trim(), title: entries.map(each => each.name).join(", ")}, text);
    const ends = own.filter(each => each.node.report.span[1] === end).map(each => each.label).join(", ");
    if (ends) mark.dataset.ends = ends;
    // Each tap goes on to the next value that has these words.
    mark.onclick = () => this.show(entries[(entries.indexOf(this.current) + 1) % entries.length], mark);
    for (const entry of own) entry.marks.push(mark);
    return mark;
  }

  // Pick out a value's row and its words, and bring both into view.
  show(entry, tapped) {
    this.current = entry;
    for (const each of this.element.querySelectorAll(".current")) each.classList.remove("current");
    for (const each of [entry.row, ...entry.marks]) each.classList.add("current");
    scrollWithin(this.fieldsBox, entry.row);
    if (!tapped && entry.marks.length) scrollWithin(this.sourceBox, entry.marks[0]);
  }
}

// Put the images that a source is the transcript of beside it. Each is a data: URL.
function withPictures(view, urls) {
  const pictures = urls.map((src, index) => make("img", {src, alt: `Picture ${index + 1} of the source`}));
  if (urls.length) view.querySelector(".source").before(make("div", {className: "pictures", tabIndex: 0}, ...pictures));
  return view;
}
