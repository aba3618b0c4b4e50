//! What the commands print.

use std::io::{ErrorKind, Write};
use std::ops::Range;

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets};

/// Plain columns, of which those in `numbers` are aligned to the right.
pub fn table(header: &[&str], numbers: Range<usize>, rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for column in table.column_iter_mut().take(numbers.end).skip(numbers.start) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table.trim_fmt()
}

/// Writes a line, and says whether anyone is still reading. `println!` would panic if not.
pub fn print(text: &str) -> Result<bool> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => Ok(written.map(|()| true)?),
    }
}

/// Workers and scripts supply some of what is shown, and must not be able to drive the terminal.
pub fn inert(text: &str) -> String {
    text.replace(|character: char| character.is_control() && character != '\n', "\u{fffd}")
}
