//! The HTML export, clicked through in Chromium.

mod browser;

use std::net::TcpListener;
use std::process::Stdio;

use agent_tests::agent::{self, Trace, number};
use agent_tests::cgroup::Cgroup;
use agent_tests::crafted::{Crafted, PERIOD, Sample};
use agent_tests::workload::Workload;
use agent_tests::{Scratch, stepper};
use serde_json::json;

use self::browser::Browser;
use crate::annotate::instructions;

crate::tests! {
    a_trace_leads_from_its_cgroups_to_its_instructions: [Root, Native, Tools],
    each_cgroup_has_its_own_exact_figures: [Native, Tools],
    branches_have_their_figures_and_what_is_missing_is_named: [Native, Tools],
    hostile_names_stay_text_and_the_network_is_closed: [Native, Tools],
    a_thousand_cgroups_and_a_deep_stack_are_drawn_as_they_are_reached: [Native, Tools],
    a_reader_that_leaves_ends_it_quietly: [Native],
}

const CGROUPS: &str = "#cgroups tbody a";
const FUNCTIONS: &str = "#functions tbody tr";

pub fn shop() -> Crafted {
    let mut shop = crate::exports::shop();
    // These have a longer period than the others, so that the four percentages all differ.
    let function = Some(shop.function("copy"));
    let heavy = Sample {
        cgroup: 2,
        function,
        offset: 8,
        hits: 10,
        period: 60 * PERIOD,
        ..Sample::default()
    };
    shop.snapshot.samples.push(heavy);
    shop
}

/// A snapshot in which everything has this name.
pub fn named(name: &str) -> Crafted {
    let mut crafted = Crafted::new(name, 0..1, &[name]);
    crafted.cgroup(&format!("/{name}"), &[1]).pod([name, "", ""]).stack(&[name], 1);
    let snapshot = &mut crafted.snapshot;
    snapshot.events[0] = name.into();
    snapshot.objects[0].path = name.into();
    snapshot.sources[0].name = name.into();
    snapshot.notes.push(name.into());
    crafted
}

fn open(browser: &Browser, file: &str) {
    agent::text(&format!("export {file} --format html -o {file}.html"));
    browser.open(&format!("{file}.html"));
    browser.see("#view", "");
}

fn browse(crafted: &Crafted) -> (Browser, Scratch) {
    let (browser, scratch) = (Browser::start(), Scratch::default());
    crafted.save(&format!("{scratch}/s"));
    open(&browser, &format!("{scratch}/s"));
    (browser, scratch)
}

fn a_trace_leads_from_its_cgroups_to_its_instructions() {
    let (top, scratch) = (Cgroup::default(), Scratch::default());
    let (busy, faulty, file) = (top.child("busy"), top.child("faulty"), format!("{scratch}/s"));
    let trace =
        Trace::start(&format!("--cgroup {top} -g --sample cpu-clock,page-faults -o {file}"));
    Workload::run(&busy, "split=600");
    Workload::run(&faulty, "touch=5000 split=60");
    let report = trace.stop();
    let browser = Browser::start();
    open(&browser, &file);
    browser.expect(CGROUPS, &[&top.path, "busy", "faulty"]);
    browser.click("#cgroups th button", "page-faults");
    browser.expect(CGROUPS, &[&top.path, "faulty", "busy"]);
    let faults = report.total(&faulty.path, "page-faults").to_string();
    assert_eq!(browser.texts("#cgroups td.bar")[1].replace(',', ""), faults);
    for missing in report.list("not_measured") {
        browser.see("#caveats li", missing["event"].as_str().unwrap());
    }

    browser.click(CGROUPS, "faulty");
    browser.see("#view h2", &faulty.path);
    browser.click("#view .switch button", "page-faults");
    browser.see(FUNCTIONS, "touch_quickly");
    browser.click("#view .switch button", "cpu-clock");
    browser.see("#view .hint", "samples of cpu-clock");
    browser.click(CGROUPS, "busy");
    browser.see("#view h2", &busy.path);
    browser.click(".frame", "hot_thirty");
    browser.click("#zoom a", "Source and assembly");
    browser.expect("#view h2", &["hot_thirty"]);

    let annotated =
        agent::json(&format!("annotate {file} hot_thirty -e cpu-clock --cgroup {}", busy.path));
    let hottest = instructions(&annotated).iter().max_by_key(|row| number(&row["hits"])).unwrap();
    for kind in ["global hits", "local hits", "global period", "local period"] {
        browser.click("#percent button", kind);
        let share = hottest["percent"][kind.replace(' ', "_")].as_f64().unwrap();
        let (offset, text) = (number(&hottest["offset"]), hottest["text"].as_str().unwrap());
        browser.see("#assembly tr", &format!("{share:.2}%|{}|{offset:#x}|{text}", hottest["hits"]));
    }
    let line = format!("|{}|{}", hottest["line"], hottest["source"].as_str().unwrap());
    browser.see("#source tr[aria-current]", &line);
    browser.see("#assembly .heading", "count_down, inlined at code.rs:");
    browser.post("/back", json!({}));
    browser.see("#view h2", &busy.path);
    assert_eq!(browser.complaints(), "[]");
}

