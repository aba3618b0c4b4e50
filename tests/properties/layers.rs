//! The files of `src` depend on each other one way only, and so do its top-level modules.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;

/// A whole path, such as `crate::fleet::room` or `crate::fleet::Fleet`.
type Name = String;
type Graph = BTreeMap<Name, BTreeSet<Name>>;

struct Module {
    /// The paths in its `use`s, as they are written.
    imports: Vec<String>,
    /// The words and paths in the rest of its code.
    words: Vec<String>,
}

impl Module {
    fn parse(text: &str) -> Self {
        let without_tests = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let mut lines = without_tests.lines().map(|line| line.split("//").next().unwrap());
        let (mut imports, mut words) = (Vec::new(), Vec::new());
        while let Some(line) = lines.next() {
            match line.split_whitespace().find(|word| !word.starts_with("pub")) {
                Some("use") => {
                    let mut tree = line.split_once("use ").unwrap().1.to_owned();
                    while !tree.contains(';') {
                        tree += lines.next().unwrap();
                    }
                    imports.extend(flatten(&tree));
                }
                Some("mod") => {}
                _ => words.extend(line.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c)).map(String::from)),
            }
        }
        Self { imports, words }
    }

    fn mentions(&self, item: &str) -> bool {
        self.words.iter().any(|word| word.split(':').next() == Some(item))
    }
}

/// Turns `a::{self, b::{C, D}};` into `a`, `a::b::C` and `a::b::D`.
fn flatten(tree: &str) -> Vec<String> {
    let (mut prefixes, mut paths) = (Vec::new(), Vec::new());
    for part in tree.split_inclusive(['{', '}', ',', ';']) {
        let (path, mark) = part.split_at(part.len() - 1);
        match (path.split_whitespace().next(), mark) {
            (Some(path), "{") => prefixes.push(path),
            (Some(path), _) => paths.push((prefixes.concat() + path).trim_end_matches("::self").into()),
            (None, _) => {}
        }
        if mark == "}" {
            prefixes.pop();
        }
    }
    paths
}

fn last(path: &str) -> &str {
    path.rsplit("::").next().unwrap()
}

struct Source(BTreeMap<Name, Module>);

impl Source {
    fn read(&mut self, folder: &Path, parent: &str) {
        for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            let stem = path.file_stem().unwrap().to_str().unwrap();
            let name = if matches!(stem, "mod" | "lib") { parent.into() } else { format!("{parent}::{stem}") };
            if path.is_dir() {
                self.read(&path, &name);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                self.0.insert(name, Module::parse(&std::fs::read_to_string(&path).unwrap()));
            }
        }
    }

    /// The module that defines what `path` names within `module`, through any re-exports. `None` for another crate's.
    fn definer(&self, module: &str, path: &str) -> Option<Name> {
        let (first, rest) = path.split_once("::").unwrap_or((path, ""));
        let child = format!("{module}::{first}");
        let imports = &self.0[module].imports;
        let next = match first {
            "" | "self" => module.into(),
            "crate" => first.into(),
            "super" => module.rsplit_once("::")?.0.into(),
            _ if self.0.contains_key(&child) => child,
            _ => {
                if let Some(import) = imports.iter().find(|import| last(import) == first) {
                    let is_external = import.split("::").next() == Some(first);
                    return if is_external { None } else { self.definer(module, &format!("{import}::{rest}")) };
                }
                let mut globs = imports.iter().filter_map(|import| self.definer_of_glob(module, import));
                return Some(globs.find(|source| self.0[source].mentions(first)).unwrap_or(module.into()));
            }
        };
        if rest.is_empty() { Some(next) } else { self.definer(&next, rest) }
    }

    fn definer_of_glob(&self, module: &str, import: &str) -> Option<Name> {
        Some(format!("{module}::{}", import.strip_suffix("::*")?)).filter(|child| self.0.contains_key(child))
    }

    /// An import that its module never mentions is only a re-export.
    fn dependencies(&self, name: &str) -> BTreeSet<Name> {
        let module = &self.0[name];
        let imports = module.imports.iter().filter(|import| module.mentions(last(import)));
        let paths = module.words.iter().filter(|word| word.contains("::") && !word.starts_with(':'));
        imports.chain(paths).filter_map(|path| self.definer(name, path)).filter(|other| other != name).collect()
    }
}

fn files() -> Graph {
    let mut source = Source(BTreeMap::new());
    source.read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "crate");
    source.0.keys().map(|name| (name.clone(), source.dependencies(name))).collect()
}

/// The shortest circle through each name, told once, from its first name.
fn circles(graph: &Graph) -> BTreeSet<String> {
    let through = |start: &Name| {
        let (mut trails, mut seen) = (VecDeque::from([vec![start.as_str()]]), BTreeSet::new());
        while let Some(mut trail) = trails.pop_front() {
            let next = &graph[trail[trail.len() - 1]];
            if next.contains(start) {
                let first = (0..trail.len()).min_by_key(|at| trail[*at])?;
                trail.rotate_left(first);
                return Some(trail.join(" -> "));
            }
            trails.extend(next.iter().filter(|name| seen.insert(*name)).map(|name| [&trail[..], &[name]].concat()));
        }
        None
    };
    graph.keys().filter_map(through).collect()
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let files = files();
    assert!(files["crate::admin::status"].contains("crate::fleet::state"), "`Fleet` is traced to its file");
    let circles = circles(&files);
    assert!(circles.is_empty(), "{circles:#?}");
}

#[test]
fn top_level_modules_depend_one_way() {
    let top = |name: &Name| name.split("::").nth(1).unwrap_or(name).to_owned();
    let mut modules = Graph::new();
    for (file, dependencies) in files() {
        modules.entry(top(&file)).or_default().extend(dependencies.iter().map(top).filter(|to| *to != top(&file)));
    }
    let circles = circles(&modules);
    assert!(circles.is_empty(), "{circles:#?}");
}
