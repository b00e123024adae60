// The sortable tree of cgroups.
/* exported CgroupTree */

/** Levels of the tree start open for as long as it has no more rows than this. */
const ROWS_AT_FIRST = 60;

class CgroupTree {
  /** @param {Overview} overview */
  constructor(overview) {
    this.overview = overview;
    const { cgroups, columns } = overview;
    /** @type {number[][]} */
    this.children = cgroups.map(() => []);
    this.depths = cgroups.map(() => 0);
    cgroups.forEach(({ parent }, index) => {
      if (parent === null) return;
      this.children[parent].push(index);
      this.depths[index] = this.depths[parent] + 1;
    });
    const firstHidden = [...this.depths].sort((a, b) => a - b)[ROWS_AT_FIRST];
    this.isOpen = this.depths.map((depth) => depth === 0 || !(depth + 1 >= firstHidden));
    /** @type {boolean[] | null} Those that the search leaves. */
    this.isFound = null;
    /** The column, or -1 for the name. */
    this.sort = columns.length > 0 ? 0 : -1;
    this.isDescending = this.sort >= 0;
    this.chosen = 0;

    this.headers = ["cgroup", ...columns.map((column) => column.title)].map((title, index) =>
      make(
        "th",
        index === 0 ? "left" : "",
        button("", title, () => this.sortBy(index - 1)),
      ),
    );
    const body = make("tbody");
    this.list = new LazyList(
      make("table", "", make("thead", "", make("tr", "", ...this.headers)), body),
      body,
    );
    this.hint = make("span", "hint");
    const search = searchBox("Find a cgroup or pod", (matches) => this.find(matches));
    byId("cgroups").append(
      make("div", "head", make("h2", "", "Cgroups"), this.hint, search),
      this.list.element,
    );
  }

  /** @param {number} index */
  choose(index) {
    this.chosen = index;
    const { cgroups } = this.overview;
    for (let above = cgroups[index].parent; above !== null; above = cgroups[above].parent)
      this.isOpen[above] = true;
    this.draw(true);
  }

  /** @param {number} column */
  sortBy(column) {
    this.isDescending = column === this.sort ? !this.isDescending : column >= 0;
    this.sort = column;
    this.draw(false);
  }

  /** @param {((text: string) => boolean) | null} matches */
  find(matches) {
    const { cgroups } = this.overview;
    const found = matches && cgroups.map(({ path, pod }) => matches(path) || matches(pod));
    for (let index = cgroups.length - 1; found && index >= 0; index--) {
      const { parent } = cgroups[index];
      if (found[index] && parent !== null) found[parent] = this.isOpen[parent] = true;
    }
    this.isFound = found;
    this.draw(false);
  }

  /**
   * What was not counted comes last in either direction.
   * @param {number} a
   * @param {number} b
   */
  compare(a, b) {
    const sign = this.isDescending ? -1 : 1;
    if (this.sort < 0) return sign * (a - b);
    const [first, second] = [a, b].map((index) => this.overview.columns[this.sort].cells[index][1]);
    if (first === null || second === null) return Number(first === null) - Number(second === null);
    return sign * (first - second) || a - b;
  }

  /** @param {boolean} keepsPlace */
  draw(keepsPlace) {
    /** @type {number[]} */
    const rows = [];
    const unlisted = [0];
    for (let index = unlisted.pop(); index !== undefined; index = unlisted.pop()) {
      if (this.isFound && !this.isFound[index]) continue;
      rows.push(index);
      if (!this.isOpen[index]) continue;
      this.children[index]
        .sort((a, b) => this.compare(b, a))
        .forEach((child) => unlisted.push(child));
    }
    this.headers.forEach((header, index) => {
      if (index - 1 === this.sort)
        header.setAttribute("aria-sort", this.isDescending ? "descending" : "ascending");
      else header.removeAttribute("aria-sort");
    });
    this.hint.textContent = rows.length > 0 ? "each with its descendants" : "none has that name";
    const cells = this.sort < 0 ? [] : this.overview.columns[this.sort].cells;
    const largest = cells.reduce((most, [, value]) => Math.max(most, value || 0), Number.MIN_VALUE);
    this.list.show(rows.length, (row) => this.row(rows[row], largest), keepsPlace);
  }

  /** @param {number} index */
  fold(index) {
    if (this.children[index].length === 0) return make("span", "fold");
    const fold = button("fold", "", () => {
      this.isOpen[index] = !this.isOpen[index];
      this.draw(true);
      byId(`fold-${index}`).focus();
    });
    fold.setAttribute("aria-expanded", `${this.isOpen[index]}`);
    return Object.assign(fold, { id: `fold-${index}`, ariaLabel: "Descendants" });
  }

  /**
   * @param {number} index
   * @param {number} largest The value that has a full bar.
   */
  row(index, largest) {
    const { name, path, pod, is_real } = this.overview.cgroups[index];
    const anchor = Object.assign(link(name, { cgroup: index }), {
      title: path,
      className: is_real ? "" : "aside",
    });
    const label = make(
      "div",
      "branch-of-tree",
      this.fold(index),
      pod && make("span", "pod", pod),
      anchor,
    );
    label.style.setProperty("--depth", `${this.depths[index]}`);
    const cells = this.overview.columns.map(({ cells: all }, column) => {
      const [text, value] = all[index];
      const className = value ? "" : "faint";
      return column === this.sort
        ? barCell(text, (value || 0) / largest, className)
        : make("td", className, text);
    });
    const row = make("tr", "link", make("td", "wide", label), ...cells);
    if (index === this.chosen) row.setAttribute("aria-current", "true");
    row.addEventListener("click", (event) => event.target === anchor || anchor.click());
    return row;
  }
}
