// A function's annotated assembly, and its source lines beside it.
/* exported CodeView */

/** A longer function has its stretches without figures folded away. */
const LONGEST_UNFOLDED = 150;
/** The instructions that stay on each side of one that has figures. */
const CONTEXT = 6;
/** The instructions that one click unfolds. */
const UNFOLDED_AT_ONCE = 400;

class CodeView {
  /**
   * @param {Overview} overview
   * @param {Code} code
   * @param {Annotation} annotation
   * @param {number} percentType
   */
  constructor(overview, code, annotation, percentType) {
    this.overview = overview;
    this.code = code;
    this.annotation = annotation;
    this.percentType = percentType;
    this.marked = Object.keys(annotation.rows).map(Number);
    const hasBranches = Object.values(annotation.rows).some((figures) => figures && figures.branch);
    this.isShown = code.rows.map(() => code.rows.length <= LONGEST_UNFOLDED);
    this.marked.forEach((row) => this.unfold(row - CONTEXT, row + CONTEXT + 1));
    /** A line that has neither text nor samples says nothing. */
    this.lines = [...code.lines.keys()].filter((it) => code.lines[it].text || annotation.lines[it]);
    /** The instruction that was last gone to. */
    this.current = -1;
    /** The share that has a full bar. */
    this.largest = 100;

    this.summary = make("span", "hint");
    this.assembly = make("tbody");
    this.source = make("tbody");
    /** @type {(titles: string[], body: Node) => Node} */
    const pane = (titles, body) => {
      const headers = titles.map((title, at) => make("th", at < 3 ? "" : "left", title));
      return make(
        "div",
        "scroll",
        make("table", "", make("thead", "", make("tr", "", ...headers)), body),
      );
    };
    const titles = ["share", "samples", "offset", "instruction", hasBranches ? "branch" : ""];
    const reason = code.why_no_code ? `no code: ${code.why_no_code}` : code.object;
    const next = button("jump", "Next hottest", () => this.goToNextHottest());
    const head = [make("h3", "", "Assembly"), make("span", "hint", reason), next];
    const lack = code.lines.some((line) => line.text) ? null : "the snapshot has no text for it";
    const source =
      this.lines.length > 0
        ? card(
            "source",
            [make("h3", "", "Source"), make("span", "hint", lack)],
            pane(["share", "samples", "line", ""], this.source),
          )
        : make("p", "hint whole", "There are no source lines: no debug information was found.");
    const assembly = card("assembly", head, pane(titles, this.assembly));
    this.element = make("div", hasBranches ? "panes with-branches" : "panes", assembly, source);
    this.draw();
  }

  /**
   * @param {number} start
   * @param {number} end
   */
  unfold(start, end) {
    this.isShown.fill(true, Math.max(0, start), end);
  }

  /** @param {Figures | undefined} figures */
  share(figures) {
    return Number((figures && figures.shares[this.percentType]) || 0);
  }

  /** @param {number[]} rows */
  hottestFirst(rows) {
    return [...rows].sort(
      (a, b) => this.share(this.annotation.rows[b]) - this.share(this.annotation.rows[a]),
    );
  }

  goToNextHottest() {
    const rows = this.hottestFirst(this.marked);
    if (rows.length > 0) this.goTo(rows[(rows.indexOf(this.current) + 1) % rows.length]);
  }

  /** @param {number} row */
  goTo(row) {
    this.current = row;
    this.unfold(row - CONTEXT, row + CONTEXT + 1);
    this.draw();
    for (const element of this.element.querySelectorAll("tr[aria-current]")) {
      const pane = element.closest(".scroll");
      if (pane && element instanceof HTMLElement)
        pane.scrollTop = element.offsetTop - pane.clientHeight / 2;
    }
  }

