// The list of items, of which one is open at a time, and saving what the person has done.

const element = id => document.getElementById(id);
const dataOf = kind => [...document.querySelectorAll(`script.${kind}`)].map(block => JSON.parse(block.textContent));
const [forms] = dataOf("forms");
// The item that is open, and whether a correction would be lost with the page.
let opened = null, mayLoseWork = false;

function showStatus(text, className = "") {
  Object.assign(element("status"), {textContent: text, className});
}

// A browser may forbid storage, or have no room in it.
function withStorage(use) {
  try {
    return use(localStorage);
  } catch (error) {
    if (!(error instanceof DOMException)) throw error;
    return undefined;
  }
}

class Item {
  constructor(data) {
    Object.assign(this, data, {storageKey: `tokenrail review ${data.id}`});
    this.reset();
    this.rank = this.error ? -2 : rankOf(this.tree);
    this.original = jsonOf(this.tree);
    this.verdict = this.verdictOfModel();
    Object.assign(this, JSON.parse(withStorage(storage => storage.getItem(this.storageKey)) ?? "{}"));
    this.stateLabel = make("bdi");
    const summary = make("summary", {}, make("bdi", {className: "title"}, this.name), " ", this.stateLabel);
    this.details = make("details", {ontoggle: () => this.details.open ? this.open() : this.close()}, summary);
    this.showState();
  }

  reset() {
    this.tree = this.record ? addReports(treeOf(this.record), this.fields) : {key: null, type: "absent"};
    // `review` is "confirmed" or "corrected" once the person has been here. `problem` bars saving.
    this.review = this.problem = null;
  }

  verdictOfModel() {
    if (this.error) return `failed: ${this.error}`;
    if (this.mistakes.length) return `${this.mistakes.length} mistake${this.mistakes.length === 1 ? "" : "s"}`;
    if (this.rank > 1) return "";
    if (this.rank < 0) return "the token budget changed a value";
    const least = [...entriesOf(this.tree)].find(({node}) => !node.children?.length && node.rank === this.rank);
    return `${percent(this.rank)} on ${least.name}`;
  }

  showState() {
    const state = this.problem ? "failed" : this.review ?? (this.error ? "failed" : "");
    this.stateLabel.className = `state ${state}`;
    this.stateLabel.textContent = this.problem ?? (this.review ? `✓ ${this.review}` : this.verdict);
  }

  open() {
    if (opened === this) return;
    opened?.close();
    opened = this;
    // Without a text there is nothing to learn from.
    const isEditable = Boolean(this.source.trim());
    this.editor = isEditable && new Editor(this.source, this.tree, this.error, forms, () => this.noteChange());
    const actions = make("div", {className: "actions"},
      make("button", {onclick: () => this.confirm()}, "Confirm"),
      make("button", {onclick: () => this.undo()}, "Undo all"),
      make("button", {onclick: () => this.openNext()}, "Skip"),
      make("button", {onclick: save}, "Save"));
    const parts = isEditable ? [withPictures(this.editor.draw(), this.pictures), actions] : ["There is no text to review."];
    if (this.mistakes.length) parts.unshift(make("ul", {className: "mistakes"}, ...this.mistakes.map(text => make("li", {}, text))));
    this.details.append(this.body = make("div", {}, ...parts));
    this.details.open = true;
    const first = isEditable && this.editor.entries.find(entry => entry.row && !entry.node.children?.length);
    if (first) this.editor.show(first);
    this.details.scrollIntoView({block: "nearest"});
  }

  close() {
    if (opened !== this) return;
    this.body.remove();
    this.details.open = false;
    opened = this.editor = null;
  }

  openNext() {
    const after = items.indexOf(this) + 1;
    const next = [...items.slice(after), ...items.slice(0, after - 1)]
      .find(item => !item.review && !item.details.hidden && item.source.trim());
    next ? next.open() : this.close();
    (next ?? this).details.firstChild.focus({preventScroll: true});
  }

  noteChange(isConfirmed = this.review === "confirmed") {
    const faulty = this.editor.firstProblem();
    this.problem = faulty ? `${faulty.name}: ${this.editor.problemOf(faulty)}` : null;
    this.review = jsonOf(this.tree) !== this.original ? "corrected" : isConfirmed && !faulty ? "confirmed" : null;
    const {tree, review, problem} = this, kept = JSON.stringify({tree, review, problem});
    mayLoseWork ||= !withStorage(storage => { storage.setItem(this.storageKey, kept); return true; });
    this.showState();
    showCount();
  }

  confirm() {
    this.noteChange(true);
    this.problem ? this.editor.show(this.editor.firstProblem()) : this.openNext();
  }

  undo() {
    this.reset();
    withStorage(storage => storage.removeItem(this.storageKey));
    this.close();
    this.open();
    this.showState();
    showCount();
  }

  // One line of the saved file. The record goes in as text, so that no number loses a digit.
  line() {
    const rest = {spans: Object.fromEntries(spansOf(this.tree)), text: this.source};
    const head = JSON.stringify({name: this.name, review: this.review}).slice(0, -1);
    return `${head},"record":${jsonOf(this.tree)},${JSON.stringify(rest).slice(1)}\n`;
  }
}

const reviewed = state => items.filter(item => item.review === state);

function showCount() {
  const counts = [[reviewed("corrected"), "corrected"], [reviewed("confirmed"), "confirmed"],
                  [items.filter(item => item.error && !item.review), "failed"]];
  const parts = counts.filter(([some]) => some.length).map(([some, state]) => `${some.length} ${state}`);
  element("count").textContent = [`${items.length} record${items.length === 1 ? "" : "s"}`, ...parts].join(", ");
}

function save() {
  const done = [...reviewed("corrected"), ...reviewed("confirmed")], faulty = done.find(item => item.problem);
  if (faulty) {
    showStatus(`Nothing is saved yet. Mend or undo ${faulty.name}. ${faulty.problem}`, "error");
    faulty.details.hidden = false;
    faulty.open();
    return faulty.editor.show(faulty.editor.firstProblem());
  }
  if (!done.length) {
    showStatus("There is nothing to save. Correct or confirm a record first.", "error");
    return element("status").scrollIntoView({block: "nearest"});
  }
  const file = new Blob(done.map(item => item.line()), {type: "application/jsonl"});
  make("a", {href: URL.createObjectURL(file), download: "corrections.jsonl"}).click();
  mayLoseWork = false;
  showStatus(`Saved ${done.length} as corrections.jsonl. Give that file to tokenrail batch as --examples.`);
}

const items = dataOf("item").map(data => new Item(data)).sort((a, b) => a.rank - b.rank);
for (const item of items) element("items").append(item.details);
showCount();
items.find(item => !item.review && !item.error)?.open();
scrollTo(0, 0);

element("save").onclick = save;
element("search").oninput = () => {
  const words = element("search").value.toLowerCase();
  for (const item of items) item.details.hidden = !`${item.name} ${jsonOf(item.tree)}`.toLowerCase().includes(words);
};
document.onselectionchange = () => opened?.editor && opened.editor.noteSelection(getSelection());
window.onbeforeunload = event => { if (mayLoseWork) event.preventDefault(); };
