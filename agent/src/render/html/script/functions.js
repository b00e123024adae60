// A cgroup's functions, hottest first.
/* exported functionTable */

/**
 * @param {Overview} overview
 * @param {Profile} profile
 */
function functionTable(overview, profile) {
  /** @param {Cost} cost */
  const row = (cost) => {
    const { text, object } = overview.names[cost.name];
    const anchor =
      cost.function !== null && profile.annotations[cost.function]
        ? link(text, { function: cost.function })
        : null;
    const element = make(
      "tr",
      anchor ? "link" : "",
      barCell(`${cost.share}%`, Number(cost.share) / (Number(costs[0].share) || 1)),
      make("td", "", cost.hits),
      Object.assign(make("td", "wide faint", anchor || text), { title: text }),
      Object.assign(make("td", "left faint", object.slice(object.lastIndexOf("/") + 1)), {
        title: object,
      }),
    );
    element.addEventListener(
      "click",
      (event) => anchor && event.target !== anchor && anchor.click(),
    );
    return element;
  };
  const body = make("tbody");
  const titles = ["share", "samples", "function", "object"].map((title, at) =>
    make("th", at < 2 ? "" : "left", title),
  );
  const list = new LazyList(
    make("table", "", make("thead", "", make("tr", "", ...titles)), body),
    body,
  );
  const hint = make("span", "hint");

  let costs = profile.own;
  /** @type {((text: string) => boolean) | null} */
  let matches = null;
  const draw = () => {
    const found = costs.filter(
      ({ name }) =>
        !matches || matches(overview.names[name].text) || matches(overview.names[name].object),
    );
    hint.textContent =
      found.length > 0 ? "click one for its source and assembly" : "none has that name";
    list.show(found.length, (index) => row(found[index]));
  };
  const kinds = chooser(["self", "with callees"], 0, (index) => {
    costs = index === 0 ? profile.own : profile.inclusive;
    draw();
  });
  const search = searchBox("Find a function", (given) => {
    matches = given;
    draw();
  });
  draw();
  return card(
    "functions",
    [make("h3", "", "Functions"), hint, profile.inclusive.length > 0 ? kinds : null, search],
    list.element,
  );
}
