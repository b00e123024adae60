// Builds elements. Text only ever becomes text nodes, so no name can become markup.
/* exported byId, make, button, link, card, searchBox, chooser, barCell, heatClass, LazyList */

/** @typedef {Node | string | null} Child */

/** @param {string} id */
function byId(id) {
  const element = document.getElementById(id);
  if (!element) throw new Error(`the page lacks its part "${id}"`);
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} [className]
 * @param {Child[]} children
 */
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  children.forEach((child) => child && element.append(child));
  return element;
}

/**
 * @param {string} className
 * @param {string} text
 * @param {() => void} act
 */
function button(className, text, act) {
  const element = make("button", className, text);
  element.addEventListener("click", (event) => {
    event.stopPropagation();
    act();
  });
  return element;
}

/**
 * @param {string} text
 * @param {Partial<Route>} changes
 */
function link(text, changes) {
  return Object.assign(make("a", "", text), { href: address(changes) });
}

/**
 * @param {string} id
 * @param {Child[]} head
 * @param {Child[]} body
 */
function card(id, head, ...body) {
  return Object.assign(make("section", "card", make("div", "head", ...head), ...body), { id });
}

/**
 * @param {string} label
 * @param {(matches: ((text: string) => boolean) | null) => void} changed Gets null for no search.
 */
function searchBox(label, changed) {
  const input = Object.assign(make("input"), {
    type: "search",
    placeholder: label,
    ariaLabel: label,
  });
  input.addEventListener("input", () => {
    const wanted = input.value.trim().toLowerCase();
    changed(wanted ? (text) => text.toLowerCase().includes(wanted) : null);
  });
  return input;
}

/**
 * A row of buttons of which one is pressed.
 * @param {string[]} labels
 * @param {number} chosen
 * @param {(index: number) => void} choose
 */
function chooser(labels, chosen, choose) {
  /** @param {number} index */
  const mark = (index) =>
    buttons.forEach((it, at) => it.setAttribute("aria-pressed", `${at === index}`));
  const buttons = labels.map((label, index) =>
    button("", label, () => {
      mark(index);
      choose(index);
    }),
  );
  mark(chosen);
  return make("div", "switch", ...buttons);
}

/**
 * @param {string} text
 * @param {number} length Of the bar beside the text, from 0 to 1.
 * @param {string} [className]
 */
function barCell(text, length, className = "") {
  const cell = make("td", `bar ${className}`, text);
  cell.style.setProperty("--share", `${length}`);
  return cell;
}

/**
 * @param {Overview} overview
 * @param {number} percent
 */
function heatClass({ hot, warm }, percent) {
  if (percent >= hot) return "hot";
  return percent >= warm ? "warm" : "";
}

/** Makes the rows of a long list only as they are scrolled to. */
class LazyList {
  /**
   * @param {HTMLElement} content What is scrolled.
   * @param {HTMLElement} parent The part of it that holds the rows.
   */
  constructor(content, parent) {
    this.parent = parent;
    this.length = 0;
    /** @type {(index: number) => Node} */
    this.row = () => make("div");
    this.element = make("div", "scroll", content);
    this.element.addEventListener("scroll", () => {
      const { scrollTop, scrollHeight, clientHeight } = this.element;
      if (scrollTop + 2 * clientHeight > scrollHeight) this.extend(this.parent.childElementCount);
    });
  }

  /**
   * @param {number} length
   * @param {(index: number) => Node} row
   * @param {boolean} [keepsPlace]
   */
  show(length, row, keepsPlace = false) {
    const [top, shown] = keepsPlace
      ? [this.element.scrollTop, this.parent.childElementCount]
      : [0, 0];
    Object.assign(this, { length, row });
    this.parent.replaceChildren();
    this.extend(shown);
    this.element.scrollTop = top;
  }

  /** @param {number} past Makes the rows up to a few screens past this one. */
  extend(past) {
    const end = Math.min(this.length, past + Math.max(100, innerHeight / 10));
    for (let index = this.parent.childElementCount; index < end; index++)
      this.parent.append(this.row(index));
  }
}
