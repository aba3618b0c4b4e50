//! The process's own log, on standard error.

use std::io::Write;

use log::Level;

pub fn init() {
    // Pingora's own lines are left out, as clients can provoke them and some quote what was sent.
    let mut builder =
        env_logger::Builder::from_env(env_logger::Env::new().filter_or("SHUNTER_LOG", "off,shunter=info"));
    if is_journal() {
        // The journal keeps the time itself, and takes each line's syslog priority from a prefix.
        builder.format(|out, record| {
            let priority = match record.level() {
                Level::Error => 3,
                Level::Warn => 4,
                Level::Info => 6,
                Level::Debug | Level::Trace => 7,
            };
            record.args().to_string().lines().try_for_each(|line| writeln!(out, "<{priority}>{line}"))
        });
    }
    builder.format_target(false).init();
}

/// The variable is inherited even where standard error is not, so it names the stream that it means.
fn is_journal() -> bool {
    let stream = rustix::fs::fstat(std::io::stderr()).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}
