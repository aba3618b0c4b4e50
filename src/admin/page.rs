//! The live page's files, compiled in. They hold no data, so they are served to anyone.

/// Only the page's own files and routes, and no way to turn a string into markup or code.
pub const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($kind:literal: $($name:literal),+;)+) => {
        [$($((concat!("/", $name), concat!($kind, "; charset=utf-8"), include_str!(concat!("page/", $name)))),+),+]
    };
}

/// Each one's path, content type and text.
const FILES: &[(&str, &str, &str)] = &files! {
    "text/html": "index.html";
    "text/css": "style.css";
    "image/svg+xml": "icon.svg";
    "text/javascript": "main.js", "api.js", "charts.js", "dom.js", "explain.js", "feed.js", "format.js", "health.js",
        "models.js", "pools.js", "requests.js", "script.js", "sides.js", "story.js", "targets.js", "tenants.js";
};

pub fn file(path: &str) -> Option<(&'static str, Vec<u8>)> {
    let path = if path == "/" { "/index.html" } else { path };
    FILES.iter().find(|(known, ..)| *known == path).map(|(_, kind, text)| (*kind, text.as_bytes().into()))
}
