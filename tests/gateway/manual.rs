//! The examples and links in README.md, CHANGELOG.md and docs/, and the config's schema.

use std::path::{Path, PathBuf};

use crate::support::*;

pub struct Page {
    path: PathBuf,
    pub text: String,
}

fn pages() -> Vec<Page> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let docs = ["docs", "docs/guides"].into_iter().flat_map(|folder| root.join(folder).read_dir().unwrap());
    let paths = docs.map(|entry| entry.unwrap().path()).chain([root.join("README.md"), root.join("CHANGELOG.md")]);
    paths.filter(|path| path.extension().is_some_and(|ending| ending == "md")).map(Page::read).collect()
}

impl Page {
    /// A relative path starts at the repository's root.
    pub fn read(path: impl AsRef<Path>) -> Self {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
        Self { text: std::fs::read_to_string(&path).unwrap(), path }
    }

    /// Each fenced block's language and text.
    pub fn blocks(&self) -> impl Iterator<Item = (&str, &str)> {
        self.text.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'))
    }

    fn prose(&self) -> String {
        self.text.split("```").step_by(2).collect()
    }

    /// Each heading's, as GitHub makes it.
    fn anchors(&self) -> Vec<String> {
        let anchor = |heading: &str| {
            let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
            words.replace(|character: char| !character.is_alphanumeric() && !"-_".contains(character), "")
        };
        self.prose().lines().filter(|line| line.starts_with('#')).map(anchor).collect()
    }

    /// The words of each command in a shell block, up to any pipe, redirection or comment.
    pub fn commands(&self) -> Vec<Vec<String>> {
        let scripts = self.blocks().filter(|(language, _)| ["sh", "bash", "console"].contains(language));
        let script = scripts.map(|(_, text)| text).collect::<String>().replace("\\\n", " ");
        script.lines().flat_map(|line| line.split(" && ")).map(words).filter(|words| !words.is_empty()).collect()
    }
}

fn words(line: &str) -> Vec<String> {
    let (mut words, mut quote) = (vec![String::new()], None);
    for character in line.chars() {
        match (quote, character) {
            (None, '#' | '|' | '<' | '>' | '&' | ';') => break,
            (None, ' ') => words.push(String::new()),
            (None, '\'' | '"') => quote = Some(character),
            _ if quote == Some(character) => quote = None,
            _ => words.last_mut().unwrap().push(character),
        }
    }
    let is_preamble = |word: &String| ["$", "sudo"].contains(&word.as_str()) || word.contains('=');
    words.into_iter().filter(|word| !word.is_empty()).skip_while(is_preamble).collect()
}

async fn initialised() -> Folder {
    let folder = Folder::new();
    assert_eq!(folder.run(&["init"]).await.code, Some(0));
    folder
}

/// Does without the files and variables that a config expects of its machine.
fn stand_in(table: &mut toml::Table) {
    table.retain(|key, _| !["access_log", "ca", "record", "tls", "tokenizer", "worker_ca"].contains(&key));
    for (key, value) in table.iter_mut() {
        let secret = value.get(0).unwrap_or(value);
        if secret.get("env").or(secret.get("file")).is_some() {
            // Good both as a key, which must be unique, and as a store's address.
            *value = format!("redis://127.0.0.1/{}", if key == "keys" { fastrand::u64(..) } else { 0 }).into();
        }
        value.as_table_mut().into_iter().for_each(stand_in);
    }
}

#[test]
fn every_relative_link_leads_somewhere() {
    let (pages, mut count) = (pages(), 0);
    for page in &pages {
        let prose = page.prose();
        let links = prose.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let path = if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
            let is_it = |other: &&Page| other.path.canonicalize().ok() == path.canonicalize().ok();
            let anchors = pages.iter().find(is_it).map(Page::anchors).unwrap_or_default();
            let is_found = path.exists() && (anchor.is_empty() || anchors.iter().any(|known| known == anchor));
            assert!(is_found, "`{link}` in {} leads nowhere", page.path.display());
            count += 1;
        }
    }
    assert!(count > 0);
}

#[tokio::test]
async fn every_config_and_script_is_valid() {
    let (folder, mut count) = (initialised().await, 0);
    // This guide's config names the guide's own script, and `guides` serves the two together.
    for page in pages().iter().filter(|page| !page.path.ends_with("first-policy.md")) {
        for (language, text) in page.blocks() {
            let command: &[&str] = match language {
                "rhai" => {
                    folder.write("example.rhai", text);
                    &["check", "example.rhai"]
                }
                // Cases are for the script before them.
                "toml" if text.contains("[[case]]") => {
                    folder.write("example.test.toml", text);
                    &["test", "example.rhai"]
                }
                "toml" => {
                    let mut config: toml::Table = text.parse().unwrap();
                    let pool = toml::toml! { main.workers = [{ url = "http://127.0.0.1:30000" }] };
                    config.entry("pools").or_insert(pool.into());
                    stand_in(&mut config);
                    folder.write("conf/example.toml", config.to_string());
                    &["check", "--offline", "conf/example.toml"]
                }
                _ => continue,
            };
            let run = folder.run(command).await;
            assert_eq!(run.code, Some(0), "in {}:\n{text}\n{}{}", page.path.display(), run.stdout, run.stderr);
            count += 1;
        }
    }
    assert!(count > 0);
}

