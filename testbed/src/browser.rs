//! Headless Chromium, driven through chromedriver.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::{Pid, ProcessGroupGuard};
use crate::{Connection, Port, Request, wait_for, wait_until};

/// A browser that resolves `127.0.0.1` and `*.test` to loopback, and no other host name.
#[derive(Debug)]
pub struct Browser {
    reaper: Option<ProcessGroupGuard>,
    driver: Child,
    port: Port,
    session_path: String,
    _profile: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let (port, profile) = (
            Port::reserve(),
            TempDir::new().expect("failed to create a temporary directory"),
        );
        let driver = Command::new("chromedriver")
            .arg(format!("--port={port}"))
            .env("TMPDIR", profile.path())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .expect("failed to spawn chromedriver");
        let reaper = Some(ProcessGroupGuard::new(Pid::from_raw(driver.id() as i32)));
        let mut browser = Self {
            reaper,
            driver,
            port,
            session_path: String::new(),
            _profile: profile,
        };
        wait_until("chromedriver", || {
            Connection::try_open(browser.port.addr()).is_ok()
        });

        let arguments = [
            "--headless",
            // Chromium's sandbox does not support root. Only the test's own pages are loaded.
            "--no-sandbox",
            "--disable-dev-shm-usage",
            "--disable-gpu",
            "--no-proxy-server",
            // A headless browser otherwise reports that it has no pointer that can hover.
            "--blink-settings=primaryHoverType=2,availableHoverTypes=2",
            "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        let options = json!({"goog:chromeOptions": {"args": arguments}, "goog:loggingPrefs": {"browser": "WARNING"}});
        let session = browser.post_command("", json!({"capabilities": {"alwaysMatch": options}}));
        browser.session_path = format!(
            "/{}",
            session["sessionId"]
                .as_str()
                .expect("the response has no sessionId")
        );
        browser
    }

    pub fn open(&self, url: &str) {
        self.post_command("/url", json!({ "url": url }));
    }

    /// Executes `script` as a function body in the page, and returns its result, awaiting a
    /// promise.
    pub fn execute_script(&self, script: &str) -> Value {
        self.post_command("/execute/sync", json!({"script": script, "args": []}))
    }

    pub fn click(&self, selector: &str) {
        self.post_command(
            &format!("{}/click", self.find_element_path(selector)),
            json!({}),
        );
    }

    pub fn double_click(&self, selector: &str) {
        let origin = self.execute_script(&format!(
            "return document.querySelector({})",
            json!(selector)
        ));
        let clicks = ["pointerDown", "pointerUp", "pointerDown", "pointerUp"]
            .map(|event_type| json!({"type": event_type, "button": 0}));
        self.move_pointer(origin, &clicks);
    }

    /// Moves the pointer off all controls, to the viewport's top left corner.
    pub fn move_pointer_to_origin(&self) {
        self.move_pointer("viewport".into(), &[]);
    }

    /// Moves the pointer to `origin`, and then performs `actions`.
    fn move_pointer(&self, origin: Value, actions: &[Value]) {
        let movement = json!({"type": "pointerMove", "origin": origin, "x": 0, "y": 0});
        let mouse =
            json!({"type": "pointer", "id": "mouse", "actions": ([&[movement], actions].concat())});
        self.post_command("/actions", json!({"actions": [mouse]}));
    }

    /// Clears the input that matches `selector`, then types `text` as key events.
    pub fn type_into(&self, selector: &str, text: &str) {
        let element = self.find_element_path(selector);
        self.post_command(&format!("{element}/clear"), json!({}));
        self.post_command(&format!("{element}/value"), json!({ "text": text }));
    }

    /// Sends `keys` to the focused element. `\t` is Tab, `\n` is Enter and `\x1b` is Escape.
    pub fn press_keys(&self, keys: &str) {
        let key_events = keys.chars().flat_map(|key| {
            let value = match key {
                '\t' => '\u{e004}',
                '\n' => '\u{e007}',
                '\x1b' => '\u{e00c}',
                other => other,
            };
            ["keyDown", "keyUp"].map(|event_type| json!({"type": event_type, "value": value}))
        });
        let keyboard =
            json!({"type": "key", "id": "keyboard", "actions": key_events.collect::<Value>()});
        self.post_command("/actions", json!({"actions": [keyboard]}));
    }

    /// Sets the viewport's `width` and `height`, in CSS pixels.
    pub fn resize(&self, width: u32, height: u32) {
        let size =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.post_command(
            "/goog/cdp/execute",
            json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": size}),
        );
    }

    /// Writes `{name}.png` to the directory `ORIGIN_LIMIT_TEST_SCREENSHOTS`, if that variable is
    /// set.
    pub fn save_screenshot(&self, name: &str) {
        let Some(output_directory) = std::env::var_os("ORIGIN_LIMIT_TEST_SCREENSHOTS") else {
            return;
        };
        let image = self.post_command(
            "/goog/cdp/execute",
            json!({"cmd": "Page.captureScreenshot", "params": {}}),
        );
        let png = BASE64_STANDARD.decode(
            image["data"]
                .as_str()
                .expect("the response has no image data"),
        );
        let path = Path::new(&output_directory).join(format!("{name}.png"));
        std::fs::write(path, png.expect("the screenshot is not valid base64"))
            .expect("failed to write the screenshot");
    }

    /// Waits until the element that matches `selector` contains `text`. Returns its `innerText`
    /// with whitespace collapsed.
    #[track_caller]
    pub fn wait_for_text(&self, selector: &str, text: &str) -> String {
        let script = format!(
            "return document.querySelector({})?.innerText ?? ''",
            json!(selector)
        );
        wait_for(&format!("{text:?} in {selector}"), || {
            let visible_text = self
                .execute_script(&script)
                .as_str()?
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" ");
            visible_text.contains(text).then_some(visible_text)
        })
    }

    /// The console's warnings and errors since the last call.
    pub fn take_console_errors(&self) -> Value {
        self.post_command("/se/log", json!({"type": "browser"}))
    }

    fn find_element_path(&self, selector: &str) -> String {
        let element_reference = self.post_command(
            "/element",
            json!({"using": "css selector", "value": selector}),
        );
        let id = element_reference
            .as_object()
            .and_then(|element_reference| element_reference.values().next()?.as_str());
        format!(
            "/element/{}",
            id.expect("the response has no element reference")
        )
    }

    fn post_command(&self, command: &str, body: Value) -> Value {
        let request = Request::post(
            format!("/session{}{command}", self.session_path),
            body.to_string(),
        );
        let response = Connection::open(self.port.addr()).send(&request);
        assert_eq!(response.status, 200, "{command}: {}", response.text());
        response.json()["value"].take()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        self.reaper = None;
        let _ = self.driver.wait();
    }
}
