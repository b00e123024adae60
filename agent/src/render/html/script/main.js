// Shows what the address names, so that the back button and links to a function work.
/* exported address */

/** @typedef {{cgroup: number, event: number, function: number | null, percent: number}} Route */

/** @type {Route} */
let route = { cgroup: 0, event: 0, function: null, percent: 0 };

/** @param {Partial<Route>} changes */
function address(changes) {
  const parts = Object.entries({ ...route, ...changes }).filter(([, value]) => value !== null);
  return `#${parts.map((part) => part.join("=")).join("&")}`;
}

/**
 * @param {Overview} overview
 * @returns {Route}
 */
function readRoute({ cgroups, events, percent_types }) {
  const given = new URLSearchParams(location.hash.slice(1));
  /** @type {(name: string, limit: number) => number | null} */
  const index = (name, limit) => {
    const value = parseInt(given.get(name) || "", 10);
    return value >= 0 && value < limit ? value : null;
  };
  return {
    cgroup: index("cgroup", cgroups.length) || 0,
    event: index("event", events.length) || 0,
    function: index("function", Infinity),
    percent: index("percent", percent_types.length) || 0,
  };
}

/**
 * @param {string} title
 * @param {string} before
 * @param {string} option
 * @param {string} after
 */
function missing(title, before, option, after) {
  return card("", [
    make("h3", "", title),
    make("span", "hint", before, make("code", "", option), after),
  ]);
}

/** @param {Overview} overview */
function eventChooser({ events }) {
  return events.length > 1
    ? chooser(events, route.event, (event) => (location.hash = address({ event })))
    : null;
}

/**
 * @param {Overview} overview
 * @param {Profile | null} profile
 */
function cgroupView(overview, profile) {
  const { path, pod } = overview.cgroups[route.cgroup];
  if (overview.events.length === 0) {
    return [
      missing(
        "Functions",
        "Nothing was sampled. A trace without ",
        "--sample none",
        " has functions.",
      ),
    ];
  }
  const summary = make(
    "span",
    "hint",
    `${profile ? profile.samples : "no"} samples of ${overview.events[route.event]}`,
  );
  const head = make(
    "div",
    "head bare",
    make("h2", "", path),
    pod && make("span", "pod", pod),
    summary,
    eventChooser(overview),
  );
  if (!profile)
    return [head, make("p", "card note", "No sample of this event fell in this cgroup.")];
  const flame =
    profile.flame.depth.length > 0
      ? new FlameGraph(overview, profile).element
      : missing("Flame graph", "There are no call stacks. ", "agent trace -g", " records them.");
  return [head, flame, functionTable(overview, profile)];
}

/**
 * @param {Overview} overview
 * @param {Code} code
 * @param {CodeView} view
 */
function functionView(overview, code, view) {
  const { path, pod } = overview.cgroups[route.cgroup];
  const back = link(`← ${path}`, { function: null });
  const percentages = chooser(overview.percent_types, route.percent, (percent) => {
    route.percent = view.percentType = percent;
    location.replace(address({}));
    back.href = address({ function: null });
    view.draw();
  });
  percentages.id = "percent";
  percentages.title = "Local is a share of the function, and global a share of the cgroup";
  return [
    make("nav", "", back, " ", pod && make("span", "pod", pod)),
    make(
      "div",
      "head bare",
      make("h2", "", code.name),
      view.summary,
      eventChooser(overview),
      percentages,
    ),
    view.element,
  ];
}

/** @param {Overview} overview */
function showSnapshot({ host, facts, caveats, tables }) {
  byId("host").textContent = host || "snapshot";
  document.title = `${host || "snapshot"} · agent`;
  byId("facts").append(
    ...facts.map(([name, value]) => make("div", "", make("dt", "", name), make("dd", "", value))),
  );
  byId("tables").append(
    make("div", "head", make("h2", "", "Breakdowns and branches")),
    make("pre", "", tables),
  );
  for (const [title, lines] of caveats) {
    const list = make("ul");
    lines.forEach((line) => list.append(make("li", "", line)));
    byId("caveats").append(make("h2", "", title), list);
  }
  byId("warning").textContent = caveats.map(([title]) => title).join(" · ");
  byId("warning").addEventListener("click", () => byId("caveats").scrollIntoView());
  byId("warning").hidden = byId("caveats").hidden = caveats.length === 0;
  byId("theme").addEventListener("click", () => {
    const { dataset } = document.documentElement;
    const isDark = dataset.theme
      ? dataset.theme === "dark"
      : matchMedia("(prefers-color-scheme: dark)").matches;
    dataset.theme = isDark ? "light" : "dark";
  });
}

/**
 * @param {Overview} overview
 * @param {CgroupTree} tree
 */
async function follow(overview, tree) {
  const [hash, wanted] = [location.hash, readRoute(overview)];
  const index = overview.cgroups[wanted.cgroup].profiles[wanted.event];
  const profile = typeof index === "number" ? await load("profile", index) : null;
  const annotation = profile && wanted.function !== null && profile.annotations[wanted.function];
  const code = annotation && wanted.function !== null ? await load("code", wanted.function) : null;
  // The user may have gone on while the blocks were unpacked.
  if (hash !== location.hash) return;
  route = code ? wanted : { ...wanted, function: null };
  byId("tooltip").hidden = true;
  byId("cgroups").hidden = code !== null;
  byId("tables").hidden = code !== null || !overview.tables;
  if (code && annotation) {
    const view = new CodeView(overview, code, annotation, route.percent);
    byId("view").replaceChildren(...functionView(overview, code, view));
    scrollTo(0, 0);
    view.goToNextHottest();
  } else {
    tree.choose(route.cgroup);
    byId("view").replaceChildren(...cgroupView(overview, profile));
  }
}

async function start() {
  byId("failure").hidden = true;
  const overview = await load("overview");
  showSnapshot(overview);
  const tree = new CgroupTree(overview);
  addEventListener("hashchange", () => location.hash === address({}) || follow(overview, tree));
  await follow(overview, tree);
}

addEventListener("unhandledrejection", ({ reason }) => {
  const needs = "It needs the whole of its file, and a browser of 2024 or later.";
  const text = `This page cannot be shown: ${reason}. ${needs}`;
  Object.assign(byId("failure"), { hidden: false, textContent: text });
});
start();
