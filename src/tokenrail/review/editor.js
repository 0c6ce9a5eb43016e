// The view of one record, in which a person corrects it. forms.py describes the forms.

const NUMERAL = /^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$/;
const INSIDE_A_WORD = /^(\p{LC}[\p{LC}\p{M}]|\p{M}[\p{LC}\p{M}]|\d\d)$/u;
// What a quote may leave out between two characters: a soft hyphen, or a line's end and its hyphen.
const LAYOUT = String.raw`(?:[-\xad]?[ \t]*[\r\n]\s*|\xad)?`;
const ANY_FORM = {types: ["null", "boolean", "number", "string"], options: []};

const isEmpty = node => node.type === "absent" || node.type === "null";
const lengthOf = text => Array.from(text).length;
const isDate = text => new Date(text).toJSON()?.slice(0, 10) === text;

// Words of the source without their layout, as a model would write them.
function onOneLine(words) {
  return words.replace(/\xad\s*|(?<=\p{Ll})-[ \t]*[\r\n]\s*(?=\p{Ll})/gu, "")
    .replace(/(?<=\S-)[ \t]*[\r\n]\s*(?=[\p{L}\d])|(?<=\p{sc=Han})[\r\n]+(?=\p{sc=Han})/gu, "")
    .replace(/\s+/g, " ");
}

// The node as JSON text. What is absent is left out.
function jsonOf({type, text, children}) {
  if (!children) return type === "string" ? JSON.stringify(text) : type === "absent" ? "null" : text;
  const kept = children.filter(child => child.type !== "absent");
  if (type === "array") return `[${kept.map(jsonOf).join(", ")}]`;
  return `{${kept.map(child => `${JSON.stringify(child.key)}: ${jsonOf(child)}`).join(", ")}}`;
}

// The span of each value that has one, by its pointer in `jsonOf`.
function spansOf(node, pointer = "") {
  if (!node.children) return node.report?.span ? [[pointer, node.report.span]] : [];
  return node.children.filter(child => child.type !== "absent")
    .flatMap((child, index) => spansOf(child, pointerTo(pointer, node.type === "array" ? index : child.key)));
}

// The JSON type of typed text. It stays the type that the value had, if it can.
function typeOf(text, form, earlier) {
  const fits = {number: NUMERAL.test(text), boolean: text === "true" || text === "false", string: true};
  return [earlier, "number", "boolean", "string"].find(type => fits[type] && form.types.includes(type));
}

class Editor extends View {
  constructor(source, tree, error, forms, onChange) {
    super(source, tree, error);
    Object.assign(this, {source, forms, onChange});
  }

  draw() {
    this.addBlanks(this.tree, this.forms[0]);
    const scrolled = this.fieldsBox.scrollTop;
    super.draw();
    this.fieldsBox.scrollTop = scrolled;
    this.setSelection(null);
    return this.element;
  }

  formOfChild(node, form, child, index) {
    if (node.type === "array") return this.forms[form.first?.[index] ?? form.item] ?? ANY_FORM;
    return form.isUnion ? ANY_FORM : this.forms[form.fields?.find(field => field.key === child.key)?.form] ?? ANY_FORM;
  }

  // Give each field that the record lacks a node, so that it can be filled in.
  addBlanks(node, form) {
    if (node.type === "object" && !(form.isUnion && node.children.length)) {
      for (const {key} of form.fields ?? []) if (!memberOf(node, key)) node.children.push({key, type: "absent"});
    }
    node.children?.forEach((child, index) => this.addBlanks(child, this.formOfChild(node, form, child, index)));
  }

  formOf({node, parent}) {
    if (!parent) return this.forms[0];
    return this.formOfChild(parent.node, this.formOf(parent), node, parent.node.children.indexOf(node));
  }

  // "object" or "array" if the value is one, or is empty and can be nothing else.
  containerOf(entry) {
    if (!isEmpty(entry.node)) return entry.node.children && entry.node.type;
    const types = this.formOf(entry).types.filter(type => type !== "null");
    return types.every(type => type === "object" || type === "array") ? types[0] : undefined;
  }

