//! Drives headless Chromium through chromedriver, on loopback.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use agent_tests::Scratch;
use agent_tests::workload::Process;
use serde_json::{Value, json};

const PATIENCE: Duration = Duration::from_secs(60);
/// The key that WebDriver gives an element's id.
const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";

pub struct Browser {
    client: ureq::Agent,
    session: String,
    _driver: Process,
    _files: Scratch,
}

impl Browser {
    pub fn start() -> Self {
        let (files, mut driver) = (Scratch::default(), Command::new("chromedriver"));
        driver.arg("--port=0").env("TMPDIR", files.to_string());
        let mut driver = Process::spawn(driver.stdout(Stdio::piped()).stderr(Stdio::null()));
        let mut said =
            BufReader::new(driver.0.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let port =
            said.find_map(|line| Some(line.split_once("successfully on port ")?.1.to_owned()));
        let session = format!("http://127.0.0.1:{}/session", port.unwrap().trim_end_matches('.'));
        let client = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let client = client.timeout_global(Some(2 * PATIENCE)).build().into();
        let mut browser = Self { client, session, _driver: driver, _files: files };
        let arguments = [
            "--headless",
            // Chromium has no sandbox for root.
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--window-size=1400,1100",
        ];
        let wanted = json!({
            "goog:chromeOptions": { "args": arguments },
            "timeouts": { "implicit": PATIENCE.as_millis() as u64 },
        });
        let opened = browser.post("", json!({ "capabilities": { "alwaysMatch": wanted } }));
        browser.session += &format!("/{}", opened["sessionId"].as_str().unwrap());
        browser
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Value {
        let url = format!("{}{path}", self.session);
        let mut response = self.client.post(url).send(body.to_string()).unwrap();
        let answer = response.body_mut().read_to_string().unwrap();
        assert!(response.status().is_success(), "{path} {body}: {answer}");
        serde_json::from_str::<Value>(&answer).unwrap()["value"].take()
    }

    #[track_caller]
    pub fn open(&self, file: &str) {
        self.post("/url", json!({ "url": format!("file://{file}") }));
    }

    #[track_caller]
    pub fn evaluate(&self, expression: &str, argument: impl Into<Value>) -> Value {
        let script = format!("return {expression}");
        self.post("/execute/sync", json!({ "script": script, "args": [argument.into()] }))
    }

    /// A property of each element that a CSS selector finds and that is not hidden.
    #[track_caller]
    fn each(&self, selector: &str, property: &str) -> Value {
        let all = "[...document.querySelectorAll(arguments[0])].filter(it => it.checkVisibility())";
        self.evaluate(&format!("{all}.map(it => {property})"), selector)
    }

    /// The cells of a row are parted by `|`.
    #[track_caller]
    pub fn texts(&self, selector: &str) -> Vec<String> {
        let text = "[...(it.cells ?? [it])].map(cell => cell.textContent).join('|')";
        serde_json::from_value(self.each(selector, text)).unwrap()
    }

    #[track_caller]
    pub fn widths(&self, selector: &str) -> Vec<f64> {
        serde_json::from_value(self.each(selector, "it.getBoundingClientRect().width")).unwrap()
    }

    #[track_caller]
    pub fn style(&self, selector: &str, property: &str) -> Value {
        self.each(selector, &format!("getComputedStyle(it).{property}"))[0].take()
    }

    #[track_caller]
    pub fn wait(&self, selector: &str, is_ready: impl Fn(&[String]) -> bool) -> Vec<String> {
        let start = Instant::now();
        loop {
            let texts = self.texts(selector);
            if is_ready(&texts) {
                return texts;
            }
            assert!(start.elapsed() < PATIENCE, "{selector} has {texts:#?}");
            crate::pause(30);
        }
    }

    #[track_caller]
    pub fn expect(&self, selector: &str, texts: &[&str]) {
        self.wait(selector, |found| found == texts);
    }

    /// Waits for an element whose text has `part`, and returns that text.
    #[track_caller]
    pub fn see(&self, selector: &str, part: &str) -> String {
        let texts = self.wait(selector, |texts| texts.iter().any(|text| text.contains(part)));
        texts.into_iter().find(|text| text.contains(part)).unwrap()
    }

    /// The first element whose text has `part`.
    #[track_caller]
    fn find(&self, selector: &str, part: &str) -> Value {
        let text = self.see(selector, part);
        let index = self.texts(selector).iter().position(|other| *other == text).unwrap();
        self.each(selector, "it")[index].take()
    }

    #[track_caller]
    fn act(&self, selector: &str, part: &str, action: &str, body: Value) {
        let element = self.find(selector, part);
        self.post(&format!("/element/{}/{action}", element[ELEMENT].as_str().unwrap()), body);
    }

    #[track_caller]
    pub fn click(&self, selector: &str, part: &str) {
        self.act(selector, part, "click", json!({}));
    }

    #[track_caller]
    pub fn write(&self, selector: &str, text: &str) {
        self.act(selector, "", "value", json!({ "text": text }));
    }

    #[track_caller]
    pub fn hover(&self, selector: &str, part: &str) {
        let origin = self.find(selector, part);
        self.evaluate("arguments[0].scrollIntoView({block: 'center'})", origin.clone());
        let steps = json!([{ "type": "pointerMove", "origin": origin, "x": 0, "y": 0 }]);
        self.post(
            "/actions",
            json!({ "actions": [{ "type": "pointer", "id": "mouse", "actions": steps }] }),
        );
    }

    /// Script errors and what the content security policy refused, since the last call, as JSON.
    pub fn complaints(&self) -> String {
        self.post("/se/log", json!({ "type": "browser" })).to_string()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.client.delete(&self.session).call();
    }
}
