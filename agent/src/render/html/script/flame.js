// A cgroup's flame graph, with its roots at the top.
/* exported FlameGraph */

/** A frame that is narrower than this part of the graph appears only on zooming in. */
const NARROWEST_FRAME = 1 / 800;
/** One that is narrower than this has no room for a name. */
const NARROWEST_NAMED = 1 / 45;
/** The callers that stay above a frame that is zoomed to, beside the root. */
const CALLERS_SHOWN = 4;

/**
 * A number from 0 to 1 that a name always has.
 * @param {string} name
 */
function tone(name) {
  let hash = 0;
  for (let at = 0; at < name.length; at++) hash = (hash * 31 + name.charCodeAt(at)) % 9973;
  return (hash % 101) / 100;
}

class FlameGraph {
  /**
   * @param {Overview} overview
   * @param {Profile} profile
   */
  constructor({ names }, { flame, annotations }) {
    this.names = names;
    this.flame = flame;
    this.annotations = annotations;
    this.focus = 0;
    /** @type {boolean[]} By name. */
    this.isFound = [];
    const levels = make("div");
    this.list = new LazyList(levels, levels);
    this.zoom = Object.assign(make("div", "head"), { id: "zoom" });
    const search = searchBox("Highlight functions", (matches) => {
      this.isFound = matches ? names.map((name) => matches(name.text)) : [];
      this.draw(true);
    });
    const kinds = { user: "user", inlined: "user inlined", kernel: "kernel", unnamed: "unnamed" };
    const legend = Object.entries(kinds).map(([text, className]) =>
      make("span", "", make("i", className), text),
    );
    const head = [
      make("h3", "", "Flame graph"),
      make("span", "hint", "click a frame to zoom"),
      make("div", "legend", ...legend),
      search,
    ];
    this.element = card("flame", head, this.zoom, this.list.element);
    this.draw(false);
  }

  /**
   * @param {number} frame
   * @returns {Name}
   */
  name(frame) {
    const name = this.flame.name[frame];
    return name === null ? { text: "all", object: "", kind: "unnamed" } : this.names[name];
  }

  /** @param {number} frame */
  cost(frame) {
    const { width, hits, own_hits } = this.flame;
    const [all, own] = [hits, own_hits].map((counts) => counts[frame].toLocaleString("en"));
    const share = (100 * width[frame]) / (width[0] || 1);
    return `${share.toFixed(2)}%, ${all} samples, ${own} in itself`;
  }

  /** The frames of each level: some callers of the focus, the focus, and all that it calls. */
  levels() {
    const { depth, width } = this.flame;
    const callers = [];
    for (let frame = this.focus - 1; frame > 0 && callers.length < CALLERS_SHOWN; frame--) {
      if (depth[frame] === depth[this.focus] - callers.length - 1) callers.push(frame);
    }
    const levels = [...new Set([0, ...callers.reverse(), this.focus])].map((frame) => [frame]);
    const shift = levels.length - 1 - depth[this.focus];
    for (let frame = this.focus + 1; depth[frame] > depth[this.focus]; frame++) {
      if (width[frame] < width[this.focus] * NARROWEST_FRAME) continue;
      if (depth[frame] + shift === levels.length) levels.push([]);
      levels[depth[frame] + shift].push(frame);
    }
    return levels;
  }

  /** @param {boolean} keepsPlace */
  draw(keepsPlace) {
    const levels = this.levels();
    const level = (/** @type {number} */ index) =>
      make("div", "level", ...levels[index].map((it) => this.frame(it)));
    this.list.show(levels.length, level, keepsPlace);
    const holder = this.flame.function[this.focus];
    this.zoom.hidden = this.focus === 0;
    this.zoom.replaceChildren(
      make("code", "", this.name(this.focus).text),
      make("span", "hint", this.cost(this.focus)),
      holder !== null && this.annotations[holder]
        ? link("Source and assembly", { function: holder })
        : "",
      button("jump", "Zoom out", () => this.zoomTo(0)),
    );
  }

  /** @param {number} frame */
  zoomTo(frame) {
    byId("tooltip").hidden = true;
    this.focus = frame;
    this.draw(false);
  }

  /** @param {number} frame */
  frame(frame) {
    const { start, width, is_inlined, name } = this.flame;
    const { text, kind } = this.name(frame);
    const whole = width[this.focus] || 1;
    const [left, share] =
      frame <= this.focus
        ? [0, 1]
        : [(start[frame] - start[this.focus]) / whole, width[frame] / whole];
    const element = make(
      "div",
      `frame ${frame < this.focus ? "above" : kind}`,
      share > NARROWEST_NAMED ? text : null,
    );
    const label = name[frame];
    element.classList.toggle("inlined", is_inlined[frame]);
    element.classList.toggle("found", label !== null && this.isFound[label] === true);
    Object.assign(element.style, { left: `${100 * left}%`, width: `${100 * share}%` });
    element.style.setProperty("--tone", `${tone(text)}`);
    element.addEventListener("click", () => this.zoomTo(frame));
    element.addEventListener("mousemove", (event) => this.explain(frame, event));
    element.addEventListener("mouseleave", () => (byId("tooltip").hidden = true));
    return element;
  }

  /**
   * @param {number} frame
   * @param {MouseEvent} event
   */
  explain(frame, { clientX, clientY }) {
    const [tooltip, { text, object }] = [byId("tooltip"), this.name(frame)];
    const place = this.flame.is_inlined[frame] ? `inlined, in ${object}` : object;
    tooltip.replaceChildren(
      make("code", "", text),
      make("p", "", this.cost(frame)),
      make("p", "faint", place),
    );
    tooltip.hidden = false;
    tooltip.style.left = "0";
    const { offsetWidth, offsetHeight } = tooltip;
    const top =
      clientY + offsetHeight + 24 > innerHeight ? clientY - offsetHeight - 12 : clientY + 18;
    const left = Math.min(clientX + 12, innerWidth - offsetWidth - 24);
    Object.assign(tooltip.style, { left: `${Math.max(0, left)}px`, top: `${Math.max(0, top)}px` });
  }
}