  hasRow({node, parent}) {
    return Boolean(parent) || node.type !== "object";
  }

  valueParts(entry) {
    const {node, parent} = entry, container = this.containerOf(entry), form = this.formOf(entry);
    const buttons = make("span", {className: "buttons"});
    const addButton = (label, action, className = "") => buttons.append(make("button", {
      className, ariaLabel: `${label}: ${entry.name}`,
      // Else a press would end the selection.
      onmousedown: event => event.preventDefault(),
      onclick: event => { event.stopPropagation(); action(); },
    }, label));
    if (container === "array" || (container && isEmpty(node))) addButton("Add", () => this.add(entry, container));
    if (!container && !form.options.length) addButton("Use selection", () => this.useSelection(entry), "use");
    if (parent?.node.type === "array") addButton("Remove", () => this.remove(entry));
    else if (!container || !isEmpty(node)) addButton("Clear", () => this.clear(entry));
    entry.problem = make("span", {className: "error"}, this.problemOf(entry) ?? "");
    entry.input = container ? null : this.newInput(entry, form);
    return [buttons, ...container ? [] : [entry.input], entry.problem];
  }

  newInput(entry, form) {
    const {node} = entry, shared = {className: "value", ariaLabel: entry.name, onfocus: () => this.show(entry)};
    if (!form.options.length) {
      const input = make("textarea", {...shared, dir: "auto", rows: 1, spellcheck: false, value: isEmpty(node) ? "" : node.text});
      input.oninput = () => { this.setText(entry, input.value); this.refresh(entry); };
      return input;
    }
    const options = form.options.map(treeOf);
    const select = make("select", shared, new Option(), ...options.map(option => new Option(option.text ?? jsonOf(option))));
    select.selectedIndex = 1 + options.findIndex(option => jsonOf(option) === jsonOf(node));
    select.onchange = () => {
      this.set(entry, options[select.selectedIndex - 1] ?? this.emptyFor(entry));
      this.refresh(entry);
    };
    return select;
  }

  emptyFor(entry) {
    const {types} = this.formOf(entry);
    if (entry.node.type === "array") return {type: "array", children: []};
    return {type: types.includes("null") && entry.parent?.node.type !== "array" ? "null" : "absent", text: "null"};
  }

  // A value of the person's has no confidence. It keeps its rank, so that its row stays in place.
  set({node}, {type, text, children}, span = null) {
    if (!isEmpty(node)) node.earlierType ??= node.type;
    Object.assign(node, {type, text, children, report: {span}, isEdited: true});
  }

  setText(entry, typed, selected) {
    const {node} = entry, form = this.formOf(entry), text = typed.trim();
    if (!text) return this.set(entry, this.emptyFor(entry));
    const type = typeOf(text, form, node.earlierType ?? node.type) ?? "unreadable";
    // A number or a date is selected and then spelt out, and its words are still the evidence.
    if (selected) node.selected = selected;
    const isSpeltOut = type !== "string" || form.isDate;
    this.set(entry, {type, text}, selected ?? ((isSpeltOut && node.selected) || this.find(text, node.report?.span)));
  }

  // The mention of `text` that is nearest to a span. The source may lay it out differently.
  find(text, near) {
    const escaped = character => character.replace(/[\\^$.*+?()[\]{}|]/, "\\$&");
    const words = text.split(/\s+/).map(word => Array.from(word, escaped).join(LAYOUT));
    const place = near ? this.characters.slice(0, near[0]).join("").length : 0;
    const isInsideWord = at => at > 0 && INSIDE_A_WORD.test(this.source.slice(at - 1, at + 1));
    let best = null;
    for (const found of this.source.matchAll(new RegExp(words.join("\\s+"), "g"))) {
      if (isInsideWord(found.index) || isInsideWord(found.index + found[0].length)) continue;
      if (!best || Math.abs(found.index - place) < Math.abs(best.index - place)) best = found;
    }
    const start = best && lengthOf(this.source.slice(0, best.index));
    return best && [start, start + lengthOf(best[0])];
  }