#[tokio::test]
async fn every_command_gets_as_far_as_it_can_with_no_fleet() {
    let (folder, mut count) = (initialised().await, 0);
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let busy = format!("--listen={}", taken.local_addr().unwrap());
    let is_there = |file: &&str| Path::new(file).is_relative() && folder.path(file).exists();
    for page in pages() {
        for words in page.commands().iter().filter(|words| words[0].rsplit('/').next() == Some("shunter")) {
            let mut arguments: Vec<_> = words[1..].iter().map(String::as_str).collect();
            let mut code = 0;
            match &arguments[..] {
                ["check" | "test", files @ ..] if files.iter().all(is_there) => {}
                ["init", dir] if Path::new(dir).is_relative() && !dir.contains("..") => {}
                ["schema" | "completions", ..] => {}
                // It fails just before it would reach for a worker. A mistake in the flags would give 2.
                ["serve", ..] => {
                    arguments.iter().position(|word| *word == "--listen").map(|at| arguments.drain(at..at + 2));
                    arguments.push(&busy);
                    code = 1;
                }
                // The flags before this one are still parsed.
                _ => arguments.push("--help"),
            }
            let run = folder.run(&arguments).await;
            assert_eq!(run.code, Some(code), "`{}` in {}: {}", words.join(" "), page.path.display(), run.stderr);
            count += 1;
        }
    }
    assert!(count > 0);
}

#[tokio::test]
async fn requests_and_questions_work_against_the_demo() {
    let folder = Folder::new().file("request.json", chat("hi").to_string());
    let scratch = folder.path("").display().to_string();
    let demo = folder.env("TMPDIR", &scratch).launch(&["demo", "--listen=127.0.0.1:0", "--admin=127.0.0.1:0"]).await;
    demo.probed().await;
    let mut count = 0;
    for page in pages() {
        for words in page.commands() {
            let words: Vec<_> = words.iter().map(String::as_str).collect();
            let after = |flag| words.windows(2).find(|pair| pair[0] == flag).map(|pair| pair[1]);
            let route = words.iter().find_map(|word| Some(word.split_once(":8000")?.1));
            match (&words[..], route, after("-d").or(after("--json"))) {
                (["curl", ..], Some(route), Some(body)) if page.path.ends_with("README.md") => {
                    demo.post(route, body).send().await.ok();
                }
                (["shunter", "status"] | ["shunter", "status", "--json"], ..) | (["shunter", "explain", _], ..)
                    if words[1..] != ["explain", "--json"] =>
                {
                    let run = demo.folder.run(&[&words[1..], &["--admin", &demo.admin_address]].concat()).await;
                    assert_eq!(run.code, Some(0), "{words:?} in {}: {}", page.path.display(), run.stderr);
                }
                _ => continue,
            }
            count += 1;
        }
    }
    assert!(count > 0);
}

#[tokio::test]
async fn every_key_in_the_schema_is_documented() {
    let schema: Value = serde_json::from_str(&Folder::new().run(&["schema"]).await.stdout).unwrap();
    assert_eq!(schema["definitions"]["Timeouts"]["properties"]["drain"]["default"], "1h");
    let manual: String = pages().into_iter().map(|page| page.text).collect();
    for (table, definition) in schema["definitions"].as_object().unwrap() {
        for key in definition["properties"].as_object().into_iter().flat_map(|keys| keys.keys()) {
            let spellings = [format!("`{key}`"), format!(".{key}`"), format!(".{key}]")];
            assert!(spellings.iter().any(|spelling| manual.contains(spelling)), "no page has `{key}` of {table}");
        }
    }
}

#[test]
fn the_fields_own_words_find_their_pages() {
    for (page, words) in [
        ("models", &["alias", "fallback", "failover"][..]),
        ("tenants", &["rate limit", "quota", "api key", "multi-tenan"]),
        ("usage", &["chargeback", "billing"]),
        ("configuration", &["cors", "tls", "hot reload"]),
        ("routing", &["load balancing", "prefix cach"]),
        ("policies", &["load balancing", "affinity", "priority"]),
        ("disaggregation", &["disaggregation", "nixl", "mooncake"]),
        ("retries", &["circuit breaker", "failover"]),
        ("candidates", &["a/b test"]),
        ("replicas", &["high availability"]),
        ("discovery", &["service discovery"]),
        ("migrating", &["litellm"]),
        ("guides/model-rollout", &["canary", "blue-green"]),
        ("guides/scale-from-zero", &["autoscaling", "keda", "hpa", "cold start"]),
        ("guides/spot-instances", &["spot", "preemptible"]),
    ] {
        let text = Page::read(format!("docs/{page}.md")).text.to_lowercase();
        for word in words {
            assert!(text.contains(word), "a search for `{word}` misses {page}.md");
        }
    }
}
