//! Names that a terminal, a page or a spreadsheet would act on.

use std::process::Command;

use agent_tests::crafted::Crafted;
use agent_tests::{agent, command, output};

use crate::exports::{boxes, saved, table};

crate::tests! {
    a_flame_graph_can_be_searched_in_a_browser: [Native, Tools],
    hostile_names_stay_text: [Native],
}

const SCRIPT: &str = "<script>alert(1)</script>\"'&]]>";
const HOSTILE: [&str; 8] = [
    SCRIPT,
    "a;b",
    "=1+1",
    "\x1b[2J\x07\u{9b}",
    "two\nlines\r",
    "ends 12",
    "\u{202e}\u{ffff}",
    " ",
];

/// Each name is that of a cgroup, a pod, a function and a counter.
fn hostile() -> Crafted {
    let mut crafted = Crafted::new(&HOSTILE.concat(), 0..1, &HOSTILE);
    for name in HOSTILE {
        crafted.cgroup(&format!("/{name}"), &[1; 8]).pod([name; 3]).stack(&["main", name], 10);
    }
    crafted.snapshot.notes.push(HOSTILE.concat());
    crafted.snapshot.objects[0].path = HOSTILE.concat();
    crafted.snapshot.sources[0].name = HOSTILE.concat();
    crafted.snapshot.events[0] = HOSTILE.concat();
    crafted
}

fn a_flame_graph_can_be_searched_in_a_browser() {
    let (scratch, file) = saved(&hostile());
    agent::text(&format!("export {file} --format flamegraph -o {file}.svg"));
    let browser = format!("chromium --headless --no-sandbox --user-data-dir={scratch}/profile");
    let offline = "--disable-background-networking '--host-resolver-rules=MAP * ~NOTFOUND'";
    // The graph's script searches for what the address names.
    let page =
        output(&mut command(&format!("{browser} {offline} --dump-dom file://{file}.svg?s=alert")));
    assert!(!page.contains("parsererror") && page.matches("<script").count() == 1, "{page}");
    assert!(page.contains("Matched: 12.5%"), "the script has run, and found the name as text");
}

fn hostile_names_stay_text() {
    let (_scratch, file) = saved(&hostile());
    let is_acted_on = |it: char| it.is_control() && it != '\n' || it == '\u{202e}';
    let run = |line: &str| {
        let run = agent::agent(line).output().unwrap();
        let [text, said] = [run.stdout, run.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(run.status.success(), "{line}: {said}");
        assert!(!said.contains(is_acted_on), "{line}: {said:?}");
        assert!(!text.replace('\t', "").contains(is_acted_on), "{line}: {text:?}");
        text
    };
    for line in ["report", "annotate", &format!("diff {file}")] {
        assert!(run(&format!("{line} {file}")).contains(SCRIPT), "{line}");
    }
    let compared = agent::json(&format!("diff {file} {file}"));
    assert!(HOSTILE.iter().all(|name| compared.paths().contains(&&*format!("/{name}"))));

    let folded = run(&format!("export {file} --format folded --weight hits"));
    assert_eq!(folded.lines().count(), HOSTILE.len());
    assert!(folded.lines().all(|line| line.split(';').count() == 3 && line.ends_with(" 10")));
    for line in [format!("export {file}"), format!("diff {file} {file}")] {
        let svg = run(&format!("{line} --format flamegraph --weight hits"));
        assert!(svg.matches("<script").count() == 1 && !svg.contains('\u{ffff}'));
        let even =
            boxes(&svg).into_iter().filter(|(title, _)| title.contains("(10 samples, 12.50%"));
        assert_eq!(even.count(), 3 * HOSTILE.len());
    }

    let rows = table(&run(&format!("export {file} --format csv")));
    assert_eq!(rows.len(), HOSTILE.len() * HOSTILE.len());
    assert!(rows.iter().flat_map(|row| row.values()).all(|cell| !cell.starts_with('=')));
    assert!(rows.iter().any(|row| row["pod"] == "'=1+1" && row["event"] == SCRIPT));

    run(&format!("export {file} --format pprof -o {file}.gz"));
    let profile = output(Command::new("gzip").arg("-dc").arg(format!("{file}.gz")));
    assert!(profile.contains(SCRIPT) && !profile.contains("\x1b[2J"));
}