  problemOf(entry) {
    const {node, parent} = entry, form = this.formOf(entry);
    if (node.type === "absent") {
      const field = parent && this.formOf(parent).fields?.find(each => each.key === node.key);
      return (!parent || field?.isRequired) && !form.types.includes("null") ? "It needs a value." : null;
    }
    if (!node.isEdited || form.options.length) return null;
    if (node.type === "unreadable" || (node.type === "number" && form.isInteger && /[.eE]/.test(node.text))) {
      if (!form.types.includes("number")) return "Type true or false.";
      return form.isInteger ? "Type a whole number, such as 1234." : "Type a number, such as 1234.5.";
    }
    if (node.type === "string" && form.isDate && !isDate(node.text)) return "Type a date, such as 2024-05-31.";
    if (node.type === "string" && form.isQuote && !node.report.span) return "It must be whole words of the source.";
    return null;
  }

  firstProblem() {
    return this.entries.find(entry => this.problemOf(entry));
  }

  // Follow a change of one value. Its row stays, as the person may still be typing in it.
  refresh(entry) {
    entry.problem.textContent = this.problemOf(entry) ?? "";
    for (const part of entry.row.querySelectorAll(".confidence, .note")) part.textContent = "";
    this.drawMarks();
    this.setSelection(null);
    this.show(entry);
    this.onChange();
  }

  // Follow a change that may add or remove rows.
  redraw(focused) {
    this.draw();
    const entry = this.entries.find(each => each.row && each.node === focused);
    if (entry) this.show(entry);
    this.onChange();
    return entry;
  }

  clear(entry) {
    this.set(entry, this.emptyFor(entry));
    entry.node.selected = null;
    this.redraw(entry.node);
  }

  remove({node, parent}) {
    parent.node.children.splice(parent.node.children.indexOf(node), 1);
    this.redraw(parent.node);
  }

  add(entry, container) {
    const {node} = entry;
    if (isEmpty(node)) this.set(entry, {type: container, children: []});
    if (container === "object") return this.redraw(node);
    const item = {node: {type: "absent"}, parent: entry};
    node.children.push(item.node);
    const inner = this.containerOf(item);
    if (inner) this.set(item, {type: inner, children: []});
    else if (this.selection && !this.formOf(item).options.length) this.takeSelection(item);
    const added = this.redraw(item.node);
    if (isEmpty(item.node)) added.input.focus();
  }

  takeSelection(entry) {
    this.setText(entry, onOneLine(this.characters.slice(...this.selection).join("")), this.selection);
  }

  useSelection(entry) {
    this.takeSelection(entry);
    const drawn = this.redraw(entry.node);
    if (this.problemOf(drawn)) drawn.input.focus();
  }

  // Remember what is selected in the source, as whole words. On a phone, a tap on a button ends a selection.
  noteSelection(selection) {
    const range = selection.rangeCount && !selection.isCollapsed && selection.getRangeAt(0);
    if (!range && this.sourceBox.contains(selection.anchorNode)) this.setSelection(null);
    if (!range || !range.intersectsNode(this.sourceBox)) return;
    const offsetOf = (container, offset, outside) => {
      if (!this.sourceBox.contains(container)) return outside;
      const before = new Range();
      before.setStart(this.sourceBox, 0);
      before.setEnd(container, offset);
      return lengthOf(before.toString());
    };
    const {characters} = this, isInsideWord = at => INSIDE_A_WORD.test((characters[at - 1] ?? "") + (characters[at] ?? ""));
    let start = offsetOf(range.startContainer, range.startOffset, 0);
    let end = offsetOf(range.endContainer, range.endOffset, characters.length);
    while (start < end && !characters[start].trim()) start++;
    while (start < end && !characters[end - 1].trim()) end--;
    if (start === end) return;
    while (isInsideWord(start)) start--;
    while (isInsideWord(end)) end++;
    this.setSelection([start, end]);
  }

  setSelection(span) {
    this.selection = span;
    for (const button of this.fieldsBox.querySelectorAll(".use")) button.disabled = !span;
  }
}