fn each_cgroup_has_its_own_exact_figures() {
    let (browser, _scratch) = browse(&shop());
    let rows =
        ["/pods|321|110", "bank/dbdb|300|50", "shop/web/nginxweb|20|60", "its own tasks|1|0"];
    browser.expect("#cgroups tbody tr", &rows);
    browser.click("#cgroups th button", "page-faults");
    browser.expect(CGROUPS, &["/pods", "its own tasks", "web", "db"]);
    browser.click("#cgroups button.fold", "");
    browser.expect(CGROUPS, &["/pods"]);
    browser.write("#cgroups input", " NGINX");
    browser.expect(CGROUPS, &["/pods", "web"]);

    browser.click(CGROUPS, "web");
    browser.expect(".frame", &["all", "main", "main::init", "parse", "send", "peek", "copy"]);
    let widths = browser.widths(".frame");
    let hits = widths.iter().map(|width| (60.0 * width / widths[0]).round());
    assert_eq!(Vec::from_iter(hits), [60.0, 55.0, 5.0, 30.0, 20.0, 30.0, 20.0]);
    browser.hover(".frame", "main");
    browser.see("#tooltip", "91.67%, 55 samples, 5 in itself");
    browser.write("#flame input", "pe");
    browser.expect(".frame.found", &["peek"]);
    browser.click(".frame", "send");
    browser.expect(".frame", &["all", "main", "send", "copy"]);
    assert_eq!(browser.widths(".frame"), [widths[0]; 4]);
    assert_eq!(browser.texts(FUNCTIONS)[..2], ["50.00%|30|parse|app", "33.33%|20|copy|app"]);
    browser.click("#functions button", "with callees");
    assert_eq!(browser.texts(FUNCTIONS)[0], "91.67%|55|main|app");

    browser.click(CGROUPS, "/pods");
    browser.see("#view .hint", "110 samples");
    browser.click("#functions a", "copy");
    let shares = [
        ("local period", 51.72),
        ("global period", 37.5),
        ("local hits", 15.15),
        ("global hits", 9.09),
    ];
    for (kind, share) in shares {
        browser.click("#percent button", kind);
        browser.see("#assembly tr", &format!("{share:.2}%|10|0x8"));
    }
    browser.post("/refresh", json!({}));
    browser.see("#assembly tr", "9.09%|10|0x8");

    let background = |scheme: &str| {
        let features = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        browser.post(
            "/goog/cdp/execute",
            json!({ "cmd": "Emulation.setEmulatedMedia", "params": features }),
        );
        browser.style("body", "backgroundColor")
    };
    let [light, dark] = ["light", "dark"].map(background);
    browser.click("#theme", "");
    assert!(light != dark && background("dark") == light, "{light} {dark}");
    assert_eq!(browser.complaints(), "[]");
}

fn branches_have_their_figures_and_what_is_missing_is_named() {
    let (browser, scratch) = (Browser::start(), Scratch::default());
    open(&browser, &crate::branches::stepped(&scratch, stepper::ANY));
    browser.expect("#cgroups th", &["cgroup", "samples"]);
    browser.see("#view", "no call stacks. agent trace -g records them");
    browser.see("#tables", "Most mispredicted branches");
    browser.see("#caveats li", "unverified");
    browser.click("#functions a", "thirty_percent");
    let row = browser.see("#assembly tr", "|taken 30.00% of 1,000, predicted 75.00%, ");
    assert!(row.contains("|jne 0x") || row.contains("|b.ne 0x"), "{row}");
    browser.click("#assembly td .jump", "↓");
    let target = browser.see("#assembly tr[aria-current]", "");
    assert!(target.contains("|dec ") || target.contains("|subs "), "{target}");

    let mut counted = Crafted::new("node", 0..1, &["page-faults"]);
    counted.cgroup("/a", &[1]).cgroup("/b", &[2]).snapshot.events.clear();
    counted.save(&format!("{scratch}/counted"));
    open(&browser, &format!("{scratch}/counted"));
    browser.expect("#cgroups tbody tr", &["all cgroups|3", "/b|2", "/a|1"]);
    browser.see("#view", "A trace without --sample none");

    Crafted::new("", 0..0, &[]).save(&format!("{scratch}/empty"));
    open(&browser, &format!("{scratch}/empty"));
    browser.see("#view", "No sample of this event");
    assert_eq!(browser.complaints(), "[]");
}

