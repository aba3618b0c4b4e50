//! Headless Chromium, driven by the WebDriver protocol. Elements are named by CSS selectors.

use std::process::Command;

use serde_json::{Value, json};

use super::{Folder, Server, eventually};

pub struct Browser {
    driver: Server,
    session: String,
}

impl Browser {
    pub async fn open(url: &str) -> Self {
        let (folder, mut command) = (Folder::new(), Command::new("chromedriver"));
        command.arg("--port=0").env("TMPDIR", folder.path(""));
        let driver = Server::start(command, folder, "started successfully on port ").await;
        let mut args = vec![
            "--headless",
            "--window-size=1440,1200",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--disable-component-update",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        args.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let options = json!({"goog:chromeOptions": {"args": args}, "goog:loggingPrefs": {"browser": "WARNING"}});
        let mut browser = Self { driver, session: "/session".into() };
        let opened = browser.command("", json!({"capabilities": {"alwaysMatch": options}})).await;
        browser.session = format!("/session/{}", opened["sessionId"].as_str().unwrap());
        browser.command("/url", json!({"url": url})).await;
        browser
    }

    pub async fn command(&self, path: &str, body: Value) -> Value {
        let request = self.driver.request("POST", &format!("{}{path}", self.session));
        request.body(body.to_string()).send().await.ok().json()["value"].take()
    }

    /// Sends a command of Chromium's own DevTools protocol.
    pub async fn devtools(&self, command: &str, params: Value) {
        self.command("/goog/cdp/execute", json!({"cmd": command, "params": params})).await;
    }

    pub async fn resize(&self, width: u32, height: u32) {
        let screen = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", screen).await;
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        self.command("/execute/sync", json!({"script": format!("return {expression}"), "args": []})).await
    }

    /// The text of each visible match, with single spaces between its words.
    pub async fn texts(&self, selector: &str) -> Vec<String> {
        let visible = format!("[...document.querySelectorAll({selector:?})].filter((each) => each.checkVisibility())");
        let texts = format!(r"{visible}.map((each) => each.innerText.trim().replace(/\s+/g, ' '))");
        serde_json::from_value(self.evaluate(&texts).await).unwrap()
    }

    pub async fn shows(&self, selector: &str, words: &str) {
        let is_shown = async || self.texts(selector).await.iter().any(|text| text.contains(words));
        eventually(&format!("{selector} shows `{words}`"), is_shown).await;
    }

    pub async fn click(&self, selector: &str) {
        self.act(selector, "click", json!({})).await;
    }

    pub async fn fill(&self, selector: &str, text: &str) {
        self.act(selector, "clear", json!({})).await;
        self.act(selector, "value", json!({"text": text})).await;
    }

    /// Warnings and errors since the last call, breaches of the content security policy among them.
    pub async fn complaints(&self) -> Value {
        self.command("/se/log", json!({"type": "browser"})).await
    }

    async fn act(&self, selector: &str, action: &str, body: Value) {
        let found = self.command("/element", json!({"using": "css selector", "value": selector})).await;
        let id = found.as_object().and_then(|found| found.values().next()?.as_str()).unwrap();
        self.command(&format!("/element/{id}/{action}"), body).await;
    }
}