  draw() {
    const { rows, lines } = this.annotation;
    const all = [...Object.values(rows), ...Object.values(lines)];
    this.largest = all.reduce((most, figures) => Math.max(most, this.share(figures)), 0.01);
    this.summary.textContent = this.annotation.summaries[this.percentType];
    const [assembly, source] = [new DocumentFragment(), new DocumentFragment()];
    for (let row = 0; row < this.code.rows.length;) {
      const next = this.isShown.indexOf(true, row);
      const end = next < 0 ? this.code.rows.length : next;
      assembly.append(...(end === row ? this.instruction(row) : [this.gap(row, end)]));
      row = Math.max(end, row + 1);
    }
    this.lines.forEach((line, at) => source.append(...this.line(line, this.lines[at - 1])));
    this.assembly.replaceChildren(assembly);
    this.source.replaceChildren(source);
  }

  /** @param {Figures | undefined} figures */
  figureCells(figures) {
    if (!figures || figures.shares.length === 0) return [make("td", "bar"), make("td")];
    const share = this.share(figures);
    return [
      barCell(
        `${figures.shares[this.percentType]}%`,
        share / this.largest,
        heatClass(this.overview, share),
      ),
      make("td", "", figures.hits),
    ];
  }

  /**
   * @param {number} start
   * @param {number} end
   */
  gap(start, end) {
    const text = `⋯ ${(end - start).toLocaleString("en")} without samples`;
    const unfold = button("", text, () => {
      this.unfold(start, Math.min(end, start + UNFOLDED_AT_ONCE));
      this.draw();
    });
    return make("tr", "gap", Object.assign(make("td", "", unfold), { colSpan: 5 }));
  }

  /**
   * The row of an instruction, after that of its source line if that is a new one.
   * @param {number} index
   */
  instruction(index) {
    const { offset, text, target, is_target, line, heading } = this.code.rows[index];
    const figures = this.annotation.rows[index];
    const blank = `${text} `.indexOf(" ") + 1;
    const rest = text.slice(blank);
    const operands =
      target === null
        ? rest
        : button("jump", `${rest} ${target > index ? "↓" : "↑"}`, () => this.goTo(target));
    const row = make(
      "tr",
      "",
      ...this.figureCells(figures),
      make("td", is_target ? "target" : "faint", offset),
      make("td", "left", make("span", "mnemonic", text.slice(0, blank)), operands),
      make("td", "rest figures", figures ? figures.branch : null),
    );
    if (index === this.current) row.setAttribute("aria-current", "true");
    if (line !== null && line === this.currentLine()) row.classList.add("linked");
    if (!heading) return [row];
    const inlining = heading.inlining && `  (${heading.inlining})`;
    const cell = make("td", "faint", make("b", "", heading.place), `  ${heading.text}`, inlining);
    Object.assign(cell, { colSpan: 3, title: cell.textContent });
    return [make("tr", "heading", make("td"), make("td"), cell), row];
  }

  currentLine() {
    return this.current < 0 ? null : this.code.rows[this.current].line;
  }

  /**
   * The row of a source line, after that of its file if that is a new one.
   * @param {number} index
   * @param {number | undefined} above
   */
  line(index, above) {
    const { file, number, text } = this.code.lines[index];
    const isSameFile = above !== undefined && this.code.lines[above].file === file;
    const before = isSameFile ? this.code.lines[above] : null;
    const cells = [
      ...this.figureCells(this.annotation.lines[index]),
      make("td", "faint", `${number}`),
      make("td", "rest", text),
    ];
    const row = make("tr", before && before.number + 1 < number ? "link apart" : "link", ...cells);
    if (index === this.currentLine()) row.setAttribute("aria-current", "true");
    row.addEventListener("click", () => {
      const rows = [...this.code.rows.keys()].filter((it) => this.code.rows[it].line === index);
      this.goTo(this.hottestFirst(rows)[0]);
    });
    if (before) return [row];
    const slash = file.lastIndexOf("/") + 1;
    const name = make("td", "", make("b", "", file.slice(slash)), `  ${file.slice(0, slash)}`);
    return [make("tr", "file", Object.assign(name, { colSpan: 4, title: file })), row];
  }
}