fn hostile_names_stay_text_and_the_network_is_closed() {
    const NAME: &str = "=<script>\"';<!--<img src=x onerror=alert(1)>&amp;\x1b[2J\u{202e}";
    let shown = NAME.replace('\x1b', "\\u{1b}").replace('\u{202e}', "\\u{202e}");
    let mut crafted = named(NAME);
    crafted.snapshot.functions[0].name.insert_str(0, "</script>");
    let (browser, _scratch) = browse(&crafted);
    let is_text = |selectors: &[&str]| {
        selectors.iter().for_each(|selector| drop(browser.see(selector, &shown)));
        assert_eq!(browser.evaluate("document.querySelectorAll('img, main script').length", ()), 0);
        assert!(!browser.see("body", "").contains(['\x1b', '\u{202e}']));
    };
    browser.hover(".frame", "script");
    is_text(&["h1", "th", CGROUPS, ".pod", ".hint", ".frame", "#tooltip", FUNCTIONS, "#caveats"]);
    browser.click("#functions a", "script");
    is_text(&["nav", "#view h2", "#assembly .hint", "#assembly .heading", "#source .file"]);
    assert_eq!(browser.complaints(), "[]");

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let fetch = "fetch(arguments[0], {mode: 'no-cors'}).then(() => 'answered', () => 'refused')";
    assert_eq!(
        browser.evaluate(fetch, format!("http://{}/", listener.local_addr().unwrap())),
        "refused"
    );
    assert!(listener.accept().is_err());
    assert!(browser.complaints().contains("Content Security Policy"));
}

fn crowd() -> Crafted {
    let mut crowd = Crafted::new("node", 0..10, &["page-faults"]);
    for index in 0..1000 {
        crowd.cgroup(&format!("/pod-{index}"), &[index]);
        (0..20).for_each(|leaf| _ = crowd.stack(&["main".into(), format!("f{}", index + leaf)], 1));
    }
    let deep = Vec::from_iter((0..5000).map(|depth| format!("level-{depth}")));
    crowd.cgroup("/deep", &[5000]).stack(&deep, 7);
    crowd
}

fn a_thousand_cgroups_and_a_deep_stack_are_drawn_as_they_are_reached() {
    let (browser, _scratch) = browse(&crowd());
    let scroll_to = |card: &str, rows: &str, last: &str| {
        browser.wait(&format!("{rows}:last-child"), |texts| {
            browser.evaluate(
                "document.querySelector(arguments[0]).scrollTop = 1e9",
                format!("{card} .scroll"),
            );
            texts.len() == 1 && texts[0].starts_with(last)
        });
    };
    browser.see("#view .hint", "20,007 samples");
    let elements = browser.evaluate("document.querySelectorAll('main *').length", ());
    assert!(number(&elements) < 3000, "{elements}");
    browser.click(CGROUPS, "/deep");
    browser.see("#view h2", "/deep");
    scroll_to("#flame", ".level", "level-4999");
    browser.click(".level:last-child .frame", "");
    browser.see("#zoom", "level-4999100.00%, 7 samples, 7 in itself");
    scroll_to("#cgroups", "#cgroups tbody tr", "/pod-0|0|20");
    assert_eq!(browser.texts(CGROUPS).len(), 1002);
    browser.write("#cgroups input", "pod-777");
    browser.click(CGROUPS, "/pod-777");
    browser.see("#view h2", "/pod-777");
    assert_eq!(browser.texts(FUNCTIONS).len(), 20);
    browser.see(FUNCTIONS, "5.00%|1|f796|app");
    assert_eq!(browser.complaints(), "[]");
}

fn a_reader_that_leaves_ends_it_quietly() {
    let scratch = Scratch::default();
    crowd().save(&format!("{scratch}/s"));
    let mut export = agent::agent(&format!("export {scratch}/s --format html"));
    let mut export = export.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    drop(export.stdout.take());
    let output = export.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}
