//! An engine's release number.

use std::fmt;

/// The three numbers of a release, and that of a later `.post` release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version([u32; 4]);

impl Version {
    const NEWEST: Self = Self([u32::MAX; 4]);

    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self([major, minor, patch, 0])
    }

    pub const fn post(self, post: u32) -> Self {
        let [major, minor, patch, _] = self.0;
        Self([major, minor, patch, post])
    }

    /// Reads what a worker reports. A candidate or a nightly build counts as the release that it leads to. A worker
    /// that names no release, such as one built from a checkout with no tags, counts as the newest.
    pub fn of(reported: Option<&str>) -> Self {
        reported.and_then(Self::parse).filter(|version| *version >= Self::new(0, 1, 0)).unwrap_or(Self::NEWEST)
    }

    fn parse(text: &str) -> Option<Self> {
        let leading_number = |part: &str| part.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
        let mut parts = text.trim_start_matches('v').split('.');
        let release =
            Self::new(parts.next()?.parse().ok()?, parts.next()?.parse().ok()?, leading_number(parts.next()?)?);
        let post = parts.next().and_then(|part| leading_number(part.strip_prefix("post")?));
        Some(release.post(post.unwrap_or(0)))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [major, minor, patch, post] = self.0;
        write!(f, "{major}.{minor}.{patch}")?;
        if post > 0 { write!(f, ".post{post}") } else { Ok(()) }
    }
}

/// A reported version, if it is fit to be shown in a log line or a table.
pub fn text(reported: &serde_json::Value) -> Option<String> {
    let is_plain = |text: &&str| text.len() <= 64 && text.bytes().all(|byte| byte.is_ascii_graphic());
    reported.as_str().filter(is_plain).map(Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_release_is_read() {
        for (text, version) in [
            ("0.5.10", Version::new(0, 5, 10)),
            ("0.5.6.post2", Version::new(0, 5, 6).post(2)),
            ("0.11.1rc2.dev45+g1a2b3c", Version::new(0, 11, 1)),
            ("0.36.0+cpu", Version::new(0, 36, 0)),
            ("0.0.0.dev1+g1a2b3c", Version::NEWEST),
            ("0.1.dev1", Version::NEWEST),
            ("dev", Version::NEWEST),
        ] {
            assert_eq!(Version::of(Some(text)), version, "{text}");
        }
    }
}
